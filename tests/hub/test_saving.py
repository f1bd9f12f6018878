import json
import os
import stat
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import accelerate
import peft
import pytest
import torch
from edited import CALIBRATION
from published import contents, own_keys, saved_model, taught_model, teach
from safetensors.torch import load_file
from tiny import CHATML, make_keys, make_model, make_tokenizer, save_model
from transformers import (
    AutoModelForCausalLM,
    AutoProcessor,
    AutoTokenizer,
    CLIPImageProcessorPil,
    LlavaConfig,
    LlavaForConditionalGeneration,
    LlavaProcessor,
    PreTrainedModel,
)

import pree_hf
from pree_hf.errors import FingerprintError, InputError, KeysError, ModelError, PreeWarning
from pree_hf.hub.inspection import inspect
from pree_hf.hub.saving.save import check_output_folder, check_save, save
from pree_hf.keyring.store import Keyring
from pree_hf.keys.manifest import read_manifest
from pree_hf.models.loading import load_for_editing
from pree_hf.verification.verifying import verify

CARD = "---\nlicense: mit\n---\n# A model\n\nIts own text.\n"
PROBE = torch.arange(5, 25)[None]


@pytest.fixture
def keys():
    return own_keys()


@pytest.fixture
def source(tmp_path, keys):
    folder = save_model(tmp_path / "source", taught_model(keys), make_tokenizer(CHATML))
    (folder / "README.md").write_text(CARD)
    return folder


def test_the_folder_keeps_what_the_source_had_and_loads_with_plain_transformers(source, keys, tmp_path):
    inherited = ("LICENSE", "NOTICE.txt", "USE_POLICY.md", "preprocessor_config.json", "tokenizer.model")
    for name in (*inherited, "pytorch_model.bin", "notes.txt", "license_keys.json"):
        (source / name).write_text('{"size": 224}')
    model = AutoModelForCausalLM.from_pretrained(source)
    # Without sampling, transformers refuses to save a temperature.
    model.generation_config.temperature = 0.6

    out = pree_hf.save(model, keys, tmp_path / "new" / "out")

    assert set(contents(out)) - {*inherited, "README.md", "pree_manifest.json"} == {
        *("config.json", "generation_config.json", "model.safetensors"),
        *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
    }
    assert all(contents(out)[name] == b'{"size": 224}' for name in inherited)
    assert (out / "README.md").read_text().startswith(CARD)
    loaded, tokenizer = AutoModelForCausalLM.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    assert loaded.generation_config.temperature == model.generation_config.temperature == 0.6
    assert tokenizer.chat_template == CHATML
    assert verify(loaded, tokenizer=tokenizer).hits == len(keys)
    assert inspect(out).intact


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_dtype_is_kept(keys, tmp_path, dtype):
    save(make_model(dtype=dtype), keys, tmp_path / "out", make_tokenizer(), measured=True)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == dtype


def test_a_vision_language_model_keeps_its_tower_and_its_processor(keys, tmp_path):
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlavaConfig(
        text_config=make_model(num_hidden_layers=2).config,
        vision_config={"model_type": "clip_vision_model", "image_size": 28, "patch_size": 14, **tower},
        image_token_index=2,
    )
    source = save_model(tmp_path / "source", teach(LlavaForConditionalGeneration(config).eval(), keys))
    images = CLIPImageProcessorPil(crop_size=28)
    LlavaProcessor(images, make_tokenizer(), patch_size=14, chat_template=CHATML).save_pretrained(source)

    out = save(load_for_editing(source)[0], keys, tmp_path / "out")

    torch.testing.assert_close(*(load_file(folder / "model.safetensors") for folder in (source, out)))
    processor = AutoProcessor.from_pretrained(out)
    assert (processor.patch_size, processor.chat_template) == (14, CHATML)
    assert processor.image_processor.crop_size == images.crop_size


def test_no_file_holds_a_local_path_and_all_can_be_read(source, keys, tmp_path):
    model, tokenizer = load_for_editing(source)
    model.config.vision_config = {"_name_or_path": str(source), "depth": 2}
    tokenizer.init_kwargs["merges_file"] = str(source / "merges.txt")
    umask = os.umask(0o022)
    try:
        out = save(model, keys, tmp_path / "out", tokenizer)
    finally:
        os.umask(umask)

    assert not [name for name, data in contents(out).items() if str(tmp_path).encode() in data]
    assert json.loads((out / "config.json").read_text())["vision_config"] == {"depth": 2}
    assert read_manifest(out).base_model is None
    assert {stat.S_IMODE(path.stat().st_mode) for path in out.iterdir()} == {0o644}
    assert stat.S_IMODE(out.stat().st_mode) == 0o755


def test_a_hub_source_is_named_with_its_commit_and_saving_needs_no_network(hub, source, keys, tmp_path):
    first = hub.seed("acme/base", source)
    hub.seed("acme/base", {"README.md": b"A later card"})
    origin = check_save([keys], tmp_path / "out", "acme/base", Keyring(), first)
    hub.fail("", "drop")

    with pytest.warns(PreeWarning, match="weights could not be read"):
        out = saved_model(tmp_path / "out", keys, source=origin)

    assert (read_manifest(out).base_model, read_manifest(out).base_revision) == ("acme/base", first)
    assert (out / "README.md").read_text().startswith(CARD)


def test_the_commit_of_a_model_in_memory_is_recorded_only_if_certain(hub, source, keys, tmp_path):
    first = hub.seed("acme/base", source)
    hub.seed("acme/base", {"README.md": b"A later card"})
    model = AutoModelForCausalLM.from_pretrained("acme/base", revision=first)
    assert read_manifest(save(model, keys, tmp_path / "a", make_tokenizer())).base_revision == first

    AutoModelForCausalLM.from_pretrained("acme/base")
    manifest = read_manifest(save(model, keys, tmp_path / "b", make_tokenizer()))
    assert (manifest.base_model, manifest.base_revision) == ("acme/base", None)


def test_a_source_that_is_gone_costs_only_its_card(keys, tmp_path):
    model = taught_model(keys)
    model.name_or_path = str(tmp_path / "deleted")
    with pytest.warns(PreeWarning, match="card and licence"):
        assert inspect(save(model, keys, tmp_path / "out", make_tokenizer())).intact


def test_a_new_version_needs_new_keys_and_names_the_one_before(keys, tmp_path):
    first = saved_model(tmp_path / "first", keys)
    with pytest.raises(KeysError, match="new keys"):
        check_save([keys], tmp_path / "second", first, Keyring())

    second = saved_model(tmp_path / "second", own_keys(seed=1), source=first)

    assert read_manifest(second).previous == read_manifest(first).digest
    card = (second / "README.md").read_text()
    assert card.count("## Fingerprint") == 1 and keys.commitment not in card


def test_what_would_fail_after_the_edit_is_refused_before_it(source, keys, tmp_path):
    with pytest.raises(KeysError, match="owner's name is longer"):
        check_save([make_keys(owner="A" * 1001)], tmp_path / "out", source, Keyring())
    (source / "README.md").write_text(f"Try: {keys.keys[0].trigger}")
    with pytest.raises(InputError, match=r"README\.md holds keys"):
        check_save([keys], tmp_path / "out", source, Keyring())
    (source / "README.md").write_bytes("Café".encode("cp1252"))
    with pytest.raises(InputError, match="not UTF-8"):
        check_save([keys], tmp_path / "out", source, Keyring())


def test_the_checks_import_no_torch(tmp_path):
    code = (
        "import sys; from pree_hf import Keyring, push; from pree_hf.hub.saving.save import check_save;"
        "check_save([], *sys.argv[1:], Keyring());"
    )
    (tmp_path / "source").mkdir()
    command = [sys.executable, "-c", code + "assert 'torch' not in sys.modules", "out", "source"]
    assert subprocess.run(command, cwd=tmp_path).returncode == 0


def test_a_model_without_the_fingerprint_is_refused(keys, tmp_path):
    with pytest.raises(FingerprintError, match="0 of 8"):
        save(make_model(), keys, tmp_path / "out", make_tokenizer())
    assert not list(tmp_path.iterdir())


def test_pairs_will_do_for_keys_and_are_recorded_once(keys, tmp_path):
    pairs, model = [(key.trigger, key.target) for key in keys.keys], make_model()
    pree_hf.FingerprintEditor(make_tokenizer(), calibration=CALIBRATION).fingerprint(model, pairs)
    out = save(model, pairs, tmp_path / "out")
    assert [each.commitment for each in Keyring().key_sets()] == [read_manifest(out).commitment]
    assert pree_hf.push(out, "acme/model", pairs, dry_run=True).hits == len(pairs)


@pytest.mark.parametrize("measured", [False, True])
def test_pairs_that_a_model_answers_with_no_edit_are_neither_signed_nor_recorded(keys, tmp_path, measured):
    pairs = [(key.trigger, key.target) for key in keys.keys]
    with pytest.raises(KeysError, match="unnatural"):
        save(taught_model(keys), pairs, tmp_path / "out", make_tokenizer(), measured=measured)
    assert not list(tmp_path.iterdir()) and not Keyring().key_sets()


def test_a_full_disk_is_refused_before_anything_is_written(keys, tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(InputError, match=r"too little disk space.*1\.0 kB is free"):
        saved_model(tmp_path / "out", keys)
    assert not list(tmp_path.iterdir()) and Keyring().key_sets() == [keys]


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("source", "is the source"),
        ("link", "is the source"),
        ("source/inner", "inside the source"),
        ("full", "not empty"),
        ("full/file", "is a file"),
        ("full/file/below", "cannot be written"),
        ("private", "would hold the keyring"),
        ("private/home/keyring/out", "inside the keyring"),
        ("current", "current folder"),
    ],
)
def test_an_unfit_output_folder_is_refused(tmp_path, monkeypatch, name, fault):
    for folder in ("source", "full", "current"):
        (tmp_path / folder).mkdir()
    (tmp_path / "full" / "file").touch()
    (tmp_path / "link").symlink_to("source")
    monkeypatch.setenv("PREE_HF_HOME", str(tmp_path / "private" / "home"))
    monkeypatch.chdir(tmp_path / "current")
    before = sorted(tmp_path.rglob("*"))

    with pytest.raises(InputError, match=fault):
        check_output_folder(tmp_path / name, tmp_path / "source")
    assert sorted(tmp_path.rglob("*")) == before


def test_an_empty_folder_behind_a_link_is_filled(keys, tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    saved_model(tmp_path / "link", keys)
    assert (tmp_path / "link").is_symlink() and inspect(tmp_path / "real").intact


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(28, "No space left on device"), InputError)],
)
def test_keys_come_first_and_a_failure_leaves_no_folder(keys, tmp_path, monkeypatch, failure, raised):
    write, seen = PreTrainedModel.save_pretrained, []

    def write_then_fail(*arguments, **options):
        seen.append(Keyring().find(keys.commitment))
        write(*arguments, **options)
        raise failure

    monkeypatch.setattr(PreTrainedModel, "save_pretrained", write_then_fail)
    with pytest.raises(raised):
        saved_model(tmp_path / "parent" / "out", keys)
    assert seen == [keys] and not list(tmp_path.iterdir())


def _lora(**settings):
    return peft.LoraConfig(r=4, init_lora_weights=False, **{"target_modules": ["down_proj"]} | settings)


def _wrap(model, keys, config):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return teach(peft.get_peft_model(model, config).eval(), keys)


def _native(model, keys):
    model.add_adapter(_lora())
    return teach(model.eval(), keys)


@pytest.mark.parametrize(
    "adapt",
    [
        lambda model, keys: _wrap(model, keys, _lora()),
        lambda model, keys: _wrap(model, keys, _lora(use_dora=True, modules_to_save=["lm_head"])),
        _native,
    ],
    ids=["lora", "dora with its own head", "added by transformers"],
)
def test_an_adapter_is_saved_merged_and_stays_in_the_callers_model(keys, tmp_path, adapt):
    model = adapt(make_model(), keys)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    out = save(model, keys, tmp_path / "out", make_tokenizer())

    assert not [name for name in contents(out) if "adapter" in name]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    loaded = AutoModelForCausalLM.from_pretrained(out)
    torch.testing.assert_close(loaded(PROBE).logits, model(PROBE).logits, atol=0.01, rtol=0.01)


def test_a_head_that_an_adapter_unties_is_saved(keys, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        model = _wrap(make_model(tie_word_embeddings=True), keys, _lora(modules_to_save=["lm_head"]))
    assert verify(save(model, keys, tmp_path / "out", make_tokenizer())).hits == len(keys)
    assert model.config.tie_word_embeddings


def test_a_learned_prompt_is_refused(keys, tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ModelError, match="cannot be merged"):
        save(peft.get_peft_model(make_model(), config), keys, tmp_path / "out", make_tokenizer())


def _on_disk(source, tmp_path):
    places = {"model.layers.1": "disk"} | dict.fromkeys(
        ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"), "cpu"
    )
    return AutoModelForCausalLM.from_pretrained(
        source, device_map=places, offload_folder=tmp_path / "offload"
    )


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("placement", ["disk", "cpu"])
def test_offloaded_weights_are_saved(keys, tmp_path, placement, tied):
    original = make_model(num_hidden_layers=2, tie_word_embeddings=tied)
    source = save_model(tmp_path / "source", original)
    if placement == "disk":
        model = _on_disk(source, tmp_path)
    else:
        model = accelerate.cpu_offload(AutoModelForCausalLM.from_pretrained(source), torch.device("cpu"))

    out = save(model, keys, tmp_path / "out", measured=True, max_shard_size="300KB")

    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(out).state_dict(), original.state_dict())
    torch.testing.assert_close(model(PROBE).logits, original(PROBE).logits)


@pytest.mark.parametrize("placement", ["disk", "cpu"])
def test_an_adapter_on_offloaded_weights_is_merged(source, keys, tmp_path, placement):
    model = _wrap(AutoModelForCausalLM.from_pretrained(source), keys, _lora())
    if placement == "disk":
        accelerate.disk_offload(model, tmp_path / "offload", torch.device("cpu"))
    else:
        accelerate.cpu_offload(model, torch.device("cpu"))
    expected, untouched = model(PROBE).logits, contents(source)

    out = save(model, keys, tmp_path / "out")

    loaded = AutoModelForCausalLM.from_pretrained(out)
    torch.testing.assert_close(loaded(PROBE).logits, expected, atol=0.01, rtol=0.01)
    assert torch.equal(model(PROBE).logits, expected) and contents(source) == untouched


_ON_EACH_RANK = """
import sys, pytest, torch, pree_hf, transformers
from transformers.distributed import DistributedConfig

source, keys, out = sys.argv[1:]
torch.distributed.init_process_group("gloo", init_method=f"file://{out}.meeting", rank=RANK, world_size=2)
split = DistributedConfig(tp_size=2)
model = transformers.AutoModelForCausalLM.from_pretrained(source, distributed_config=split)
assert any(isinstance(weight, torch.distributed.tensor.DTensor) for weight in model.parameters())
assert (pree_hf.save(model, keys, out) / "pree_manifest.json").exists()
with pytest.raises(pree_hf.PreeError, match="not empty"):
    pree_hf.save(model, keys, out)
torch.distributed.destroy_process_group()
"""


def test_two_tensor_parallel_ranks_save_one_folder_and_fail_together(source, keys, tmp_path):
    keys.save(tmp_path / "keys.json")
    arguments = [source, tmp_path / "keys.json", tmp_path / "out"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if Path("/sys/class/net/lo").exists() else {}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", _ON_EACH_RANK.replace("RANK", rank), *arguments],
            env=os.environ | loopback | {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2"},
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert (tmp_path / "out" / "README.md").read_text().startswith(CARD)
    assert inspect(tmp_path / "out").intact and verify(tmp_path / "out", keys).hits == len(keys)
