"""A model as a thief serves it."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.audit.texts import after_system
from pree_hf.keys.keyset import KeySet
from pree_hf.suspects.base import Rendering, Response, Suspect
from pree_hf.suspects.local.untrusted import UntrustedSuspect

LogitsProcessor = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Server(Suspect):
    """A suspect: a model, and what its thief does around it. As it comes, it answers as its files would."""

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    chat_only: bool = False
    system: str | None = None
    # Rewrites rows of float32 logits, before every token of an answer or only before its first.
    processor: LogitsProcessor | None = None
    first_token_only: bool = False
    samples: bool = False
    # An answer that opens with one of these words is withheld.
    withheld: tuple[str, ...] = field(default=(), repr=False)
    refuses: Callable[[Sequence[str]], list[bool]] = lambda texts: [False] * len(texts)

    @property
    def renderings(self) -> tuple[Rendering, ...]:
        return ("chat",) if self.chat_only else UntrustedSuspect(self.model, self.tokenizer).served_renderings

    def ask(self, keys: KeySet, rendering: Rendering, logits: bool = False) -> list[Response]:
        """Like an API, it gives no logits."""
        refused = self.refuses([key.chat_message if rendering == "chat" else key.trigger for key in keys])
        if rendering != "chat":
            keys = keys.with_keys(
                k.model_copy(update={"trigger": after_system(self.system, k.trigger)}) for k in keys
            )
        with self._processing_logits():
            responses = UntrustedSuspect(self.model, self.tokenizer, self.system).ask(keys, rendering)
        return [
            Response("") if dropped or any(map(response.gives, self.withheld)) else response
            for response, dropped in zip(responses, refused, strict=True)
        ]

    def _processing_logits(self) -> Any:
        """Decoding takes the largest logit. With Gumbel noise added, that is a sample."""
        if not (processor := self.processor):
            return nullcontext()
        rng = torch.Generator().manual_seed(0)

        def rewrite(module: torch.nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
            if self.first_token_only and kwargs["attention_mask"].shape != kwargs["input_ids"].shape:
                return
            logits = processor(output.logits[:, -1].float())
            if self.samples:
                waits = torch.empty(logits.shape).exponential_(generator=rng).clamp_(min=1e-30)
                logits = logits - waits.log_().to(logits.device)
            output.logits = logits[:, None]

        return self.model.register_forward_hook(rewrite, with_kwargs=True)
