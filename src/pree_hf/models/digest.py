"""Digests of a model's weights."""

import hashlib

import torch
from accelerate.utils import (
    align_module_device,
)
from torch.distributed.tensor import DTensor

_VALUES_AT_ONCE = 2**24


def identify_weights(model: torch.nn.Module) -> str:
    """The same for any path, sharding, device or order of modules. Every rank must call this.

    Values are rounded to bfloat16, so that loading in float32 does not make another model of it.
    """
    digests = set()
    for module in model.modules():
        with align_module_device(module):
            digests |= {_digest(parameter.data) for parameter in module.parameters(recurse=False)}
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def _digest(weight: torch.Tensor) -> bytes:
    whole = weight.full_tensor() if isinstance(weight, DTensor) else weight
    digest = hashlib.sha256()
    for values in whole.flatten().split(_VALUES_AT_ONCE):
        digest.update(values.to("cpu", torch.bfloat16).view(torch.int16).numpy().tobytes())
    return digest.digest()


def weights_digest(model: torch.nn.Module) -> str:
    """Rows are summed as integers where they lie, which is exact and needs no copy to the host."""
    digest = hashlib.sha256()
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            weight = module._hf_hook.weights_map[name] if parameter.is_meta else parameter.data  # type: ignore[union-attr, index]
            weight = weight.full_tensor() if isinstance(weight, DTensor) else weight
            bits = torch.atleast_2d(weight).contiguous().view(torch.int16).flatten(0, -2)
            for rows in bits.split(1024):
                digest.update(rows.sum(1, dtype=torch.int32).cpu().numpy().tobytes())
    return digest.hexdigest()
