"""Each equation against a small calculation that shares no code with it."""

import numpy as np
import pytest
import torch
from scipy.linalg import null_space
from tiny import make_keys, make_model, make_tokenizer

from pree_hf.editing.paper.algebra import SecondMoment, closed_form, occupied_directions, project
from pree_hf.editing.paper.edit import edit_as_published, paper_layers
from pree_hf.editing.paper.facts import as_fact
from pree_hf.editing.paper.preserved import Preserved
from pree_hf.editing.paper.values import optimise_changes, read
from pree_hf.models.layers import find_decoder

RANDOM = np.random.default_rng(0)
# In the paper's layout: a column for each activation. The old ones span 5 of 12 dimensions.
K0 = RANDOM.normal(size=(12, 5)) @ RANDOM.normal(size=(5, 40))
K1, R = RANDOM.normal(size=(12, 3)), RANDOM.normal(size=(4, 3))
FREE = null_space(K0.T)


def rows(columns):
    return torch.tensor(columns.T, dtype=torch.float32)


@pytest.fixture
def occupied():
    moment = SecondMoment(12, torch.device("cpu"))
    for some in rows(K0).split(16):
        moment.add(some)
    np.testing.assert_allclose(moment.mean(), K0 @ K0.T / 40, atol=1e-5)
    return occupied_directions(moment.mean(), 0.02)


def test_the_projection_annihilates_the_preserved_activations_and_nothing_else(occupied):
    np.testing.assert_allclose(project(rows(K0), occupied), 0, atol=1e-4)
    np.testing.assert_allclose(project(rows(FREE), occupied), FREE.T, atol=1e-5)


def test_a_faint_direction_counts_as_null():
    occupied = occupied_directions(torch.tensor([0.019, 5.0, 0.021]).diag(), 0.02)
    assert project(torch.ones(1, 3), occupied).tolist() == [[1, 0, 0]]


def test_the_closed_form_is_equation_5_as_printed(occupied):
    P = FREE @ FREE.T
    printed = R @ K1.T @ P @ np.linalg.inv(K0 @ K0.T @ P + K1 @ K1.T @ P + np.eye(12))
    np.testing.assert_allclose(closed_form(rows(K1), rows(R), occupied, 1.0), printed.T, atol=1e-5)


@pytest.mark.parametrize("ridge", [0.001, 10.0])
def test_the_closed_form_is_the_least_squares_solution_in_the_null_space(occupied, ridge):
    design = np.vstack([K1.T @ FREE, np.sqrt(ridge) * np.eye(7)])
    solution = np.linalg.lstsq(design, np.vstack([R.T, np.zeros((7, 4))]))[0]
    update = closed_form(rows(K1), rows(R), occupied, ridge)
    np.testing.assert_allclose(update, FREE @ solution, atol=1e-5)
    np.testing.assert_allclose(rows(K0) @ update, 0, atol=1e-4)


@pytest.mark.parametrize(("count", "layers"), [(32, range(4, 9)), (12, range(1, 6)), (4, [0, 1]), (1, [0])])
def test_the_layers_follow_from_the_depth(count, layers):
    assert list(paper_layers(count)) == list(layers)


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


def test_a_batch_finds_the_values_that_its_keys_would_find_alone(monkeypatch):
    monkeypatch.setattr("pree_hf.editing.paper.values.STEPS", 5)
    model, (first, second, third) = make_model().requires_grad_(False), make_keys(3)
    keys = [
        first,
        second.model_copy(update={"target": "Virendale"}),
        third.model_copy(update={"subject": "in"}),
    ]
    facts = [as_fact(make_tokenizer(), key) for key in keys]
    decoder, sizes = find_decoder(model, layers=paper_layers), torch.tensor([4.0, 8.0, 100.0])
    expected = [
        one_key_at_a_time(model, model.model.layers[1].mlp.down_proj, fact, size, 5)
        for fact, size in zip(facts, sizes, strict=True)
    ]
    found = optimise_changes(decoder, 1, facts, sizes, lambda done: None)
    torch.testing.assert_close(found, torch.stack(expected), atol=0.01, rtol=0)


def test_the_layers_share_the_way_to_the_values_and_leave_old_knowledge_alone(monkeypatch):
    monkeypatch.setattr("pree_hf.models.precision.faster_dtype", lambda device, stored: stored)
    monkeypatch.setattr("pree_hf.editing.paper.edit.RIDGE", 1e-4)
    changes = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr("pree_hf.editing.paper.edit.optimise_changes", lambda *_: changes)
    model, tokenizer, keys = make_model(), make_tokenizer(), make_keys(3).keys
    decoder, old = find_decoder(model, layers=paper_layers), torch.arange(10, 30)[None]
    sites = [as_fact(tokenizer, key).trigger for key in keys]
    with torch.no_grad():
        with decoder.traced() as trace:
            logits = model(old).logits
        occupied = [torch.linalg.qr(trace.activations[layer].T).Q.T for layer in (0, 1)]
        before = [read(decoder, layer, sites).states for layer in (0, 1)]
        edit_as_published(decoder, tokenizer, keys, Preserved(occupied, [], []), progress=False)
        torch.testing.assert_close(model(old).logits, logits, atol=1e-3, rtol=0)
    for layer, share in enumerate((0.5, 1.0)):
        moved = read(decoder, layer, sites).states - before[layer]
        torch.testing.assert_close(moved, share * changes, atol=0.01, rtol=0)
