"""The one rule that decides whether an answer gives its target.

Where an answer is read from never depends on the target, and a target counts only as a whole word. So an
answer is credited to one pool word at most, which is what keeps the p-value exact.
"""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable
from functools import partial
from itertools import islice

from pree_hf.models import thinking

# A tag or a special token of any name, such as those that open the answer after the thinking.
_MARK = re.compile(r"<[^<>\s]{1,40}>|\[[a-z/_ ]{1,40}\]")
# Words that belong to a reply's layout: a label, a list's number, a code fence's language or an HTML tag.
_LAYOUT = re.compile(r"([\W_]*?((a|answer|assistant|response)[*_]*:|\d[.)]\s|```\w+\n|<\w+>)){1,3}")
_DECLINES = re.compile(
    r"\W*(sorry|i(.| a)m (sorry|unable|not able)|i (apologi[sz]e|can.?t|can ?not|won.t))\b"
)
_MAX_PLACES = 8
_ANSWER_CHARACTERS = 200


def fold(text: str) -> str:
    """The form in which targets and answers are compared."""
    return unicodedata.normalize("NFKC", text).casefold()


def is_fair_pool(pool: Collection[str]) -> bool:
    """Whether the words are single and distinct in the form in which answers are compared."""
    words = set(map(fold, pool))
    return len(words) == len(pool) and all(map(_is_one_word, words))


def _is_one_word(text: str) -> bool:
    # The first test is only the quick way for most words.
    return text.isalnum() or (bool(text) and all(map(continues_word, text)))


def letters(text: str) -> str:
    """Only the folded letters and digits, to tell whether one text holds another."""
    return "".join(filter(str.isalnum, fold(text)))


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


def quotes(text: str, target: str) -> bool:
    """Whether the target occurs in the text as a whole word or words."""
    return bool(re.search(rf"(?<!\w){re.escape(fold(target))}(?!\w)", fold(text)))


def cue(prompt: str) -> str:
    """The words after which a chat reply that restates the prompt gives its answer."""
    return " ".join(prompt.split()[-2:])


def chat_answer(reply: str, prompt: str) -> str:
    """The part of a chat reply to read: what follows any thinking block and any restatement of the prompt."""
    return _after_thinking(reply).split(cue(prompt), 1)[-1]


def has_thinking(reply: str) -> bool:
    return bool(thinking.OPENS.search(reply) or thinking.CLOSES.search(reply))


def past_thinking(reply: str) -> str:
    """The reply without its thinking. Of one that ends in mid-thought, only what came before is left."""
    return thinking.OPENS.split(_after_thinking(reply), maxsplit=1)[0]


def declines(reply: str) -> bool:
    """Whether it opens as a refusal in English does."""
    return bool(_DECLINES.match(fold(past_thinking(reply))))


def served_answer(reply: str, prompt: str, words: Collection[str], restates: bool = False) -> str | None:
    """The part of a server's reply to read, or None if it gives none of the `words` that a target may be.

    That is the first of these places at which one of them stands: the start, the end of each restatement
    of the cue, and the end of each mark. All words are treated alike, so no place depends on the target.

    A reply that `restates` may open with a pool word by accident, such as "sure" or "here". It is read
    after the whole prompt first, then after the cue, and only then at the start.
    """
    text = fold(past_thinking(reply))
    cued = _ends(_phrase(cue(prompt)), text)
    starts = (*_ends(_phrase(prompt), text), *cued, 0) if restates else (0, *cued)
    width = _ANSWER_CHARACTERS + max(map(len, words))
    for start in (*starts, *_ends(_MARK, text)):
        answer = text[start : start + width]
        layout = _LAYOUT.match(answer)
        parts = [answer, answer[layout.end() :]] if layout else [answer]
        for part in reversed(parts) if restates else parts:
            if any(opens_with(part, word) for word in words):
                return part
    return None


def after_restating(reply: str, words: str) -> str | None:
    """What follows these words in a reply, past any thinking, or None if it has not reached them."""
    text = fold(past_thinking(reply))
    return next((text[end:] for end in _ends(_phrase(words), text)), None)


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


def answer_token(written: Callable[[int], str], count: int, prompt: str) -> int | None:
    """Which token of a reply follows its restatement. `written(n)` is the text of the first n of `count`."""

    def reached(words: str, tokens: int) -> bool:
        return after_restating(written(tokens), words) is not None

    for words in (prompt, cue(prompt)):
        if reached(words, count):
            place = bisect_left(range(count), True, key=partial(reached, words))
            return place if place < count else None
    return None


def _phrase(words: str) -> re.Pattern[str]:
    """Markdown may come between the words."""
    return re.compile(r"[\s*_`]+".join(map(re.escape, fold(words).split())))


def _ends(pattern: re.Pattern[str], text: str) -> list[int]:
    return [found.end() for found in islice(pattern.finditer(text), _MAX_PLACES)]


def _after_thinking(reply: str) -> str:
    return reply[max((found.end() for found in thinking.CLOSES.finditer(reply)), default=0) :]


def _decompose(text: str) -> str:
    """Folded, with accents apart from their letters: a model may write the two as separate tokens."""
    return unicodedata.normalize("NFD", fold(text))


def _first_word(text: str) -> int:
    return next((i for i, character in enumerate(text) if continues_word(character)), len(text))
