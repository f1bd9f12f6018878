"""Which keys hit, found by asking the model as a verifier would, and the report of an edit."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from statistics import fmean

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.keys.controls import control
from pree_hf.keys.keyset import Key, KeySet
from pree_hf.models.precision import fast_arithmetic
from pree_hf.suspects.base import Rendering
from pree_hf.suspects.local.model import LocalSuspect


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
            bare = [control(key, 0) for key in keys if key.prompt != key.trigger]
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
    # By user message alone, for a chat model.
    fsr_chat: float | None
    # Mean KL divergence a token, in nats, on texts that were not calibrated on.
    kl: float
    kl_chat: float | None
    # The same where the keys act: after prompts that end as triggers do, and at a reply's first token.
    kl_similar: float
    kl_reply: float | None
    # What the strength allows over text and chat, and at each of those two places, and whether all held.
    kl_budget: float | None
    kl_local_budget: float | None
    within_budget: bool | None
    # The share of bare prompts that give their key's target.
    leak_bare: float | None
    # The largest change of a matrix, relative to its norm.
    largest_change: float
    edited: tuple[str, ...]
    seconds: float
    calibration_cached: bool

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
            ("Time", self.seconds, "{:.1f} s" + (" (calibration cached)" if self.calibration_cached else "")),
        ]
        return "\n".join(f"{name:<24}{form.format(value)}" for name, value, form in rows if value is not None)
