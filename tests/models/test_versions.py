import pytest
import torch
from peft import LoraConfig, get_peft_model
from tiny import make_model
from transformers import MambaConfig, MambaForCausalLM, OpenAIGPTConfig, OpenAIGPTLMHeadModel

from pree_hf.errors import ModelError
from pree_hf.models.forward import continue_tokens, greedy, never_finished

MODELS = {
    "plain": make_model,
    "wrapped": lambda: get_peft_model(make_model(), LoraConfig(task_type="CAUSAL_LM")),
    "recurrent": lambda: MambaForCausalLM(MambaConfig(vocab_size=16, hidden_size=8, num_hidden_layers=1)),
}


@pytest.mark.parametrize("kind", MODELS)
def test_the_cache_reaches_the_model(kind):
    model, seen = MODELS[kind]().eval(), []

    def choose(logits, indices, step):
        seen.append(logits[0])
        return torch.tensor([7])

    continue_tokens(model, [[3, 4, 5]], 2, choose, never_finished)
    whole = model(input_ids=torch.tensor([[3, 4, 5, 7]]), use_cache=False).logits[0]
    torch.testing.assert_close(torch.stack(seen), whole[-2:], atol=1e-4, rtol=0)


def test_a_model_that_would_ignore_the_cache_is_refused():
    model = OpenAIGPTLMHeadModel(OpenAIGPTConfig(vocab_size=16, n_embd=8, n_layer=1, n_head=1))
    with pytest.raises(ModelError, match="takes no cache"):
        greedy(model, [[3, 4, 5]], 2)
