"""A tensor as it is stored: a type, a shape and a place in a file."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pree_hf.tensors.base import Values
from pree_hf.tensors.files import File

# By the names of safetensors. Floats that numpy lacks are held as their bits.
STORAGE: dict[str, np.dtype[Any]] = {
    name: np.dtype(f"<{code}")
    for code, names in {
        "f8": "F64",
        "f4": "F32",
        "f2": "F16",
        "i8": "I64",
        "i4": "I32",
        "i2": "I16",
        "i1": "I8",
        "u8": "U64",
        "u4": "U32",
        "u2": "U16 BF16",
        "u1": "U8 BOOL F8_E4M3 F8_E5M2 F8_E8M0",
    }.items()
    for name in names.split()
}
# No model has a longer side. A stack of experts may have more rows in all.
LONGEST_SIDE = 2**27


def small_floats(exponent_bits: int, mantissa_bits: int) -> Values:
    """The value of each code of a signed float without infinities."""
    exponent, mantissa = np.divmod(np.arange(2 ** (exponent_bits + mantissa_bits)), 2**mantissa_bits)
    bias = 2 ** (exponent_bits - 1) - 1
    positive = ((exponent > 0) + mantissa / 2**mantissa_bits) * 2.0 ** (np.maximum(exponent, 1) - bias)
    return np.concatenate([positive, -positive]).astype(np.float32)


_FLOAT8 = {
    "F8_E4M3": np.where(np.arange(256) % 128 == 127, np.nan, small_floats(4, 3)).astype(np.float32),
    "F8_E5M2": (np.arange(256, dtype=np.uint16) << 8).view(np.float16).astype(np.float32),
    "F8_E8M0": np.append(2.0 ** np.arange(-127, 128), np.nan).astype(np.float32),
}


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    file: File
    offset: int
    # Whether what is read of it is kept for later reads.
    keep: bool = False

    @property
    def is_float(self) -> bool:
        return self.dtype in STORAGE and "F" in self.dtype

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def size(self) -> int:
        return self.count * STORAGE[self.dtype].itemsize

    def kept(self) -> Self:
        return replace(self, keep=True)

    def shaped(self, *shape: int) -> Self:
        return replace(self, shape=shape)

    def as_bytes(self) -> Self:
        return replace(self, dtype="U8", shape=(self.rows, self.columns * STORAGE[self.dtype].itemsize))

    def cost(self, start: int, stop: int, width: int) -> int:
        """One request brings the rows, so only the last is cut short."""
        return ((stop - start - 1) * self.columns + width) * STORAGE[self.dtype].itemsize * (start < stop)

    def raw(self, start: int, stop: int, width: int) -> NDArray[Any]:
        dtype = STORAGE[self.dtype]
        stride = self.columns * dtype.itemsize
        data = self.file.read(self.offset + start * stride, self.cost(start, stop, width), self.keep)
        return np.ndarray((stop - start, width), dtype, data, strides=(stride, dtype.itemsize))

    def numbers(self, start: int, stop: int, width: int) -> Values:
        raw = self.raw(start, stop, width)
        if self.dtype == "BF16":
            return np.left_shift(raw, 16, dtype=np.uint32).view(np.float32)
        return _FLOAT8[self.dtype].take(raw) if self.dtype in _FLOAT8 else raw.astype(np.float32)


def check_places(file: File, places: Iterable[tuple[int, int]]) -> None:
    """Tensors that share bytes would let a small file declare a huge model."""
    ordered = sorted(place for place in places if place[0] < place[1])
    if any(stop > file.size for _, stop in ordered):
        raise file.damaged("its header lists tensors beyond its end, as after a download that was cut short")
    if any(before[1] > after[0] for before, after in pairwise(ordered)):
        raise file.damaged("its header lists tensors that overlap")
