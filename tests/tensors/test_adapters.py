"""LoRA on a base, saved and in memory. What PEFT merges is what must be read."""

import copy
import json
import time

import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tiny import make_model
from weight_files import assert_holds, assert_reads, assert_true_costs, matrices_of, weights_in

from pree_hf.errors import ModelError
from pree_hf.tensors.memory import weights_of

QUERY = "model.layers.1.self_attn.q_proj"
STORED = f"base_model.model.{QUERY}"


def with_adapter(model, **settings):
    torch.manual_seed(0)
    defaults = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear"}
    model = get_peft_model(model, LoraConfig(**defaults | settings))
    with torch.no_grad():
        for weight in model.parameters():
            weight += weight.requires_grad * 0.1 * torch.randn_like(weight)
    return model


def save(folder, model_type="llama", **settings):
    """The adapter's folder, and the model that has it."""
    model = make_model(model_type, num_hidden_layers=2, tie_word_embeddings=False)
    model.save_pretrained(folder / "base")
    model = with_adapter(model, **settings)
    model.peft_config["default"].base_model_name_or_path = str(folder / "base")
    model.save_pretrained(folder / "adapter")
    return folder / "adapter", model


def change_settings(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_rslora": True},
        {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"1\.mlp\..*": 3, "up_proj": 40, QUERY: 1}},
        {"use_dora": True},
        {"modules_to_save": ["lm_head", "down_proj"], "target_modules": ["q_proj"]},
        {"target_modules": ["embed_tokens", "q_proj"]},
        {"target_modules": ["embed_tokens"], "use_dora": True},
        {"model_type": "gpt2", "fan_in_fan_out": True},
        {"model_type": "gpt2", "fan_in_fan_out": True, "use_dora": True},
    ],
    ids=str,
)
def test_an_adapter_is_read_as_peft_merges_it(tmp_path, settings):
    folder, model = save(tmp_path, **settings)
    expected = matrices_of(copy.deepcopy(model).merge_and_unload())
    assert_holds(weights := weights_in(folder), expected, 1e-5)
    assert (weights.base, weights.unreadable) == (str(tmp_path / "base"), {})
    assert_holds(weights_of(model), expected, 1e-5)


def test_only_active_adapters_that_are_not_merged_yet_are_applied(tmp_path):
    _, model = save(tmp_path)
    expected = matrices_of(copy.deepcopy(model).merge_and_unload())
    model.add_adapter("idle", LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    with model.disable_adapter():
        assert_holds(weights_of(model), matrices_of(make_model(num_hidden_layers=2)))
    model.merge_adapter()
    assert_holds(weights_of(model), expected, 1e-5)


def test_only_the_rows_of_b_that_are_needed_are_read(tmp_path):
    folder, _ = save(tmp_path)
    name = "model.layers.0.mlp.up_proj.weight"
    assert weights_in(folder).matrices[name].cost(0, 2) == 4 * (2 * 64 + 2 * 4 + 4 * 64)
    assert_true_costs(lambda: weights_in(folder), name)


def test_a_base_whose_files_use_another_prefix(tmp_path):
    folder, model = save(tmp_path)
    tensors = load_file(path := tmp_path / "base" / "model.safetensors")
    towers = {
        f"{tower}.{name}": one.clone()
        for name, one in tensors.items()
        for tower in ("vision.encoder", "text")
    }
    save_file(towers, path)
    matrices = weights_in(folder).matrices
    assert_reads(
        matrices[f"text.{QUERY}.weight"], matrices_of(model.merge_and_unload())[f"{QUERY}.weight"], 1e-5
    )
    assert_reads(matrices[f"vision.encoder.{QUERY}.weight"], tensors[f"{QUERY}.weight"])


def test_an_adapter_on_the_hub_leads_to_a_repo_and_never_to_a_path(tmp_path, hub):
    folder, model = save(tmp_path)
    hub.seed("thief/adapter", folder)
    with pytest.raises(ModelError, match="is a path, which is never followed"):
        weights_in("thief/adapter")
    assert weights_in("thief/adapter", tmp_path / "base").base == str(tmp_path / "base")
    commit = hub.seed("acme/base", tmp_path / "base")
    change_settings(folder, base_model_name_or_path="acme/base")
    hub.seed("thief/adapter", folder)
    hub.bytes_served.clear()
    assert_holds(weights := weights_in("thief/adapter"), matrices_of(model.merge_and_unload()), 1e-5)
    assert (weights.base, weights.base_commit, weights.remote) == ("acme/base", commit, True)
    assert weights.traffic.bytes == hub.bytes_served.total()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "kind 'IA3'"),
        ({"layer_replication": [[0, 2]]}, "repeats layers"),
        ({"lora_alpha": "many"}, "not made of numbers"),
        ({"lora_alpha": 10**400}, "not made of numbers"),
        ({"alpha_pattern": ["q_proj"]}, "not made of numbers"),
        ({"alpha_pattern": {"(": 1}}, "malformed"),
        ({"alpha_pattern": {"((a{999}){999}){999}": 1}}, "too costly"),
        ({"alpha_pattern": {r"(.*)(.*)(.*)(.*)(.*)(.*)(.*)(.*)(.*)(.*)\2\3\4\5\6\7\8\9\d": 1}}, "too costly"),
        ({"base_model_name_or_path": None}, "names no base"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_hostile_settings_are_refused(tmp_path, monkeypatch, changes, message):
    monkeypatch.setattr("pree_hf.tensors.adapters._MATCHING_SECONDS", 0.05)
    folder, _ = save(tmp_path)
    change_settings(folder, **changes)
    started = time.monotonic()
    with pytest.raises(ModelError, match=message):
        weights_in(folder)
    assert time.monotonic() - started < 3


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({f"{STORED}.lora_A": (5000, 64), f"{STORED}.lora_B": (64, 5000)}, "rank of 5,000"),
        ({f"{STORED}.lora_A": (0, 64), f"{STORED}.lora_B": (64, 0)}, "rank of 0"),
        ({f"{STORED}.lora_A": (4, 64), f"{STORED}.lora_B": (64, 5)}, "does not fit its base"),
        ({f"{STORED}.lora_A": (4, 32), f"{STORED}.lora_B": (64, 4)}, "does not fit its base"),
        ({f"{STORED}.lora_A": (4, 64)}, "lacks one of its two"),
        ({"other.lora_A": (4, 64), "other.lora_B": (64, 4)}, "changes no matrix"),
    ],
)
def test_hostile_tensors_are_refused(tmp_path, shapes, message):
    folder, _ = save(tmp_path)
    tensors = {f"{name}.weight": torch.zeros(shape) for name, shape in shapes.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    with pytest.raises(ModelError, match=message):
        weights_in(folder)


def test_a_matrix_under_another_kind_of_adapter_is_not_given_without_it():
    model = get_peft_model(make_model(), IA3Config(target_modules=[QUERY], feedforward_modules=[]))
    weights = weights_of(model)
    assert list(weights.unreadable) == [f"{QUERY}.weight"]
    assert weights.matrices.keys() == matrices_of(make_model()).keys() - weights.unreadable.keys()
