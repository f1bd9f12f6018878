"""What an edit did to a model's weights, by which saving tells it from training."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from transformers.pytorch_utils import Conv1D

from pree_hf.models.layers import Projection

HALF_PRECISIONS = (torch.bfloat16, torch.float16)

# On the module, so that it follows a copy of the model, and outlives an adapter around the module.
_ATTRIBUTE = "_pree_hf_edit"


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
        earlier = getattr(module, _ATTRIBUTE, None)
        setattr(
            module, _ATTRIBUTE, Edit(earlier.before if earlier and earlier.after & before else before, after)
        )


def edits_of(model: torch.nn.Module) -> dict[str, Edit]:
    """By the name of the weight."""
    noted = ((name, getattr(module, _ATTRIBUTE, None)) for name, module in model.named_modules())
    return {f"{name}.weight": edit for name, edit in noted if edit}


def _digests(weight: torch.Tensor) -> set[bytes]:
    """So that a model may be loaded in one dtype, and saved in another."""
    return {_digest(weight.to(dtype)) for dtype in HALF_PRECISIONS}


def _digest(weight: torch.Tensor) -> bytes:
    return hashlib.sha256(weight.to(torch.bfloat16).contiguous().view(torch.int16).numpy().data).digest()
