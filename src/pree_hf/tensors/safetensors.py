"""The tensors that a safetensors header lists. The format's own library needs the whole file on the disk."""

import posixpath
from collections.abc import Sequence
from functools import partial
from typing import Any

from pree_hf.tensors.files import File, Files, parse_object
from pree_hf.tensors.tensor import LONGEST_SIDE, STORAGE, Tensor, check_places

# Enough for the header of most shards.
_FIRST_READ = 4096
_LARGEST_HEADER = 2**25
_MOST_DIMENSIONS = 8


def shard_names(files: Files) -> list[str]:
    name = posixpath.basename(files.checkpoint.path)
    return files.checkpoint.shards_in(files.read_json(name)) if name.endswith(".json") else [name]


def read_safetensors(files: Files, names: Sequence[str] = ()) -> dict[str, Tensor]:
    """Of the checkpoint's own shards, unless others are named."""
    shards = files.read_each(names or shard_names(files), partial(_read_header, files))
    return {tensor.name: tensor for shard in shards for tensor in shard}


def _read_header(files: Files, file: File) -> list[Tensor]:
    first = file.read(0, max(8, min(file.size, _FIRST_READ)))
    if first.startswith(b"version https://git-lfs"):
        raise file.damaged("it is a Git LFS pointer. Run `git lfs pull`")
    start = 8 + int.from_bytes(first[:8], "little")
    if start > min(file.size, _LARGEST_HEADER):
        raise file.damaged(f"it declares a header of {start:,} bytes, and has {file.size:,} in all")
    files.count_header(start)
    text = first[8:start] + file.read(len(first), max(0, start - len(first)))
    entries = parse_object(text, file, "its header")
    entries.pop("__metadata__", None)
    found = [_tensor(name, entry, file, start) for name, entry in entries.items()]
    check_places(file, ((tensor.offset, stop) for tensor, stop in found))
    return [tensor for tensor, _ in found]


def _tensor(name: str, entry: Any, file: File, start: int) -> tuple[Tensor, int]:
    """With the offset at which it ends."""
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(first), int(last)]} if (
            0 <= first <= last
            and len(shape) <= _MOST_DIMENSIONS
            and all(type(side) is int and side >= 0 for side in shape)
        ):
            # A flat tensor may be longer: bitsandbytes stores a whole matrix as one column.
            if sum(side > 1 for side in shape) > 1 and max(shape) > LONGEST_SIDE:
                raise file.damaged(f"it declares a huge shape for {name!r:.100}")
            tensor = Tensor(name, dtype, tuple(shape), file, start + first)
            if dtype in STORAGE and tensor.size != last - first:
                raise file.damaged(f"the shape of {name!r:.100} does not fit its bytes")
            return tensor, start + last
    raise file.damaged(f"its header has a malformed entry for {name!r:.100}")
