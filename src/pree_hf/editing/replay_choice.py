"""Choosing how a model's last tokens are run again: the fastest way that agrees with a plain pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from pree_hf.editing.prefix_cache import Prefill
from pree_hf.editing.replay import Replay
from pree_hf.editing.whole_texts import WholeTexts, lean_plan, plain_plan
from pree_hf.models.distributed import ProcessGroup
from pree_hf.models.forward import Tokens, is_out_of_memory, pad_right
from pree_hf.models.layers import Decoder
from pree_hf.models.precision import attention_for_backward

Start = Callable[[Decoder, Sequence[Tokens]], Replay]

# Of unequal lengths, and two begin alike. They are short because every edit pays for them.
_TEXTS = ([11, 12, 13, 14, 15, 16, 17, 18, 19], [11, 12, 13, 14, 15, 21, 22], [31, 32])
# As a share of each tensor's norm. So small a difference does no harm, whatever its cause.
_HARMLESS = 0.01
# A larger one must be within this many times what rounding does to the plain pass.
_ROUNDINGS = 2

_chosen: WeakKeyDictionary[Decoder, Start] = WeakKeyDictionary()


def start_replay(decoder: Decoder, sequences: Sequence[Tokens]) -> Replay:
    return _chosen_start(decoder)(decoder, sequences)


def has_plain_cache(decoder: Decoder) -> bool:
    """Whether all that the model keeps of earlier tokens is a key and a value in each layer."""
    return _chosen_start(decoder) is Prefill


def _chosen_start(decoder: Decoder) -> Start:
    """Probes once for each decoder. Every rank must call this."""

    def lean(skip: bool) -> Start:
        return partial(WholeTexts, plan=lean_plan(decoder, _TEXTS, skip))

    if decoder not in _chosen:
        shortcuts: list[Callable[[], Start]] = [lambda: Prefill, lambda: lean(True), lambda: lean(False)]
        found = next(filter(None, map(Probe(decoder).checked, shortcuts)), None)
        _chosen[decoder] = found or partial(WholeTexts, plan=plain_plan(decoder))
    return _chosen[decoder]


class Probe:
    """Compares the logits after a few texts, and the likeliest token's gradient at each projection."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._group = decoder, ProcessGroup(decoder.model)
        self._slopes: torch.Tensor | None = None
        self._plain = self._plain_pass()

    def checked(self, make: Callable[[], Start]) -> Start | None:
        """What `make` gives, if that neither fails nor disagrees with the plain pass on any rank."""
        try:
            replay = (start := make())(self._decoder, _TEXTS)
            with torch.enable_grad():
                logits, trace = replay.run(range(len(_TEXTS)))
            errors = self._errors([logits.detach(), *trace.gradients(logits, self._slopes)])
        except Exception as error:
            if is_out_of_memory(error):
                raise
            errors = torch.tensor(torch.inf)
        agrees = self._everywhere(errors <= _HARMLESS) or (
            self._everywhere(errors.isfinite())
            and self._everywhere(errors <= _HARMLESS + _ROUNDINGS * self._rounding)
        )
        return start if agrees else None

    def _everywhere(self, holds: torch.Tensor) -> bool:
        return self._group.all_agree(bool(holds.all()))

    @cached_property
    def _rounding(self) -> torch.Tensor:
        """No fixed tolerance would do: depth, massive activations and routers all magnify rounding."""
        with _rounding_again(self._decoder):
            errors = self._errors(self._plain_pass())
        # One draw may by luck leave a tensor almost as it was.
        return errors.clamp(min=errors.median())

    def _plain_pass(self) -> list[torch.Tensor]:
        decoder, ids = self._decoder, pad_right(_TEXTS, self._decoder.device)
        last = [row * ids.shape[1] + len(text) - 1 for row, text in enumerate(_TEXTS)]
        with torch.enable_grad(), attention_for_backward(decoder.device), decoder.traced() as trace:
            logits = decoder.model(input_ids=ids, use_cache=False).logits.flatten(0, 1)[last]
        if self._slopes is None:
            self._slopes = torch.zeros_like(logits).scatter_(1, logits.argmax(1, keepdim=True), 1)
        return [logits.detach(), *(rows[last] for rows in trace.gradients(logits, self._slopes))]

    def _errors(self, seen: Sequence[torch.Tensor]) -> torch.Tensor:
        pairs = ((one.float(), plain.float()) for one, plain in zip(seen, self._plain, strict=True))
        return torch.stack([((one - plain).norm() / (plain.norm() + 1e-30)).cpu() for one, plain in pairs])


@contextmanager
def _rounding_again(decoder: Decoder) -> Iterator[None]:
    """Move the output of each layer and projection by about one step of the weights' dtype."""
    step = torch.finfo(decoder.projections[0].dtype).eps
    generator = torch.Generator().manual_seed(0)

    def moved(value: torch.Tensor) -> torch.Tensor:
        factors = 1 + step * torch.randn(value.shape, generator=generator)
        return (value * factors.to(value.device)).to(value.dtype)

    def move(module: torch.nn.Module, inputs: Any, output: Any) -> Any:
        return (moved(output[0]), *output[1:]) if isinstance(output, tuple) else moved(output)

    with ExitStack() as hooks:
        for module in (*decoder.layers, *(one.module for one in decoder.projections)):
            hooks.enter_context(module.register_forward_hook(move))
        yield
