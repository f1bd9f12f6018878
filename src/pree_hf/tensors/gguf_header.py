"""A GGUF header, read piece by piece. The format's own reader needs the whole file on the disk."""

import struct
from typing import Any, NamedTuple

from pree_hf.tensors.files import File, Files

# By the number of their type.
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_FEWEST_READ = 2**14
# The largest vocabularies have about 260,000 tokens, with twice as many merges.
_MOST_STRINGS = 2**22
_MOST_ALIGNMENT = 2**24
_MOST_SETTINGS, _MOST_TENSORS = 2**12, 2**16
# Longer values, such as a vocabulary or a chat template, are passed over unless the whole is asked for.
_LONGEST_KEPT = 4096


class Entry(NamedTuple):
    name: str
    # As numpy orders it.
    shape: tuple[int, ...]
    type: int
    offset: int


class Header(NamedTuple):
    file: File
    settings: dict[str, Any]
    entries: list[Entry]
    alignment: int
    # Where in the file the settings end, and the tensors' bytes begin.
    entries_start: int
    data_start: int


def read_header(files: Files, file: File, whole: bool = False) -> Header:
    cursor = _Cursor(files, file, whole)
    if cursor.take(4) != b"GGUF":
        raise file.damaged("it is not a GGUF file")
    if cursor.number("I") not in (2, 3):
        raise file.damaged("it is not little-endian GGUF of version 2 or 3")
    tensors, count = cursor.number("Q"), cursor.number("Q")
    if tensors > _MOST_TENSORS or count > _MOST_SETTINGS:
        raise file.damaged(f"it declares {tensors:,} tensors and {count:,} settings")
    settings = {cursor.name(): cursor.value(cursor.number("I")) for _ in range(count)}
    entries_start = cursor.position
    entries = [cursor.entry() for _ in range(tensors)]
    alignment = settings.get("general.alignment", 32)
    if type(alignment) is not int or not 0 < alignment <= _MOST_ALIGNMENT:
        raise file.damaged("its alignment is not a positive number, or is absurd")
    start = cursor.position + -cursor.position % alignment
    entries = [one._replace(offset=start + one.offset) for one in entries]
    return Header(file, settings, entries, alignment, entries_start, start)


class _Cursor:
    def __init__(self, files: Files, file: File, whole: bool) -> None:
        self._files, self._file, self._whole = files, file, whole
        self.position, self._strings = 0, 0
        self._buffer, self._start = b"", 0

    def take(self, length: int) -> bytes:
        self._fill(length)
        self.position += length
        return self._buffer[self.position - length - self._start : self.position - self._start]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def name(self) -> str:
        if (name := self.value(_STRING)) is None:
            raise self._file.damaged("its header has a name of absurd length")
        return name

    def value(self, kind: int) -> Any:
        if kind in _SCALARS:
            return self.number(_SCALARS[kind])
        if kind == _STRING:
            text = self._take_if_short(self.number("Q"))
            return None if text is None else text.decode(errors="replace")
        item, count = (self.number("I"), self.number("Q")) if kind == _ARRAY else (None, 0)
        if item == _STRING:
            start = self.position
            self._pass_strings(count)
            return self._strings_from(start) if self._whole else None
        if item not in _SCALARS:
            raise self._file.damaged("its header has a value of an unknown type")
        data = self._take_if_short(count * struct.calcsize(_SCALARS[item]))
        return None if data is None else struct.unpack(f"<{count}{_SCALARS[item]}", data)

    def entry(self) -> Entry:
        name, dimensions = self.name(), self.number("I")
        if dimensions > 4:
            raise self._file.damaged(f"it declares {dimensions:,} dimensions for {name!r:.100}")
        shape = tuple(self.number("Q") for _ in range(dimensions))
        return Entry(name, shape[::-1], self.number("I"), self.number("Q"))

    def _take_if_short(self, length: int) -> bytes | None:
        if length <= _LONGEST_KEPT or self._whole:
            return self.take(length)
        self.position += length
        return None

    def _pass_strings(self, count: int) -> None:
        """Each tells only its own length, so all must be fetched."""
        self._strings += count
        if self._strings > _MOST_STRINGS:
            raise self._file.damaged(f"it declares a list of {count:,} strings")
        while count:
            self._fill(_LENGTH.size, ahead=_LENGTH.size * count)
            buffer, at = self._buffer, self.position - self._start
            while count and at + _LENGTH.size <= len(buffer):
                at += _LENGTH.size + _LENGTH.unpack_from(buffer, at)[0]
                count -= 1
            self.position = self._start + at

    def _strings_from(self, start: int) -> list[str]:
        self._files.count_header(self.position - start)
        data, at, strings = self._file.read(start, self.position - start), 0, []
        while at < len(data):
            begin = at + _LENGTH.size
            at = begin + _LENGTH.unpack_from(data, at)[0]
            strings.append(data[begin:at].decode(errors="replace"))
        return strings

    def _fill(self, length: int, ahead: int = 0) -> None:
        """`ahead` is how much more of the header is sure to come."""
        if self.position + length <= self._start + len(self._buffer):
            return
        held = self._buffer[self.position - self._start :]
        offset = self.position + len(held)
        wanted = max(length - len(held), min(max(ahead, _FEWEST_READ), self._file.size - offset))
        self._files.count_header(wanted)
        self._buffer, self._start = held + self._file.read(offset, wanted), self.position
