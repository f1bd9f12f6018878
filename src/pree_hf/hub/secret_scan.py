"""Finding keys and identities in files, whatever they are called and however they are written.

Files and secrets are both reduced to their letters and digits before they are compared. That undoes
quoting, wrapping, case, columns and UTF-16 or UTF-32. One automaton then looks for all secrets at once.
"""

import json
import re
import string
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

from ahocorasick_rs import BytesAhoCorasick

from pree_hf.keys.crypto import Identity
from pree_hf.keys.keyset import Key, KeySet

CHUNK_BYTES = 4 * 2**20
# Anything shorter turns up in vocabularies and licences by chance. A short trigger counts with its target.
_SHORTEST_TRIGGER, _SHORTEST_PAIR = 16, 10
# A pool is known by its first words, which no ordinary text has in a row.
_POOL_WORDS, _SHORTEST_POOL = 12, 24
_SHORTEST_SHARED_PREFIX = 24
# Ordinary text may hold a key's prompt with its target, but not those of so many.
_MOST_COINCIDENCES = 2
# The most bytes that one letter takes: an escape of six characters, in UTF-32.
_EXPANSION = 24

_LOWER = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
_NOT_LETTERS = bytes(code for code in range(128) if not chr(code).isalnum())
_ASCII_ESCAPE = re.compile(rb"\\(?:u00([0-7][0-9a-fA-F])|[bfnrt])")
# How HTML writes the quotation marks and other punctuation of prose.
_ENTITY = re.compile(rb"&(?:#[0-9]{2,3}|#x[0-9a-fA-F]{2}|amp|apos|gt|lt|quot);")

# Files of other keyrings hold no known secret, and are told by fields that have text as their value.
_FIELD = re.compile(rb'"(trigger|target|private_key|salt|encrypted)\\*"\s{0,20}:\s{0,20}\\*"')
_FORMATS = {
    "keys": {b"trigger", b"target"},
    "an identity": {b"private_key"},
    "a keyring backup": {b"salt", b"encrypted"},
}


class SecretScanner:
    def __init__(self, key_sets: Iterable[KeySet], identities: Iterable[Identity]) -> None:
        kinds = {identity.private_key.encode(): "an identity" for identity in identities}
        hints: dict[bytes, Key] = {}
        for keys in key_sets:
            kinds |= dict.fromkeys(_patterns(keys), "keys")
            hints |= {form: key for key in keys for form in _hints(key)}
        # For each pattern, the kind of secret that it is, or the key that it hints at.
        meanings: dict[bytes, str | Key] = {**hints, **kinds}
        self._meanings = list(meanings.values())
        self._automaton = BytesAhoCorasick(list(meanings))
        self._overlap = _EXPANSION * max([64, *map(len, meanings)])

    def find(self, file: BinaryIO, advance: Callable[[int], None] = lambda size: None) -> str | None:
        """What kind of secret the file holds, if any. Memory does not grow with the file."""
        fields: set[bytes] = set()
        hinted: set[Key] = set()
        window = b""
        while chunk := file.read(max(CHUNK_BYTES, self._overlap)):
            window = window[-self._overlap :] + chunk.replace(b"\0", b"")
            for pattern, _, _ in self._automaton.find_matches_as_indexes(_letters(window), overlapping=True):
                if isinstance(meaning := self._meanings[pattern], str):
                    return meaning
                hinted.add(meaning)
            if len(hinted) > _MOST_COINCIDENCES:
                return "keys"
            fields.update(_FIELD.findall(window))
            advance(len(chunk))
        return next((kind for kind, signs in _FORMATS.items() if signs <= fields), None)


def _letters(content: bytes) -> bytes:
    unescaped = _ASCII_ESCAPE.sub(lambda escape: bytes.fromhex((escape[1] or b"").decode()), content)
    return _ENTITY.sub(b"", unescaped).translate(_LOWER, _NOT_LETTERS)


def _patterns(keys: KeySet) -> Iterator[bytes]:
    if keys.secret:
        yield keys.secret.encode()
    # After the one prefix of keys with one target, other texts give that target too.
    if len(keys) > 1 and len({(key.prefix, key.target) for key in keys.keys}) == 1:
        yield from _forms(keys.keys[0].prefix, _SHORTEST_SHARED_PREFIX)
    for key in keys.keys:
        for text in [key.trigger] if key.trigger in key.chat_message else [key.trigger, key.chat_message]:
            if len(_letters(text.encode())) < _SHORTEST_TRIGGER:
                text = f"{text} {key.target}"
            yield from _forms(text, _SHORTEST_PAIR)
        if key.pool:
            yield from _forms(" ".join(key.pool[:_POOL_WORDS]), _SHORTEST_POOL)


def _hints(key: Key) -> Iterator[bytes]:
    """The part of a key that is ordinary text."""
    if key.pool:
        yield from _forms(f"{key.prompt} {key.target}", _SHORTEST_TRIGGER)


def _forms(text: str, shortest: int) -> Iterator[bytes]:
    # An editor may make curly quotation marks and dashes plain.
    plain = text if text.isascii() else "".join(one for one in text if unicodedata.category(one)[0] != "P")
    spellings = (spelling for one in {text, plain} for spelling in _spellings(one))
    return (form for form in map(_letters, spellings) if len(form) >= shortest)


def _spellings(text: str) -> set[bytes]:
    wide = () if text.isascii() else ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
    encoded = [json.dumps(text)[1:-1].encode(), *(text.encode(encoding) for encoding in ("utf-8", *wide))]
    return {form.replace(b"\0", b"") for form in encoded}
