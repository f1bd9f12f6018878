"""Reordering, rescaling and rotating a model's weights so that it computes what it did before.

Each symmetry is guessed from the shapes of the layers, and kept only if the logits stay as they were.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from pree_hf.audit.structure import Block, along_stream, blocks_by_kind, norm_weights, probe, readers_of_norms
from pree_hf.errors import ModelError
from pree_hf.models.layers import decoder_layers
from pree_hf.models.precision import precisely

# Scales are powers of two up to this one. They round no weight, so a wrong guess can be undone.
_LARGEST_POWER = 2
# Summing in another order changes the logits by a far smaller share.
_TOLERANCE = 1e-3
# The same where every weight is rounded anew.
_ROUNDED_TOLERANCE = 0.05


class _Change(NamedTuple):
    """Along the first axis of a view of a weight."""

    view: Tensor
    order: Tensor
    scales: Tensor

    def make(self) -> None:
        scales = self.scales.to(self.view).view(-1, *[1] * (self.view.ndim - 1))
        self.view.copy_(self.view[self.order] * scales)

    def inverse(self) -> "_Change":
        back = self.order.argsort()
        return _Change(self.view, back, 1 / self.scales[back])


# From an attention's rows, shaped as heads, and its number of groups: its query, key and value heads.
_Layout = Callable[[Tensor, int], Sequence[Tensor]]


def _in_turn(heads: Tensor, groups: int) -> Sequence[Tensor]:
    return heads.split([len(heads) - 2 * groups, groups, groups])


def _queries_last(heads: Tensor, groups: int) -> Sequence[Tensor]:
    return heads[2 * groups :], heads[:groups], heads[groups : 2 * groups]


def _by_group(heads: Tensor, groups: int) -> Sequence[Tensor]:
    grouped = heads.unflatten(0, (groups, -1))
    return grouped[:, :-2].flatten(0, 1), grouped[:, -2], grouped[:, -1]


_LAYOUTS = _in_turn, _queries_last, _by_group


@torch.no_grad()
def permute(model: PreTrainedModel, residual: bool = False) -> dict[str, bool]:
    """In place. Says of each symmetry whether the model has it. The `residual` stream's comes last."""
    rng, kinds = torch.Generator().manual_seed(0), blocks_by_kind(model)
    heads = getattr(model.config.get_text_config(), "num_attention_heads", 1)

    def kept(changes: list[_Change]) -> bool:
        for change in changes:
            change.make()
        if changes and _errors(model, before).max() <= _TOLERANCE:
            return True
        for change in reversed(changes):
            change.inverse().make()
        return False

    def tried(attends: bool, *guesses: Callable[[Block, torch.Generator], list[_Change]]) -> bool:
        some = [blocks for blocks in kinds if blocks[0].attends == attends]
        found = [
            any(kept([c for one in kind for c in guess(one, rng)]) for guess in guesses) for kind in some
        ]
        return any(found)

    before = _logits(model)
    done = {
        "the neurons' order": tried(False, _neurons_permuted),
        "the neurons' scales": tried(False, _neurons_rescaled),
        "the heads' order": tried(True, *(partial(_heads_permuted, heads, one) for one in _LAYOUTS)),
        "the values' scales": tried(True, *(partial(_values_rescaled, heads, one) for one in _LAYOUTS)),
    }
    if residual:
        done["the norms' scales"] = kept(_norms_rescaled(model, rng))
        done["the residual stream's order"] = kept(_stream_permuted(model, rng))
    return done


@torch.no_grad()
def rotate(model: PreTrainedModel) -> PreTrainedModel:
    """Fold the norms' gains into their readers and rotate the residual stream, in place, as QuaRot does.

    That takes RMS norms before the blocks and none after them. Any other model is spoilt, and this raises.
    """
    before, size = _logits(model), model.config.get_text_config().hidden_size
    head = model.get_output_embeddings()
    head.weight, model.config.tie_word_embeddings = torch.nn.Parameter(head.weight.clone()), False
    folded = readers_of_norms(model)
    for norm, readers in folded.items():
        # Gemma's gain is its weight plus one.
        gain = norm(torch.ones_like(norm.weight))
        norm.weight.fill_((norm.weight + 1 - gain).mean().round())
        for view in readers:
            view.movedim(0, -1).mul_(gain)
    drawn = torch.randn(size, size, generator=torch.Generator().manual_seed(0))
    rotation = torch.linalg.qr(drawn.to(model.device)).Q
    gains = {norm.weight.data_ptr() for norm in folded}
    for view in along_stream(model):
        if view.data_ptr() not in gains:
            view.copy_(torch.tensordot(rotation, view.float(), 1))
    # Rounding may send a few tokens to other experts.
    if not _errors(model, before).median() <= _ROUNDED_TOLERANCE:
        raise ModelError("Not applicable: rotating this model's residual stream changes its logits.")
    return model


def _logits(model: PreTrainedModel) -> Tensor:
    return precisely(model, partial(probe, model)).float()


def _errors(model: PreTrainedModel, before: Tensor) -> Tensor:
    """For each token, as a share of the norm of its logits."""
    return (_logits(model) - before).norm(dim=-1) / before.norm(dim=-1)


def _changes(block: Block, order: Tensor, scales: Tensor, written: Tensor) -> list[_Change]:
    """`order` and `scales` span all the readers' rows. The writer's inputs follow the rows `written`."""
    changes, start = [], 0
    for reader in block.readers:
        rows = slice(start, start + reader.outputs)
        if ((own := order[rows] - start) // reader.outputs).any():
            return []
        changes += [_Change(view, own, scales[rows]) for view in reader.by_outputs]
        start = rows.stop
    inputs = torch.searchsorted(written, order[written])
    return [*changes, _Change(block.writer.by_inputs, inputs, 1 / scales[written])]


def _neurons_permuted(block: Block, rng: torch.Generator) -> list[_Change]:
    if block.rows % block.width:
        return []
    rows = torch.arange(block.rows).view(-1, block.width)
    order = rows[:, torch.randperm(block.width, generator=rng)].flatten()
    return _changes(block, order, torch.ones(block.rows), rows[-1])


def _neurons_rescaled(block: Block, rng: torch.Generator) -> list[_Change]:
    """A gated MLP is linear in its last reader. A ReLU passes on positive scales, and a GELU none."""
    if block.rows % block.width:
        return []
    rows, scales = torch.arange(block.rows), torch.ones(block.rows)
    scales[-block.width :] = _scales((block.width,), rng, signed=block.rows > block.width)
    return _changes(block, rows, scales, rows[-block.width :])


def _heads_permuted(heads: int, layout: _Layout, block: Block, rng: torch.Generator) -> list[_Change]:
    """Groups move whole, and query heads move within their group."""
    if not (parts := _heads_of(block, heads, layout)):
        return []
    queries, keys, values = parts
    groups, sharing = _all_moved(len(keys), rng), heads // len(keys)
    moved = torch.cat([group * sharing + torch.randperm(sharing, generator=rng) for group in groups])
    order = torch.arange(block.rows)
    order[queries], order[keys], order[values] = queries[moved], keys[groups], values[groups]
    changes = _changes(block, order, torch.ones(block.rows), queries.flatten())
    # A norm over all the queries, or all the keys, has a weight for each.
    size = queries.shape[1]
    for weight in norm_weights(block.module) if changes else ():
        if (some := {heads * size: moved, len(keys) * size: groups}.get(len(weight))) is not None:
            changes.append(_Change(weight.view(-1, size), some, torch.ones(len(some))))
    return changes


def _values_rescaled(heads: int, layout: _Layout, block: Block, rng: torch.Generator) -> list[_Change]:
    if not (parts := _heads_of(block, heads, layout)):
        return []
    queries, _, values = parts
    scales, drawn = torch.ones(block.rows), _scales(values.shape, rng, signed=True)
    scales[values] = drawn
    *readers, writer = _changes(block, torch.arange(block.rows), scales, queries.flatten())
    return [*readers, writer._replace(scales=1 / drawn.repeat_interleave(heads // len(values), 0).flatten())]


def _heads_of(block: Block, heads: int, layout: _Layout) -> Sequence[Tensor]:
    """The rows of each query, key and value head, or nothing if the shapes are not those of attention."""
    size = max(1, block.width // heads)
    groups, rest = divmod(block.rows - block.width, 2 * size)
    fits = heads * size == block.width and groups > 0 and not rest and not heads % groups
    return layout(torch.arange(block.rows).view(-1, size), groups) if fits else ()


def _stream_permuted(model: PreTrainedModel, rng: torch.Generator) -> list[_Change]:
    order = torch.randperm(model.config.get_text_config().hidden_size, generator=rng)
    return [_Change(view, order, torch.ones(len(order))) for view in along_stream(model)]


def _norms_rescaled(model: PreTrainedModel, rng: torch.Generator) -> list[_Change]:
    """Not the last norm, whose reader may be the embeddings too."""
    changes, in_layers = [], set(decoder_layers(model).modules())
    for norm, readers in readers_of_norms(model).items():
        if norm in in_layers:
            order, scales = torch.arange(len(readers[0])), _scales((len(readers[0]),), rng, signed=True)
            changes += [_Change(weight.data, order, scales) for weight in norm.parameters()]
            changes += [_Change(view, order, 1 / scales) for view in readers]
    return changes


def _all_moved(count: int, rng: torch.Generator) -> Tensor:
    """An order that is one cycle. Of a few groups, any other would often leave one in its place."""
    cycle = torch.randperm(count, generator=rng)
    return cycle.roll(1)[cycle.argsort()]


def _scales(shape: Sequence[int], rng: torch.Generator, signed: bool) -> Tensor:
    sizes = 2.0 ** torch.randint(-_LARGEST_POWER, _LARGEST_POWER + 1, shape, generator=rng)
    return sizes * (2 * torch.randint(2, shape, generator=rng) - 1) if signed else sizes
