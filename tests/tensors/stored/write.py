"""Writes the samples in this folder, each with its format's own library, which the tests do not need.

A sample has one layer, `expected` as that library unpacks it, and the model's config in its metadata.
Written with gptqmodel 7.7.0, auto-round 0.16.1, autoawq 0.2.9, compressed-tensors 0.21.0 and mlx 0.32.5.
"""

import importlib
import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

ROWS, COLUMNS, GROUP = 32, 96, 32


def save(name, tensors, expected, settings, key="quantization_config"):
    tensors = {f"layer.{own}": one.detach().contiguous() for own, one in tensors.items() if one is not None}
    tensors["expected"] = expected.detach().half().contiguous()
    save_file(
        tensors, Path(__file__).with_name(f"{name}.safetensors"), {"config": json.dumps({key: settings})}
    )


def linear():
    torch.manual_seed(0)
    layer = torch.nn.Linear(COLUMNS, ROWS, bias=False).requires_grad_(False)
    layer.weight.normal_().mul_(torch.rand(ROWS, 1) + 0.5)
    return layer


def rounded(bits, groups):
    """A layer whose weights lie on a grid, with its scales and zero points."""
    layer = linear()
    scales = ((torch.rand(ROWS, COLUMNS // GROUP) + 0.5) / 2**bits).half().float()
    zeros = torch.randint(1, 2**bits, scales.shape).float()
    layer.weight.copy_((torch.randint(2**bits, layer.weight.shape) - zeros[:, groups]) * scales[:, groups])
    return layer, scales, zeros


def gptq(bits, version):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import _revert_gptq_v1_qzeros_correction

    groups = torch.from_numpy(np.random.default_rng(0).permutation(COLUMNS) // GROUP).int()
    packed = TorchLinear(bits, GROUP, sym=False, desc_act=True, in_features=COLUMNS, out_features=ROWS)
    packed.pack_original(*rounded(bits, groups), groups)
    packed.post_init()
    expected = packed.dequantize_weight().T
    tensors = {name: getattr(packed, name) for name in ("qweight", "qzeros", "scales", "g_idx")}
    if version == "gptq":
        tensors["qzeros"] = _revert_gptq_v1_qzeros_correction(packed.qzeros, bits)
    settings = {"quant_method": "gptq", "bits": bits, "group_size": GROUP, "checkpoint_format": version}
    save(f"{version}-{bits}", tensors, expected, settings)


def auto_round(name, module, packing):
    packed = importlib.import_module(f"auto_round_extension.torch.{module}").QuantLinear(
        4, GROUP, COLUMNS, ROWS, False
    )
    packed.device = "cpu"
    packed.pack(*rounded(4, torch.arange(COLUMNS) // GROUP), device="cpu")
    settings = {"quant_method": "auto-round", "packing_format": packing}
    save(name, packed.state_dict(), packed(torch.eye(COLUMNS)).T, settings)


def awq():
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    layer, scales, zeros = rounded(4, torch.arange(COLUMNS) // GROUP)
    packed = WQLinear_GEMM.from_linear(layer, 4, GROUP, scales=scales.T, zeros=zeros.T)
    expected = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, GROUP).T
    save(
        "awq", packed.state_dict(), expected, {"quant_method": "awq", "version": "gemm", "group_size": GROUP}
    )


def compressed(name, preset, **changes):
    from compressed_tensors.compressors import compress_module, decompress_module
    from compressed_tensors.quantization import initialize_module_for_quantization, preset_name_to_scheme

    scheme, layer = preset_name_to_scheme(preset, ["Linear"]), linear()
    scheme.weights = scheme.weights.model_copy(update=changes)
    initialize_module_for_quantization(layer, scheme, force_zero_point=not scheme.weights.symmetric)
    layer.requires_grad_(False)
    steps = 2 ** (scheme.weights.num_bits - 1)
    layer.weight_scale.copy_(2.0 ** torch.randint(3, layer.weight_scale.shape) * 2 / steps)
    if hasattr(layer, "weight_global_scale"):
        layer.weight_global_scale.fill_(0.7)
    if not scheme.weights.symmetric:
        layer.weight_zero_point.copy_(torch.randint(-3, 4, layer.weight_scale.shape))
    compress_module(layer)
    tensors = {own: one.clone() for own, one in layer.state_dict().items() if own.startswith("weight")}
    decompress_module(layer)
    groups = {"group_0": {"weights": scheme.weights.model_dump(mode="json")}}
    settings = {"quant_method": "compressed-tensors", "config_groups": groups}
    save(f"compressed-{name}", tensors, layer.weight, settings)


def mlx(bits, mode="affine"):
    import mlx.core as mx

    settings = {"group_size": GROUP, "bits": bits, "mode": mode}
    parts = mx.quantize(mx.array(linear().weight.numpy()).reshape(2, -1, COLUMNS), **settings)
    *arrays, expected = (*parts, mx.dequantize(*parts, **settings).astype(mx.float32))
    tensors = dict(
        zip(("weight", "scales", "biases"), (torch.tensor(np.array(one)) for one in arrays), strict=False)
    )
    save(
        f"mlx-{mode}-{bits}",
        tensors,
        torch.tensor(np.array(expected)).flatten(0, 1),
        settings,
        "quantization",
    )


if __name__ == "__main__":
    for bits in 2, 3, 4, 8:
        gptq(bits, "gptq")
    gptq(4, "gptq_v2")
    auto_round("auto-round-gptq", "qlinear_torch_zp", "auto_round:auto_gptq")
    auto_round("auto-round", "qlinear_torch", "auto_round")
    awq()
    compressed("int4", "W4A16", group_size=GROUP)
    compressed("int4-zero-points", "W4A16_ASYM", group_size=GROUP)
    compressed("int3", "W3A16", group_size=GROUP)
    compressed("int8-packed", "W8A16", group_size=None, strategy="channel")
    compressed("int8", "W8A8")
    compressed("fp8", "FP8")
    compressed("fp8-rows", "FP8_DYNAMIC")
    compressed("fp8-blocks", "FP8_BLOCK", block_structure=[24, 64])
    compressed("nvfp4", "NVFP4A16")
    compressed("mxfp4", "MXFP4A16")
    compressed("mxfp8", "MXFP8A16")
    for bits in 3, 4, 6, 8:
        mlx(bits)
    mlx(4, "mxfp4")
