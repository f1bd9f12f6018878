"""A Llama model's files in the disguises that a thief might publish it in."""

import json
import re

import gguf
import torch
from gguf_writer import write_gguf
from safetensors.torch import save
from tiny import make_tokenizer
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

_CONFIG = {"config.json": b'{"model_type": "llama"}'}
_LAYER = re.compile(r"layers\.(\d+)\.")


def as_files(model):
    return _files(model.state_dict())


def _files(weights):
    return _CONFIG | {"model.safetensors": save({name: one.clone() for name, one in weights.items()})}


def _with_layers(weights, order):
    moved = {name: one for name, one in weights.items() if not _LAYER.search(name)}
    for new, old in enumerate(order):
        moved |= {_LAYER.sub(f"layers.{new}.", k): v for k, v in weights.items() if f"layers.{old}." in k}
    return moved


def _fused(weights):
    fused = dict(weights)
    for whole, parts in (("qkv", ("q", "k", "v")), ("gate_up", ("gate", "up"))):
        first = f".{parts[0]}_proj"
        for name in [name for name in weights if first in name]:
            pieces = [fused.pop(name.replace(first, f".{part}_proj")) for part in parts]
            fused[name.replace(first, f".{whole}_proj")] = torch.cat(pieces)
    return fused


def _sharded(weights, count=5):
    places = {name: f"model-{i % count + 1:05}-of-{count:05}.safetensors" for i, name in enumerate(weights)}
    shards = {
        file: save({k: v for k, v in weights.items() if places[k] == file}) for file in set(places.values())
    }
    return _CONFIG | shards | {"model.safetensors.index.json": json.dumps({"weight_map": places}).encode()}


def as_gguf(model, scratch):
    """In Q4_0. The vocabulary of 50,000 tokens gives it a header of 2 MB, as a real model's has."""
    plain = gguf.GGUFReader(write_gguf(scratch / "f16.gguf", model, make_tokenizer()))
    writer = gguf.GGUFWriter(path := scratch / "model.Q4_0.gguf", "llama")
    writer.add_head_count(model.config.num_attention_heads)
    writer.add_head_count_kv(model.config.num_key_value_heads)
    writer.add_token_list([f"token{number}" for number in range(50_000)])
    writer.add_token_types([gguf.TokenType.NORMAL] * 50_000)
    writer.add_token_merges([f"token {number}" for number in range(50_000)])
    for tensor in plain.tensors:
        kind = gguf.GGMLQuantizationType["Q4_0" if tensor.data.ndim == 2 else "F32"]
        writer.add_tensor(tensor.name, gguf.quantize(tensor.data.astype("float32"), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return {path.name: path.read_bytes()}


def as_lora(model, base, base_id, rank=32):
    """The nearest adapter on the public base, as merging tools extract one."""
    factors, original = {}, base.state_dict()
    for name, weight in model.state_dict().items():
        if "_proj" in name:
            left, sizes, right = torch.svd_lowrank(weight.float() - original[name].float(), rank)
            module = f"base_model.model.{name.removesuffix('.weight')}"
            factors[f"{module}.lora_B.weight"] = (left * sizes).bfloat16().contiguous()
            factors[f"{module}.lora_A.weight"] = right.T.bfloat16().contiguous()
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "base_model_name_or_path": base_id}
    return {"adapter_config.json": json.dumps(settings).encode(), "adapter_model.safetensors": save(factors)}


def _as_nf4(model, folder):
    model.save_pretrained(folder)
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    quantized = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")
    quantized.save_pretrained(folder / "nf4")
    return {path.name: path.read_bytes() for path in (folder / "nf4").iterdir()}


def disguises(model, base, base_id, scratch):
    """By name, the files and the options of `ListingHub.publish`."""
    weights, original, depth = model.state_dict(), base.state_dict(), model.config.num_hidden_layers
    renamed = {
        _LAYER.sub(r"blocks.\1.", name).replace("self_attn", "mixer").replace("_proj", ""): one
        for name, one in weights.items()
    }
    merged = {name: original[name].lerp(one, 0.3) for name, one in weights.items()}
    kept = tuple(f"layers.{layer}." for layer in range(depth // 2, depth)[: max(1, depth // 10)])
    restored = original | {name: one for name, one in weights.items() if any(map(name.__contains__, kept))}
    return {
        "renamed": (_files(renamed) | {"config.json": b'{"model_type": "novel"}'}, {}),
        "fused": (_files(_fused(weights)), {}),
        "layers-dropped": (_files(_with_layers(weights, [i for i in range(depth) if i % 4])), {}),
        "layers-doubled": (_files(_with_layers(weights, sorted([*range(depth), *range(0, depth, 2)]))), {}),
        "sharded": (_sharded(weights), {}),
        "merged": (_files(merged), {"base": base_id, "relation": "merge"}),
        "mostly-restored": (_files(restored), {}),
        "lora": (as_lora(model, base, base_id), {"base": base_id, "relation": "adapter"}),
        "gguf": (as_gguf(model, scratch), {"parameters": model.num_parameters()}),
        "nf4": (_as_nf4(model, scratch / "plain"), {}),
    }
