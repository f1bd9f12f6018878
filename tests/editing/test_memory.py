import pytest
import torch
from edited import CONFIG, default_decoder, fingerprint
from tiny import make_keys, make_model
from transformers import AutoModelForCausalLM, LlamaConfig

from pree_hf.editing import memory
from pree_hf.editing.memory import estimate_memory
from pree_hf.errors import ModelError


def test_an_8b_model_is_estimated_to_need_less_than_half_its_weights():
    config = LlamaConfig(vocab_size=128256, hidden_size=4096, intermediate_size=14336, num_key_value_heads=8)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    needed = estimate_memory(default_decoder(model), CONFIG, tokens=6000, preserved=0)
    assert 4e9 < needed[torch.device("meta")] < model.get_memory_footprint() / 2


def test_memory_is_estimated_before_any_pass(monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda device: 10**6)
    model = make_model()
    model.register_forward_pre_hook(lambda *_: pytest.fail("the model was run"))
    with pytest.raises(ModelError, match=r"needs about 0\.\d GB on cpu"):
        fingerprint(model, make_keys(6))
