"""A name for a model's weights, by which the keyring knows them again."""

import hashlib

import torch
from accelerate.utils import align_module_device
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
