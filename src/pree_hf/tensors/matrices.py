"""The simplest matrices, of which the formats build theirs."""

from abc import abstractmethod

import numpy as np

from pree_hf.errors import ModelError
from pree_hf.tensors.base import Matrix, Values
from pree_hf.tensors.tensor import Tensor

# 1 GB as float32. A matrix of a model of 70B parameters has fewer.
_MOST_WEIGHTS = 2**28


class Bounded(Matrix):
    """Cuts a read to the matrix, as slicing does. Its methods see only reads that hold some weight."""

    def read(self, start: int, stop: int, width: int | None = None) -> Values:
        start, stop, width = self._cut(start, stop, width)
        if start == stop or not width:
            return np.zeros((stop - start, width), np.float32)
        # Some formats unpack whole rows, whatever the width.
        if (stop - start - 1) * self.columns + width > _MOST_WEIGHTS:
            raise ModelError(f"A matrix of {self.rows:,} by {self.columns:,} is too large to read at once.")
        # A file may hold any bits, and callers expect weights that are not finite.
        with np.errstate(all="ignore"):
            return self._read(start, stop, width)

    def cost(self, start: int, stop: int, width: int | None = None) -> int:
        start, stop, width = self._cut(start, stop, width)
        return self._cost(start, stop, width) if start < stop and width else 0

    def _cut(self, start: int, stop: int, width: int | None) -> tuple[int, int, int]:
        start, stop, _ = slice(start, stop).indices(self.rows)
        return start, max(start, stop), slice(width).indices(self.columns)[1]

    @abstractmethod
    def _read(self, start: int, stop: int, width: int) -> Values: ...

    @abstractmethod
    def _cost(self, start: int, stop: int, width: int) -> int: ...


class Plain(Bounded):
    """A tensor's numbers as they are."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self.rows, self.columns = tensor, tensor.rows, tensor.columns

    def _read(self, start: int, stop: int, width: int) -> Values:
        return self._tensor.numbers(start, stop, width)

    def _cost(self, start: int, stop: int, width: int) -> int:
        return self._tensor.cost(start, stop, width)


class Transposed(Bounded):
    """Of each of `count` matrices in a stack. A read takes their leading rows, which should be kept."""

    def __init__(self, matrix: Matrix, count: int = 1) -> None:
        self._matrix, self.rows, self.columns = matrix, count * matrix.columns, matrix.rows // count

    def _read(self, start: int, stop: int, width: int) -> Values:
        height, parts = self._matrix.columns, []
        for one in self._touched(start, stop):
            whole = self._matrix.read(one * self.columns, one * self.columns + width).T
            parts.append(whole[max(0, start - one * height) : stop - one * height])
        return np.concatenate(parts)

    def _cost(self, start: int, stop: int, width: int) -> int:
        return len(self._touched(start, stop)) * self._matrix.cost(0, width)

    def _touched(self, start: int, stop: int) -> range:
        return range(start // self._matrix.columns, -(-stop // self._matrix.columns))
