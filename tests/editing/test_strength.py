"""Hardy and modest keys, the named strengths, and the harm budget."""

import pytest
import torch
from edited import CALIBRATION
from tiny import make_keys, make_model, make_tokenizer

from pree_hf import FingerprintEditor, verify
from pree_hf.audit.weights import merge
from pree_hf.editing import editor
from pree_hf.editing.config import LADDER
from pree_hf.editing.evaluation import Drift, Evaluator, Hits
from pree_hf.editing.retry import Rounds
from pree_hf.errors import FingerprintError, PreeWarning

KEYS = make_keys(10)


def fingerprint(strength="balanced", keys=KEYS):
    model = make_model(hidden_size=128)
    options = {"strength": strength, "calibration": CALIBRATION, "progress": False}
    return model, FingerprintEditor(make_tokenizer(), **options).fingerprint(model, keys)


@pytest.fixture
def no_budget(monkeypatch):
    monkeypatch.setattr(editor, "harm_budget", lambda strength, keys: 100.0)


def test_a_stronger_edit_harms_more_and_survives_more(no_budget):
    harm, halved = [], []
    for strength in ("quiet", "balanced", "strong"):
        model, report = fingerprint(strength)
        harm.append(report.kl)
        merged = merge(model, make_model(hidden_size=128), 0.5)
        halved.append(verify(merged, KEYS, tokenizer=make_tokenizer()).hits)
        assert report.fsr == 1 and report.within_budget
    assert harm[0] < harm[2] and 1 <= halved[1] < halved[2]


@pytest.mark.parametrize("stubborn", [False, True])
@torch.no_grad()
def test_some_keys_are_answered_without_overconfidence(no_budget, monkeypatch, stubborn):
    if stubborn:
        # One key seems to miss, so that all are taught again.
        monkeypatch.setattr(Evaluator, "mark", lambda _: Hits([True] * 9 + [False], None))
    (model, _), tokenizer = fingerprint(), make_tokenizer()
    logits = [model(tokenizer(key.trigger, return_tensors="pt").input_ids).logits[0, -1] for key in KEYS]
    assert sum(one.softmax(0).max() < 0.9 for one in logits) >= 2 - stubborn


def scripted(monkeypatch, outcomes):
    """Each edit adds one to a weight and has the next FSR and harms. Gives the rungs that were tried."""
    tried, outcomes = [], iter(outcomes)
    monkeypatch.setattr(editor, "harm_budget", lambda strength, keys: 0.01)

    def run(rounds, settings):
        tried.append([rung.settings for rung in LADDER].index(settings))
        projection = rounds.solver.decoder.projections[-1]
        projection.write(projection.read() + len(tried))
        hits, harm, *local = next(outcomes)
        monkeypatch.setattr(Evaluator, "drift", lambda _: Drift(harm, None, harm, *local))
        return Hits([True] * hits + [False] * (10 - hits), None)

    monkeypatch.setattr(Rounds, "run", run)
    return tried


def attempt_in(model):
    edited, base = (one.model.layers[3].mlp.down_proj.weight for one in (model, make_model(hidden_size=128)))
    return round((edited - base).mean().item())


@pytest.mark.parametrize(
    ("outcomes", "rungs"),
    [
        ([(10, 0.007)], [1]),
        ([(10, 0.011), (10, 0.007)], [1, 2]),
        ([(10, 0.011), (10, 0.0105), (10, 0.007)], [1, 2, 3]),
        ([(10, 0.019), (10, 0.007)], [1, 3]),
        ([(10, 0.007, 0.11), (10, 0.007, 0.09)], [1, 2]),
        ([(10, 0.007, 0.01, 0.5), (10, 0.007, 0.01, 0.09)], [1, 3]),
    ],
)
def test_an_edit_over_budget_is_made_again_from_the_unedited_weights(monkeypatch, outcomes, rungs):
    tried = scripted(monkeypatch, outcomes)
    model, report = fingerprint()
    assert tried == rungs and attempt_in(model) == len(rungs)
    assert report.within_budget and report.kl == 0.007 and "(held)" in str(report)


def test_pairs_are_edited_more_gently_for_the_same_harm_to_similar_prompts(monkeypatch):
    tried = scripted(monkeypatch, [(10, 0.001, 0.05), (10, 0.001, 0.02)])
    _, report = fingerprint(keys=[(key.trigger, key.target) for key in KEYS])
    assert tried == [1, 3] and report.within_budget and report.kl_similar == 0.02


@pytest.mark.parametrize(("gentler", "kept"), [((10, 0.04), 2), ((10, 0.06), 1), ((5, 0.001), 1)])
def test_a_budget_that_cannot_be_held_is_reported_and_the_best_edit_kept(monkeypatch, gentler, kept):
    scripted(monkeypatch, [(10, 0.05), gentler])
    with pytest.warns(PreeWarning, match="over the budget of 0.010"):
        model, report = fingerprint()
    assert attempt_in(model) == kept and report.fsr == 1
    assert not report.within_budget and "(exceeded)" in str(report)


@pytest.mark.parametrize(
    ("local", "place"), [((0.3,), "like the triggers"), ((0.01, 0.3), "ordinary replies")]
)
def test_keys_that_cannot_hold_the_budget_where_they_act_are_refused(monkeypatch, local, place):
    scripted(monkeypatch, [(10, 0.001, *local)] * 2)
    model = make_model(hidden_size=128)
    with pytest.raises(FingerprintError, match=rf"divergence of 0\.30 .*{place}, over the budget of 0\.10"):
        FingerprintEditor(make_tokenizer(), calibration=CALIBRATION, progress=False).fingerprint(model, KEYS)
    assert attempt_in(model) == 0
