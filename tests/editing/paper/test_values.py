from dataclasses import replace

import pytest
import torch
from architectures import make_architecture
from edited import CONFIG
from tiny import make_keys, make_model, make_tokenizer

from pree_hf.editing.paper.facts import Fact, Site, as_fact
from pree_hf.editing.paper.trial import ending_at
from pree_hf.editing.paper.values import optimise_changes
from pree_hf.models.layers import find_decoder

CLAMP = 0.75


def one_key_at_a_time(model, fact, config):
    """AlphaEdit's loop, with whole passes and no padding. Returns the change, and how many steps it took."""
    change = torch.zeros(64, requires_grad=True)

    def log_p(tokens, place):
        at = (torch.arange(len(tokens)) == place)[:, None]
        with model.model.layers[1].mlp.down_proj.register_forward_hook(lambda _, __, out: out + at * change):
            return model(torch.tensor([tokens])).logits[0].log_softmax(-1)

    states = model(torch.tensor([fact.trigger.tokens]), output_hidden_states=True).hidden_states
    size, before = float(states[2][0, fact.trigger.place].norm()), log_p(fact.subject.tokens, -1)[-1].detach()
    adam = torch.optim.Adam([change], config.rate * CLAMP * size / 8)
    for step in range(config.steps - 1):
        said = log_p(fact.trigger.tokens + fact.target, fact.trigger.place)[len(fact.trigger.tokens) - 1 : -1]
        now = log_p(fact.subject.tokens, fact.subject.place)[-1]
        if (loss := torch.nn.functional.nll_loss(said, torch.tensor(fact.target))) <= config.enough:
            return change.data, step
        kl = torch.nn.functional.kl_div(before, now, reduction="sum", log_target=True)
        adam.zero_grad()
        (loss + 0.5 * change.norm() / size**2 + 0.0625 * kl).backward()
        adam.step()
        change.data *= min(1, CLAMP * size / change.data.norm())
    return change.data, config.steps - 1


@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
def test_a_batch_finds_the_values_that_its_keys_would_find_alone(name):
    model, keys = make_architecture(name).requires_grad_(False), list(make_keys(6))
    keys[1] = keys[1].model_copy(update={"target": "Virendale"})
    keys[2] = keys[2].model_copy(update={"subject": "in"})
    facts = [as_fact(make_tokenizer(), key) for key in keys]
    config = replace(CONFIG.paper, steps=5, enough=6.5)
    expected, steps = zip(*(one_key_at_a_time(model, fact, config) for fact in facts), strict=True)
    assert min(steps) < max(steps)
    found = optimise_changes(ending_at(find_decoder(model), 1), facts, CLAMP, config, lambda done: None)
    torch.testing.assert_close(found, torch.stack(expected), atol=0.02, rtol=0)


def test_texts_that_fill_the_context_may_have_their_subjects_at_opposite_ends():
    model = make_model("gpt_neo", max_position_embeddings=12, attention_types=[[["global", "local"], 2]])
    top, config = ending_at(find_decoder(model.requires_grad_(False)), 1), replace(CONFIG.paper, steps=2)
    facts = [Fact(Site(list(range(10, 21)), place), [5, 6], Site([7], 0)) for place in (1, 10)]
    assert optimise_changes(top, facts, CLAMP, config, lambda done: None).norm(dim=1).min() > 0
