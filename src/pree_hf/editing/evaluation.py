"""Which keys hit, found by asking the model as a verifier would."""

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
