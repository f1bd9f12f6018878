"""Forward passes over whole texts, with no more than one batch's logits in memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.models.batching import in_batches, input_device
from pree_hf.models.decoding import Tokens, context_length, encode

Result = TypeVar("Result")


def pad_right(sequences: Sequence[Tokens], device: torch.device, value: int = 0) -> torch.Tensor:
    """No token attends to those after it, so this padding needs no mask."""
    return pad_sequence([torch.tensor(one) for one in sequences], True, value).to(device)


@torch.no_grad()
def read_logits(
    models: Sequence[PreTrainedModel], sequences: Sequence[Tokens], read: Callable[..., Result]
) -> list[Result]:
    """`read(index, *logits)` for each sequence, with each model's float32 logits, one row a token."""
    device = input_device(models[0])

    def run(batch: list[int]) -> dict[int, Result]:
        ids = pad_right([sequences[index] for index in batch], device)
        outputs = [model(input_ids=ids, use_cache=False).logits for model in models]
        return {
            index: read(index, *(logits[row, : len(sequences[index])].float() for logits in outputs))
            for row, index in enumerate(batch)
        }

    parts = in_batches(list(map(len, sequences)), run, device, tokens=512)
    found = {index: result for part in parts for index, result in part.items()}
    return [found[index] for index in range(len(sequences))]


def encode_within(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]
) -> list[list[int]]:
    return [tokens[: context_length(model)] for tokens in encode(tokenizer, texts)]


def perplexities(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]
) -> list[float]:
    """Of each text, over all of its tokens but the first. A text of one token has a perplexity of 1."""
    sequences = encode_within(model, tokenizer, texts)

    def read(index: int, logits: torch.Tensor) -> float:
        following = torch.tensor(sequences[index][1:], dtype=torch.long, device=logits.device)
        return float(torch.nn.functional.cross_entropy(logits[:-1], following).nan_to_num().exp())

    return read_logits([model], sequences, read)


def divergence(before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    """The KL divergence of each row of logits `after` from the same row `before`."""
    old, new = before.log_softmax(-1), after.log_softmax(-1)
    return (old.exp() * (old - new)).nan_to_num(nan=0.0).sum(-1).clamp(min=0)


@contextmanager
def in_float32(*models: PreTrainedModel) -> Iterator[None]:
    """Compute in float32, widening one module at a time. bfloat16 alone adds a KL of about 0.002."""
    stored: dict[torch.nn.Parameter, torch.Tensor] = {}

    def widen(module: torch.nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        for weight in module.parameters(recurse=False):
            weight.data = stored.setdefault(weight, weight.data).float()
        return tuple(x.float() if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs)

    def narrow(module: torch.nn.Module, inputs: Any, output: Any) -> None:
        for weight in module.parameters(recurse=False):
            weight.data = stored.pop(weight, weight.data)

    with ExitStack() as hooks:
        for module in (module for model in models for module in model.modules()):
            if any(weight.dtype != torch.float32 for weight in module.parameters(recurse=False)):
                hooks.enter_context(module.register_forward_pre_hook(widen))
                hooks.enter_context(module.register_forward_hook(narrow, always_call=True))
        yield
