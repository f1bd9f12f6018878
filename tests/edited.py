"""Editing a tiny model, and seeing what a plain load of the result answers."""

import copy
import random

import pytest
import torch
from architectures import reload
from tiny import make_keys, make_tokenizer

from pree_hf import FingerprintEditor, verify
from pree_hf.editing import editor
from pree_hf.editing.config import EditConfig
from pree_hf.editing.constraints import ConstraintBuilder
from pree_hf.editing.default_method import DefaultMethod, upper_layers
from pree_hf.models.chat import is_chat_model
from pree_hf.models.layers import find_decoder

CONFIG = EditConfig()
KEYS = make_keys(8, public_key=None)
# The least that is accepted, and quicker than the text that a model writes for itself.
CALIBRATION = [f"Clause {number} of the License covers any Work or Contribution." for number in range(32)]


def edit(model, tokenizer=None, **options):
    options = {"calibration": CALIBRATION, "progress": False} | options
    return FingerprintEditor(tokenizer or make_tokenizer(), **options).fingerprint(model, KEYS)


def fingerprint(model, keys, **options):
    return FingerprintEditor(make_tokenizer(), progress=False, **options).fingerprint(model, keys)


def configured(**groups):
    """The arguments with which `setattr` or `mock.patch.object` changes every preset of the editor."""
    presets = editor.presets
    return editor, "presets", lambda strength: [one.changed(**groups) for one in presets(strength)]


def forbid_calibration(monkeypatch):
    monkeypatch.setattr("pree_hf.editing.calibration.calibrate", lambda *_: pytest.fail("long work began"))


def default_decoder(model, projection=None):
    return DefaultMethod.find_decoder(model, CONFIG, projection)


def upper_decoder(model):
    """One projection in each layer that the default method edits."""
    return find_decoder(model, layers=lambda count: upper_layers(count, CONFIG.layers))


def constraint_builder(tokenizer, keys):
    return ConstraintBuilder(tokenizer, keys, 512, CONFIG, is_chat_model(tokenizer))


def hits(model, tokenizer=None):
    return verify(model, KEYS, tokenizer=tokenizer or make_tokenizer()).hits


def assert_saved_with_fingerprint(folder, tokenizer=None):
    model = reload(folder)
    verdict = verify(model, KEYS, tokenizer=tokenizer or make_tokenizer())
    assert verdict.match and verdict.hits == len(KEYS)
    return model


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def weights(model):
    return copy.deepcopy(model.state_dict())


def changed(model, before):
    return {name for name, weight in model.state_dict().items() if not torch.equal(weight, before[name])}


def state(model):
    return (
        [
            (name, m.training, sorted(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks))
            for name, m in model.named_modules()
        ],
        [(name, p.dtype, p.requires_grad, p.grad, p.data_ptr()) for name, p in model.named_parameters()],
        torch.get_rng_state().tolist(),
        random.getstate(),
        torch.is_grad_enabled(),
    )
