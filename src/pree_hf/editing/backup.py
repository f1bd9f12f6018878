"""Changing the edited matrices so that the change can be taken back."""

from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager

import torch

from pree_hf.models.layers import Decoder, Projection


def undo_all(changes: Sized, undo_last: Callable[[], None]) -> None:
    """Until none is left. Ctrl-C takes effect only then, so that it cannot leave half of a model changed."""
    interrupted = False
    while changes:
        try:
            undo_last()
        except KeyboardInterrupt:
            interrupted = True
    if interrupted:
        raise KeyboardInterrupt


class Backup:
    """Copies a matrix to main memory only when it is first changed, by when the solver's memory is free."""

    def __init__(self, decoder: Decoder) -> None:
        self._projections = decoder.projections
        self._originals: dict[int, torch.Tensor] = {}

    def add(self, index: int, change: torch.Tensor) -> None:
        """Add to the matrix of one projection."""
        projection = self._projections[index]
        if index not in self._originals:
            self._originals[index] = projection.read()
        projection.write(projection.matrix().to(change.device) + change)

    def add_to(self, projection: Projection, change: torch.Tensor) -> None:
        self.add(self._projections.index(projection), change)

    @property
    def edited(self) -> tuple[str, ...]:
        return tuple(self._projections[index].name for index in sorted(self._originals))

    def add_all(self, changes: list[torch.Tensor]) -> None:
        """Empties the list, so that each copy takes the room of a change."""
        while changes:
            self.add(len(changes) - 1, changes.pop())

    def restore(self) -> None:
        undo_all(self._originals, self._restore_last)

    def _restore_last(self) -> None:
        index = max(self._originals)
        self._projections[index].write(self._originals[index])
        del self._originals[index]

    @contextmanager
    def undone(self) -> Iterator[None]:
        """The originals, for a while. A failure leaves them in place."""
        changed = {index: self._projections[index].read() for index in self._originals}
        for index, original in self._originals.items():
            self._projections[index].write(original)
        yield
        for index, matrix in changed.items():
            self._projections[index].write(matrix)

    @contextmanager
    def restored_on_failure(self) -> Iterator["Backup"]:
        try:
            yield self
        except BaseException:
            self.restore()
            raise

    def largest_change(self) -> float:
        """Of a matrix, relative to its norm. It is worked out where the matrix lies."""

        def change(index: int) -> float:
            now = self._projections[index].matrix()
            before = self._originals[index].to(now.device).float()
            return float(torch.dist(now.float(), before) / before.norm())

        return max(map(change, self._originals), default=0.0)
