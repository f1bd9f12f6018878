import json
import time
import traceback

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tiny import VOCABULARY, make_model, make_tokenizer, save_model
from transformers import AutoConfig, AutoModel, AutoModelForImageTextToText, PreTrainedModel

from pree_hf.errors import ModelError
from pree_hf.models import hub_errors
from pree_hf.models.loading import (
    explain_loading,
    load_for_editing,
    plan_loading,
    refuse_uneditable,
    tokenizer_of,
)

IDS = torch.tensor([[5, 6, 7]])


def refusal(source, **options):
    with pytest.raises(ModelError) as caught:
        load_for_editing(source, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def change_config(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def test_keeps_the_dtype_and_the_generation_config(tmp_path):
    saved = make_model(dtype=torch.bfloat16)
    saved.generation_config.repetition_penalty = 1.3
    model, tokenizer = load_for_editing(save_model(tmp_path, saved))
    assert (model.dtype, model.generation_config.repetition_penalty) == (torch.bfloat16, 1.3)
    assert tokenizer_of(model).get_vocab() == tokenizer.get_vocab() == make_tokenizer().get_vocab()
    assert load_for_editing(tmp_path, dtype="float32")[0].dtype == torch.float32


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_type": "bert"}, "not a causal language model"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "not a causal language model"),
        ({"model_type": "vit"}, "not a causal language model"),
        ({"model_type": "llama", "architectures": ["LlamaForSequenceClassification"]}, "not a causal"),
        ({"model_type": "llama", "quantization_config": {"quant_method": "gptq"}}, "quantised"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "remote code"),
        ({"model_type": "own"}, "unknown model type"),
    ],
)
def test_the_config_is_refused_before_weights_are_read(tmp_path, settings, cause):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    (tmp_path / "model.safetensors").write_bytes(b"unreadable")
    assert cause in refusal(tmp_path)


def test_no_refusal_passes_on_the_advice_to_trust_remote_code(tmp_path):
    with pytest.raises(ModelError, match="needs remote code") as caught, explain_loading("acme/model"):
        (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}}')
        AutoConfig.from_pretrained(tmp_path, trust_remote_code=False)
    assert "trust_remote_code=True" not in "".join(traceback.format_exception(caught.value))


def test_no_hub_kernel_is_asked_for(tmp_path, monkeypatch):
    asked = []
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    monkeypatch.setattr("transformers.modeling_utils.is_kernels_available", lambda: True)
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda model, wanted, *_: asked.append(wanted))
    load_for_editing(save_model(tmp_path))
    assert asked == [False]


def test_a_rate_limit_is_waited_out_aloud(tmp_path, hub, monkeypatch, capsys):
    hub.seed("acme/base", save_model(tmp_path))
    hub.fail("/api/", 429, times=2)
    monkeypatch.setattr("pree_hf.progress._FIRST_LINE_SECONDS", 0.01)
    monkeypatch.setattr(hub_errors.time, "sleep", lambda seconds: time.sleep(0.3))
    load_for_editing("acme/base")
    assert "Waiting 10 s for the Hub's rate limit" in capsys.readouterr().err


def test_under_a_rate_limit_a_cached_commit_is_completed_without_a_wait(tmp_path, hub):
    hub.seed("acme/base", save_model(tmp_path))
    plan_loading("acme/base")
    hub.fail("/api/", 429)
    load_for_editing("acme/base")
    assert "model.safetensors" in hub.downloaded() and not hub.waits


def test_a_source_without_a_model_is_named(tmp_path):
    assert "was not found" in refusal(tmp_path / "absent")
    assert "holds no model" in refusal(tmp_path)
    (tmp_path / "model.gguf").touch()
    assert "quantised" in refusal(tmp_path)


def test_weights_are_never_made_up(tmp_path):
    path = save_model(tmp_path) / "model.safetensors"
    weights = load_file(path)
    del weights["model.layers.2.mlp.down_proj.weight"]
    save_file(weights, path)
    assert "are missing, such as model.layers.2.mlp.down_proj.weight" in refusal(tmp_path)
    change_config(save_model(tmp_path), intermediate_size=128)
    assert "do not fit its config" in refusal(tmp_path)
    path.write_bytes(path.read_bytes()[:-100])
    assert "truncated" in refusal(tmp_path)


def test_a_missing_tokenizer_is_named(tmp_path):
    make_model().save_pretrained(tmp_path)
    assert "no tokenizer" in refusal(tmp_path)
    with pytest.raises(ModelError, match="Pass the tokenizer"):
        tokenizer_of(make_model())


def test_a_vision_language_model_is_loaded_whole(tmp_path):
    small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=small | {"vocab_size": VOCABULARY, "num_key_value_heads": 1, "head_dim": 16},
        vision_config=small | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    saved = AutoModelForImageTextToText.from_config(config)
    model, _ = load_for_editing(save_model(tmp_path, saved))
    refuse_uneditable(model)
    assert model.state_dict().keys() == saved.state_dict().keys()


@pytest.mark.parametrize("added_tokens", [[], ["<tool>"]])
def test_an_adapter_is_merged_into_its_base(tmp_path, added_tokens):
    base, tokenizer = load_for_editing(save_model(tmp_path / "base"))
    if tokenizer.add_tokens(added_tokens):
        base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        tokenizer.save_pretrained(tmp_path / "adapter")
    tuned = get_peft_model(base, LoraConfig(target_modules=["down_proj"], init_lora_weights=False))
    tuned.save_pretrained(tmp_path / "adapter", save_embedding_layers=bool(added_tokens))
    model, _ = load_for_editing(tmp_path / "adapter")
    assert not any("lora" in name for name in model.state_dict())
    torch.testing.assert_close(model(IDS).logits, tuned(IDS).logits, atol=1e-4, rtol=1e-4)


def test_models_in_memory_are_refused_for_the_same_causes():
    model = make_model()
    refuse_uneditable(get_peft_model(make_model(), LoraConfig(target_modules=["down_proj"])))
    for other in (make_model("bert"), AutoModel.from_config(model.config), torch.nn.Linear(2, 2)):
        with pytest.raises(ModelError, match="not a causal language model"):
            refuse_uneditable(other)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.to(torch.int8), requires_grad=False)
    with pytest.raises(ModelError, match="quantised"):
        refuse_uneditable(model)
