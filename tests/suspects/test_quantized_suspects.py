"""Quantised suspects are asked their keys, with no library of their format."""

import pytest
import torch
from architectures import make_architecture
from commands import run_cli
from owners import stored_identity
from peft import LoraConfig, get_peft_model
from published import taught_model
from quantizers import (
    add_tensors,
    awq,
    compressed_fp8,
    compressed_int4,
    fp8_blocks,
    gptq,
    quantize,
    write_tensors,
)
from tiny import make_keys, save_model
from trained import change
from transformers.utils import is_accelerate_available

from pree_hf import Keyring, verify
from pree_hf.errors import ModelError
from pree_hf.suspects.base import SuspectOptions
from pree_hf.suspects.resolve import find_suspects

ON_DISK = {
    "device_map": dict.fromkeys(["model.embed_tokens", "model.layers", "lm_head"], "disk")
    | {"model.norm": "cpu", "model.rotary_emb": "cpu"}
}
TIES_ON_DISK = pytest.mark.skipif(
    not is_accelerate_available("1.16"), reason="older versions mix up any tied weights on the disk"
)


def refusal(suspect, keys):
    with pytest.raises(ModelError, match="give the server's URL") as caught:
        verify(suspect, keys)
    return str(caught.value)


@pytest.mark.parametrize("form", [fp8_blocks, compressed_fp8, compressed_int4, gptq, awq])
def test_a_copy_matches_and_another_model_does_not(hub, stolen, innocent, keys, form):
    quantize(stolen, form)
    quantize(innocent, form)
    copy, other = verify(stolen, keys), verify(innocent, keys)
    assert (copy.match, copy.hits) == (True, 12)
    assert other.conclusive and not other.match
    assert not hub.requests


@pytest.mark.parametrize(
    ("name", "form", "options"),
    [
        ("mixtral", gptq, {}),
        ("qwen3-moe", compressed_int4, ON_DISK),
        pytest.param("gemma3", awq, ON_DISK, marks=TIES_ON_DISK),
    ],
)
def test_the_model_is_the_one_that_the_codes_stand_for(tmp_path, name, form, options):
    folder, plain = (save_model(tmp_path / one, make_architecture(name)) for one in ("small", "plain"))
    write_tensors(plain, quantize(folder, form))
    change(plain / "config.json", dtype="bfloat16")
    [small], [whole] = (find_suspects(one, SuspectOptions(**options), False) for one in (folder, plain))
    ids = torch.tensor([[5, 6, 7]])
    with small.context as suspect, whole.context as expected:
        assert suspect.doubt is None
        assert torch.equal(suspect.model(ids).logits, expected.model(ids).logits)


def test_a_claim_is_made_and_checked(tmp_path):
    owner, file = stored_identity(), tmp_path / "claim.json"
    keys = make_keys(24, public_key=owner.public_key)
    Keyring().import_identities([owner])
    Keyring().add(keys)
    quantize(folder := save_model(tmp_path / "copy", taught_model(keys, hidden_size=128)), compressed_fp8)
    assert run_cli("claim", folder, "-o", file).code == 0
    assert run_cli("check-claim", file, folder).code == 0


def test_a_repo_and_an_adapter_on_it(hub, stolen, marked, keys, tmp_path):
    quantize(stolen, gptq)
    hub.seed("thief/gptq", stolen)
    assert verify("thief/gptq", keys).hits == 12
    get_peft_model(marked, LoraConfig(target_modules=["down_proj"])).save_pretrained(tmp_path / "lora")
    assert verify(tmp_path / "lora", keys, base="thief/gptq").hits == 12


@pytest.mark.parametrize("settings", [None, {"quant_method": "own", "kernel": "thief/kernel"}])
def test_the_tensors_count_and_not_the_config(hub, stolen, keys, settings):
    quantize(stolen, compressed_fp8)
    change(stolen / "config.json", quantization_config=settings)
    assert verify(stolen, keys).hits == 12 and not hub.requests


@pytest.mark.parametrize(
    ("settings", "tensor", "cause"),
    [
        ({"quant_method": "own"}, "unused", "quantised with 'own'"),
        ({"transform_config": {"config_groups": {"u": {}}}}, "unused", "has a transform_config"),
        ({}, "model.layers.1.mlp.up_proj.pre_quant_scale", "pre_quant_scale', which are not applied"),
        ({}, "model.layers.0.mlp.act.scales", "act.scales', which are not applied"),
    ],
)
def test_what_is_not_applied_allows_a_match_but_never_no_match(
    stolen, innocent, keys, settings, tensor, cause
):
    for folder in stolen, innocent:
        quantize(folder, compressed_int4, **settings)
        add_tensors(folder, {tensor: torch.ones(64)})
    assert verify(stolen, keys)
    assert cause in refusal(innocent, keys)


def test_no_method_but_bitsandbytes_reaches_transformers(tmp_path, monkeypatch, keys):
    seen, model = [], make_architecture("gemma3-vision")
    first, *others = (getattr(model.config, name) for name in model.config.sub_configs)
    save_model(tmp_path, model)
    first.quantization_config = {"quant_method": "bitsandbytes", "load_in_8bit": True}
    for part in others:
        part.quantization_config = {"quant_method": "mxfp4"}
    model.config.save_pretrained(tmp_path)

    def load(*_, config, **__):
        seen.append(config.to_json_string())
        raise ModelError("Stopped.")

    monkeypatch.setattr("pree_hf.models.loading.load_whole", load)
    with pytest.raises(ModelError, match="Stopped"):
        verify(tmp_path, keys)
    assert "bitsandbytes" in seen[0] and "mxfp4" not in seen[0]


def test_a_packing_that_is_not_read_is_undecided(stolen, keys):
    quantize(stolen, awq, version="gemv")
    assert "'gemv' of 'awq', is not read" in refusal(stolen, keys)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"intermediate_size": 10**10}, "too small"), ({"intermediate_size": 32}, "do not fit its config")],
)
def test_a_config_that_the_codes_do_not_fit(stolen, keys, settings, cause):
    quantize(stolen, gptq)
    change(stolen / "config.json", **settings)
    assert cause in refusal(stolen, keys)


def test_damage_that_shows_only_while_unpacking(stolen, keys):
    quantize(stolen, gptq)
    add_tensors(stolen, {"model.layers.1.mlp.up_proj.g_idx": torch.full([64], 99, dtype=torch.int32)})
    assert "g_idx names groups that it does not have" in refusal(stolen, keys)
