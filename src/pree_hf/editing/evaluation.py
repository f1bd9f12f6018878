"""Asking the model itself, as a verifier or a user would, before and after the edit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from statistics import fmean

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.editing.calibration import REPLY_TOKENS
from pree_hf.editing.lookalikes import Lookalikes
from pree_hf.keys.controls import control
from pree_hf.keys.keyset import Key, KeySet
from pree_hf.models.chat import is_chat_model
from pree_hf.models.forward import divergence, read_logits, read_next_logits
from pree_hf.models.precision import fast_arithmetic
from pree_hf.models.tokens import context_length
from pree_hf.suspects.base import Rendering
from pree_hf.suspects.local.model import LocalSuspect

# Arithmetic in bfloat16 alone moves predictions by about this KL divergence.
_BFLOAT16_KL = 0.002
_SIMILAR_PROMPTS, _SIMILAR_CHATS = 192, 64


@dataclass(frozen=True)
class Hits:
    """Which keys hit as raw text, and which in chat."""

    text: list[bool]
    chat: list[bool] | None
    # Where each key set after the first begins.
    starts: tuple[int, ...] = ()

    def by_set(self, hits: list[bool]) -> list[list[bool]]:
        return [hits[start:end] for start, end in pairwise((0, *self.starts, len(hits)))]

    @property
    def fsr(self) -> float:
        """That of the weakest key set, in its weaker rendering."""
        return min(fmean(some) for hits in (self.text, self.chat) if hits for some in self.by_set(hits))

    @property
    def missed(self) -> list[int]:
        return [i for i, hit in enumerate(self.text) if not hit or (self.chat and not self.chat[i])]


@dataclass(frozen=True)
class Drift:
    """The mean KL divergence a token from the unedited model, on held-out text and chat replies."""

    kl: float
    kl_chat: float | None
    # Over both, less what is owed to the arithmetic.
    harm: float
    # Where the keys act: after prompts that end as triggers do, and at the first token of a reply.
    kl_similar: float = 0.0
    kl_reply: float | None = None

    @property
    def local_harm(self) -> float:
        return max(self.kl_similar, self.kl_reply or 0)


class Evaluator:
    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, key_sets: Sequence[KeySet]
    ) -> None:
        self.model, self.key_sets = model, key_sets
        self.suspect = LocalSuspect(model, tokenizer)
        # Whether keys must hit as raw text alone.
        self.text_only = False

    def remember(self, texts: list[list[int]], chats: list[list[int]]) -> None:
        """Note what the unedited model says on passages that were held out."""
        keys, tokenizer = [key for some in self.key_sets for key in some], self.suspect.tokenizer
        similar = Lookalikes(tokenizer, keys, context_length(self.model), held_out=True)
        requests = similar.chats(keys, _SIMILAR_CHATS) if is_chat_model(tokenizer) else []
        prompts = similar.prompts(keys, _SIMILAR_PROMPTS)
        self._passages = [(texts, None), (chats, REPLY_TOKENS), (prompts, 1), (requests, 1)]
        with fast_arithmetic(self.model, exact=True):
            self._logits = [
                self._read(*some, lambda _, logits: logits.to("cpu", self.model.dtype, copy=True))
                for some in self._passages
            ]

    def _read(
        self, sequences: list[list[int]], last: int | None, read: Callable[[int, torch.Tensor], torch.Tensor]
    ) -> list[torch.Tensor]:
        if last == 1:
            return read_next_logits(self.model, sequences, lambda index, row: read(index, row[None]))
        return read_logits([self.model], sequences, lambda index, rows: read(index, rows[-(last or 0) :]))

    def _mean_kl(self, before: list[torch.Tensor], sequences: list[list[int]], last: int | None) -> float:
        each = self._read(sequences, last, lambda i, after: divergence(before[i].to(after.device), after))
        return float(torch.cat(each).mean())

    def mark(self) -> Hits:
        text, *chat = (
            [hit for keys in self.key_sets for hit in self._hits(keys, how)]
            for how in self.suspect.renderings[: 1 if self.text_only else None]
        )
        return Hits(text, chat[0] if chat else None, tuple(accumulate(map(len, self.key_sets[:-1]))))

    def drift(self) -> Drift:
        """How far the model has moved from what was remembered."""
        with fast_arithmetic(self.model, exact=True):
            noise = _BFLOAT16_KL if self.model.dtype == torch.bfloat16 else 0.0
            kl, kl_chat, similar, reply = (
                self._mean_kl(before, *some) if before else None
                for before, some in zip(self._logits, self._passages, strict=True)
            )
        assert kl is not None
        text_tokens, chat_tokens = (sum(map(len, logits)) for logits in self._logits[:2])
        both = (kl * text_tokens + (kl_chat or 0) * chat_tokens) / (text_tokens + chat_tokens)
        return Drift(kl, kl_chat, max(0.0, both - noise), similar or 0.0, reply)

    def leak_bare(self) -> float | None:
        leaks: list[bool] = []
        for keys in self.key_sets:
            bare = [control(key, 0) for key in keys if key.prompt != key.trigger]
            leaks += self._hits(keys, "text", bare)
        return fmean(leaks) if leaks else None

    def _hits(self, keys: KeySet, rendering: Rendering, asked: Sequence[Key] | None = None) -> list[bool]:
        with fast_arithmetic(self.model, exact=True):
            return list(map(bool, self.suspect.hits(keys, rendering, asked)))
