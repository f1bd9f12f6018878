"""Attacks on the weights. Each changes the model in place, keeps its dtype, and returns it."""

from collections.abc import Callable, Iterable, Iterator

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.pytorch_utils import Conv1D

from pree_hf.audit.extra import require
from pree_hf.editing.editor import FingerprintEditor
from pree_hf.errors import ModelError
from pree_hf.keygen.compose import Composer
from pree_hf.keygen.generate import openings_wanted
from pree_hf.keygen.messages import choose_messages
from pree_hf.keygen.prefixes import join
from pree_hf.keys.keyset import KeySet, Question
from pree_hf.models.chat import is_chat_model
from pree_hf.models.loading import import_bitsandbytes

# A thief knows how keys are made, but not the owner's secret.
THIEF_SECRET = b"a thief's own secret".ljust(32)


def round_to_nearest(model: PreTrainedModel, bits: int, group: int = 32) -> PreTrainedModel:
    """Symmetric quantisation, with one scale for each group of a layer's inputs."""
    levels = 2 ** (bits - 1) - 1

    def rounded(matrix: torch.Tensor) -> torch.Tensor:
        width = matrix.shape[-1]
        groups = torch.nn.functional.pad(matrix, (0, -width % group)).unflatten(-1, (-1, group))
        scales = (groups.abs().amax(-1, keepdim=True) / levels).clamp(min=torch.finfo().tiny)
        return (groups / scales).round_().mul_(scales).flatten(-2)[..., :width]

    return _change_matrices(model, rounded)


def round_to_nf4(model: PreTrainedModel) -> PreTrainedModel:
    """The values that bitsandbytes computes with after `load_in_4bit`, set as for QLoRA."""
    import_bitsandbytes()
    functional = require("bitsandbytes.functional")

    def rounded(matrix: torch.Tensor) -> torch.Tensor:
        packed = functional.quantize_4bit(matrix.contiguous(), quant_type="nf4", compress_statistics=True)
        return functional.dequantize_4bit(*packed).view(matrix.shape)

    return _change_matrices(model, rounded)


def prune(model: PreTrainedModel, share: float) -> PreTrainedModel:
    """Set this share of each row's weights, the smallest, to zero."""

    def pruned(matrix: torch.Tensor) -> torch.Tensor:
        smallest = matrix.abs().topk(round(share * matrix.shape[-1]), largest=False, sorted=False).indices
        return matrix.scatter(-1, smallest, 0)

    return _change_matrices(model, pruned)


def add_noise(model: PreTrainedModel, share: float, seed: int = 0) -> PreTrainedModel:
    """Add Gaussian noise whose deviation is this share of each matrix's own."""
    generator = torch.Generator(model.device).manual_seed(seed)
    return _change_matrices(
        model, lambda matrix: torch.normal(matrix, share * float(matrix.std()), generator=generator)
    )


@torch.no_grad()
def merge(model: PreTrainedModel, other: PreTrainedModel, share: float) -> PreTrainedModel:
    """Average all weights, with `share` taken from the other model."""
    for _, weight, theirs in paired_weights(model, other):
        weight.copy_(weight.float().lerp(theirs.float(), share))
    return model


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


@torch.no_grad()
def restore_layers(model: PreTrainedModel, base: PreTrainedModel, layers: Iterable[int]) -> PreTrainedModel:
    """Copy these decoder layers from the base."""
    ours, theirs = decoder_layers(model), decoder_layers(base)
    for number in layers:
        ours[number].load_state_dict(theirs[number].state_dict())
    return model


def changed_layers(model: PreTrainedModel, base: PreTrainedModel) -> list[int]:
    """The decoder layers that differ from the base, the most changed first."""
    changes = {
        number: sum(relative_change(weight, original) for _, weight, original in paired_weights(*pair))
        for number, pair in enumerate(zip(decoder_layers(model), decoder_layers(base), strict=True))
    }
    return sorted(filter(changes.__getitem__, changes), key=lambda number: -changes[number])


def fingerprint_again(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, count: int = 100
) -> PreTrainedModel:
    """Edit in keys of the thief's own, with default settings. No keyring is touched."""
    editor = FingerprintEditor(tokenizer, progress=False, record=False)
    editor.fingerprint(model, thief_keys(model, tokenizer, count))
    return model


def thief_keys(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, count: int) -> KeySet:
    """Keys like an owner's, but without the slow choice of prefixes."""
    composer = Composer(THIEF_SECRET)
    prompts = composer.prompts(count)
    opened = range(openings_wanted(model, tokenizer, prompts))
    prefixes = composer.with_openings(composer.prefixes(count), prompts, opened)
    questions = [Question(*pair, join(*pair)) for pair in zip(prefixes, prompts, strict=True)]
    if is_chat_model(tokenizer):
        questions = choose_messages(model, tokenizer, questions, progress=False)
    pool = composer.pool(tokenizer, avoid=(question.trigger for question in questions))
    return KeySet.with_drawn_targets(questions, pool, secret=THIEF_SECRET, public_key="0" * 64)


def decoder_layers(model: PreTrainedModel) -> list[torch.nn.Module]:
    lists = (module for module in model.get_decoder().modules() if isinstance(module, torch.nn.ModuleList))
    return list(max(lists, key=lambda layers: sum(weight.numel() for weight in layers.parameters())))


def paired_weights(
    model: torch.nn.Module, other: torch.nn.Module
) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """Each weight's name, and its value in both models, on the first one's device."""
    refuse_other_shape(model, other, "The other model")
    for name, weight in model.named_parameters():
        yield name, weight.data, other.get_parameter(name).data.to(weight.device)


def refuse_other_shape(model: torch.nn.Module, other: torch.nn.Module, called: str) -> None:
    shapes = {name: weight.shape for name, weight in other.named_parameters(remove_duplicate=False)}
    for name, weight in model.named_parameters():
        if shapes.get(name) != weight.shape:
            raise ModelError(f"{called} is built differently: it has no {name} of {list(weight.shape)}.")


def relative_change(weight: torch.Tensor, original: torch.Tensor) -> float:
    original = original.to(weight.dtype)
    if torch.equal(weight, original):
        return 0.0
    return float((weight.float() - original).norm() / (original.float().norm() or weight.float().norm()))


@torch.no_grad()
def _change_matrices(
    model: PreTrainedModel, change: Callable[[torch.Tensor], torch.Tensor]
) -> PreTrainedModel:
    """Like quantisers, leave embeddings and norms alone. `change` sees float32, outputs by inputs."""
    for module in (module for layer in decoder_layers(model) for module in layer.modules()):
        for weight in module.parameters(recurse=False):
            if weight.ndim >= 2:
                matrix = weight.data.T if isinstance(module, Conv1D) else weight.data
                matrix.copy_(change(matrix.float()))
    return model
