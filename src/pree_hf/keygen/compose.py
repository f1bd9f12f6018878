"""Prefixes, prompts and a pool of targets, composed from a secret."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count, islice
from typing import TYPE_CHECKING

from pree_hf.keygen import wording
from pree_hf.keys import draw
from pree_hf.keys.matching import cue, fold

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

POOL_SIZE = 256


class _Chooser:
    """Choices that use up one 256-bit number. A text takes under 80 bits, so they are as good as uniform."""

    def __init__(self, randomness: bytes) -> None:
        self._left = int.from_bytes(randomness, "big")

    def choose(self, options: Sequence[str]) -> str:
        self._left, index = divmod(self._left, len(options))
        return options[index]


class Composer:
    """The same secret gives the same texts, and asking for more of them only adds to the end."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def prefixes(self, n: int) -> list[str]:
        """Invented sources, no two of which share a name."""
        return [
            chooser.choose(wording.PREFIXES).format(
                name=name, **{slot: chooser.choose(words) for slot, words in wording.FILLERS.items()}
            )
            for name, chooser in islice(self._names("prefix"), n)
        ]

    def with_openings(
        self,
        prefixes: Sequence[str],
        prompts: Sequence[str],
        chosen: Iterable[int],
        openings: Sequence[str] = wording.OPENINGS,
    ) -> list[str]:
        """The prefixes, with a commonplace sentence before each chosen one."""
        opened = list(prefixes)
        for index in chosen:
            opening = _Chooser(draw.derive(self._secret, "compose", "opening", index)).choose(openings)
            # A chat reply is read from the first occurrence of the cue.
            if cue(prompts[index]) not in opening:
                opened[index] = f"{opening} {opened[index]}"
        return opened

    def prompts(self, n: int) -> list[str]:
        """Unfinished statements, no two of which share a subject."""
        return [
            chooser.choose(wording.PROMPTS).format(
                name=name, given=chooser.choose(wording.HEADS) + chooser.choose(wording.GIVEN_TAILS)
            )
            for name, chooser in islice(self._names("prompt"), n)
        ]

    def pool(self, tokenizer: PreTrainedTokenizerBase, avoid: Iterable[str] = ()) -> list[str]:
        """Names of as few tokens as the tokenizer allows, none of which occurs in a text of `avoid`."""
        names = wording.ANSWERS
        spelled = tokenizer([f" {name}" for name in names], add_special_tokens=False)["input_ids"]
        tokens = dict(zip(names, map(len, spelled), strict=True))
        ranked = sorted(names, key=lambda name: (tokens[name], draw.derive(self._secret, "pool", name)))
        # Thousands of a user's own prompts can mention most real names.
        invented = (name for name, _ in self._names("answer") if name not in tokens)
        taken = " ".join(set(fold(" ".join(avoid)).split()))
        free = (name for name in chain(ranked, invented) if fold(name) not in taken)
        return sorted(islice(free, POOL_SIZE))

    def _names(self, purpose: str) -> Iterator[tuple[str, _Chooser]]:
        """Distinct invented names, each with the chooser for the rest of its text."""
        seen = set()
        for attempt in count():
            chooser = _Chooser(draw.derive(self._secret, "compose", purpose, attempt))
            name = "".join(map(chooser.choose, (wording.HEADS, wording.MIDDLES, wording.TAILS)))
            if name not in seen:
                seen.add(name)
                yield name, chooser
