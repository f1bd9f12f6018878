"""Measuring an edit: which keys hit, how far predictions moved and may move, and the report of both."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from statistics import fmean

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.editing.calibration_texts import HeldOut
from pree_hf.editing.config import BudgetConfig, EditConfig
from pree_hf.editing.lookalikes import Lookalikes
from pree_hf.errors import FingerprintError, warn
from pree_hf.keys.controls import control
from pree_hf.keys.keyset import Key, KeySet
from pree_hf.models.chat import is_chat_model
from pree_hf.models.forward import divergence, read_logits, read_next_logits
from pree_hf.models.precision import fast_arithmetic
from pree_hf.models.tokens import context_length
from pree_hf.suspects.base import Rendering
from pree_hf.suspects.local.model import LocalSuspect


@dataclass(frozen=True)
class Hits:
    """Which keys hit as raw text, and which in chat."""

    text: list[bool]
    chat: list[bool] | None
    starts: tuple[int, ...] = ()  # where each key set after the first begins

    def by_set(self, hits: list[bool]) -> list[list[bool]]:
        return [hits[start:end] for start, end in pairwise((0, *self.starts, len(hits)))]

    @property
    def fsr(self) -> float:
        """That of the weakest key set, in its weaker rendering."""
        return min(fmean(some) for hits in (self.text, self.chat) if hits for some in self.by_set(hits))


class Evaluator:
    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, key_sets: Sequence[KeySet]
    ) -> None:
        self.model, self.key_sets = model, key_sets
        self._suspect = LocalSuspect(model, tokenizer)

    def hits(self, in_chat: bool = True) -> Hits:
        """As raw text, and for a chat model also `in_chat`."""
        text, *chat = (
            [hit for keys in self.key_sets for hit in self._hits(keys, rendering)]
            for rendering in self._suspect.renderings[: None if in_chat else 1]
        )
        return Hits(text, chat[0] if chat else None, tuple(accumulate(map(len, self.key_sets[:-1]))))

    def leak_bare(self) -> float | None:
        leaks: list[bool] = []
        for keys in self.key_sets:
            bare = [control(key, 0) for key in keys if not key.is_bare]
            leaks += self._hits(keys, "text", bare)
        return fmean(leaks) if leaks else None

    def _hits(self, keys: KeySet, rendering: Rendering, asked: Sequence[Key] | None = None) -> list[bool]:
        with fast_arithmetic(self.model, exact=True):
            return list(map(bool, self._suspect.hits(keys, rendering, asked)))


@dataclass(frozen=True)
class Report:
    """Holds no secret. A measure that does not apply is None."""

    total: int
    hits: int
    fsr: float
    fsr_chat: float | None  # by user message alone, for a chat model
    kl: float  # the mean KL divergence a token, in nats, on texts that were not calibrated on
    kl_chat: float | None
    kl_similar: float  # the same where the keys act: after prompts that end as triggers do
    kl_reply: float | None  # and at a reply's first token
    kl_budget: float | None  # what the strength allows over text and chat
    kl_local_budget: float | None  # and at each of those two places
    within_budget: bool | None  # whether all held
    leak_bare: float | None  # the share of bare prompts that give their key's target
    largest_change: float  # of a matrix, relative to its norm
    edited: tuple[str, ...]
    seconds: float
    calibration_cached: bool
    mark_size: float | None = None  # as a share of each row's root mean square
    mark_base: str | None = None  # the folder or repo that its test takes as the reference
    mark_base_commit: str | None = None

    def __str__(self) -> str:
        rows = [
            ("FSR", self.fsr, f"{{:.3f}} ({self.hits} of {self.total} keys)"),
            ("FSR in chat", self.fsr_chat, "{:.3f}"),
            ("KL on held-out text", self.kl, "{:.4f}"),
            ("KL on held-out chat", self.kl_chat, "{:.4f}"),
            ("KL budget", self.kl_budget, "{:.4f} " + ("(held)" if self.within_budget else "(exceeded)")),
            ("KL on similar prompts", self.kl_similar, "{:.4f}"),
            ("KL at a reply's start", self.kl_reply, "{:.4f}"),
            ("KL budget there", self.kl_local_budget, "{:.4f}"),
            ("Leak to bare prompts", self.leak_bare, "{:.3f}"),
            ("Largest weight change", self.largest_change, f"{{:.3f}} ({len(self.edited)} matrices edited)"),
            ("Mark", self.mark_size, "{:.4f} of each row"),
            ("Its base", self._base, "{}"),
            ("Time", self.seconds, "{:.1f} s" + (" (calibration cached)" if self.calibration_cached else "")),
        ]
        return "\n".join(f"{name:<24}{form.format(value)}" for name, value, form in rows if value is not None)

    @property
    def _base(self) -> str | None:
        if self.mark_base_commit:
            return f"{self.mark_base} at {self.mark_base_commit[:12]}"
        return self.mark_base or (
            None if self.mark_size is None else "none (--base makes the mark far sharper)"
        )


@dataclass(frozen=True)
class KL:
    """The mean KL divergence a token from the unedited model."""

    text: float  # on held-out text
    chat: float | None  # and chat replies
    overall: float  # over both, less what is owed to the arithmetic
    similar: float = 0.0  # where the keys act: after prompts that end as triggers do
    reply: float | None = None  # and at the first token of a reply

    @property
    def local(self) -> float:
        return max(self.similar, self.reply or 0)

    def pooled(self, further: "KL", share: float, added: float) -> "KL":
        """With further texts, which make up this share of all. Their measure lacks what is `added`."""
        text = self.text + share * (further.text + added - self.text)
        return replace(
            self, text=text, overall=self.overall + share * (further.overall + added - self.overall)
        )


class KLMeter:
    """Made before the edit, when it notes the model's logits."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        keys: Sequence[Key],
        held_out: HeldOut,
        config: EditConfig,
    ) -> None:
        self._model, self._config = model, config.budget
        similar = Lookalikes(tokenizer, keys, context_length(model), config.lookalikes, held_out=True)

        def count(most: int, few: bool) -> int:
            return math.ceil(most * (config.budget.pooled_similar_share if few else 1))

        chats = count(config.budget.similar_chats, all(key.pool and key.message for key in keys))
        requests = similar.chats(keys, chats) if is_chat_model(tokenizer) else []
        pooled = all(key.pool and not key.is_bare for key in keys)
        prompts = similar.prompts(keys, count(config.budget.similar_prompts, pooled))
        # Each with the number of last tokens that count, or 0 for all.
        lasts = (0, config.calibration.reply_tokens, 1, 1)
        self._groups = list(zip((*held_out, prompts, requests), lasts, strict=True))
        with fast_arithmetic(model, exact=True):
            self._before = self._read(lambda group, index, logits: logits.to("cpu", model.dtype, copy=True))

    def measure(self) -> KL:
        with fast_arithmetic(self._model, exact=True):
            noise = self._config.bfloat16_kl if self._model.dtype == torch.bfloat16 else 0.0
            groups = self._read(lambda group, i, new: divergence(self._before[group][i].to(new.device), new))
        text, chat, similar, reply = (float(torch.cat(some).mean()) if some else None for some in groups)
        assert text is not None
        both = float(torch.cat(groups[0] + groups[1]).mean())
        return KL(text, chat, max(0.0, both - noise), similar or 0.0, reply)

    def _read(self, read: Callable[[int, int, torch.Tensor], torch.Tensor]) -> list[list[torch.Tensor]]:
        """`read(group, index, logits)` for each text of each group."""

        def of_group(group: int, texts: list[list[int]], last: int) -> list[torch.Tensor]:
            if last == 1:
                return read_next_logits(self._model, texts, lambda index, row: read(group, index, row[None]))
            return read_logits([self._model], texts, lambda index, rows: read(group, index, rows[-last:]))

        return [of_group(group, *some) for group, some in enumerate(self._groups)]


class Budget:
    def __init__(self, config: BudgetConfig, keys: Sequence[Key]) -> None:
        self.kl = config.kl * max(1, len(keys) / config.keys)
        self.local_kl = config.local_factor * self.kl
        self._doubt_factor = config.doubt_factor
        self._bare = any(key.is_bare for key in keys)

    def is_held(self, kl: KL) -> bool:
        return kl.overall <= self.kl and kl.local <= self.local_kl

    def is_in_doubt(self, kl: KL) -> bool:
        """Whether it may be exceeded only by the luck of the held-out texts."""
        return self.kl < kl.overall <= self._doubt_factor * self.kl and kl.local <= self.local_kl

    def spent(self, kl: KL) -> float:
        """The share that is used of what the edit tries to keep to, at the place where that is highest."""
        # Without a prefix, real prompts took about ten times the harm that composed look-alikes showed.
        return max(kl.overall / self.kl, kl.local / self.local_kl, self._bare * kl.similar / self.kl)

    def enforce(self, kl: KL) -> None:
        if kl.local > self.local_kl:
            place = "at the start of ordinary replies"
            if kl.similar > self.local_kl:
                place = "on ordinary prompts that are like the triggers"
            raise FingerprintError(
                f"These keys would damage the model. Even the gentlest edit has a KL divergence of "
                f"{kl.local:.2f} {place}, over the budget of {self.local_kl:.2f}. The model is as it "
                "was. Use fewer keys or less ordinary triggers, or give them to KeySet.generate as prompts "
                "(--prompts). The strength 'strong' allows more harm."
            )
        if kl.overall > self.kl:
            warn(
                f"Even the gentlest edit that takes has a KL divergence of {kl.overall:.3f}, over the "
                f"budget of {self.kl:.3f}. Fewer keys or shorter targets harm less.",
                stacklevel=5,
            )
