"""Opening the public base that a mark's test takes as its reference."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import Lock
from typing import Self

from pree_hf.errors import PreeError
from pree_hf.keys.mark import Base
from pree_hf.marks.locating import Reader
from pree_hf.models.checkpoints import find_checkpoints
from pree_hf.models.source import Source, locate, locate_repo
from pree_hf.tensors.opening import open_weights

_LOST_FOLDER = "Its folder is gone, or has changed. Name a copy of it with --base."


@contextmanager
def open_base(source: Source) -> Iterator[Reader]:
    """Of full weights with an adapter beside them, the weights alone."""
    first = min(find_checkpoints(source), key=lambda one: (one.subfolder, one.kind == "adapter"))
    with open_weights(first) as weights:
        yield Reader(weights)


def locate_pinned(base: Base) -> Source:
    return locate_repo(base.name, base.commit, cached_will_do=True) if base.commit else locate(base.name)


class Bases:
    """Opens each base once, for all the suspects of a run. Threads may share one."""

    def __init__(self) -> None:
        self._stack, self._lock = ExitStack(), Lock()
        self._readers: dict[Base, Reader | None] = {}
        # Why each base could not be had.
        self.faults: dict[Base, str] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def get(self, base: Base | None) -> Reader | None:
        with self._lock:
            if base and base not in self._readers:
                try:
                    self._readers[base] = self.open(locate_pinned(base))
                except PreeError as error:
                    self._lose(base, error)
            return self._readers[base] if base else None

    def open(self, source: Source) -> Reader:
        return self._stack.enter_context(open_base(source))

    def replace(self, base: Base, copy: Reader) -> None:
        self._readers[base] = copy
        self.faults.pop(base, None)

    def give_up(self, base: Base, error: PreeError) -> None:
        """For one that fails while it is read."""
        with self._lock:
            self._lose(base, error)

    def _lose(self, base: Base, error: PreeError) -> None:
        # A verdict may be shared, and the error would name a private path.
        self._readers[base], self.faults[base] = None, str(error) if base.commit else _LOST_FOLDER
