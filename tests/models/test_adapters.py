import peft
import pytest
import torch
from edited import KEYS, assert_saved_with_fingerprint, contents, edit, hits
from tiny import make_model, make_tokenizer

from pree_hf import save
from pree_hf.errors import ModelError

ADAPTERS = {
    "lora on the projection": {"target_modules": "all-linear"},
    "lora elsewhere": {"target_modules": ["q_proj", "v_proj"]},
    "dora": {"target_modules": ["down_proj"], "use_dora": True},
}


def adapted(native=False, **settings):
    """The adapter changes the model's answers, so an edit that left it out would miss."""
    model, config = make_model(), peft.LoraConfig(r=4, init_lora_weights=False, **settings)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        if not native:
            return peft.get_peft_model(model, config)
        model.add_adapter(config)
    return model


def adapter_weights(model):
    return {name: weight.clone() for name, weight in model.named_parameters() if weight.requires_grad}


@pytest.mark.parametrize("native", [False, True], ids=["PeftModel", "add_adapter"])
@pytest.mark.parametrize("settings", ADAPTERS.values(), ids=ADAPTERS)
def test_every_way_of_saving_holds_the_fingerprint(settings, native, tmp_path):
    model = adapted(native, **settings)
    before = adapter_weights(model)

    edit(model)

    assert before and hits(model) == len(KEYS)
    torch.testing.assert_close(adapter_weights(model), before, rtol=0, atol=0)
    model.save_pretrained(tmp_path / "plain")
    model.save_pretrained(tmp_path / "as a trainer does", state_dict=model.state_dict())
    save(model, KEYS, tmp_path / "signed", make_tokenizer())
    if not native:
        model.merge_and_unload().save_pretrained(tmp_path / "unloaded")
    for folder in tmp_path.iterdir():
        assert_saved_with_fingerprint(folder)
        assert not any("adapter" in name for name in contents(folder))


def test_an_override_reaches_through_the_adapter():
    report = edit(
        adapted(target_modules="all-linear"), projection="base_model.model.model.layers.*.mlp.down_proj"
    )
    assert "model.layers.1.mlp.down_proj.base_layer" in report.edited


def test_a_learned_prompt_is_refused():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ModelError, match="Fingerprint the base model"):
        edit(peft.get_peft_model(make_model(), config))
