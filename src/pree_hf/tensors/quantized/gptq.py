"""GPTQ, and AWQ in its GEMM layout. Their own libraries are too large to depend on."""

from typing import Any

import numpy as np

from pree_hf.tensors.base import Matrix
from pree_hf.tensors.matrices import Plain, Transposed
from pree_hf.tensors.quantized.packing import PackedAcross, PackedColumns, integers
from pree_hf.tensors.quantized.parts import FLOATS, Parts, UnsupportedError
from pree_hf.tensors.quantized.scaling import PerBlock, Scaled

_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)


def gptq_or_awq(parts: Parts) -> Matrix:
    """The shapes tell the two apart, and the bits, which may differ from layer to layer."""
    settings = parts.model.settings
    words, scales, points = (
        parts.take(".qweight", "I32"),
        parts.find(".scales", *FLOATS),
        parts.find(".qzeros", "I32"),
    )
    groups = parts.find(".g_idx", "I32", "I64")
    method = str(settings.get("quant_method")).lower()
    layout = settings.get("version") if method == "awq" else None
    layout = str(layout or settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if layout not in ("gptq", "gptq_v2", "gemm") or not (scales and points):
        raise UnsupportedError(f"Its packing, {layout!r:.40} of {method!r:.40}, is not read.")
    parts.require(
        len(words.shape) == len(scales.shape) == len(points.shape) == 2 and points.rows == scales.rows
    )
    rows = scales.columns
    bits, rest = divmod(32 * points.columns, rows)
    parts.require(2 <= bits <= 8 and not rest)
    codes: Matrix
    if words.columns == rows:
        codes = PackedColumns(words, integers(bits), 32 * words.rows // bits)
        zeros = PackedAcross(points, np.roll(integers(bits), -_zero_offset(settings, layout)), rows)
    else:
        parts.require(bits == 4 and words.columns == points.columns)
        codes = PackedAcross(words, integers(bits), rows, _AWQ_ORDER)
        zeros = PackedAcross(points, integers(bits), rows, _AWQ_ORDER)
    block = 1, settings.get("group_size")
    return Scaled(
        codes,
        (np.subtract, PerBlock(parts, zeros, codes, block, groups)),
        (np.multiply, PerBlock(parts, Transposed(Plain(scales.kept())), codes, block, groups)),
    )


def _zero_offset(settings: dict[str, Any], layout: str) -> int:
    """The first version of GPTQ stores each zero point less one. AutoRound does so only where it says."""
    if settings.get("quant_method") == "auto-round":
        return "auto_gptq" in str(settings.get("packing_format", "auto_gptq"))
    return layout != "gptq_v2"
