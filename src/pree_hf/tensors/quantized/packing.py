"""Codes of a few bits. GPTQ, AWQ, MLX and compressed-tensors all pack them from the lowest bit on."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pree_hf.tensors.base import Values
from pree_hf.tensors.matrices import Bounded
from pree_hf.tensors.tensor import Tensor, small_floats

FLOAT4 = small_floats(2, 1)


def integers(bits: int, lowest: int = 0) -> Values:
    return np.arange(lowest, lowest + 2**bits, dtype=np.float32)


def _unpack(words: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """The codes in each row, filled up to a multiple of eight, which take `bits` bytes."""
    data = np.ascontiguousarray(words).view(np.uint8)
    data = np.pad(data, ((0, 0), (0, -data.shape[1] % bits)))
    if bits == 4:
        # The usual case, several times faster: each byte is spread over two.
        wide = data.astype("<u2")
        return ((wide | wide << 4) & 0x0F0F).view(np.uint8)
    data = data.reshape(len(data), -1, bits)
    eights = np.pad(data, ((0, 0), (0, 0), (0, 8 - bits))).view("<u8")[..., 0]
    codes = np.empty((*eights.shape, 8), np.uint8)
    for place in range(8):
        codes[..., place] = eights >> place * bits & 2**bits - 1
    return codes.reshape(len(data), -1)


class _Packed(Bounded):
    """`values` has one for each code."""

    def __init__(self, tensor: Tensor, values: Values, rows: int, columns: int) -> None:
        self._tensor, self._values, self.rows, self.columns = tensor, values, rows, columns
        self._bits = len(values).bit_length() - 1


class PackedRows(_Packed):
    """Each row of the tensor holds one of the matrix."""

    def __init__(self, tensor: Tensor, values: Values, columns: int) -> None:
        super().__init__(tensor.as_bytes(), values, tensor.rows, columns)

    def _read(self, start: int, stop: int, width: int) -> Values:
        data = self._tensor.raw(start, stop, -(-width * self._bits // 8))
        return self._values.take(_unpack(data, self._bits)[:, :width])

    def _cost(self, start: int, stop: int, width: int) -> int:
        return self._tensor.cost(start, stop, -(-width * self._bits // 8))


class PackedColumns(_Packed):
    """Each column of the tensor, in words of 32 bits, holds a row of the matrix."""

    def __init__(self, tensor: Tensor, values: Values, columns: int) -> None:
        super().__init__(tensor.kept(), values, tensor.columns, columns)

    def _read(self, start: int, stop: int, width: int) -> Values:
        words = self._tensor.raw(0, -(-width * self._bits // 32), self.rows)[:, start:stop]
        return self._values.take(_unpack(words.T, self._bits)[:, :width])

    def _cost(self, start: int, stop: int, width: int) -> int:
        return self._tensor.cost(0, -(-width * self._bits // 32), self.rows)


class PackedAcross(_Packed):
    """Each row of the tensor holds a column of the matrix. Of every eight, code `order[i]` is row `i`."""

    def __init__(
        self, tensor: Tensor, values: Values, rows: int, order: tuple[int, ...] = tuple(range(8))
    ) -> None:
        super().__init__(tensor.as_bytes().kept(), values, rows, tensor.rows)
        self._order = np.array(order)

    def _read(self, start: int, stop: int, width: int) -> Values:
        first, last = start // 8, -(-stop // 8)
        data = self._tensor.raw(0, width, self._tensor.columns)[:, first * self._bits : last * self._bits]
        eight, within = np.divmod(np.arange(start, stop), 8)
        return self._values.take(_unpack(data, self._bits).T[(eight - first) * 8 + self._order[within]])

    def _cost(self, start: int, stop: int, width: int) -> int:
        return self._tensor.cost(0, width, self._tensor.columns)
