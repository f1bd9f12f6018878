"""Layers that bitsandbytes quantised, saved and in memory."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tiny import make_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from weight_files import assert_holds, assert_reads, assert_true_costs, matrices_of, weights_in

from pree_hf.errors import ModelError
from pree_hf.tensors.libraries import optional_library
from pree_hf.tensors.memory import weights_of

UP = "model.layers.1.mlp.up_proj.weight"
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
NESTED = NF4 | {"bnb_4bit_use_double_quant": True}


def quantized(folder, settings, hidden_size=96):
    """The model, which is saved in `folder`, and its matrices. Rows of 96 end inside a block."""
    functional = optional_library("bitsandbytes").functional
    make_model(num_hidden_layers=2, hidden_size=hidden_size).save_pretrained(folder)
    config = BitsAndBytesConfig(**settings)
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")
    model.save_pretrained(folder)
    expected = matrices_of(model)
    for name, weight in model.named_parameters():
        if hasattr(weight, "quant_state"):
            expected[name] = functional.dequantize_4bit(weight.data, weight.quant_state)
        elif hasattr(weight, "SCB"):
            expected[name] = functional.int8_vectorwise_dequant(weight.data, weight.SCB)
    return model, expected


@pytest.mark.parametrize(
    "settings",
    [
        NF4,
        NESTED,
        {"load_in_4bit": True},
        NF4 | {"bnb_4bit_quant_storage": "float32"},
        {"load_in_8bit": True},
    ],
    ids=["nf4", "nested", "fp4", "stored as floats", "int8"],
)
def test_layers_are_read_as_the_library_unpacks_them(tmp_path, settings):
    model, expected = quantized(tmp_path, settings)
    assert_holds(weights_in(tmp_path), expected, 1e-6)
    assert_holds(weights_of(model), expected, 1e-6)
    assert_true_costs(lambda: weights_in(tmp_path), UP)


def test_opening_reads_the_shapes_of_one_layer_only(tmp_path):
    quantized(tmp_path, NF4)
    assert weights_in(tmp_path).traffic.requests == 2 + 7


def test_int8_after_a_forward_pass_which_moves_its_scales(tmp_path):
    model, expected = quantized(tmp_path, {"load_in_8bit": True})
    model(torch.tensor([[1, 2]]))
    assert_holds(weights_of(model), expected, 1e-6)


@pytest.mark.parametrize("settings", [NF4, NESTED], ids=["nf4", "nested"])
def test_a_layer_that_was_repacked_for_the_cpu_is_read_and_left_so(tmp_path, settings):
    model, expected = quantized(tmp_path, settings, hidden_size=128)
    weight, functional = model.get_parameter(UP), optional_library("bitsandbytes").functional
    weight.data, state = functional._convert_weight_packed_for_cpu(weight.data, weight.quant_state)
    before = weight.data.clone(), dict(vars(state))
    # Repacking rounds the scales to bfloat16.
    assert_reads(weights_of(model).matrices[UP], expected[UP], 2**-8)
    assert torch.equal(weight.data, before[0]) and vars(state) == before[1]


def test_an_adapter_on_a_quantised_base(tmp_path):
    model, expected = quantized(tmp_path / "base", NESTED)
    model = get_peft_model(model, LoraConfig(target_modules=["up_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    layer = model.get_base_model().get_submodule(UP.removesuffix(".weight"))
    merged = expected[UP] + layer.get_delta_weight("default").detach()
    assert_reads(weights_in(tmp_path / "adapter").matrices[UP], merged, 1e-5)
    assert_reads(weights_of(model).matrices[UP], merged, 1e-5)


def test_inconsistent_tensors_never_reach_the_library(tmp_path):
    quantized(tmp_path, NESTED)
    sound = {name: one.clone() for name, one in load_file(tmp_path / "model.safetensors").items()}
    note = "quant_state.bitsandbytes__nf4"
    state = json.loads(bytes(sound[f"{UP}.{note}"]))
    changes = [{"shape": [2**40, 2**40]}, {"shape": [96, 256]}, {"shape": [-256, -96]}, {"shape": None}]
    changes += [{"blocksize": 0}, {"blocksize": 32}, {"nested_blocksize": 64}, {"nested_offset": "x"}]
    texts = [json.dumps(state | change).encode() for change in changes] + [b"[", bytes(5000)]
    damage = [{f"{UP}.{note}": torch.tensor(list(text), dtype=torch.uint8)} for text in texts]
    for name in UP, f"{UP}.absmax", f"{UP}.nested_absmax", f"{UP}.nested_quant_map":
        damage += [{name: sound[name][:-1]}, {name: None}]
    for change in damage:
        tensors = {name: one for name, one in (sound | change).items() if one is not None}
        save_file(tensors, tmp_path / "model.safetensors")
        with pytest.raises(ModelError, match="is damaged"):
            weights_in(tmp_path).matrices[UP].read(0, 256)
