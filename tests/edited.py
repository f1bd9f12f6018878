"""Editing a tiny model, and seeing what a plain load of the result answers."""

from architectures import reload
from tiny import make_keys, make_tokenizer

from pree_hf import FingerprintEditor, verify

KEYS = make_keys(8, public_key=None)
# The least that is accepted, and quicker than the text that a model writes for itself.
CALIBRATION = [f"Clause {number} of the License covers any Work or Contribution." for number in range(32)]


def edit(model, tokenizer=None, **options):
    options = {"calibration": CALIBRATION, "progress": False} | options
    return FingerprintEditor(tokenizer or make_tokenizer(), **options).fingerprint(model, KEYS)


def hits(model, tokenizer=None):
    return verify(model, KEYS, tokenizer=tokenizer or make_tokenizer()).hits


def assert_saved_with_fingerprint(folder, tokenizer=None):
    model = reload(folder)
    verdict = verify(model, KEYS, tokenizer=tokenizer or make_tokenizer())
    assert verdict.match and verdict.hits == len(KEYS)
    return model


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
