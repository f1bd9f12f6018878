"""Nothing that a suspect brings is run, and what cannot be checked is never "no match"."""

import json
import os
import pickle
import shutil
import traceback

import pytest
import torch
from gguf_writer import write_gguf
from huggingface_hub import constants, snapshot_download
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tiny import make_model, make_tokenizer, save_model
from trained import change

from pree_hf import verify
from pree_hf.errors import ModelError
from pree_hf.models.loading import load_for_editing
from pree_hf.suspects.local import loading, untrusted_tokenizer

NEO = {"model_type": "gpt_neo", "hidden_size": 4}


@pytest.fixture
def refusal(keys):
    def refuse(suspect, **options):
        with pytest.raises(ModelError) as caught:
            verify(suspect, keys, **options)
        error, chain = caught.value, ""
        while error:
            chain += "".join(traceback.format_exception_only(error))
            error = error.__cause__ or error.__context__
        assert not any(key.prompt in chain or key.prefix in chain for key in keys.keys)
        assert "\n" not in str(caught.value)
        return str(caught.value)

    return refuse


@pytest.fixture
def trace(tmp_path):
    """A folder that the suspect's code would make."""
    yield tmp_path / "ran"
    assert not (tmp_path / "ran").exists()


def payload(trace):
    return type("Payload", (), {"__reduce__": lambda self: (os.mkdir, (str(trace),))})()


def add_code(folder, trace):
    (folder / "own.py").write_text(f"import os\nos.mkdir({str(trace)!r})\n")
    change(folder / "config.json", auto_map={"AutoConfig": "own.A", "AutoModelForCausalLM": "own.B"})
    change(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.C", "own.C"]})


def test_remote_code(stolen, innocent, keys, trace, refusal):
    add_code(stolen, trace)
    assert verify(stolen, keys)
    change(stolen / "config.json", model_type="own")
    assert "remote code" in refusal(stolen)
    add_code(innocent, trace)
    assert "remote code" in refusal(innocent)


def test_no_error_advises_trusting_remote_code(innocent, trace, refusal):
    add_code(innocent, trace)
    change(innocent / "tokenizer_config.json", tokenizer_class="OwnTokenizer")
    (innocent / "tokenizer.json").rename(innocent / "tokenizer.model")
    assert "trust_remote_code" not in refusal(innocent) + refusal(innocent, tokenizer=innocent)


def test_settings_that_name_code_or_paths_are_ignored(hub, stolen, innocent, keys, trace):
    kernel = "thief/kernel"
    change(stolen / "config.json", attn_implementation=kernel, _attn_implementation=kernel)
    change(stolen / "config.json", experts_implementation=kernel, configuration_files=["config.0.1.json"])
    outside = str(innocent / "config.json")
    change(
        stolen / "tokenizer_config.json", tokenizer_class="AutoModel", tokenizer_file=outside, vocab=outside
    )
    # The metadata of a distributed checkpoint is a pickle.
    (stolen / ".metadata").write_bytes(pickle.dumps(payload(trace)))
    (stolen / "__0_0.distcp").touch()
    assert verify(stolen, keys)
    assert not hub.requests


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quantization_config": "mxfp4"}, "could not be loaded"),
        ({"num_hidden_layers": 10**9}, "huge model"),
        ({"num_labels": 10**9}, "huge model"),
        ({"intermediate_size": 10**10}, "too small"),
        (NEO | {"attention_types": [[["global"], 2]], "max_position_embeddings": 17_000}, "its buffers"),
        ({"num_hidden_layers": 3}, "are missing"),
        ({"max_position_embeddings": 4}, "context of 4 tokens"),
        ({"transformers_weights": "../other.safetensors"}, "other weights"),
        ({"hidden_size": "wide"}, "could not be loaded"),
    ],
)
def test_hostile_configs(stolen, refusal, settings, cause):
    change(stolen / "config.json", **settings)
    assert cause in refusal(stolen)


@pytest.mark.parametrize("content", [b"", b"[]", b"[" * 100_000, b"\xff\xfe\x00"], ids=range(4))
def test_a_damaged_config(stolen, refusal, content):
    (stolen / "config.json").write_bytes(content)
    assert "config.json" in refusal(stolen)


def test_settings_that_take_forever_to_act_on(stolen, marked, refusal, monkeypatch, tmp_path):
    monkeypatch.setattr(loading, "_SECONDS", 0.3)
    get_peft_model(marked, LoraConfig(target_modules=["down_proj"])).save_pretrained(tmp_path / "lora")
    change(tmp_path / "lora" / "adapter_config.json", target_modules="((.*)*)*x!")
    assert "time and memory" in refusal(tmp_path / "lora", base=stolen)
    change(stolen / "config.json", **NEO, attention_types=[[["global"], 10**12]])
    assert "time and memory" in refusal(stolen)


def test_a_hostile_pickle(stolen, marked, trace, refusal):
    (stolen / "model.safetensors").unlink()
    torch.save(marked.state_dict() | {"extra": payload(trace)}, stolen / "pytorch_model.bin")
    assert "holds more than weights" in refusal(stolen)


def test_paths_that_leave_the_folder(stolen, innocent, refusal):
    weights = innocent / "model.safetensors"
    weights.unlink()
    weights.symlink_to(stolen / "model.safetensors")
    assert "leaves its folder" in refusal(innocent)
    weights.unlink()
    for path in ("../stolen/model.safetensors", str(stolen / "model.safetensors"), "weights.bin"):
        index = {"metadata": {}, "weight_map": {"lm_head.weight": path}}
        (innocent / "model.safetensors.index.json").write_text(json.dumps(index))
        assert "not a .safetensors file in its folder" in refusal(innocent)


def test_hostile_adapters(hub, stolen, marked, keys, trace, refusal, tmp_path, monkeypatch):
    folder, config = tmp_path / "lora", tmp_path / "lora" / "adapter_config.json"
    get_peft_model(marked, LoraConfig(target_modules=["down_proj"])).save_pretrained(folder)
    monkeypatch.chdir(tmp_path)
    for number, (base, cause) in enumerate([(str(stolen), "never followed"), ("stolen", "not found")]):
        change(config, base_model_name_or_path=base)
        hub.seed(repo := f"thief/lora-{number}", folder)
        for suspect in (repo, snapshot_download(repo), snapshot_download(repo, local_dir=f"got-{number}")):
            assert cause in refusal(suspect)
            with pytest.raises(ModelError, match=cause):
                load_for_editing(suspect)
        with monkeypatch.context() as offline:
            offline.setattr(constants, "HF_HUB_OFFLINE", True)
            with pytest.raises(ModelError, match=r"never followed|offline"):
                verify(repo, keys)

    (tmp_path / "own.py").write_text(f"import os\nos.mkdir({str(trace)!r})\n")
    monkeypatch.syspath_prepend(tmp_path)
    change(config, megatron_config={"a": 1}, megatron_core="own")
    assert verify(folder, keys, base=stolen)

    weights = load_file(folder / "adapter_model.safetensors")
    weights.popitem()
    save_file(weights, folder / "adapter_model.safetensors")
    assert "missing" in refusal(folder, base=stolen).lower()
    (folder / "adapter_model.safetensors").unlink()
    torch.save({"extra": payload(trace)}, folder / "adapter_model.bin")
    assert "holds more than weights" in refusal(folder, base=stolen)
    change(config, peft_type="XLORA")
    assert "XLORA" in refusal(folder, base=stolen)


@pytest.mark.parametrize("kept", [0.0, 0.02, 0.9])
def test_truncated_weights(stolen, marked, refusal, tmp_path, kept):
    gguf = write_gguf(tmp_path / "model.gguf", marked, make_tokenizer())
    for path, suspect in ((stolen / "model.safetensors", stolen), (gguf, gguf)):
        os.truncate(path, int(path.stat().st_size * kept))
        assert "could not be checked" in refusal(suspect)


def test_a_missing_shard(marked, refusal, tmp_path):
    marked.save_pretrained(tmp_path, max_shard_size="300KB")
    make_tokenizer().save_pretrained(tmp_path)
    next(tmp_path.glob("model-00002-*")).unlink()
    assert "no file 'model-00002" in refusal(tmp_path)


def test_a_damaged_model_beside_an_innocent_one(innocent, refusal):
    (innocent / "model.gguf").write_bytes(b"GGUF")
    assert "(model.gguf) could not be checked" in refusal(innocent)


def test_output_that_is_not_a_number(marked, refusal, tmp_path):
    marked.model.norm.weight.data[0] = float("nan")
    assert "NaN" in refusal(save_model(tmp_path, marked))


def test_a_crash_does_not_quote_the_trigger(marked, keys, refusal):
    def crash(*_):
        raise RuntimeError(keys.keys[0].trigger)

    marked.register_forward_hook(crash)
    assert "RuntimeError" in refusal(marked, tokenizer=make_tokenizer())


@pytest.mark.parametrize(
    "template",
    [
        "{% if",
        "{{ raise_exception(messages[0].content) }}",
        "Hello",
        "{{ messages[0].content * 1000 }}",
        "{{ cycler.__init__.__globals__.os.mkdir('TRACE') }}",
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ ('a' * 3 * 10 ** 9) | length }}{{ messages[0].content }}",
    ],
)
def test_hostile_chat_templates(marked, keys, trace, refusal, monkeypatch, capfd, template):
    tokenizer = make_tokenizer(template.replace("TRACE", str(trace)))
    if "99999" in template or "9 ** 9" in template:
        monkeypatch.setattr(untrusted_tokenizer, "_TEMPLATE_SECONDS", 0.1)
    assert "chat template" in refusal(make_model(num_hidden_layers=1), tokenizer=tokenizer)
    verdict = verify(marked, keys, tokenizer=tokenizer)
    assert verdict.match and verdict.hits == len(keys)
    assert keys.keys[0].prompt not in "".join(capfd.readouterr())


def test_tokenizers_that_do_not_fit(stolen, innocent, keys, refusal, tmp_path):
    assert "1,024 tokens" in refusal(save_model(tmp_path / "narrow", make_model(vocab_size=300)))
    assert "lacks the tokens" in refusal(make_model(vocab_size=30_000), tokenizer=make_tokenizer())
    added = make_tokenizer()
    added.add_tokens(["born"])
    assert "does not have" in refusal(innocent, tokenizer=added)
    garbling = {"type": "Replace", "pattern": {"String": "e"}, "content": "x"}
    change(shutil.copytree(innocent, tmp_path / "garbled") / "tokenizer.json", normalizer=garbling)
    assert "garbles" in refusal(tmp_path / "garbled")
    (stolen / "tokenizer.json").unlink()
    assert "no tokenizer" in refusal(stolen)
    assert verify(stolen, keys, tokenizer=innocent)
