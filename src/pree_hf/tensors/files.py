"""Ranges of bytes from the files of a checkpoint, on the disk or on the Hub."""

import json
import posixpath
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import Any, TypeVar

from pree_hf.errors import ModelError
from pree_hf.models.checkpoints import Checkpoint
from pree_hf.models.source import MAX_JSON_BYTES
from pree_hf.storage import file_within
from pree_hf.tensors.base import Traffic
from pree_hf.tensors.remote import RemoteFile

Result = TypeVar("Result")

_LARGEST_READ = 2**30
_KEPT_BYTES = 2**27
# Of all files together. The largest open models have a few hundred shards.
_MOST_FILES = 1024
_MOST_HEADER_BYTES, _MOST_HEADER_READS = 2**26, 2**11
_THREADS = 8


class File:
    """`label` names it in a message. Threads may share one."""

    def __init__(self, label: str, size: int, fetch: Callable[[int, int], bytes], kept: "KeptReads") -> None:
        self.label, self.size, self._fetch, self._kept = label, size, fetch, kept
        # Stands for it among the kept reads, where the file itself would make a cycle that outlives its use.
        self.token = object()

    def read(self, offset: int, length: int, keep: bool = False) -> bytes:
        """`keep` is for bytes that other rows need too."""
        if offset + length > self.size:
            raise self.damaged("it ends too soon")
        if length > _LARGEST_READ:
            raise ModelError(f"{self.label} has a tensor that is too large to read at once.")
        if not length:
            return b""
        if (found := self._kept.get(self, offset, length) if keep else None) is None:
            found = self._fetch(offset, length)
            if len(found) != length:
                raise self.damaged("it ends too soon")
            if keep:
                self._kept.put(self, offset, found)
        return found

    def damaged(self, fault: str) -> ModelError:
        return ModelError(f"{self.label} is damaged: {fault}.")


class KeptReads:
    """The latest reads that were to be kept, up to a total size. Each serves shorter ones from its start."""

    def __init__(self) -> None:
        self._reads: OrderedDict[tuple[object, int], bytes] = OrderedDict()
        self.most_bytes, self._size, self._lock = _KEPT_BYTES, 0, Lock()

    def get(self, file: File, offset: int, length: int) -> bytes | None:
        with self._lock:
            if len(found := self._reads.get((file.token, offset), b"")) < length:
                return None
            self._reads.move_to_end((file.token, offset))
        return found[:length]

    def put(self, file: File, offset: int, data: bytes) -> None:
        with self._lock:
            self._size += len(data) - len(self._reads.pop((file.token, offset), b""))
            self._reads[file.token, offset] = data
            while self._size > self.most_bytes and len(self._reads) > 1:
                self._size -= len(self._reads.popitem(last=False)[1])


class Files:
    """Those beside a checkpoint's weights. What the Hub's cache lacks is read by ranges, and never stored."""

    def __init__(self, checkpoint: Checkpoint, traffic: Traffic) -> None:
        self.checkpoint, self.traffic = checkpoint, traffic
        # Whether any file of weights is read from the network.
        self.remote = False
        self.kept, self._headers = KeptReads(), Traffic()

    def on_disk(self, name: str) -> Path | None:
        source, path = self.checkpoint.source, posixpath.join(self.checkpoint.subfolder, name)
        if path not in source.files:
            raise ModelError(f"{source.name} is incomplete: it has no file {path!r:.100}.")
        # A name in a repo may be one that this file system cannot have.
        with suppress(OSError, ValueError):
            if found := file_within(source.root, path):
                return found
        if not source.folder:
            return None
        if source.has_on_disk(path):
            raise ModelError(
                f"{self.label(name)} is a link that leaves its folder. Put the model's own file in its place."
            )
        remedy = "is not in the cache. Run again online" if source.commit else "is no longer there"
        raise ModelError(f"{self.label(name)} {remedy}.")

    def label(self, name: str) -> str:
        return f"{posixpath.join(self.checkpoint.subfolder, name)!r:.100} of {self.checkpoint.source.name}"

    def open(self, name: str) -> File:
        label = self.label(name)
        if not (path := self.on_disk(name)):
            place = posixpath.join(self.checkpoint.subfolder, name)
            remote = RemoteFile(self.checkpoint.source, place, label, self.traffic)
            return File(label, remote.size, remote.read, self.kept)

        def fetch(offset: int, length: int) -> bytes:
            try:
                with path.open("rb") as file:
                    file.seek(offset)
                    data = file.read(length)
            except OSError as error:
                raise ModelError(f"{label} cannot be read: {error.strerror}.") from None
            self.traffic.add(len(data), 1)
            return data

        return File(label, path.stat().st_size, fetch, self.kept)

    def read_each(self, names: Sequence[str], read: Callable[[File], Result]) -> list[Result]:
        """The headers of these files of weights, several at a time."""
        if len(names) > _MOST_FILES:
            raise ModelError(f"{self.checkpoint} declares a huge model: it has over {_MOST_FILES:,} files.")
        self.remote |= not all(map(self.on_disk, names))
        with ThreadPoolExecutor(_THREADS if self.remote else 1) as threads:
            return list(threads.map(read, map(self.open, names)))

    def count_header(self, size: int) -> None:
        """Call it before each read for a header."""
        self._headers.add(size, 1)
        if self._headers.bytes > _MOST_HEADER_BYTES or self._headers.requests > _MOST_HEADER_READS:
            raise ModelError(f"{self.checkpoint} declares headers far longer than those of any model.")

    def read_json(self, name: str) -> dict[str, Any]:
        file = self.open(name)
        if file.size > MAX_JSON_BYTES:
            raise ModelError(f"{file.label} is larger than {MAX_JSON_BYTES >> 20} MB.")
        return parse_object(file.read(0, file.size), file, "it")


def parse_object(text: bytes, file: File, what: str) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise file.damaged(f"{what} is not a JSON object")
    return content
