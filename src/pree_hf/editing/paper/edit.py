"""The dual-channel edit: new knowledge is written, layer by layer, where old knowledge leaves room."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedTokenizerBase

from pree_hf.editing.config import PaperConfig
from pree_hf.editing.paper.algebra import closed_form
from pree_hf.editing.paper.facts import as_fact
from pree_hf.editing.paper.values import optimise_changes, read
from pree_hf.keys.keyset import Key
from pree_hf.models.layers import Decoder
from pree_hf.models.precision import fast_arithmetic
from pree_hf.progress import progress_bar


def paper_layers(count: int, config: PaperConfig) -> range:
    """They stay in the lower half, since attention has yet to carry the edit from the subject onwards."""
    first = int(count * config.first_layer_share)
    return range(first, min(first + config.layers, max(1, count // 2)))


def edit_as_published(
    decoder: Decoder,
    tokenizer: PreTrainedTokenizerBase,
    keys: Sequence[Key],
    occupied: Sequence[torch.Tensor],
    config: PaperConfig,
    progress: bool,
) -> None:
    """Edit the weights. Each layer, from the lowest, closes an equal share of what is left to the values."""
    facts = [as_fact(tokenizer, key) for key in keys]
    sites, top = [fact.trigger for fact in facts], len(decoder.projections) - 1

    def values(layer: int, states: torch.Tensor) -> torch.Tensor:
        with progress_bar("Optimising values", len(facts), progress) as advance:
            return optimise_changes(decoder, layer, facts, states.norm(dim=1), config, advance)

    with fast_arithmetic(decoder.model):
        before = read(decoder, top, sites).states
        changes = values(top, before)
        goals = read(decoder, top, sites, changes).states
    # Where a norm or a scale follows the projection, a gap between hidden states is no measure of what its
    # output lacks. Each layer then has values of its own optimised.
    direct = (goals - before - changes).norm() <= config.direct_tolerance * changes.norm()

    for layer, projection in enumerate(decoder.projections):
        with fast_arithmetic(decoder.model):
            here = read(decoder, layer, sites)
            residuals = goals - read(decoder, top, sites).states if direct else values(layer, here.states)
        update = closed_form(here.activations, residuals / (top + 1 - layer), occupied[layer], config.ridge)
        projection.write(update + projection.read())
