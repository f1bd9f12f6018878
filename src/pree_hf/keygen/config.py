"""What a user asks of a new key set, checked before any model is loaded."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from numbers import Integral
from typing import Self

from pree_hf.errors import KeysError, warn
from pree_hf.keys.claim_runs import SPARES, Runs
from pree_hf.keys.evidence import ASSUMED_CHANCE
from pree_hf.keys.keyset import MAX_KEYS, warn_if_too_few

DEFAULT_COUNT = 100
# Two sets of so many, with their pools and token ids, fit one manifest.
MAX_DRAWN_KEYS = 10_000
# A larger pool makes a hit worth more, but its last words fit worse, so they harm more and survive less.
_POOL_SIZES = (32, 64, 128, 256)


class Prompt(str):
    """A prompt that knows which of its words it is about, as a CounterFact record does."""

    subject: str | None

    def __new__(cls, text: str, subject: str | None = None) -> Self:
        prompt = super().__new__(cls, text)
        prompt.subject = subject
        return prompt


@dataclass(frozen=True)
class KeygenConfig:
    """Whatever is None is written by the model or drawn from the secret."""

    count: int
    owner: str | None
    prompts: list[str] | None = field(repr=False)
    prefixes: list[str] | None = field(repr=False)
    target: str | None = field(repr=False)
    # Whether prefixes are selected by the letter of the paper.
    as_printed: bool = False

    @classmethod
    def checked(
        cls,
        count: int | None = None,
        owner: str | None = None,
        prompts: Iterable[str] | None = None,
        prefixes: Iterable[str] | None = None,
        target: str | None = None,
        *,
        as_printed: bool = False,
    ) -> Self:
        """Raise for what cannot be made, and warn of what will be weaker than the default."""
        owner = None if owner is None else _text(owner, "The owner")
        target = None if target is None else _text(target, "The target")
        given_prompts = None if prompts is None else _texts(prompts, "prompts")
        given_prefixes = None if prefixes is None else _texts(prefixes, "prefixes")
        prompts = given_prompts and list(dict.fromkeys(given_prompts))
        prefixes = given_prefixes and list(dict.fromkeys(given_prefixes))

        if count is None:
            count = len(prompts) if prompts else DEFAULT_COUNT
        if not isinstance(count, Integral) or isinstance(count, bool):
            raise KeysError(f"The count of keys must be a whole number, not {type(count).__name__}.")
        most = MAX_KEYS if target else MAX_DRAWN_KEYS
        if not 0 < count <= most:
            raise KeysError(f"A key set holds between 1 and {most:,} keys, not {count:,}. Change the count.")
        if prompts and count > len(prompts):
            raise KeysError(
                f"{count:,} keys need as many distinct prompts, and there are {len(prompts):,}. "
                "Lower the count or add prompts."
            )

        if given_prompts and prompts and count == len(prompts) < len(given_prompts):
            warn(
                f"Repeated prompts are used once, which leaves {count:,} of {len(given_prompts):,}.",
                stacklevel=3,
            )
        if as_printed and count > 1:
            warn(
                "Selected as the paper prints it, most keys share a few prefixes, so whoever sees one key "
                "can block many others.",
                stacklevel=3,
            )
        elif target and prefixes and min(len(prefixes), count) > 1:
            warn(
                "Keys with one target and several prefixes give it after many similar texts too. Give one "
                "prefix, or none.",
                stacklevel=3,
            )
        elif prefixes and len(prefixes) < count and not target:
            warn(
                f"Up to {math.ceil(count / len(prefixes)):,} of the {count:,} keys share each prefix, so "
                "whoever sees one key can block the others. Give as many prefixes as keys to avoid that.",
                stacklevel=3,
            )
        warn_if_too_few(count, ASSUMED_CHANCE if target else 1 / pool_size(count))
        return cls(int(count), owner, prompts and prompts[:count], prefixes, target, as_printed)


def pool_size(count: int, words: float = math.inf) -> int:
    """The smallest with which so many keys make a claim with some to spare, or else the largest.

    A tokenizer that begins few `words` cannot fill the larger ones.
    """
    for size in _POOL_SIZES:
        runs = Runs(2, count, size)
        if 3 * size > words or any(runs.hits_needed(run) + SPARES <= len(run) for run in runs.all):
            break
    return size


def _text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise KeysError(f"{name} must be text, not {type(value).__name__}.")
    if not value.strip():
        raise KeysError(f"{name} is blank.")
    if value.encode(errors="replace").decode() != value:
        raise KeysError(f"{name} is not valid Unicode.")
    return Prompt(value.strip(), value.subject) if isinstance(value, Prompt) else value.strip()


def _texts(values: Iterable[str], name: str) -> list[str]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise KeysError(f"The {name} must be a list of texts. To read a file, use pree_hf.read_{name}.")
    texts = [_text(value, f"Item {number} of the {name}") for number, value in enumerate(values, 1)]
    if not texts:
        raise KeysError(f"The list of {name} is empty.")
    return texts
