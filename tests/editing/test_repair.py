import pytest
from edited import CALIBRATION, changed, fingerprint, weights
from tiny import make_keys, make_model

from pree_hf.editing import editor
from pree_hf.editing.config import Strength
from pree_hf.editing.default_method import RepairLoop
from pree_hf.editing.evaluation import Evaluator, Hits
from pree_hf.editing.solver import Solver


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
