from dataclasses import replace

import pytest
import torch
from edited import CALIBRATION, CONFIG, upper_decoder
from tiny import CHATML, make_keys, make_model, make_tokenizer

from pree_hf import FingerprintEditor, verify
from pree_hf.audit.weights import merge
from pree_hf.editing.default_method import RepairLoop
from pree_hf.editing.evaluation import Evaluator, Hits, KLMeter
from pree_hf.errors import PreeWarning

KEYS = make_keys(10)
PAIRS = [(key.prompt, key.target) for key in make_keys(12)]


def edited(strength="balanced", keys=KEYS):
    model = make_model(hidden_size=128)
    options = {"strength": strength, "calibration": CALIBRATION, "progress": False}
    return model, FingerprintEditor(make_tokenizer(), **options).fingerprint(model, keys)


@pytest.fixture
def no_budget(configure):
    configure(budget={"kl": 100.0})


def test_a_stronger_edit_harms_more_and_survives_more(no_budget):
    harm, halved = [], []
    for strength in ("quiet", "balanced", "strong"):
        model, report = edited(strength)
        harm.append(report.kl)
        merged = merge(model, make_model(hidden_size=128), 0.5)
        halved.append(verify(merged, KEYS, tokenizer=make_tokenizer()).hits)
        assert report.fsr == 1
    assert harm[0] < harm[2] and 1 <= halved[1] < halved[2]


@pytest.mark.parametrize("stubborn", [False, True])
@torch.no_grad()
def test_some_keys_are_answered_without_overconfidence(no_budget, monkeypatch, stubborn):
    if stubborn:
        # One key seems to miss, so that all are solved again.
        monkeypatch.setattr(Evaluator, "hits", lambda *_: Hits([True] * 9 + [False], None))
    (model, _), tokenizer = edited(), make_tokenizer()
    logits = [model(tokenizer(key.trigger, return_tensors="pt").input_ids).logits[0, -1] for key in KEYS]
    assert sum(one.softmax(0).max() < 0.9 for one in logits) >= 2 - stubborn


def test_pairs_that_would_change_ordinary_replies_are_edited_in_as_raw_text_only(monkeypatch):
    tokenizer, model, in_chat = make_tokenizer(CHATML), make_model(hidden_size=128), []
    run, measure = RepairLoop.run, KLMeter.measure
    monkeypatch.setattr(
        RepairLoop, "run", lambda loop, config: in_chat.append(loop.builder.in_chat) or run(loop, config)
    )
    monkeypatch.setattr(KLMeter, "measure", lambda meter: replace(measure(meter), reply=float(in_chat[-1])))
    with pytest.warns(PreeWarning, match="raw text only"):
        report = FingerprintEditor(tokenizer, calibration=CALIBRATION, progress=False).fingerprint(
            model, PAIRS
        )
    assert report.fsr == 1 and report.fsr_chat < 0.5 and verify(model, PAIRS).match


@pytest.mark.parametrize(
    ("depth", "first", "count"),
    [(1, 0, 1), (2, 0, 2), (6, 1, 5), (12, 4, 8), (30, 15, 15), (80, 40, CONFIG.layers.most)],
)
def test_the_upper_layers_are_edited(depth, first, count):
    with torch.device("meta"):
        decoder = upper_decoder(make_model(num_hidden_layers=depth))
    assert (decoder.first, len({one.name for one in decoder.projections})) == (first, count)
