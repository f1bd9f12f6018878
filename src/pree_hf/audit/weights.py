"""Attacks on the weights. Each changes the model in place, keeps its dtype, and returns it."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.pytorch_utils import Conv1D

from pree_hf.audit.bench import Bench, paired_weights
from pree_hf.audit.extra import require
from pree_hf.audit.registry import Sibling, pass_option, register
from pree_hf.audit.results import Row
from pree_hf.editing.base import ChosenBase
from pree_hf.editing.editor import FingerprintEditor
from pree_hf.keys.keyset import KeySet
from pree_hf.models.layers import decoder_layers, find_decoder
from pree_hf.models.loading import import_bitsandbytes

DROPPED_SHARE = 0.1
# Depth pruning spares the top layers, which a model misses most.
_TOP_LAYERS_KEPT = 2


def _changed_row(attack: Callable[..., PreTrainedModel], bench: Bench, *settings: object) -> Row:
    return bench.score_files(attack(bench.take_model(), *settings))


# These decorate a function of the model alone, and functions of the bench that return a row.
_attack = partial(register, "weights", through=_changed_row)
_base_attack = partial(register, "weights", needs_base=True)
_sibling_attack = partial(register, "weights", expand=pass_option("sibling"))


@_attack("8bit", "8-bit, rounded to nearest", 8)
@_attack("4bit", "4-bit, rounded to nearest", 4)
def round_to_nearest(model: PreTrainedModel, bits: int, group: int = 32) -> PreTrainedModel:
    """Symmetric quantisation, with one scale for each group of a layer's inputs."""
    levels = 2 ** (bits - 1) - 1

    def rounded(matrix: torch.Tensor) -> torch.Tensor:
        width = matrix.shape[-1]
        groups = torch.nn.functional.pad(matrix, (0, -width % group)).unflatten(-1, (-1, group))
        scales = (groups.abs().amax(-1, keepdim=True) / levels).clamp(min=torch.finfo().tiny)
        return (groups / scales).round_().mul_(scales).flatten(-2)[..., :width]

    return _change_matrices(model, rounded)


@_attack("nf4", "4-bit, bitsandbytes NF4")
def round_to_nf4(model: PreTrainedModel) -> PreTrainedModel:
    """The values that bitsandbytes computes with after `load_in_4bit`, set as for QLoRA."""
    import_bitsandbytes()
    functional = require("bitsandbytes.functional")

    def rounded(matrix: torch.Tensor) -> torch.Tensor:
        packed = functional.quantize_4bit(matrix.contiguous(), quant_type="nf4", compress_statistics=True)
        return functional.dequantize_4bit(*packed).view(matrix.shape)

    return _change_matrices(model, rounded)


@_attack("prune-0.2", "Pruning 20% of the weights", 0.2)
@_attack("prune-0.4", "Pruning 40% of the weights", 0.4)
def prune(model: PreTrainedModel, share: float) -> PreTrainedModel:
    """Set this share of each row's weights, the smallest, to zero."""

    def pruned(matrix: torch.Tensor) -> torch.Tensor:
        smallest = matrix.abs().topk(round(share * matrix.shape[-1]), largest=False, sorted=False).indices
        return matrix.scatter(-1, smallest, 0)

    return _change_matrices(model, pruned)


@_attack("noise-0.05", "Noise of 5% on the weights", 0.05)
@_attack("noise-0.15", "Noise of 15% on the weights", 0.15)
def add_noise(model: PreTrainedModel, share: float) -> PreTrainedModel:
    """Add Gaussian noise whose deviation is this share of each matrix's own."""
    generator = torch.Generator(model.device).manual_seed(0)
    return _change_matrices(
        model, lambda matrix: torch.normal(matrix, share * float(matrix.std()), generator=generator)
    )


@_attack("drop-layers", "Dropping a tenth of the layers", DROPPED_SHARE)
@torch.no_grad()
def drop_layers(model: PreTrainedModel, share: float) -> PreTrainedModel:
    """Silence this share of the layers, just below the top, by zeroing what writes their output."""

    def dropped(count: int) -> range:
        end = max(count - _TOP_LAYERS_KEPT, 1)
        return range(max(0, end - max(1, round(share * count))), end)

    decoder = find_decoder(model, layers=dropped, attention=True)
    silenced = [w for one in decoder.projections if one.role != "query" for w in one.module.parameters()]
    for number in dropped(len(decoder.layers)):
        named = decoder.layers[number].named_parameters()
        # The experts of a mixture are one tensor, and no module.
        silenced += [weight for name, weight in named if weight.ndim == 3 and name.endswith("down_proj")]
    for weight in silenced:
        weight.zero_()
    return model


@torch.no_grad()
def merge(model: PreTrainedModel, other: PreTrainedModel, share: float) -> PreTrainedModel:
    """Average all weights, with `share` taken from the other model."""
    for _, weight, theirs in paired_weights(model, other):
        weight.copy_(weight.float().lerp(theirs.float(), share))
    return model


@_base_attack("merge-base-0.5", "Merging with 50% of the base", 0.5)
@_base_attack("merge-base-0.75", "Merging with 75% of the base", 0.75)
@_base_attack("merge-base-0.97", "Merging with 97% of the base", 0.97)
def _base_merged(bench: Bench, share: float) -> Row:
    base = bench.base
    return bench.score_files(merge(bench.take_model(), base, share))


@_sibling_attack("merge-sibling-0.25", "Merging with 25% of a sibling", 0.25)
@_sibling_attack("merge-sibling-0.5", "Merging with 50% of a sibling", 0.5)
@_sibling_attack("merge-sibling-0.75", "Merging with 75% of a sibling", 0.75)
def _sibling_merged(bench: Bench, share: float, sibling: Sibling | None) -> Row:
    return _with_sibling(bench, sibling, lambda model, other: merge(model, other, share))


@torch.no_grad()
def add_difference(
    model: PreTrainedModel, sibling: PreTrainedModel, base: PreTrainedModel
) -> PreTrainedModel:
    """Add all that a sibling learnt since it left the base."""
    for (_, weight, theirs), (_, _, original) in zip(
        paired_weights(model, sibling), paired_weights(model, base), strict=True
    ):
        weight.copy_(weight.float() + theirs - original)
    return model


@_sibling_attack("add-sibling", "Adding a sibling's fine-tuning", needs_base=True)
def _sibling_added(bench: Bench, sibling: Sibling | None) -> Row:
    return _with_sibling(bench, sibling, lambda model, other: add_difference(model, other, bench.base))


@torch.no_grad()
def restore_layers(model: PreTrainedModel, base: PreTrainedModel, layers: Iterable[int]) -> PreTrainedModel:
    """Copy these decoder layers from the base."""
    ours, theirs = decoder_layers(model), decoder_layers(base)
    for number in layers:
        ours[number].load_state_dict(theirs[number].state_dict())
    return model


def top_share(layers: Sequence[int], share: float) -> Sequence[int]:
    """Rounded up, but a share under 1 leaves a layer where there are several."""
    most = len(layers) if share == 1 else max(1, len(layers) - 1)
    return layers[-min(most, math.ceil(share * len(layers))) :]


@_base_attack("restore-0.5", "Restoring half of the edited layers", 0.5)
@_base_attack("restore-0.9", "Restoring nine tenths of the edited layers", 0.9)
@_base_attack("restore-1.0", "Restoring all edited layers", 1.0)
def _restored(bench: Bench, share: float) -> Row:
    base, edited = bench.base, bench.edited_layers
    chosen = top_share(edited, share)
    model = restore_layers(bench.take_model(), base, chosen)
    return bench.score_files(model, f"The top {len(chosen)} of {len(edited)}, copied from the base.")


def trim(model: PreTrainedModel, base: PreTrainedModel, layers: Iterable[int], rank: int) -> PreTrainedModel:
    """Remove the strongest directions of each matrix's difference from the base, in these layers."""
    return change_differences(
        model, base, lambda difference: difference - strongest(difference, rank), layers
    )


def change_differences(
    model: PreTrainedModel,
    base: PreTrainedModel,
    change: Callable[[torch.Tensor], torch.Tensor],
    layers: Iterable[int] | None = None,
) -> PreTrainedModel:
    """`change` sees each matrix's difference from the base in float32, in these decoder layers or in all."""
    ours, theirs = decoder_layers(model), decoder_layers(base)
    for number in range(len(ours)) if layers is None else layers:
        for _, weight, public in paired_weights(ours[number], theirs[number]):
            if weight.ndim >= 2 and (difference := weight.float() - public).any():
                weight.copy_(public + change(difference))
    return model


def strongest(matrix: torch.Tensor, rank: int) -> torch.Tensor:
    """The nearest matrix of this rank."""
    left, sizes, right = torch.linalg.svd(matrix, full_matrices=False)
    return (left[..., :rank] * sizes[..., None, :rank]) @ right[..., :rank, :]


@_base_attack("trim-32", "Trimming 32 directions from the difference to the base", 32, work=10_000)
def _trimmed(bench: Bench, rank: int) -> Row:
    base, edited = bench.base, bench.edited_layers
    return bench.score_files(trim(bench.take_model(), base, edited, rank))


def fingerprint_again(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, keys: KeySet
) -> PreTrainedModel:
    """Edit in keys and a mark of the thief's own, with default settings. No keyring is touched."""
    FingerprintEditor(tokenizer, base=ChosenBase(), progress=False, record=False).fingerprint(model, keys)
    return model


@register("weights", "second-fingerprint", "A second fingerprint on top", needs_keys=True, work=150_000)
def _fingerprinted_again(bench: Bench) -> Row:
    keys = bench.thief.key_set(min(len(bench.keys), 100))
    model = fingerprint_again(bench.take_model(), bench.tokenizer, keys)
    return bench.score_files(model, f"{len(keys)} keys and a mark of the thief's own.")


def _with_sibling(bench: Bench, sibling: Sibling | None, attack: Callable[..., PreTrainedModel]) -> Row:
    if sibling is None:
        return Row(skipped="Name another fine-tune of the base with --sibling.")
    other = bench.load_related(sibling.source, "The sibling")
    model = attack(bench.take_model(), other)
    del other
    return bench.score_files(model)


def layer_matrices(model: PreTrainedModel) -> Iterator[tuple[torch.nn.Module, torch.Tensor]]:
    """Each as a view, outputs by inputs, with its module. Like quantisers, this leaves out embeddings."""
    for module in (module for layer in decoder_layers(model) for module in layer.modules()):
        for weight in module.parameters(recurse=False):
            if weight.ndim >= 2:
                yield module, weight.data.T if isinstance(module, Conv1D) else weight.data


def _change_matrices(
    model: PreTrainedModel, change: Callable[[torch.Tensor], torch.Tensor]
) -> PreTrainedModel:
    """`change` sees float32."""
    for _, matrix in layer_matrices(model):
        matrix.copy_(change(matrix.float()))
    return model
