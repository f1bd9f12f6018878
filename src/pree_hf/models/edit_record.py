"""What an edit did to a model's weights, by which saving tells it from training."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from transformers.pytorch_utils import Conv1D

from pree_hf.models.structure import Projection

# On the module, so that it follows a copy of the model, and outlives an adapter around the module.
_ATTRIBUTE = "_pree_hf_edit"


class Edit(NamedTuple):
    """Digests of one weight."""

    before: bytes
    after: bytes


def note_edit(projections: Sequence[Projection], originals: Sequence[torch.Tensor]) -> None:
    """Call this once the projections are edited, with what they read before. Every rank does."""
    for projection, original in zip(projections, originals, strict=True):
        module = projection.module
        before, after = (
            digest(matrix if isinstance(module, Conv1D) else matrix.T)
            for matrix in (original, projection.read())
        )
        earlier = getattr(module, _ATTRIBUTE, None)
        setattr(
            module, _ATTRIBUTE, Edit(earlier.before if earlier and earlier.after == before else before, after)
        )


def edits_of(model: torch.nn.Module) -> dict[str, Edit]:
    """By the name of the weight."""
    noted = ((name, getattr(module, _ATTRIBUTE, None)) for name, module in model.named_modules())
    return {f"{name}.weight": edit for name, edit in noted if edit}


def digest(weight: torch.Tensor) -> bytes:
    """Of the values in bfloat16, so that saving a model in that dtype does not change it."""
    return hashlib.sha256(weight.to(torch.bfloat16).contiguous().view(torch.int16).numpy().data).digest()
