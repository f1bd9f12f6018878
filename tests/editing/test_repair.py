import pytest
import torch
from edited import CALIBRATION, changed, fingerprint, weights
from tiny import make_keys, make_model

from pree_hf.editing import editor
from pree_hf.editing.config import Strength
from pree_hf.editing.constraints import ConstraintBuilder
from pree_hf.editing.default_method import RepairLoop
from pree_hf.editing.evaluation import Evaluator, Hits
from pree_hf.editing.solver import Solver, Update


def test_a_repair_that_spoils_the_edit_is_taken_back(monkeypatch):
    first = editor.presets(Strength.BALANCED)[:1]
    monkeypatch.setattr(editor, "presets", lambda strength: first)
    model, keys, seen = make_model(), make_keys(10), []

    def count_hits(*_):
        seen.append(weights(model))
        hits = 9 if len(seen) == 1 else 5
        return Hits([True] * hits + [False] * (10 - hits), None)

    monkeypatch.setattr(Evaluator, "hits", count_hits)
    assert fingerprint(model, keys).hits == 9
    assert changed(model, seen[-1]) and not changed(model, seen[0])


@pytest.mark.parametrize(("raw", "chat", "repaired"), [(100, 99, False), (100, 98, True), (99, 100, True)])
def test_one_miss_in_a_hundred_is_repaired_as_raw_text_but_not_in_chat(monkeypatch, raw, chat, repaired):
    titles, hits = [], Hits(*([True] * some + [False] * (100 - some) for some in (raw, chat)))
    monkeypatch.setattr(RepairLoop, "_solve", lambda loop, title, *_: titles.append(title) or hits)
    monkeypatch.setattr(Solver, "low_confidence", [False] * 100, raising=False)
    monkeypatch.setattr(Solver, "__post_init__", lambda solver: None)
    fingerprint(make_model(), make_keys(100), calibration=CALIBRATION)
    assert ("Repairing" in titles) == repaired


@pytest.mark.parametrize(
    ("stored", "free", "last"),
    [
        (torch.float32, 3, torch.float32),
        (torch.float32, 1, torch.bfloat16),
        (torch.float16, 3, torch.bfloat16),
    ],
)
def test_repairs_after_a_failed_one_keep_float32_if_it_fits(monkeypatch, configure, stored, free, last):
    configure(budget={"kl": 10.0}, solver={"steps": 2}, repair={"steps": 1, "long_steps": 1})
    monkeypatch.setattr("pree_hf.models.precision.cpu_has_bfloat16", lambda: True)
    # So many tokens that they take about 0.8 GB in bfloat16, and 1.3 GB in float32.
    monkeypatch.setattr(ConstraintBuilder, "estimate_tokens", lambda builder: 10**6)
    monkeypatch.setattr("pree_hf.editing.memory.free_memory", lambda device: free * 1e9)
    model, dtypes, start = make_model(dtype=stored), [], Update.__init__
    monkeypatch.setattr(Update, "__init__", lambda *given: dtypes.append(model.dtype) or start(*given))
    monkeypatch.setattr(Evaluator, "hits", lambda *_: Hits([len(dtypes) > 2] * 4, None))
    fingerprint(model, make_keys(4), calibration=CALIBRATION)
    assert dtypes == [torch.bfloat16, torch.bfloat16, last] and model.dtype == stored
