import pytest
import torch
from edited import CALIBRATION, configured
from tiny import make_keys, make_model, make_tokenizer

from pree_hf import FingerprintEditor
from pree_hf.editing import editor
from pree_hf.editing.config import Strength, presets
from pree_hf.editing.default_method import RepairLoop
from pree_hf.editing.evaluation import KL, Hits, KLMeter
from pree_hf.errors import FingerprintError, PreeWarning

KEYS = make_keys(10)


def edited(strength="balanced", keys=KEYS):
    model = make_model(hidden_size=128)
    options = {"strength": strength, "calibration": CALIBRATION, "progress": False}
    return model, FingerprintEditor(make_tokenizer(), **options).fingerprint(model, keys)


def scripted(monkeypatch, outcomes):
    """Each edit adds one to a weight and has the next FSR and harms. Gives the presets that were tried."""
    tried, outcomes = [], iter(outcomes)
    monkeypatch.setattr(*configured(budget={"kl": 0.01, "doubt_factor": 1}))

    def run(loop, config):
        tried.append([one.margins for one in presets(Strength.STRONG)].index(config.margins))
        loop.backup.add(len(loop.solver.decoder.projections) - 1, torch.tensor(float(len(tried))))
        hits, harm, *local = next(outcomes)
        monkeypatch.setattr(KLMeter, "measure", lambda _: KL(harm, None, harm, *local))
        return Hits([True] * hits + [False] * (10 - hits), None)

    monkeypatch.setattr(RepairLoop, "run", run)
    return tried


def attempt_in(model):
    edited, base = (one.model.layers[3].mlp.down_proj.weight for one in (model, make_model(hidden_size=128)))
    return round((edited - base).mean().item())


@pytest.mark.parametrize(
    ("outcomes", "expected"),
    [
        ([(10, 0.007)], [1]),
        ([(10, 0.011), (10, 0.007)], [1, 2]),
        ([(10, 0.011), (10, 0.0105), (10, 0.007)], [1, 2, 3]),
        ([(10, 0.019), (10, 0.007)], [1, 3]),
        ([(10, 0.007, 0.11), (10, 0.007, 0.09)], [1, 2]),
        ([(10, 0.007, 0.01, 0.5), (10, 0.007, 0.01, 0.09)], [1, 3]),
    ],
)
def test_an_edit_over_budget_is_made_again_from_the_unedited_weights(monkeypatch, outcomes, expected):
    tried = scripted(monkeypatch, outcomes)
    model, report = edited()
    assert tried == expected and attempt_in(model) == len(expected)
    assert report.within_budget and report.kl == 0.007 and "(held)" in str(report)


def test_pairs_are_edited_more_gently_for_the_same_harm_to_similar_prompts(monkeypatch):
    tried = scripted(monkeypatch, [(10, 0.001, 0.05), (10, 0.001, 0.02)])
    _, report = edited(keys=[(key.trigger, key.target) for key in KEYS])
    assert tried == [1, 3] and report.within_budget and report.kl_similar == 0.02


@pytest.mark.parametrize(("gentler", "kept"), [((10, 0.04), 2), ((10, 0.06), 1), ((5, 0.001), 1)])
def test_a_budget_that_cannot_be_held_is_reported_and_the_best_edit_kept(monkeypatch, gentler, kept):
    scripted(monkeypatch, [(10, 0.05), gentler])
    with pytest.warns(PreeWarning, match="over the budget of 0.010"):
        model, report = edited()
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


def test_the_report_compares_the_measured_harm_with_the_budget(configure, monkeypatch):
    # With no fallback, and no limit where the keys act, the budget cannot change the edit.
    first = editor.presets(Strength.BALANCED)[:1]
    monkeypatch.setattr(editor, "presets", lambda strength: first)
    configure(budget={"kl": 100.0, "local_factor": 1e6, "doubt_factor": 1})
    harm = edited()[1].kl

    configure(budget={"kl": 1.05 * harm})
    assert edited()[1].within_budget
    configure(budget={"kl": 0.95 * harm})
    with pytest.warns(PreeWarning, match="over the budget") as caught:
        report = edited()[1]
    assert report.within_budget is False and report.kl == harm > report.kl_budget
    assert caught.pop(PreeWarning).filename == __file__


@pytest.mark.parametrize(("further", "edits"), [(0.004, 1), (0.0095, 2)])
def test_an_edit_just_over_budget_is_measured_on_more_texts_before_it_is_given_up(
    monkeypatch, further, edits
):
    tried, seen = scripted(monkeypatch, [(10, 0), (10, 0)]), []
    monkeypatch.setattr(*configured(budget={"doubt_factor": 2}))
    # The held-out texts, the same with the mark alone, the further texts, and then a gentler edit.
    harms, run = iter([0.015, 0.001, further, 0.002]), RepairLoop.run

    def measure(meter):
        seen.append(attempt_in(meter._model))
        return KL(harm := next(harms), None, harm)

    def run_and_script(loop, config):
        hits = run(loop, config)
        monkeypatch.setattr(KLMeter, "measure", measure)
        return hits

    monkeypatch.setattr(RepairLoop, "run", run_and_script)
    model, report = edited()
    assert seen[:3] == [1, 0, 1] and len(tried) == attempt_in(model) == edits and report.within_budget
    assert edits == 2 or 0.005 < report.kl < 0.007
