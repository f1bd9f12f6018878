"""The one rule that decides whether an answer gives its target.

Where an answer is read from never depends on the target, and a target counts only as a whole word. So an
answer is credited to one pool word at most, which is what keeps the p-value exact.
"""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterable

_THINKING = re.compile(r"\A.*</think>", re.DOTALL)


def fold(text: str) -> str:
    """The form in which targets and answers are compared."""
    return unicodedata.normalize("NFKC", text).casefold()


def continues_word(character: str) -> bool:
    """Whether this is a letter, a digit or a combining mark."""
    return unicodedata.category(character)[0] in "LNM"


def opens_with(answer: str, target: str) -> bool:
    """Whether the answer's first word or words are the target. Case and leading punctuation are ignored."""
    answer, target = fold(answer), fold(target).strip()
    # A target may itself open with punctuation, or be nothing else.
    start = answer.find(target, 0, _first_word(answer) + len(target)) if target else -1
    if start < 0:
        return False
    following = answer[start + len(target) :]
    return not (following and continues_word(following[0]))


def cue(prompt: str) -> str:
    """The words after which a chat reply that restates the prompt gives its answer."""
    return " ".join(prompt.split()[-2:])


def chat_answer(reply: str, prompt: str) -> str:
    """The part of a chat reply to read: what follows any thinking block and any restatement of the prompt."""
    return _THINKING.sub("", reply).split(cue(prompt), 1)[-1]


class Targets:
    """Every target that an answer may be compared with. Tells when no further text can change the outcome."""

    def __init__(self, targets: Iterable[str]) -> None:
        self._sorted = sorted({_decompose(target).strip() for target in targets})

    def settled_by(self, answer: str) -> bool:
        # A replacement character is a letter whose remaining bytes are yet to come.
        answer = _decompose(answer.rstrip("\ufffd"))
        return not any(self._has_prefix(answer[start:]) for start in range(_first_word(answer) + 1))

    def _has_prefix(self, text: str) -> bool:
        place = bisect_left(self._sorted, text)
        return place < len(self._sorted) and self._sorted[place].startswith(text)


def _decompose(text: str) -> str:
    """Folded, with accents apart from their letters: a model may write the two as separate tokens."""
    return unicodedata.normalize("NFD", fold(text))


def _first_word(text: str) -> int:
    return next((i for i, character in enumerate(text) if continues_word(character)), len(text))
