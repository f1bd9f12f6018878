"""A matrix with a LoRA update, which is worked out only for the rows that are read."""

import numpy as np

from pree_hf.errors import ModelError
from pree_hf.tensors.base import Matrix, Values
from pree_hf.tensors.matrices import Bounded, Plain, Transposed
from pree_hf.tensors.tensor import Tensor

_HIGHEST_RANK = 4096


def with_lora(
    base: Matrix, a: Tensor, b: Tensor, scale: float, transposed: bool, magnitude: Tensor | None
) -> Matrix:
    """`transposed` is for a base that has a row for each input. `magnitude` is DoRA's."""
    outputs, inputs = (base.rows, base.columns)[:: -1 if transposed else 1]
    if not (a.is_float and b.is_float and (not magnitude or magnitude.is_float)):
        raise ModelError(f"The adapter's {a.name!r:.100} does not hold floats.")
    if not 0 < a.rows <= _HIGHEST_RANK:
        raise ModelError(f"The adapter's {a.name!r:.100} declares a rank of {a.rows:,}.")
    if (a.shape, b.shape) != ((a.rows, inputs), (outputs, a.rows)) or (
        magnitude and magnitude.count != outputs
    ):
        raise ModelError(f"The adapter's {a.name!r:.100} does not fit its base. Name another with --base.")
    if transposed:
        updated = _Updated(base, Transposed(Plain(a.kept())), Transposed(Plain(b.kept())), scale)
    else:
        updated = _Updated(base, Plain(b), Plain(a.kept()), scale)
    if not magnitude:
        return updated
    lengths = Plain(magnitude.shaped(outputs, 1))
    return Transposed(_Resized(Transposed(updated), lengths)) if transposed else _Resized(updated, lengths)


class _Updated(Bounded):
    def __init__(self, base: Matrix, left: Matrix, right: Matrix, scale: float) -> None:
        self._base, self._left, self._right, self._scale = base, left, right, scale
        self.rows, self.columns = base.rows, base.columns

    def _read(self, start: int, stop: int, width: int) -> Values:
        update = self._left.read(start, stop) @ self._right.read(0, self._right.rows, width)
        return self._base.read(start, stop, width) + np.float32(self._scale) * update

    def _cost(self, start: int, stop: int, width: int) -> int:
        own = self._left.cost(start, stop) + self._right.cost(0, self._right.rows, width)
        return own + self._base.cost(start, stop, width)


class _Resized(Bounded):
    """Each row with a given length, for which all of it must be read."""

    def __init__(self, matrix: Matrix, lengths: Matrix) -> None:
        self._matrix, self._lengths, self.rows, self.columns = matrix, lengths, matrix.rows, matrix.columns

    def _read(self, start: int, stop: int, width: int) -> Values:
        rows = self._matrix.read(start, stop)
        return rows[:, :width] * (
            self._lengths.read(start, stop) / np.linalg.norm(rows, axis=1, keepdims=True)
        )

    def _cost(self, start: int, stop: int, width: int) -> int:
        return self._matrix.cost(start, stop) + self._lengths.cost(start, stop)
