from edited import changed, fingerprint, weights
from tiny import make_keys, make_model

from pree_hf.editing import editor
from pree_hf.editing.config import Strength
from pree_hf.editing.evaluation import Evaluator, Hits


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
