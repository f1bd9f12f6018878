"""compressed-tensors, and the FP8, NVFP4 and MXFP4 checkpoints of other tools, which differ only in names."""

import math
from typing import Any

import numpy as np

from pree_hf.tensors.base import Matrix
from pree_hf.tensors.matrices import Plain, Transposed
from pree_hf.tensors.quantized.packing import FLOAT4, PackedColumns, PackedRows, integers
from pree_hf.tensors.quantized.parts import FLOATS, Parts, UnsupportedError
from pree_hf.tensors.quantized.scaling import PerBlock, Scaled, Step, as_scales
from pree_hf.tensors.tensor import Tensor

_SCALES = (*FLOATS, "F8_E4M3", "F8_E8M0", "U8")
BYTES = ("I8", "F8_E4M3", "F8_E5M2")


def packed(parts: Parts) -> Matrix:
    words = parts.take(".weight_packed", "I32", "U8")
    scales = parts.take(".weight_scale", *_SCALES)
    if words.dtype == "U8":
        return _float4(parts, words, scales)
    note = parts.model.first_like(parts.take_note(".weight_shape", "I64", "I32"), words, scales)
    *outer, columns = note.raw(0, 1, note.count)[0].tolist()
    fitting = [bits for bits in range(1, 9) if -(-columns * bits // 32) == words.columns]
    parts.require(len(fitting) == 1 and tuple(outer) == words.shape[:-1])
    values = integers(fitting[0], -(2 ** (fitting[0] - 1)))
    zeros: Matrix | None = None
    if (points := parts.find(".weight_zero_point", "I32", "I8")) and points.dtype == "I32":
        if len(points.shape) != 2:
            raise UnsupportedError("Packed zero points of a stack of experts are not read.")
        parts.require(points.rows == -(-words.rows * fitting[0] // 32))
        zeros = Transposed(PackedColumns(points, values, words.rows))
    elif points:
        zeros = as_scales(points)
    return _scaled(parts, PackedRows(words, values, columns), words, scales, zeros)


def with_scale(parts: Parts) -> Matrix:
    """One code in each byte, or ModelOpt's two."""
    scales = parts.take(".weight_scale", *_SCALES)
    if not (codes := parts.find(".weight", *BYTES, "U8")):
        raise UnsupportedError("Its scales belong to weights in a packing that is not read.")
    if codes.dtype == "U8":
        return _float4(parts, codes, scales)
    points = parts.find(".weight_zero_point", *BYTES)
    return _scaled(parts, Plain(codes), codes, scales, as_scales(points) if points else None)


def with_inverse_scale(parts: Parts) -> Matrix:
    """Despite its name, it multiplies too."""
    codes = parts.take("", *BYTES)
    return _scaled(parts, Plain(codes), codes, parts.take("_scale_inv", *_SCALES))


def with_short_names(parts: Parts, suffix: str) -> Matrix:
    """FP8 as DeepSeek's and Mistral's own code names it. Their integers hold two codes of MXFP4."""
    codes, scales = parts.take(".weight", *BYTES), parts.take(suffix, *_SCALES)
    return (
        _float4(parts, codes, scales) if codes.dtype == "I8" else _scaled(parts, Plain(codes), codes, scales)
    )


def mxfp4_experts(parts: Parts) -> Matrix:
    """As gpt-oss stores them. transformers holds each expert transposed."""
    blocks, scales = parts.take("proj_blocks", "U8"), parts.take("proj_scales", "U8")
    parts.require(len(blocks.shape) == 4 and blocks.shape == (*scales.shape, 16))
    codes = PackedRows(blocks.shaped(scales.rows, scales.columns * 16).kept(), FLOAT4, scales.columns * 32)
    scaled = Scaled(codes, (np.multiply, PerBlock(parts, as_scales(scales.kept()), codes)))
    return Transposed(scaled, blocks.shape[0])


def _float4(parts: Parts, pairs: Tensor, scales: Tensor) -> Matrix:
    if (scales.dtype, 2 * pairs.columns / scales.columns) not in (
        ("F8_E4M3", 16),
        ("U8", 32),
        ("F8_E8M0", 32),
    ):
        raise UnsupportedError("Its bytes hold neither NVFP4 nor MXFP4.")
    return _scaled(parts, PackedRows(pairs, FLOAT4, 2 * pairs.columns), pairs, scales)


def _scaled(
    parts: Parts, codes: Matrix, stored: Tensor, scales: Tensor, zeros: Matrix | None = None
) -> Matrix:
    count = math.prod(stored.shape[:-2]) if scales.count > 1 else 1
    block, groups = _declared_block(parts.model.settings), parts.find(".weight_g_idx", "I32", "I64")
    steps: list[Step] = [
        (operation, PerBlock(parts, shared, codes, block, groups, count))
        for operation, shared in ((np.subtract, zeros), (np.multiply, as_scales(scales)))
        if shared
    ]
    for operation, suffix in (np.divide, ".weight_global_scale"), (np.multiply, ".weight_scale_2"):
        if overall := parts.find(suffix, *FLOATS):
            steps.append((operation, PerBlock(parts, as_scales(overall), codes)))
    return Scaled(codes, *steps)


def _declared_block(settings: dict[str, Any]) -> tuple[Any, Any]:
    """It matters only where the last block is cut short."""
    groups = settings.get("config_groups")
    match next(iter(groups.values()), None) if isinstance(groups, dict) else settings:
        case {"weight_block_size": [height, width]} | {"weights": {"block_structure": [height, width]}}:
            return height, width
        case {"weights": {"group_size": width}}:
            return 1, width
    return None, None
