"""Whole checkpoints in quantised forms. `tensors/stored/` holds a layer of each from its own library."""

import re

import torch
from safetensors.torch import load_file, save_file
from trained import change

GROUP = 32
_LINEAR = re.compile(r"(?!.*vision).*layers\.\d+\..*(proj\w*|\.w\d)\.weight")
_FLOAT4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _fp8(weight, height, width):
    """The codes, a scale for each block, and what they stand for. The last blocks may be cut short."""
    scales = torch.nn.functional.max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)[0] / 448
    each = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[: len(weight), : weight.shape[1]]
    codes = (weight / each).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * each


def _int4(weight, groups):
    """Codes around 8."""
    scales = torch.stack([weight[:, groups == one].abs().amax(1) / 7 for one in groups.unique()], 1).half()
    codes = (weight / scales[:, groups]).round()
    return codes.int() + 8, scales, codes * scales[:, groups].float()


def _words(codes, order=range(8)):
    eights = codes.unflatten(1, (-1, 8))
    return sum(eights[..., one] << 4 * place for place, one in enumerate(order)).int()


def fp8_blocks(weight):
    codes, scales, plain = _fp8(weight, GROUP, GROUP)
    return {"weight": codes, "weight_scale_inv": scales}, plain


def fp8_tensors(weight):
    codes, scales, plain = _fp8(weight, *weight.shape)
    return {"weight": codes, "weight_scale_inv": scales[0, 0], "activation_scale": torch.tensor(1.0)}, plain


def compressed_fp8(weight):
    codes, scales, plain = _fp8(weight, 1, weight.shape[1])
    return {"weight": codes, "weight_scale": scales, "input_scale": torch.ones(1)}, plain


def compressed_int4(weight):
    codes, scales, plain = _int4(weight, torch.arange(weight.shape[1]) // GROUP)
    shape = torch.tensor(weight.shape)
    return {"weight_packed": _words(codes), "weight_scale": scales, "weight_shape": shape}, plain


def gptq(weight):
    groups = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0)).int() // GROUP
    codes, scales, plain = _int4(weight, groups)
    stored = {"qweight": _words(codes).T, "qzeros": _words(torch.full(scales.T.shape, 7)), "scales": scales.T}
    return stored | {"g_idx": groups, "bias": torch.zeros(len(weight))}, plain


def awq(weight):
    codes, scales, plain = _int4(weight, torch.arange(weight.shape[1]) // GROUP)
    words, zeros = _words(codes.T, (0, 2, 4, 6, 1, 3, 5, 7)), _words(torch.full(scales.T.shape, 8))
    return {"qweight": words, "qzeros": zeros, "scales": scales.T}, plain


def mxfp4(experts):
    blocks = experts.mT.unflatten(2, (-1, 32))
    exponents = (blocks.abs().amax(3, keepdim=True) / 6).log2().ceil()
    codes = ((blocks / 2**exponents)[..., None] - _FLOAT4).abs().argmin(4)
    pairs = codes[..., ::2] | codes[..., 1::2] << 4
    stored = {"_blocks": pairs.to(torch.uint8), "_scales": (exponents[..., 0] + 127).to(torch.uint8)}
    return stored, (_FLOAT4[codes] * 2**exponents).flatten(2).mT


SETTINGS = {
    fp8_blocks: {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [GROUP, GROUP]},
    fp8_tensors: {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
    compressed_fp8: {"quant_method": "compressed-tensors", "format": "float-quantized"},
    compressed_int4: {"quant_method": "compressed-tensors", "format": "pack-quantized"},
    gptq: {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": True},
    awq: {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"},
    mxfp4: {"quant_method": "mxfp4"},
}


def quantize(folder, form, **settings):
    """Replace a saved model's weights. Returns the plain tensors that the new ones stand for."""
    stored, plain = {}, load_file(folder / "model.safetensors")
    for name, weight in plain.items():
        if name.endswith("proj") if form is mxfp4 else _LINEAR.fullmatch(name):
            parts, plain[name] = form(weight.float())
            stored |= {name.removesuffix("weight") + own: one for own, one in parts.items()}
        else:
            stored[name] = weight
    assert stored.keys() != plain.keys()
    write_tensors(folder, stored)
    change(folder / "config.json", quantization_config=SETTINGS[form] | settings)
    return {name: one.bfloat16() for name, one in plain.items()}


def write_tensors(folder, tensors):
    tensors = {name: one.clone(memory_format=torch.contiguous_format) for name, one in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def add_tensors(folder, tensors):
    write_tensors(folder, load_file(folder / "model.safetensors") | tensors)
