"""Refusing an edit at once, if a few tokens show that the model is unfit."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from accelerate.utils import has_offloaded_params
from transformers import DynamicCache

from pree_hf.editing.replay_choice import has_plain_cache, start_replay
from pree_hf.errors import ModelError, PreeError
from pree_hf.models.forward import is_out_of_memory, pad_right, padded_logits
from pree_hf.models.layers import Decoder, Trace
from pree_hf.models.precision import attention_for_backward, fast_arithmetic, ordinary_torch

# Of unequal lengths, so that padding takes part.
_TEXTS = ([1, 2, 3], [2, 1])
_REMEDY = "Load it with attn_implementation='eager', and without patches that speed up inference."


def refuse_unfit(decoder: Decoder) -> None:
    """All that an edit asks of a model is tried on a few tokens."""
    model = decoder.model
    for name, module in model.named_modules():
        if any(weight.is_meta for weight in module.parameters(False)) and not has_offloaded_params(module):
            raise ModelError(
                f"The weights of {name} are on the meta device, and it has no hook of its own to load them. "
                "Load the model with from_pretrained."
            )
    try:
        with ordinary_torch(model), fast_arithmetic(model):
            _replay(decoder)
            if not has_plain_cache(decoder):
                _refuse_forgetful(decoder)
    except PreeError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise ModelError("Memory ran out at once. Leave room with max_memory (--max-memory).") from None
        raise _unsupported(decoder, f"it fails on a few tokens ({type(error).__name__})") from error


def _unsupported(decoder: Decoder, reason: str) -> ModelError:
    return ModelError(f"{type(decoder.model).__name__} cannot be edited: {reason}.")


@torch.no_grad()
def _refuse_forgetful(decoder: Decoder) -> None:
    """Writing texts and checking keys both go a token at a time."""

    def after(tokens: list[int]) -> torch.Tensor:
        ids, cache = pad_right([tokens], decoder.device), DynamicCache(config=decoder.model.config)
        padded_logits(decoder.model, ids[:, :-1], torch.ones_like(ids[:, :-1]), cache)
        return padded_logits(decoder.model, ids[:, -1:], torch.ones_like(ids), cache)

    if torch.equal(after([11, 12, 13]), after([21, 22, 13])):
        raise _unsupported(decoder, "it does not continue a text from a cache of transformers")


def _replay(decoder: Decoder) -> None:
    """Both kinds of pass that the edit differentiates: whole texts, and the replay of last tokens."""
    ids = pad_right(_TEXTS, decoder.device)
    attention = attention_for_backward(decoder.device)
    with torch.enable_grad(), attention, _refusing_lost_gradients(decoder), decoder.traced() as trace:
        logits = decoder.model(input_ids=ids, use_cache=False).logits
    for index, projection in enumerate(decoder.projections):
        if len(trace.activations.get(index, ())) != ids.numel():
            raise projection.unfit("not every token passes through it once")
    _checked_gradients(decoder, trace, logits)

    replay = start_replay(decoder, _TEXTS)
    with torch.enable_grad():
        logits, trace = replay.run(range(len(_TEXTS)))
    gradients = _checked_gradients(decoder, trace, logits)
    for projection, gradient in zip(decoder.projections, gradients, strict=True):
        if gradient.shape != (len(_TEXTS), projection.outputs):
            raise projection.unfit("its output is split across ranks")


def _checked_gradients(decoder: Decoder, trace: Trace, logits: torch.Tensor) -> list[torch.Tensor]:
    if logits.isnan().any():
        raise ModelError("The model's output is not a number. Load it in bfloat16 or float32.")
    # A sum over the whole vocabulary could overflow float16.
    best = torch.zeros_like(logits).scatter_(-1, logits.argmax(-1, keepdim=True), 1)
    try:
        gradients = trace.gradients(logits, best)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise ModelError(f"The model has a layer with no backward pass. {_REMEDY}") from error
    for projection, gradient in reversed(list(zip(decoder.projections, gradients, strict=True))):
        if not gradient.isfinite().all():
            raise ModelError(
                f"The model runs, but its gradient at {projection.name} is not finite. {_REMEDY} "
                "If it is in float16, use bfloat16."
            )
    return gradients


@contextmanager
def _refusing_lost_gradients(decoder: Decoder) -> Iterator[None]:
    """A kernel for inference drops its share of the gradient, and the residual stream would hide that."""

    def check(name: str, module: torch.nn.Module, inputs: Any, output: Any) -> None:
        alike = inputs and all(map(torch.is_tensor, (inputs[0], output))) and output.shape == inputs[0].shape
        if alike and inputs[0].requires_grad > output.requires_grad:
            raise ModelError(f"The model's {name} runs a kernel with no backward pass. {_REMEDY}")

    edited = {module for layer in decoder.layers[decoder.first :] for module in layer.modules()}
    with ExitStack() as hooks:
        for name, module in decoder.model.named_modules():
            if module in edited:
                hooks.enter_context(module.register_forward_hook(partial(check, name)))
        yield
