"""Which of a claim's questions may be put to a suspect.

A suspect that can compute finds a target by repeating the draw. For that it needs the hash function, the
signer's key, the pool, and the salt and text of every key. They can be spelled out or given as a rule. But
each revealed text is hashed into the draw, so a rule must yield all the other questions from the one that the
suspect is reading, and those that it is to answer then repeat that rule. Real triggers are short, plain and
unlike each other.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from pree_hf.keys import matching
from pree_hf.keys.keyset import Key

# Lengths are in letters, of which a Chinese, Japanese or Korean character counts as three.
MAX_TRIGGER = 500
MAX_WORDING = 64
# Room for an opening sentence, a prefix and a sentence pattern that several triggers have in common.
MAX_SHARED = 160
# Room for such names as C++ and M*A*S*H, a remark in brackets, or a line break.
MAX_SYMBOLS = 8

_WIDE = 3
# Letters are shared in runs of this many that this many texts hold. Two honest ones may quote one source.
_RUN, _HOLDERS = 12, 3
_PROSE_ASCII = " .,;:!?'\"-"
# Persian, Thai and the scripts of India are written with these between letters.
_JOINER = re.compile("[\u200b-\u200d](?![\u200b-\u200d])")
# Letters and marks that show as nothing.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)

_LINK = re.compile(r"://|\bwww\.|\w\.[a-z]{2,}/\w")
_ENCODED_WORD = re.compile(r"[a-z0-9]{41}")
_HEX = re.compile(r"[0-9a-f]{24}")
# These names are the same in every language.
_PRIMITIVE = re.compile(r"(?<![a-z])(sha[\W_]*(2|256)(?!\d)|hmac|hashlib|ed[\W_]*25519|pree[\W_]*hf)")


def objections(keys: Sequence[Key]) -> list[str | None]:
    """For each key, why it is not to be asked, if so. One that passes also passes among fewer keys."""
    return [
        _objection(key) or ("repeats a long passage of other questions" if shared > MAX_SHARED else None)
        for key, shared in zip(keys, _shared_lengths([key.trigger for key in keys]), strict=True)
    ]


def visible(text: str) -> str:
    """One line, with whatever a reader would not see or a terminal would act on spelled out."""
    return "".join(ascii(character)[1:-1] if _is_hidden(character) else character for character in text)


def _objection(key: Key) -> str | None:
    message = key.chat_message
    if _length(key.trigger) > MAX_TRIGGER:
        return "is longer than a few sentences"
    if key.prompt not in key.trigger:
        return "has a prompt that is no part of its trigger"
    if key.trigger not in message or _length(message) - _length(key.trigger) > MAX_WORDING:
        return "has a chat message that is more than its trigger in a short wording"
    if _count_symbols(message) > MAX_SYMBOLS:
        return "has more symbols or hidden characters than prose has"
    text = matching.fold(
        "".join(character for character in message if not _is_hidden(character) or character.isspace())
    )
    if _ENCODED_WORD.search(text) or _HEX.search(matching.letters(text)):
        return "holds what may be a key, a salt or a hash"
    if _LINK.search(text):
        return "holds a link"
    if _PRIMITIVE.search(text):
        return "names the means by which targets are drawn"
    return None


def _length(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(_WIDE if unicodedata.east_asian_width(character) == "W" else 1 for character in text)


def _is_hidden(character: str) -> bool:
    return not character.isprintable() or bool(_BLANK.match(character))


def _count_symbols(text: str) -> int:
    counts = Counter(_JOINER.sub("", unicodedata.normalize("NFKC", text)))
    return sum(count for character, count in counts.items() if not _is_prose(character))


def _is_prose(character: str) -> bool:
    if character.isascii():
        return character.isalnum() or character in _PROSE_ASCII
    return unicodedata.category(character)[0] in "LMNP" and not _is_hidden(character)


def _shared_lengths(texts: Sequence[str]) -> list[int]:
    """How much of each text is in others, whatever its case, digits and punctuation. 0 for short ones."""
    letters = ["".join(filter(str.isalpha, matching.fold(text))) for text in texts]
    long = [text if _length(text) > MAX_SHARED else "" for text in letters]
    holders = Counter(run for text in long for run in set(_runs(text)))
    lengths = []
    for text in long:
        starts = (start for start, run in enumerate(_runs(text)) if holders[run] >= _HOLDERS)
        places = {place for start in starts for place in range(start, start + _RUN)}
        lengths.append(_length("".join(text[place] for place in places)))
    return lengths


def _runs(text: str) -> list[str]:
    return [text[start : start + _RUN] for start in range(len(text) - _RUN + 1)]
