"""MLX's quantised layers. Its own library is built for few systems."""

import numpy as np

from pree_hf.tensors.base import Matrix
from pree_hf.tensors.quantized.packing import FLOAT4, PackedRows, integers
from pree_hf.tensors.quantized.parts import FLOATS, Parts, UnsupportedError
from pree_hf.tensors.quantized.scaling import PerBlock, Scaled, as_scales


def mlx(parts: Parts) -> Matrix:
    if not (words := parts.find(".weight", "U32")):
        raise UnsupportedError("Its scales belong to weights in a packing that is not read.")
    own = parts.model.settings.get(parts.stem)
    settings = own if isinstance(own, dict) else parts.model.settings
    mode, group = settings.get("mode", "affine"), settings.get("group_size")
    scales, biases = parts.take(".scales", *FLOATS, "U8"), parts.find(".biases", *FLOATS)
    if mode not in ("affine", "mxfp4"):
        raise UnsupportedError(f"MLX's mode {mode!r:.40} is not read.")
    if type(group) is not int or group < 1:
        raise parts.inconsistent("config.json gives no size of its groups")
    columns = group * scales.columns
    bits, rest = divmod(32 * words.columns, columns)
    parts.require(
        2 <= bits <= 8 and not rest and len(words.shape) > 1 and words.shape[:-1] == scales.shape[:-1]
    )
    parts.require(bits == settings.get("bits", bits), "its bits are not those in config.json")
    if mode == "mxfp4":
        parts.require(bits == 4)
        codes = PackedRows(words, FLOAT4, columns)
        return Scaled(codes, (np.multiply, PerBlock(parts, as_scales(scales), codes)))
    if not biases or biases.shape != scales.shape:
        raise parts.inconsistent("it has no bias for each scale")
    codes = PackedRows(words, integers(bits), columns)
    steps = (np.multiply, scales), (np.add, biases)
    return Scaled(codes, *((step, PerBlock(parts, as_scales(shared), codes)) for step, shared in steps))
