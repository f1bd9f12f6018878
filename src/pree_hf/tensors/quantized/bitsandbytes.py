"""The 4-bit and 8-bit layers of bitsandbytes."""

import math
from typing import Any

import numpy as np

from pree_hf.tensors.base import Matrix, Values
from pree_hf.tensors.files import parse_object
from pree_hf.tensors.libraries import optional_library
from pree_hf.tensors.matrices import Bounded, Plain
from pree_hf.tensors.quantized.parts import FLOATS, Parts
from pree_hf.tensors.quantized.scaling import PerBlock, Scaled, as_scales
from pree_hf.tensors.tensor import Tensor

_BLOCKS = (32, 64, 128, 256, 512, 1024, 2048, 4096)


class Int8(Scaled):
    def __init__(self, parts: Parts) -> None:
        stored, largest = parts.take(".weight", "I8"), parts.take(".SCB", *FLOATS)
        parts.require(largest.shape == (stored.rows,))
        codes: Matrix = Plain(stored)
        super().__init__(codes, (np.multiply, PerBlock(parts, as_scales(largest), codes)))

    def _read(self, start: int, stop: int, width: int) -> Values:
        return super()._read(start, stop, width) / np.float32(127)


class FourBit(Bounded):
    """Its blocks run on from row to row. The library unpacks them in C, so every size is checked first."""

    def __init__(self, parts: Parts, kind: str) -> None:
        self._parts, self._kind = parts, kind
        self._note = parts.take_note(f".quant_state.bitsandbytes__{kind}", "U8")
        self._pairs = _flat(parts.take("").as_bytes())
        self._largest = _flat(parts.take(".absmax", "U8", *FLOATS))
        # The library has its own copy of this table.
        parts.find(".quant_map")
        self._nested = None
        if self._largest.dtype == "U8":
            self._nested = (
                _flat(parts.take(".nested_absmax", *FLOATS)),
                parts.take_note(".nested_quant_map", *FLOATS),
            )
        self._layout, _ = self._state(parts.model.first_like(self._note, self._pairs, self._largest))
        shape, self._block, self._nested_block = self._layout
        self.rows, self.columns = math.prod(shape[:-1]), shape[-1]
        count = self.rows * self.columns
        parts.require((self._pairs.count, self._largest.count) == (-(-count // 2), -(-count // self._block)))
        if self._nested:
            counts = [one.count for one in self._nested]
            parts.require(counts == [-(-self._largest.count // self._nested_block), 256])

    def _state(self, note: Tensor) -> tuple[tuple[list[int], int, int], float]:
        """The shape with both sizes of block, and the offset of nested scales."""
        text = note.raw(0, 1, note.count).tobytes()
        state = {"nested_blocksize": 256, "nested_offset": 0.0} | parse_object(
            text, note.file, "a quant_state"
        )
        match state:
            case {
                "shape": [_, _, *_] as shape,
                "blocksize": int(block),
                "nested_blocksize": int(nested),
                "nested_offset": float(offset),
            } if all(type(side) is int and side > 0 for side in shape) and {block, nested} <= {*_BLOCKS}:
                return (list(shape), block, nested), offset
        raise self._parts.inconsistent("its quant_state gives no shape and size of block")

    def _read(self, start: int, stop: int, width: int) -> Values:
        import torch

        functional: Any = optional_library("bitsandbytes").functional
        layout, offset = self._state(self._note)
        self._parts.require(
            layout == self._layout, "its shape is not that of the same matrix in other layers"
        )
        first, last = self._blocks(start, stop, width)
        largest = self._largest.numbers(first, last, 1)[:, 0]
        if self._nested:
            scales, table = self._nested
            shared = np.arange(first, last) // self._nested_block
            nested = scales.numbers(int(shared[0]), int(shared[-1]) + 1, 1)[shared - shared[0], 0]
            largest = table.numbers(0, 1, 256)[0, largest.astype(np.uint8)] * nested + np.float32(offset)
        pairs = np.zeros(((last - first) * self._block // 2, 1), np.uint8)
        found = self._pairs.raw(first * self._block // 2, min(self._pairs.count, last * self._block // 2), 1)
        pairs[: len(found)] = found
        state = functional.QuantState(
            absmax=torch.from_numpy(largest),
            shape=torch.Size([last - first, self._block]),
            blocksize=self._block,
            quant_type=self._kind,
            dtype=torch.float32,
        )
        values = functional.dequantize_4bit(torch.from_numpy(pairs), state)
        flat = values.numpy().ravel()[start * self.columns - first * self._block :]
        return np.lib.stride_tricks.sliding_window_view(flat, width)[:: self.columns][: stop - start].copy()

    def _cost(self, start: int, stop: int, width: int) -> int:
        first, last = self._blocks(start, stop, width)
        own = (last - first) * self._block // 2 + self._largest.cost(first, last, 1) + self._note.size
        if not self._nested:
            return own
        scales, table = self._nested
        return own + table.size + scales.cost(first // self._nested_block, -(-last // self._nested_block), 1)

    def _blocks(self, start: int, stop: int, width: int) -> tuple[int, int]:
        return start * self.columns // self._block, -(-((stop - 1) * self.columns + width) // self._block)


def _flat(tensor: Tensor) -> Tensor:
    return tensor.shaped(tensor.count, 1)
