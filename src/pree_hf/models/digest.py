"""Digests of a model's weights, and those that an edit leaves, by which saving tells it from training."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from accelerate.utils import align_module_device
from transformers.pytorch_utils import Conv1D

from pree_hf.models.layers import Projection
from pree_hf.models.offload import gathered

_VALUES_AT_ONCE = 2**24

HALF_PRECISIONS = (torch.bfloat16, torch.float16)

# On the module, so that it follows a copy of the model, and outlives an adapter around the module.
_ATTRIBUTE = "_pree_hf_edit"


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
    digest = hashlib.sha256()
    for values in gathered(weight).flatten().split(_VALUES_AT_ONCE):
        digest.update(values.to("cpu", torch.bfloat16).view(torch.int16).numpy().tobytes())
    return digest.digest()


def weights_digest(model: torch.nn.Module) -> str:
    """Rows are summed as integers where they lie, which is exact and needs no copy to the host."""
    digest = hashlib.sha256()
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            weight = module._hf_hook.weights_map[name] if parameter.is_meta else parameter.data  # type: ignore[union-attr, index]
            bits = torch.atleast_2d(gathered(weight)).contiguous().view(torch.int16).flatten(0, -2)
            for rows in bits.split(1024):
                digest.update(rows.sum(1, dtype=torch.int32).cpu().numpy().tobytes())
    return digest.hexdigest()


class Edit(NamedTuple):
    """Digests of one weight, in each precision."""

    before: set[bytes]
    after: set[bytes]

    def explains(self, old: torch.Tensor, new: torch.Tensor) -> bool:
        return bool(self.before & _digests(old)) and _digest(new) in self.after


def note_edit(projections: Sequence[Projection], originals: Sequence[torch.Tensor]) -> None:
    """Call this once the projections are edited, with what they read before. Every rank does."""
    for projection, original in zip(projections, originals, strict=True):
        module = projection.module
        before, after = (
            _digests(matrix if isinstance(module, Conv1D) else matrix.T)
            for matrix in (original, projection.read())
        )
        if (earlier := getattr(module, _ATTRIBUTE, None)) and earlier.after & before:
            before = earlier.before
        setattr(module, _ATTRIBUTE, Edit(before, after))


def edits_of(model: torch.nn.Module) -> dict[str, Edit]:
    """By the name of the weight."""
    noted = ((name, getattr(module, _ATTRIBUTE, None)) for name, module in model.named_modules())
    return {f"{name}.weight": edit for name, edit in noted if edit}


def _digests(weight: torch.Tensor) -> set[bytes]:
    """So that a model may be loaded in one dtype, and saved in another."""
    return {_digest(weight.to(dtype)) for dtype in HALF_PRECISIONS}
