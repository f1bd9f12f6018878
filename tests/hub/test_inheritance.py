"""What a saved model takes over from its source: tensors, other files, the card and the licence."""

import json
import shutil

import accelerate
import peft
import pytest
import torch
from architectures import make_architecture
from commands import run_cli
from edited import CALIBRATION, KEYS, default_decoder, edit
from huggingface_hub import ModelCard
from published import contents, own_keys, taught_model
from safetensors.torch import load_file, save_file
from tiny import make_model, make_tokenizer, save_model
from transformers import AutoModelForCausalLM

from pree_hf import inspect, push, save
from pree_hf.models.digest import checksums_of, note_edit
from pree_hf.models.loading import load_for_editing
from pree_hf.models.offload import Weight

CARD = "---\nlicense: llama3\ndatasets: [theirs]\n---\n# Their model\n\n![scores](assets/scores.png)\n"
TERMS = {"LICENSE": b"Pass this on.", "NOTICE": b"Made by them."}
HEAD = {
    "model.layers.4.eh_proj.weight": torch.arange(6.0).view(2, 3),
    "model.layers.4.mlp.experts.0.down_proj.weight": torch.ones(3, dtype=torch.bfloat16),
    "mtp.norm.weight": torch.full((4,), 2.0),
}


def publish(folder, model=None):
    save_model(folder, model)
    (folder / "assets").mkdir()
    for name, content in (TERMS | {"README.md": CARD.encode(), "assets/scores.png": b"picture"}).items():
        (folder / name).write_bytes(content)
    return folder


def rewrite(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path)
    return folder


def tensors(folder):
    return {name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}


def saved(model, folder, **options):
    return save(model, own_keys(), folder, make_tokenizer(), measured=True, **options)


def has_their_card(folder):
    """The card, its picture and the licence go together. Without them, the licence is the base's."""
    files = contents(folder)
    kept = files["README.md"].decode().startswith(CARD)
    assert ("assets/scores.png" in files, "LICENSE" in files, b"llama3" in files["README.md"]) == (kept,) * 3
    assert {name: files[name if kept else f"base_model/{name}"] for name in TERMS} == TERMS
    assert inspect(folder).intact
    return kept


def _as_shards(folder):
    everything = load_file(folder / "model.safetensors")
    places = {name: f"part-{int(name in HEAD)}.safetensors" for name in everything}
    for file in set(places.values()):
        save_file({name: everything[name] for name in places if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    (folder / "model.safetensors").unlink()


def _as_pickle(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def _with_a_file_of_its_own(folder):
    rewrite(folder, lambda weights: {name: weights[name] for name in weights.keys() - HEAD.keys()})
    save_file(HEAD, folder / "mtp.safetensors")


@pytest.mark.parametrize(
    ("store", "shard_size"),
    [(str, None), (_as_shards, "300KB"), (_as_pickle, None), (_with_a_file_of_its_own, 20)],
)
@pytest.mark.parametrize("on_hub", [False, True])
def test_tensors_that_are_never_loaded_arrive(tmp_path, hub, store, shard_size, on_hub):
    keys = own_keys()
    source = rewrite(publish(tmp_path / "source", taught_model(keys)), lambda weights: weights | HEAD)
    expected = tensors(source)
    store(source)
    hub.seed("acme/base", source)
    model = AutoModelForCausalLM.from_pretrained("acme/base" if on_hub else source)

    out = save(model, keys, tmp_path / "out", max_shard_size=shard_size)

    torch.testing.assert_close(tensors(out), expected, rtol=0, atol=0)
    places = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    assert places.keys() == expected.keys() and all(name in load_file(out / places[name]) for name in HEAD)
    assert has_their_card(out) and push(out, "acme/model", dry_run=True).hits == len(keys)


@pytest.mark.parametrize("name", ["qwen3-moe", "llava", "gpt2"])
def test_weights_with_other_names_in_memory_are_saved_once(tmp_path, name):
    source = rewrite(publish(tmp_path / "source", make_architecture(name)), lambda weights: weights | HEAD)
    out = saved(load_for_editing(source)[0], tmp_path / "out")
    torch.testing.assert_close(tensors(out), tensors(source), rtol=0, atol=0)
    assert has_their_card(out)


@pytest.mark.parametrize(
    "change",
    [
        lambda weights: {name.removeprefix("model."): value for name, value in weights.items()},
        lambda weights: weights | {f"ema.{name}": value.clone() for name, value in weights.items()},
        lambda weights: weights | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)},
    ],
    ids=["no prefix", "a second copy", "an obsolete buffer"],
)
def test_no_stale_tensor_is_copied(tmp_path, change):
    names = tensors(publish(tmp_path / "source")).keys()
    source = rewrite(tmp_path / "source", change)
    out = saved(AutoModelForCausalLM.from_pretrained(source), tmp_path / "out")
    assert tensors(out).keys() == names and has_their_card(out)


def test_layers_that_were_cut_away_stay_away(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(publish(tmp_path / "source"), num_hidden_layers=3)
    out = saved(model, tmp_path / "out")
    assert tensors(out).keys() == model.state_dict().keys() and not has_their_card(out)


def test_code_is_kept_only_where_a_config_names_it_and_other_weights_never(tmp_path):
    source = publish(tmp_path / "source")
    stale = [
        "consolidated.safetensors",
        "params.json",
        "optimizer.pt",
        "trainer_state.json",
        "train.py",
        ".env",
    ]
    for name in (*stale, "modeling_own.py", "notes.md"):
        (source / name).write_text("{}")
    plain = contents(saved(AutoModelForCausalLM.from_pretrained(source), tmp_path / "a")).keys()
    assert plain.isdisjoint([*stale, "modeling_own.py", "notes.md"])

    save_model(source, make_model(auto_map={"AutoModel": "modeling_own.Own"}))
    with_code = contents(saved(AutoModelForCausalLM.from_pretrained(source), tmp_path / "b")).keys()
    assert with_code - plain == {"modeling_own.py"}


def _train(*names):
    def train(model):
        for name in names:
            model.get_parameter(name).data[0] += 0.01
        return model

    return train


def _lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["down_proj"], init_lora_weights=False))


@pytest.mark.parametrize(
    "train",
    [_train("model.norm.weight"), _lora, lambda model: _lora(model).merge_and_unload()],
    ids=["in full", "an adapter", "a merged adapter"],
)
def test_a_fine_tune_names_its_base_and_does_not_pass_for_it(tmp_path, hub, train):
    hub.seed("them/base", rewrite(publish(tmp_path / "source"), lambda weights: weights | HEAD))
    model = train(AutoModelForCausalLM.from_pretrained("them/base"))
    edit(model)

    out = save(model, KEYS, tmp_path / "out")

    assert not has_their_card(out) and HEAD.keys() <= tensors(out).keys()
    assert ModelCard.load(out / "README.md").data.to_dict() == {
        "library_name": "transformers",
        "base_model": "them/base",
        "base_model_relation": "finetune",
        "tags": ["pree-hf"],
    }


def test_training_of_experts_alone_is_noticed(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(publish(tmp_path / "source", make_architecture("qwen3-moe")))
    assert not has_their_card(saved(_train("model.layers.1.mlp.experts.down_proj")(model), tmp_path / "out"))


def test_weights_that_cannot_be_compared_take_the_card_only_of_a_source_that_is_named(tmp_path):
    source = publish(tmp_path / "source")
    (source / "model.safetensors").rename(source / "model.fp16.safetensors")
    model = AutoModelForCausalLM.from_pretrained(source, variant="fp16")
    assert not has_their_card(saved(model, tmp_path / "loaded"))
    assert has_their_card(saved(model, tmp_path / "named", source=source))


@pytest.mark.parametrize("offloaded", [False, True])
def test_the_edit_and_another_dtype_make_no_fine_tune(tmp_path, offloaded):
    source = publish(tmp_path / "source", make_model(tie_word_embeddings=True))
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    edit(model)
    if offloaded:
        accelerate.cpu_offload(model, torch.device("cpu"))
    assert has_their_card(save(model, KEYS, tmp_path / "out"))


@pytest.mark.parametrize(
    ("loaded_in", "saved_in"),
    [(torch.float32, torch.float16), (torch.float16, torch.float32), (torch.bfloat16, torch.float32)],
)
def test_a_change_of_dtype_after_the_edit_makes_no_fine_tune(tmp_path, loaded_in, saved_in):
    model = AutoModelForCausalLM.from_pretrained(publish(tmp_path / "source"), dtype=loaded_in)
    decoder = default_decoder(model)
    before = checksums_of(Weight(one.module) for one in decoder.projections)
    decoder.write([matrix + 0.01 for matrix in decoder.read()])
    note_edit(before)
    assert has_their_card(saved(model.to(saved_in), tmp_path / "out"))


@pytest.mark.parametrize(
    ("steps", "kept"),
    [("edit", True), ("edit edit", True), ("train", False), ("train edit", False), ("edit train", False)],
)
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_training_of_the_very_matrices_that_are_edited_is_noticed(tmp_path, name, steps, kept):
    model = AutoModelForCausalLM.from_pretrained(publish(tmp_path / "source", make_architecture(name)))
    decoder = default_decoder(model)
    for step in steps.split():
        before = checksums_of(Weight(one.module) for one in decoder.projections)
        decoder.write([matrix + 0.01 for matrix in decoder.read()])
        if step == "edit":
            note_edit(before)
    assert has_their_card(saved(model, tmp_path / "out")) == kept


def test_a_next_version_keeps_the_card_of_the_owners_release_that_is_named(tmp_path):
    first = saved(AutoModelForCausalLM.from_pretrained(publish(tmp_path / "source")), tmp_path / "first")
    model, keys = _train("model.norm.weight")(AutoModelForCausalLM.from_pretrained(first)), own_keys(seed=1)
    assert has_their_card(save(model, keys, tmp_path / "named", source=first, measured=True))
    second = save(model, keys, tmp_path / "second", measured=True)
    assert not has_their_card(second)

    model = _train("model.norm.weight")(AutoModelForCausalLM.from_pretrained(second))
    assert not has_their_card(save(model, own_keys(seed=2), tmp_path / "third", measured=True))


@pytest.mark.parametrize("on_hub", [False, True])
def test_the_command_merges_an_adapter_and_takes_the_rest_from_its_base(tmp_path, hub, on_hub):
    source = rewrite(publish(tmp_path / "source"), lambda weights: weights | HEAD)
    (source / "preprocessor_config.json").write_text("{}")
    hub.seed("them/base", source)
    adapter = tmp_path / "adapter"
    _lora(AutoModelForCausalLM.from_pretrained("them/base" if on_hub else source)).save_pretrained(adapter)
    assert ModelCard.load(adapter / "README.md").data.library_name == "peft"
    KEYS.save(tmp_path / "keys.json")
    (tmp_path / "text.txt").write_text("\n\n".join(CALIBRATION))
    out, inputs = tmp_path / "out", ["--keys", tmp_path / "keys.json", "--calibration", tmp_path / "text.txt"]

    result = run_cli("fingerprint", adapter, "-o", out, *inputs)

    assert result.code == 0, result.err
    card = ModelCard.load(out / "README.md")
    assert (card.data.library_name, card.data.base_model) == ("transformers", "them/base" if on_hub else None)
    assert not [tag for tag in card.data.tags if "lora" in tag or "adapter" in tag]
    assert "# Model Card" in card.text and str(tmp_path) not in card.content
    assert not has_their_card(out) and HEAD.keys() <= tensors(out).keys()
    assert (out / "preprocessor_config.json").exists()
    shutil.rmtree(source)
    assert run_cli("push", out, "acme/model", "--dry-run").code == 0
