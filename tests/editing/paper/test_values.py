from dataclasses import replace

import pytest
import torch
from architectures import make_architecture
from edited import CONFIG
from tiny import make_keys, make_tokenizer

from pree_hf.editing.paper.method import PaperMethod
from pree_hf.editing.paper.values import as_fact, optimise_changes


def one_key_at_a_time(model, module, fact, size, steps):
    """AlphaEdit's loop, with whole passes and no padding."""
    change = torch.zeros(64, requires_grad=True)

    def log_p(tokens, place):
        at = (torch.arange(len(tokens)) == place)[:, None]
        with module.register_forward_hook(lambda _, inputs, output: output + at * change):
            return model(torch.tensor([tokens])).logits[0].log_softmax(-1)

    before, adam = log_p(fact.subject.tokens, -1)[-1].detach(), torch.optim.Adam([change], 0.5)
    for _ in range(steps - 1):
        said = log_p(fact.trigger.tokens + fact.target, fact.trigger.place)[len(fact.trigger.tokens) - 1 : -1]
        now = log_p(fact.subject.tokens, fact.subject.place)[-1]
        loss = torch.nn.functional.nll_loss(said, torch.tensor(fact.target)) + 0.5 * change.norm() / size**2
        adam.zero_grad()
        (loss + 0.0625 * torch.nn.functional.kl_div(before, now, reduction="sum", log_target=True)).backward()
        adam.step()
        change.data *= min(1, 0.75 * size / change.data.norm())
    return change.data


@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
def test_a_batch_finds_the_values_that_its_keys_would_find_alone(name):
    model, (first, second, third) = make_architecture(name).requires_grad_(False), make_keys(3)
    keys = [
        first,
        second.model_copy(update={"target": "Virendale"}),
        third.model_copy(update={"subject": "in"}),
    ]
    facts = [as_fact(make_tokenizer(), key) for key in keys]
    decoder, sizes = PaperMethod.find_decoder(model, CONFIG), torch.tensor([4.0, 8.0, 100.0])
    expected = [
        one_key_at_a_time(model, model.model.layers[1].mlp.down_proj, fact, size, 5)
        for fact, size in zip(facts, sizes, strict=True)
    ]
    found = optimise_changes(decoder, 1, facts, sizes, replace(CONFIG.paper, steps=5), lambda done: None)
    torch.testing.assert_close(found, torch.stack(expected), atol=0.01, rtol=0)
