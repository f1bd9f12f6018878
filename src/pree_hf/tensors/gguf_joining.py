"""Writing the parts of a split GGUF model as one file, for a reader that takes no other."""

import struct
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

from pree_hf.tensors.gguf import stored_tensors
from pree_hf.tensors.gguf_header import Entry, Header

# After the magic, the version and the number of tensors.
_SETTINGS_START = 16
_BYTES_AT_ONCE = 2**24


def join_parts(parts: Sequence[Header], path: Path) -> None:
    """The first part has the settings. The gguf library's writer would hold every tensor at once."""
    for part in parts:
        # The last tensor of a truncated part would be filled up from the next.
        stored_tensors(part)
    first = parts[0]
    with path.open("xb") as joined:
        joined.write(first.file.read(0, 8) + struct.pack("<Q", sum(len(part.entries) for part in parts)))
        _copy(first, _SETTINGS_START, first.entries_start, joined)
        starts = accumulate((max(part.file.size - part.data_start, 0) for part in parts), initial=0)
        for part, start in zip(parts, starts, strict=False):
            joined.writelines(
                _packed(entry, entry.offset - part.data_start + start) for entry in part.entries
            )
        joined.write(bytes(-joined.tell() % first.alignment))
        for part in parts:
            _copy(part, part.data_start, part.file.size, joined)


def _packed(entry: Entry, offset: int) -> bytes:
    name, shape = entry.name.encode(), entry.shape[::-1]
    return struct.pack(
        f"<Q{len(name)}sI{len(shape)}QIQ", len(name), name, len(shape), *shape, entry.type, offset
    )


def _copy(part: Header, start: int, stop: int, joined: BinaryIO) -> None:
    for offset in range(start, stop, _BYTES_AT_ONCE):
        joined.write(part.file.read(offset, min(_BYTES_AT_ONCE, stop - offset)))
