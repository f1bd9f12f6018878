"""The dual-channel edit: new knowledge is written, layer by layer, where old knowledge leaves room."""

from collections import Counter
from collections.abc import Sequence

import torch
from accelerate.utils import has_offloaded_params
from transformers import PreTrainedTokenizerBase

from pree_hf.editing.paper.algebra import closed_form
from pree_hf.editing.paper.facts import Fact, as_fact
from pree_hf.editing.paper.preserved import Preserved, preserved_knowledge
from pree_hf.editing.paper.values import optimise_changes, read
from pree_hf.keys.keyset import Key
from pree_hf.models.layers import Decoder
from pree_hf.models.precision import fast_arithmetic
from pree_hf.progress import progress_bar

__all__ = ["edit_as_published", "estimate_paper_memory", "paper_layers", "preserved_knowledge"]

# Eq. 5 adds the identity, as AlphaEdit does for Qwen2.5.
RIDGE = 1.0
_LAYERS = 5
_HOST = torch.device("cpu")
_SMALLEST_BATCH_BYTES = 2**28


def paper_layers(layer_count: int) -> range:
    """Five layers from an eighth of the way up, as AlphaEdit's 4 to 8 of 32 are.

    They stay in the lower half, since attention has yet to carry the edit from the subject to the last token.
    """
    first = layer_count // 8
    return range(first, min(first + _LAYERS, max(1, layer_count // 2)))


def estimate_paper_memory(decoder: Decoder) -> dict[torch.device, int]:
    """Bytes on each device beside the weights. The second moments outweigh all that the keys need."""
    needed: Counter[torch.device] = Counter({decoder.device: _SMALLEST_BATCH_BYTES})
    for one in decoder.projections:
        needed[one.device] += 4 * one.inputs**2
        # The original weight in case of failure, and an offloaded one stays in main memory once edited.
        copies = 1 + has_offloaded_params(one.module)
        needed[_HOST] += copies * one.inputs * one.outputs * decoder.model.dtype.itemsize
    # One moment at a time is decomposed: its eigenvectors, and twice that to work in.
    for device in {one.device for one in decoder.projections}:
        needed[device] += 12 * max(one.inputs for one in decoder.projections) ** 2
    return dict(needed)


def edit_as_published(
    decoder: Decoder,
    tokenizer: PreTrainedTokenizerBase,
    keys: Sequence[Key],
    preserved: Preserved,
    progress: bool,
) -> None:
    """Edit the weights. Each layer, from the lowest, closes an equal share of what is left to the values."""
    facts = [as_fact(tokenizer, key) for key in keys]
    sites, top = [fact.trigger for fact in facts], len(decoder.projections) - 1
    with fast_arithmetic(decoder.model):
        before = read(decoder, top, sites).states
        changes = _values(decoder, top, facts, before, progress)
        goals = read(decoder, top, sites, changes).states
    # Where a norm or a scale follows the projection, a gap between hidden states is no measure of what its
    # output lacks. Each layer then has values of its own optimised.
    direct = (goals - before - changes).norm() <= 0.1 * changes.norm()

    for layer, (projection, occupied) in enumerate(zip(decoder.projections, preserved.occupied, strict=True)):
        with fast_arithmetic(decoder.model):
            here = read(decoder, layer, sites)
            if direct:
                residuals = goals - read(decoder, top, sites).states
            else:
                residuals = _values(decoder, layer, facts, here.states, progress)
        update = closed_form(here.activations, residuals / (top + 1 - layer), occupied, RIDGE)
        projection.write(update + projection.read())


def _values(
    decoder: Decoder, layer: int, facts: Sequence[Fact], states: torch.Tensor, progress: bool
) -> torch.Tensor:
    with progress_bar("Optimising values", len(facts), progress) as advance:
        return optimise_changes(decoder, layer, facts, states.norm(dim=1), advance)
