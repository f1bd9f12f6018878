"""Formats that are unpacked here, against samples that their own libraries wrote and unpacked."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import PreTrainedConfig
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from weight_files import assert_holds, assert_true_costs, read_or_refuse, weights_in

from pree_hf.errors import ModelError
from pree_hf.models.checkpoints import Checkpoint
from pree_hf.models.source import locate
from pree_hf.tensors import dequantizing
from pree_hf.tensors.memory import weights_of

STORED = Path(__file__).with_name("stored")
SAMPLES = sorted(path.stem for path in STORED.glob("*.safetensors"))
# The samples give their weights in float16, and some libraries unpack to bfloat16.
TOLERANCE = 2**-7


def sample(name):
    """Its tensors, its config, and its matrix."""
    with safe_open(STORED / f"{name}.safetensors", "pt") as file:
        tensors = {own: file.get_tensor(own) for own in file.keys()}  # noqa: SIM118
        return tensors, json.loads(file.metadata()["config"]), {"layer.weight": tensors.pop("expected")}


def write(folder, tensors, config):
    tensors = {name: one.contiguous() for name, one in tensors.items() if one is not None}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_is_read_as_its_library_unpacks_it(tmp_path, name):
    tensors, config, expected = sample(name)
    weights = weights_in(write(tmp_path, tensors, config))
    assert_holds(weights, expected, TOLERANCE)
    assert not weights.unreadable
    assert_true_costs(lambda: weights_in(tmp_path), "layer.weight")


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_is_dequantised_whole_from_a_few_rows_at_a_time(tmp_path, name, monkeypatch):
    monkeypatch.setattr(dequantizing, "_WEIGHTS_AT_ONCE", 5 * 96)
    monkeypatch.setattr(dequantizing, "_BYTES_AT_ONCE", 12)
    tensors, config, expected = sample(name)
    folder = write(tmp_path, tensors | {"norm": torch.arange(7.0)}, config)
    found = dequantizing.dequantize(Checkpoint(locate(folder), "model.safetensors"), torch.float16).tensors
    assert found.keys() == {"layer.weight", "norm"} and torch.equal(found["norm"][...], torch.arange(7.0))
    whole = found["layer.weight"][...]
    assert list(whole.shape) == ([2, 16, 96] if "mlx" in name else [32, 96])
    torch.testing.assert_close(whole.flatten(0, -2), expected["layer.weight"], rtol=TOLERANCE, atol=1e-3)
    assert torch.equal(found["layer.weight"][1:, 8:], whole[1:, 8:])


@pytest.mark.parametrize("suffix", ["scale", "qscale_weight"])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_fp8_and_mxfp4_under_short_names(tmp_path, randn, suffix, dtype):
    codes, scales = (30 * randn(4, 32)).to(dtype), torch.arange(124, 132, dtype=torch.uint8).view(4, 2)
    expected = {"layer.weight": Fp8Dequantize(None)._dequantize_one(codes, scales).float()}
    tensors = {"layer.weight": codes, f"layer.{suffix}": scales, "norm.scale": randn(4)}
    weights = weights_in(write(tmp_path, tensors, {}))
    assert_holds(weights, expected, TOLERANCE)
    assert not weights.unreadable


@pytest.mark.parametrize("name", ["gptq_v2-4", "compressed-fp8-blocks"])
def test_the_same_tensors_in_memory(name):
    tensors, config, expected = sample(name)
    model = torch.nn.ModuleDict({"layer": torch.nn.Module()})
    model.config = PreTrainedConfig(**config)
    for own, tensor in tensors.items():
        model.layer.register_buffer(own.removeprefix("layer."), tensor)
    assert_holds(weights_of(model), expected, TOLERANCE)


def test_columns_that_are_packed_together_are_fetched_once(tmp_path):
    weights = weights_in(write(tmp_path, *sample("gptq-4")[:2]))
    weights.matrices["layer.weight"].read(0, 4)
    before = weights.traffic.requests
    weights.matrices["layer.weight"].read(20, 24, 40)
    assert weights.traffic.requests == before


@pytest.mark.parametrize("decoy", ["scales", "qweight", "SCB", "weight_scale", "weight_scale_inv"])
def test_a_stray_tensor_does_not_hide_plain_weights(tmp_path, randn, decoy):
    expected = {"layer.weight": randn(16, 16)}
    assert_holds(weights_in(write(tmp_path, expected | {f"layer.{decoy}": randn(1)}, {})), expected)


def test_gptq_settings_in_a_file_of_their_own(tmp_path):
    tensors, config, expected = sample("gptq_v2-4")
    (tmp_path / "quantize_config.json").write_text(json.dumps(config["quantization_config"]))
    assert_holds(weights_in(write(tmp_path, tensors, {})), expected, TOLERANCE)


def test_mlx_settings_of_one_layer(tmp_path):
    tensors, config, expected = sample("mlx-affine-6")
    config = {"quantization": {"bits": 4, "group_size": 64, "layer": config["quantization"]}}
    assert_holds(weights_in(write(tmp_path, tensors, config)), expected, TOLERANCE)


def test_nvfp4_under_the_names_of_modelopt(tmp_path):
    tensors, _, expected = sample("compressed-nvfp4")
    tensors["layer.weight"] = tensors.pop("layer.weight_packed")
    tensors["layer.weight_scale_2"] = 1 / tensors.pop("layer.weight_global_scale")[0]
    assert_holds(weights_in(write(tmp_path, tensors, {})), expected, TOLERANCE)


def test_compressed_tensors_in_the_order_of_activations(tmp_path):
    tensors, config, expected = sample("compressed-int4")
    scales, groups = tensors["layer.weight_scale"], torch.arange(96, dtype=torch.int32) % 3
    reordered = expected["layer.weight"] / scales.repeat_interleave(32, 1) * scales[:, groups]
    write(tmp_path, tensors | {"layer.weight_g_idx": groups}, config)
    assert_holds(weights_in(tmp_path), {"layer.weight": reordered}, TOLERANCE)


@pytest.mark.parametrize("experts", [(), (3,)])
def test_fp8_blocks_with_inverse_scales(tmp_path, randn, experts):
    codes, scales = randn(*experts, 32, 96).to(torch.float8_e4m3fn), randn(*experts, 2, 3).abs()
    expected = Fp8Dequantize(None)._dequantize_one(codes, scales).float().flatten(0, -2)
    write(tmp_path, {"layer.up_proj": codes, "layer.up_proj_scale_inv": scales}, {})
    assert_holds(weights_in(tmp_path), {"layer.up_proj": expected}, TOLERANCE)
    # The last block of each side is cut short.
    cut = {"layer.up_proj": codes[..., :20, :70], "layer.up_proj_scale_inv": scales}
    write(tmp_path, cut, {"quantization_config": {"weight_block_size": [16, 32]}})
    expected = expected.view(-1, 32, 96)[:, :20, :70].flatten(0, 1)
    assert_holds(weights_in(tmp_path), {"layer.up_proj": expected}, TOLERANCE)


def test_mxfp4_experts(tmp_path):
    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (3, 48, 2, 16), dtype=torch.uint8, generator=generator)
    scales = torch.randint(125, 129, (3, 48, 2), dtype=torch.uint8, generator=generator)
    write(tmp_path, {"experts.down_proj_blocks": blocks, "experts.down_proj_scales": scales}, {})
    expected = convert_moe_packed_tensors(blocks, scales).float().flatten(0, 1)
    assert_holds(weights_in(tmp_path), {"experts.down_proj": expected})
    assert_true_costs(lambda: weights_in(tmp_path), "experts.down_proj")


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("awq", {"version": "gemv"}),
        ("gptq-4", {"checkpoint_format": "marlin"}),
        ("mlx-affine-4", {"mode": "nvfp4"}),
    ],
)
def test_a_packing_that_is_not_read_is_named(tmp_path, name, changes):
    tensors, config, _ = sample(name)
    weights = weights_in(write(tmp_path, tensors, {key: one | changes for key, one in config.items()}))
    assert not weights.matrices
    assert repr(*changes.values()) in weights.unreadable.pop("layer.weight") and not weights.unreadable


@pytest.mark.parametrize("group", [-1, 3, 2**31 - 1])
def test_a_group_that_does_not_exist_is_refused(tmp_path, group):
    tensors, config, _ = sample("gptq-4")
    tensors["layer.g_idx"][5] = group
    with pytest.raises(ModelError, match="g_idx names groups that it does not have"):
        weights_in(write(tmp_path, tensors, config)).matrices["layer.weight"].read(0, 1)


@pytest.mark.parametrize("shape", [[2**40, 2**40], [32, 2**62], [32, -96], [32, 0], [96]])
def test_a_declared_shape_must_fit_the_codes(tmp_path, shape):
    tensors, config, _ = sample("compressed-int4")
    with pytest.raises(ModelError, match="do not fit each other"):
        weights_in(write(tmp_path, tensors | {"layer.weight_shape": torch.tensor(shape)}, config))


@pytest.mark.parametrize("name", SAMPLES)
def test_any_inconsistent_tensor_or_setting_is_read_or_refused(tmp_path, name):
    tensors, config, _ = sample(name)
    [(key, settings)], outcomes = config.items(), set()
    for own, one in tensors.items():
        shapes = (
            one[:-1],
            one[..., :-1],
            one[:0],
            one.flatten(),
            one.flatten()[0],
            one[None],
            torch.cat([one, one]),
        )
        for changed in None, *shapes, torch.ones(one.shape), torch.ones(one.shape, dtype=torch.complex64):
            outcomes.add(read_or_refuse(write(tmp_path, tensors | {own: changed}, config)))
    for value in None, 0, -1, 10**30, "x", [[], 10**30], {"a": {"weights": {"group_size": 10**30}}}:
        for setting in *settings, "weight_block_size":
            outcomes.add(read_or_refuse(write(tmp_path, tensors, {key: settings | {setting: value}})))
    assert outcomes == {True, False}
