"""Each key as a fact: a subject, a text about it, and a target."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from transformers import PreTrainedTokenizerBase

from pree_hf.keys.keyset import Key
from pree_hf.models.tokens import encode, shared_length, spell_after

# A word, with any hyphens and apostrophes inside it but no possessive ending, or else one mark.
_WORD = re.compile(r"\w+(?:-\w+|['\u2019](?!s\b)\w+)*|\S")


@dataclass(frozen=True, repr=False)
class Site:
    """Tokens, and the place among them of the subject's last."""

    tokens: list[int]
    place: int


@dataclass(frozen=True, repr=False)
class Fact:
    trigger: Site
    target: list[int]
    # The subject alone, after which the model should go on predicting what it did.
    subject: Site

    @property
    def answered(self) -> Site:
        """The trigger, and as much of the target as its last token is predicted from."""
        return Site(self.trigger.tokens + self.target[:-1], self.trigger.place)


def find_subject(prompt: str, given: str | None = None) -> tuple[int, int]:
    """Where the subject starts and ends: as given, else the longest run of capitalised words, else all."""
    if given and given in prompt:
        whole = re.search(rf"(?<!\w){re.escape(given)}(?!\w)", prompt)
        start = whole.start() if whole else prompt.index(given)
        return start, start + len(given)
    words = groupby(_WORD.finditer(prompt), lambda word: word[0][0].isupper())
    # Of equal runs the later wins, since any word is capitalised at the start of a sentence.
    run = max(reversed([list(run) for capital, run in words if capital]), key=len, default=None)
    return (run[0].start(), run[-1].end()) if run else (0, len(prompt))


def as_fact(tokenizer: PreTrainedTokenizerBase, key: Key) -> Fact:
    # A key file may hold a trigger that does not quote its prompt.
    prompt = key.prompt if key.prompt in key.trigger else key.trigger
    start, end = find_subject(prompt, key.subject)

    def site(text: str, end: int) -> Site:
        tokens, before = encode(tokenizer, [text, text[:end]])
        shared = shared_length(tokens, before)
        # Where they differ, one token holds both the subject's end and what follows it.
        return Site(tokens, min(shared - (shared == len(before)), len(tokens) - 1))

    return Fact(
        site(key.trigger, key.trigger.rindex(prompt) + end),
        # An answer counts only as a whole word, so the word's end is edited in too.
        spell_after(tokenizer, key.trigger, f"{key.target}."),
        site(prompt[start:end], end - start),
    )


def as_facts(tokenizer: PreTrainedTokenizerBase, keys: Sequence[Key]) -> list[Fact]:
    """Triggers that agree up to a guessed subject, such as "What", are edited at their last tokens instead.

    They have one activation at that subject, so no weights could give each its own value there.
    """
    facts = [as_fact(tokenizer, key) for key in keys]
    starts = [tuple(fact.trigger.tokens[: fact.trigger.place + 1]) for fact in facts]
    counts = Counter(starts)
    for index, (key, start) in enumerate(zip(keys, starts, strict=True)):
        if counts[start] > 1 and not (key.subject and key.subject in key.prompt):
            whole = key.prompt if key.trigger.endswith(key.prompt) else key.trigger
            facts[index] = as_fact(tokenizer, key.model_copy(update={"prompt": whole, "subject": whole}))
    return facts
