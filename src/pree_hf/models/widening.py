"""Multiplying by half-precision matrices in float32, without a float32 copy of them.

A CPU without bfloat16 instructions is several times faster in float32, but a copy of a model's weights in
it would treble their memory.
"""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten
_OTHER_PRODUCTS = (_aten.bmm.default, _aten.baddbmm.default, _aten._grouped_mm.default)
_HALF = (torch.bfloat16, torch.float16)
# So many values of a matrix are widened at a time, and are still in the CPU's cache when they are used.
_PIECE = 2**20


class WidenedProducts(TorchDispatchMode):
    """It works beneath autograd, so it serves a backward pass too, and whatever layer holds the matrix."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _aten.mm.default and any(map(_is_half, args)):
            return _product(*args).to(torch.promote_types(args[0].dtype, args[1].dtype))
        if func is _aten.addmm.default and any(map(_is_half, args)):
            product = _product(*args[1:]).mul_(kwargs.get("alpha", 1))
            return product.add_(args[0], alpha=kwargs.get("beta", 1)).to(args[1].dtype)
        if func in _OTHER_PRODUCTS and any(map(_is_half, args)):
            widened = [one.float() if _is_half(one) else one for one in args]
            return func(*widened, **kwargs).to(args[0].dtype)
        return func(*args, **kwargs)


def _is_half(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in _HALF


def _product(rows: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """The matrix is cut along the side on which its pieces are contiguous."""
    rows = rows.float()
    product = rows.new_zeros(len(rows), matrix.shape[1])
    by_columns = matrix.stride(0) == 1
    stored = matrix.T if by_columns else matrix
    height = max(1, _PIECE // max(1, stored.shape[1]))
    buffer = rows.new_empty(stored[:height].shape)
    for start in range(0, len(stored), height):
        part = slice(start, start + height)
        piece = buffer[: len(stored[part])].copy_(stored[part])
        if by_columns:
            torch.mm(rows, piece.T, out=product[:, part])
        else:
            product.addmm_(rows[:, part], piece)
    return product
