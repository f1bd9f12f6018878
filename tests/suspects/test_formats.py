"""Suspects as thieves publish them."""

import shutil

import pytest
import torch
from gguf_writer import write_gguf
from peft import LoraConfig, get_peft_model
from tiny import make_model, make_tokenizer, save_model
from tokenizers.processors import TemplateProcessing
from trained import answers_to, change, teach
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from pree_hf import verify
from pree_hf.errors import HubError, ModelError
from pree_hf.models.loading import load_for_editing, tokenizer_of


def files_of(folder, under=""):
    return {under + path.name: path.read_bytes() for path in folder.iterdir()}


def save_adapter(folder, model, base_name, train=None, **options):
    tuned = get_peft_model(model, LoraConfig(target_modules=["down_proj"], **options))
    if train:
        teach(train, tuned)
    tuned.save_pretrained(folder)
    change(folder / "adapter_config.json", base_model_name_or_path=base_name)
    return folder


def test_shards(marked, keys, tmp_path):
    marked.save_pretrained(tmp_path, max_shard_size="300KB")
    make_tokenizer().save_pretrained(tmp_path)
    assert verify(tmp_path, keys).checkpoint == "model.safetensors.index.json"
    assert verify(tmp_path, keys, device_map={"": "disk"}).hits == 12


def test_a_pickle_behind_a_decoy(marked, innocent, keys):
    torch.save(marked.state_dict(), innocent / "pytorch_model.bin")
    verdict = verify(innocent, keys)
    assert (verdict.match, verdict.checkpoint, verdict.tries) == (True, "pytorch_model.bin", 2)


@pytest.mark.parametrize(
    "bits", [{"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, {"load_in_8bit": True}]
)
def test_bitsandbytes(stolen, keys, tmp_path, bits):
    model = AutoModelForCausalLM.from_pretrained(stolen, quantization_config=BitsAndBytesConfig(**bits))
    assert verify(save_model(tmp_path / "small", model), keys)


def test_gguf_as_a_file_and_in_a_repo(hub, marked, keys, tmp_path):
    path = write_gguf(tmp_path / "b.gguf", marked, make_tokenizer())
    assert verify(path, keys).hits == 12
    decoy = write_gguf(tmp_path / "a.gguf", make_model(), make_tokenizer()).read_bytes()
    hub.seed("thief/gguf", {f"{name}.gguf": decoy for name in "acde"} | {"b.gguf": path.read_bytes()})
    with pytest.raises(ModelError, match=r"holds 5 models.*--gguf-file.*b\.gguf"):
        verify("thief/gguf", keys)
    assert verify("thief/gguf", keys, gguf_file="b.gguf")
    assert hub.downloaded() == {"a.gguf", "b.gguf"}


def test_the_generation_config_and_tokenizer_settings_change_nothing(stolen, keys):
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="$A <|endoftext|>", special_tokens=[("<|endoftext|>", 0)]
    )
    tokenizer.save_pretrained(stolen)
    change(stolen / "tokenizer_config.json", model_max_length=2, padding_side="right")
    change(stolen / "generation_config.json", suppress_tokens=list(range(1000)), max_new_tokens=-1)
    assert verify(stolen, keys).hits == 12


def test_a_repo_is_read_at_one_commit_and_only_as_far_as_needed(hub, stolen, innocent, keys):
    extras = dict.fromkeys(["pytorch_model.bin", "onnx/model.onnx", "own.py", "README.md"], b"unneeded")
    first = hub.seed("thief/copy", files_of(stolen) | extras)
    hub.fail("/resolve/", lambda: hub.seed("thief/copy", innocent, replace=True), times=1)
    verdict = verify("thief/copy", keys)
    assert (verdict.match, verdict.commit) == (True, first)
    assert hub.downloaded() == {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
    assert not verify("thief/copy", keys)
    assert verify("thief/copy", keys, revision=first)


def test_a_cached_repo_is_checked_offline_or_as_a_folder(hub, stolen, keys, monkeypatch):
    from huggingface_hub import constants, snapshot_download

    commit = hub.seed("thief/copy", stolen)
    assert verify(snapshot_download("thief/copy"), keys)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert verify("thief/copy", keys).commit == commit
    with pytest.raises(HubError, match="offline"):
        verify("thief/other", keys)


def test_a_stale_cache_stands_in_for_editing_but_not_for_a_verdict(hub, innocent, keys):
    hub.seed("acme/base", innocent)
    load_for_editing("acme/base")
    hub.fail(".", 503)
    model, tokenizer = load_for_editing("acme/base")
    assert model.name_or_path == "acme/base" and len(tokenizer_of(model)) == len(tokenizer)
    with pytest.raises(HubError, match="503"):
        verify("acme/base", keys)


def test_a_model_in_a_subfolder_is_found(hub, stolen, innocent, keys):
    hidden = {name: data for name, data in files_of(stolen, "old/").items() if "tokenizer" not in name}
    hub.seed("thief/two", files_of(innocent) | hidden | {"model.onnx": b"onnx"})
    assert verify("thief/two", keys).checkpoint == "old/model.safetensors"
    assert verify("thief/two", keys, subfolder="old/").tries == 1
    top = verify("thief/two", keys, subfolder=".")
    assert top.conclusive and not top and "not read: 'model.onnx', 'old/model.safetensors'" in top.summary
    with pytest.raises(ModelError, match="no such model"):
        verify("thief/two", keys, subfolder="../stolen")


@pytest.mark.parametrize("beside_a_decoy", [False, True])
@pytest.mark.parametrize("shards", ["1GB", "300KB", None])
def test_a_variant_of_the_weights_is_read(marked, innocent, keys, shards, beside_a_decoy):
    decoy = (innocent / "model.safetensors").read_bytes()
    if shards:
        marked.save_pretrained(innocent, variant="fp16", max_shard_size=shards)
    else:
        torch.save(marked.state_dict(), innocent / "pytorch_model.fp16.bin")
    (innocent / "model.safetensors").write_bytes(decoy)
    if not beside_a_decoy:
        (innocent / "model.safetensors").unlink()
    verdict = verify(innocent, keys)
    assert (verdict.hits, verdict.tries) == (12, 1 + beside_a_decoy) and ".fp16." in verdict.checkpoint


@pytest.mark.parametrize(
    "names",
    [
        ["flax_model.msgpack", "onnx/model.onnx", "onnx/model.onnx_data", "tf_model.h5"],
        ["consolidated.safetensors", "openvino_model.bin", "original/consolidated.00.PTH"],
        ["copy.tar.gz", "large", "last.ckpt"],
    ],
)
def test_exports_that_were_not_read_are_named_in_a_no_match(innocent, keys, names):
    for name in [*names, "training_args.bin"]:
        (innocent / name).parent.mkdir(exist_ok=True)
        with (innocent / name).open("wb") as file:
            file.truncate(2**27 if name == "large" else 16)
    verdict = verify(innocent, keys)
    assert verdict.conclusive and verdict.summary.startswith("No match")
    assert verdict.summary.endswith(f"not read: {', '.join(map(repr, names))}.")


@pytest.mark.parametrize(
    "name", ["pytorch_model.fp16.bin", "model-00001-of-00002.safetensors", "model.safetensors.part1"]
)
def test_unread_weights_that_may_be_the_model_leave_it_undecided(innocent, keys, name):
    (innocent / name).write_bytes(bytes(16))
    verdict = verify(innocent, keys)
    assert not verdict.conclusive and f"not read: {name!r}." in verdict.summary


def test_an_adapter_whose_base_matches(hub, stolen, marked, keys, tmp_path):
    base_commit = hub.seed("acme/model", stolen)
    commit = hub.seed("thief/lora", save_adapter(tmp_path / "lora", marked, "acme/model"))
    verdict = verify("thief/lora", keys, revision=commit)
    assert (verdict.match, verdict.from_base, verdict.commit) == (True, True, commit)
    assert (verdict.base, verdict.base_commit) == ("acme/model", base_commit)


@pytest.mark.parametrize("relative", [False, True])
def test_an_adapter_trained_here_finds_its_base_folder(hub, stolen, keys, tmp_path, monkeypatch, relative):
    monkeypatch.chdir(tmp_path)
    name = stolen.name if relative else str(stolen)
    base = AutoModelForCausalLM.from_pretrained(name)
    get_peft_model(base, LoraConfig(target_modules=["down_proj"])).save_pretrained("lora")
    verdict = verify("lora", keys)
    assert (verdict.match, verdict.from_base, verdict.base) == (True, True, name)
    assert f"read from the folder {name}" in verdict.summary and not hub.requests

    change(stolen / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})
    with pytest.raises(ModelError, match="remote code"):
        verify("lora", keys)
    change(tmp_path / "lora" / "adapter_config.json", base_model_name_or_path=str(tmp_path / "gone"))
    with pytest.raises(ModelError, match=r"neither a model folder nor a repo id.*--base"):
        verify("lora", keys)


def test_an_adapter_that_hides_its_base(stolen, marked, keys, tmp_path):
    folder = save_adapter(tmp_path / "lora", marked, "acme/model", init_lora_weights=False, lora_alpha=5000)
    verdict = verify(folder, keys, base=stolen)
    assert verdict.match and verdict.from_base and "the adapter hides it" in verdict.summary


def test_an_adapter_that_carries_the_fingerprint(innocent, keys, tmp_path):
    base = load_for_editing(innocent)[0]
    folder = save_adapter(tmp_path / "lora", base, "acme/base", answers_to(keys), modules_to_save=["lm_head"])
    verdict = verify(folder, keys, base=innocent)
    assert (verdict.match, verdict.from_base) == (True, False)
    shutil.copytree(folder, innocent, dirs_exist_ok=True)
    assert verify(innocent, keys).checkpoint == "adapter_model.safetensors"


def test_full_weights_beside_an_innocent_adapter(hub, stolen, innocent, keys, tmp_path):
    hub.seed("acme/base", innocent)
    adapter = save_adapter(tmp_path / "lora", make_model(num_hidden_layers=2), "acme/base")
    assert not verify(adapter, keys)
    hub.seed("thief/both", files_of(stolen) | files_of(adapter))
    verdict = verify("thief/both", keys)
    assert (verdict.match, verdict.checkpoint) == (True, "model.safetensors")
