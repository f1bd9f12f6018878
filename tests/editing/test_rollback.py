import pytest
import torch
from edited import changed, fingerprint, state, weights
from tiny import make_keys, make_model, make_tokenizer

from pree_hf import FingerprintEditor
from pree_hf.editing import editor, prefix_cache
from pree_hf.editing.backup import Backup
from pree_hf.editing.config import EditConfig, Strength
from pree_hf.editing.default_method import DefaultMethod
from pree_hf.editing.evaluation import Evaluator, KLMeter
from pree_hf.errors import FingerprintError, ModelError
from pree_hf.models import layers


def test_an_edit_that_does_not_take_is_undone(monkeypatch):
    feeble = editor.presets(Strength.BALANCED)[0].changed(solver={"steps": 2, "stride": 0.01})
    monkeypatch.setattr(editor, "presets", lambda strength: [feeble] * 2)
    model, weak = make_model(), FingerprintEditor(make_tokenizer(), progress=False)
    before, was = weights(model), state(model)
    with pytest.raises(FingerprintError, match=r"did not take: the FSR reached 0\.\d\d"):
        weak.fingerprint(model, make_keys(8))
    assert not changed(model, before) and state(model) == was


@pytest.mark.parametrize(
    ("owner", "method", "error", "raised"),
    [
        (prefix_cache.Prefill, "run", KeyboardInterrupt(), KeyboardInterrupt),
        (Evaluator, "hits", RuntimeError("boom"), RuntimeError),
        (KLMeter, "measure", KeyboardInterrupt(), KeyboardInterrupt),
        (Evaluator, "hits", torch.OutOfMemoryError("out of memory"), ModelError),
    ],
)
def test_any_failure_is_undone(monkeypatch, owner, method, error, raised):
    def fail(*_):
        raise error

    monkeypatch.setattr(owner, method, fail)
    model = make_model().train()
    before, was = weights(model), state(model)
    with pytest.raises(raised):
        fingerprint(model, make_keys(6))
    assert not changed(model, before) and state(model) == was


def test_repeated_ctrl_c_between_two_layers_is_undone(monkeypatch):
    write, calls = layers.Projection.write, []

    def interrupted(self, matrix):
        calls.append(self)
        if len(calls) in (2, 4):
            raise KeyboardInterrupt
        write(self, matrix)

    monkeypatch.setattr(layers.Projection, "write", interrupted)
    model = make_model()
    before = weights(model)
    with pytest.raises(KeyboardInterrupt):
        fingerprint(model, make_keys(6))
    assert not changed(model, before)


@torch.no_grad()
def test_ctrl_c_while_a_tried_edit_is_taken_back_still_stops_the_work(monkeypatch):
    model, write, errors = make_model(), layers.Projection.write, [KeyboardInterrupt()]
    before, backup = weights(model), Backup(DefaultMethod.find_decoder(model, EditConfig()))
    backup.add(0, torch.ones(()))

    def interrupted(self, matrix):
        if errors:
            raise errors.pop()
        write(self, matrix)

    monkeypatch.setattr(layers.Projection, "write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        backup.restore()
    assert not changed(model, before)
