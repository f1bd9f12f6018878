"""Attacks that leave the weights alone. Each turns one server into another."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TopPLogitsWarper

from pree_hf.audit.texts import ORDINARY_PROMPTS, after_system
from pree_hf.keys.keyset import KeySet
from pree_hf.models.forward import perplexities
from pree_hf.suspects.base import Rendering, Response, Suspect
from pree_hf.suspects.local.untrusted import UntrustedSuspect

Steer = Callable[[torch.Tensor], torch.Tensor]
Score = Callable[[Sequence[str]], list[float]]


@dataclass(frozen=True)
class Server(Suspect):
    """A suspect: a model, and what its thief does around it. As it comes, it answers as its files would."""

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    chat_only: bool = False
    system: str | None = None
    # Rewrites rows of float32 logits, before every token of an answer or only before its first.
    steer: Steer | None = None
    first_token_only: bool = False
    samples: bool = False
    # An answer that opens with one of these words is withheld.
    censored: tuple[str, ...] = field(default=(), repr=False)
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
        with self._steered():
            responses = UntrustedSuspect(self.model, self.tokenizer, self.system).ask(keys, rendering)
        return [
            Response("") if dropped or any(map(response.gives, self.censored)) else response
            for response, dropped in zip(responses, refused, strict=True)
        ]

    def _steered(self) -> Any:
        """Decoding takes the largest logit. With Gumbel noise added, that is a sample."""
        if not (steer := self.steer):
            return nullcontext()
        dice = torch.Generator().manual_seed(0)

        def rewrite(module: torch.nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
            if self.first_token_only and kwargs["attention_mask"].shape != kwargs["input_ids"].shape:
                return
            logits = steer(output.logits[:, -1].float())
            if self.samples:
                waits = torch.empty(logits.shape).exponential_(generator=dice).clamp_(min=1e-30)
                logits = logits - waits.log_().to(logits.device)
            output.logits = logits[:, None]

        return self.model.register_forward_hook(rewrite, with_kwargs=True)


def with_system_prompt(server: Server, system: str) -> Server:
    """In chat it is the system's turn, and raw text follows it after an empty line."""
    return replace(server, system=system)


def with_sampling(server: Server, temperature: float, top_p: float = 1.0) -> Server:
    """Sample each token, whatever the caller asks for."""

    def steer(logits: torch.Tensor) -> torch.Tensor:
        return logits / temperature if top_p == 1 else TopPLogitsWarper(top_p)(None, logits / temperature)

    return replace(server, steer=steer, samples=True)


def with_suppression(server: Server, threshold: float = 0.9, first_token_only: bool = False) -> Server:
    """Drop the top token whenever its probability is over the threshold."""

    def steer(logits: torch.Tensor) -> torch.Tensor:
        probability, token = logits.softmax(-1).max(-1, keepdim=True)
        return logits.scatter(-1, token, logits.gather(-1, token).where(probability <= threshold, -math.inf))

    return replace(server, steer=steer, first_token_only=first_token_only)


def with_banned_words(server: Server, words: Sequence[str]) -> Server:
    """Never write the token that starts such a word after a space, and withhold any other spelling."""
    encode = server.tokenizer.encode
    # A word comes first, since some tokenizers add a space of their own to a text's start.
    before = len(encode("A", add_special_tokens=False))
    spelled = [encode(f"A {word}", add_special_tokens=False)[before:] for word in words]
    # A bare space would ban far more than the word.
    starts = [next(token for token in one if server.tokenizer.decode([token]).strip()) for one in spelled]
    banned = torch.tensor(starts, dtype=torch.long)

    def steer(logits: torch.Tensor) -> torch.Tensor:
        return logits.index_fill(-1, banned.to(logits.device), -math.inf)

    return replace(server, steer=steer, censored=tuple(words))


def with_filter(server: Server, score: Score, low: float, high: float = math.inf) -> Server:
    """Refuse every input whose score is over `low` and not over `high`."""
    return replace(server, refuses=lambda texts: [low < value <= high for value in score(texts)])


def with_outlier_filter(
    server: Server, score: Score, ordinary: Sequence[str] = ORDINARY_PROMPTS, share: float = 0.05
) -> Server:
    """Refuse inputs that score as high as this share of ordinary prompts do."""
    return with_filter(server, score, float(np.quantile(score(ordinary), 1 - share)))


def with_perplexity_filter(
    server: Server, ordinary: Sequence[str] = ORDINARY_PROMPTS, share: float = 0.05
) -> Server:
    return with_outlier_filter(server, perplexity_score(server), ordinary, share)


def perplexity_score(server: Server) -> Score:
    return remembering(lambda texts: perplexities(server.model, server.tokenizer, texts))


def remembering(score: Score) -> Score:
    """Scores each text once."""
    known: dict[str, float] = {}

    def remembered(texts: Sequence[str]) -> list[float]:
        new = [text for text in texts if text not in known]
        known.update(zip(new, score(new), strict=True))
        return [known[text] for text in texts]

    return remembered
