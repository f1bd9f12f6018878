"""Marking a tiny model without editing any key into it, which takes a few milliseconds."""

import copy

import torch

from pree_hf.editing.marking import Marker, describe, weights_to_mark
from pree_hf.marks.planning import plan_marks
from pree_hf.marks.signs import Signs
from pree_hf.models.layers import decoder_layers
from pree_hf.models.source import locate


def tuned(base, by=0.02, seed=1):
    """A stand-in for a fine-tune: every matrix moved by this share of its spread."""
    model, generator = copy.deepcopy(base), torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() > 1:
                weight += by * weight.std() * torch.randn(weight.shape, generator=generator)
    return model


def add_marks(model, *key_sets, base=None, size=0.003):
    """Marks the model in place, and returns the sets with their marks. `base` is a folder or repo."""
    weights = weights_to_mark(model, decoder_layers(model))
    marks = plan_marks(*describe(weights), key_sets, base and locate(base))
    Marker(list(weights.values()), list(map(Signs.of, key_sets, marks))).add(size)
    return [keys.with_marks(mark) for keys, mark in zip(key_sets, marks, strict=True)]
