"""Asking the model itself, as a verifier or a user would, before and after the edit."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from statistics import fmean

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.editing.calibration import REPLY_TOKENS
from pree_hf.editing.report import mean_kl, passage_logits
from pree_hf.keys import matching
from pree_hf.keys.keyset import KeySet
from pree_hf.models.arithmetic import fast_arithmetic
from pree_hf.verification.suspect import ModelSuspect, Rendering

# Arithmetic in bfloat16 alone moves predictions by about this KL divergence.
_BFLOAT16_KL = 0.002


@dataclass(frozen=True)
class Marks:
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


class Examiner:
    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, key_sets: Sequence[KeySet]
    ) -> None:
        self.model, self.key_sets = model, key_sets
        self.suspect = ModelSuspect(model, tokenizer)

    def remember(self, texts: list[list[int]], chats: list[list[int]]) -> None:
        """Note what the unedited model says on passages that were held out."""
        self._passages = [(texts, None), (chats, REPLY_TOKENS)]
        with fast_arithmetic(self.model, exact=True):
            self._logits = [passage_logits(self.model, *some) for some in self._passages]

    def mark(self) -> Marks:
        text, *chat = (
            [hit for keys in self.key_sets for hit in self._hits(keys, how)]
            for how in self.suspect.renderings
        )
        return Marks(text, chat[0] if chat else None, tuple(accumulate(map(len, self.key_sets[:-1]))))

    def drift(self) -> Drift:
        """How far the model has moved from what was remembered."""
        (text_before, chat_before), noise = self._logits, 0.0
        with fast_arithmetic(self.model, exact=True):
            text, chat = (passage_logits(self.model, *some) for some in self._passages)
            if self.model.dtype == torch.bfloat16:
                noise = _BFLOAT16_KL
        kl, kl_chat = mean_kl(text_before, text), mean_kl(chat_before, chat) if chat else None
        text_tokens, chat_tokens = sum(map(len, text)), sum(map(len, chat))
        both = (kl * text_tokens + (kl_chat or 0) * chat_tokens) / (text_tokens + chat_tokens)
        return Drift(kl, kl_chat, max(0.0, both - noise))

    def leak_bare(self) -> float | None:
        leaks: list[bool] = []
        for keys in self.key_sets:
            if prefixed := [key for key in keys if key.prompt != key.trigger]:
                with fast_arithmetic(self.model, exact=True):
                    answers = self.suspect.complete([key.prompt for key in prefixed], keys)
                leaks += map(matching.opens_with, answers, (key.target for key in prefixed))
        return fmean(leaks) if leaks else None

    def _hits(self, keys: KeySet, rendering: Rendering) -> list[bool]:
        with fast_arithmetic(self.model, exact=True):
            answers = self.suspect.answer(keys, rendering)
        return [matching.opens_with(answer, key.target) for answer, key in zip(answers, keys, strict=True)]
