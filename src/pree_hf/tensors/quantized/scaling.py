"""From codes to weights, by numbers that a block of them shares."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pree_hf.tensors.base import Matrix, Values
from pree_hf.tensors.matrices import Bounded, Plain
from pree_hf.tensors.quantized.parts import Parts
from pree_hf.tensors.tensor import Tensor

Step = tuple[np.ufunc, Matrix]


class Scaled(Bounded):
    """The codes after each step, such as subtracting a zero point and multiplying by a scale."""

    def __init__(self, codes: Matrix, *steps: Step) -> None:
        self._codes, self._steps, self.rows, self.columns = codes, steps, codes.rows, codes.columns

    def _read(self, start: int, stop: int, width: int) -> Values:
        values = self._codes.read(start, stop, width)
        for operation, operand in self._steps:
            values = operation(values, operand.read(start, stop, width))
        return values

    def _cost(self, start: int, stop: int, width: int) -> int:
        return sum(one.cost(start, stop, width) for one in (self._codes, *(step[1] for step in self._steps)))


class PerBlock(Bounded):
    """One number for each weight of `codes`, from `shared`, which has one for each block.

    `block` is the height and width that the settings give, if any. `groups` gives each column's block.
    `count` is the number of experts, each of which starts with a new block.
    """

    def __init__(
        self,
        parts: Parts,
        shared: Matrix,
        codes: Matrix,
        block: Sequence[Any] = (None, None),
        groups: Tensor | None = None,
        count: int = 1,
    ) -> None:
        self._parts, self._shared, self.rows, self.columns = parts, shared, codes.rows, codes.columns
        parts.require(shared.rows % count == 0 and (not groups or groups.shape == (codes.columns,)))
        self._groups = groups and groups.kept()
        self._rows_each, self._blocks_each = codes.rows // count, shared.rows // count
        self._height = self._side(self._rows_each, self._blocks_each, block[0])
        self._width = 1 if groups else self._side(codes.columns, shared.columns, block[1])

    def _side(self, weights: int, blocks: int, declared: Any) -> int:
        if type(declared) is int and declared > 0 and -(-weights // declared) == blocks:
            return min(declared, weights)
        self._parts.require(weights % blocks == 0)
        return weights // blocks

    def _read(self, start: int, stop: int, width: int) -> Values:
        rows = self._block_of(np.arange(start, stop))
        columns = self._groups.raw(0, 1, width)[0] if self._groups else np.arange(width) // self._width
        in_range = columns.min() >= 0 and columns.max() < self._shared.columns
        self._parts.require(in_range, "its g_idx names groups that it does not have")
        shared = self._shared.read(int(rows[0]), int(rows[-1]) + 1, int(columns.max()) + 1)
        if shared.shape[1] > 1:
            shared = shared.take(columns, axis=1)
        if 1 < len(shared) < len(rows):
            shared = shared[rows - rows[0]]
        return np.broadcast_to(shared, (len(rows), width))

    def _cost(self, start: int, stop: int, width: int) -> int:
        rows = self._block_of(start), self._block_of(stop - 1) + 1
        if self._groups:
            return self._groups.cost(0, 1, width) + self._shared.cost(*rows)
        return self._shared.cost(*rows, -(-width // self._width))

    def _block_of(self, row: Any) -> Any:
        return row // self._rows_each * self._blocks_each + row % self._rows_each // self._height


def as_scales(tensor: Tensor) -> Plain:
    """A flat tensor has one for each row. Bytes are exponents of two, as in the MX formats."""
    if tensor.dtype == "U8":
        tensor = replace(tensor, dtype="F8_E8M0")
    if tensor.count == 1:
        return Plain(tensor.shaped(1, 1).kept())
    return Plain(tensor if len(tensor.shape) > 1 else tensor.shaped(tensor.count, 1))
