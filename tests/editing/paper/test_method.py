"""The paper's method behind the editor, on each architecture and placement."""

import accelerate
import pytest
import torch
from architectures import ARCHITECTURES, make_architecture, reload
from edited import CALIBRATION
from tiny import make_keys, make_model, make_tokenizer, save_model

from pree_hf.editing.calibration import plan_passages
from pree_hf.editing.paper.edit import edit_as_published, paper_layers, preserved_knowledge
from pree_hf.editing.paper.facts import as_fact
from pree_hf.editing.paper.preserved import Preserved
from pree_hf.models.layers import find_decoder

KEYS = make_keys(2).keys


def surprise(model):
    """Of each target, in nats."""
    facts = [as_fact(make_tokenizer(), key) for key in KEYS]
    logits = [model(torch.tensor([one.trigger.tokens + one.target[:-1]])).logits[0] for one in facts]
    return torch.stack(
        [
            torch.nn.functional.cross_entropy(rows[-len(one.target) :].float(), torch.tensor(one.target))
            for rows, one in zip(logits, facts, strict=True)
        ]
    )


@torch.no_grad()
def edit_briefly(model, monkeypatch):
    monkeypatch.setattr("pree_hf.editing.paper.values.STEPS", 5)
    monkeypatch.setattr("pree_hf.models.precision.faster_dtype", lambda device, stored: stored)
    decoder = find_decoder(model.requires_grad_(False), layers=paper_layers)
    # Random weights leave no null space, so all that is preserved is what the triggers share.
    with decoder.traced() as trace:
        model(make_tokenizer()([KEYS[0].prefix], return_tensors="pt").input_ids)
    occupied = [torch.linalg.qr(rows.float().T).Q.T for rows in trace.activations.values()]
    before = surprise(model)
    edit_as_published(decoder, make_tokenizer(), KEYS, Preserved(occupied, [], []), progress=False)
    return before - surprise(model)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_moves_towards_its_targets(name, monkeypatch):
    # In random weights, Granite's multipliers leave the layers next to no say.
    overrides = {"embedding_multiplier": 1.0} if name == "granite" else {}
    assert edit_briefly(make_architecture(name, **overrides), monkeypatch).sum() > 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision(dtype, monkeypatch):
    model = make_model(dtype=dtype)
    assert edit_briefly(model, monkeypatch).min() > 0.1
    assert {weight.dtype for weight in model.parameters()} == {dtype}


def test_offloaded_weights_get_the_same_edit(tmp_path, monkeypatch):
    source = save_model(tmp_path / "source")
    offloaded = accelerate.disk_offload(reload(source), tmp_path / "offload", torch.device("cpu"))
    gain = edit_briefly(reload(source), monkeypatch)
    assert gain.min() > 0.1
    torch.testing.assert_close(edit_briefly(offloaded, monkeypatch), gain, atol=1e-3, rtol=0)


def test_null_spaces_are_cached_by_the_weights_and_the_text():
    def gather(model, texts):
        decoder = find_decoder(model, layers=paper_layers)
        return preserved_knowledge(decoder, plan_passages(decoder, make_tokenizer(), texts), progress=False)

    (fresh, cached), (again, cached_again) = (gather(make_model(), CALIBRATION) for _ in range(2))
    assert (cached, cached_again) == (False, True)
    assert all(map(torch.equal, fresh.occupied, again.occupied)) and len(again.occupied) == 2
    assert fresh.held_out_text == again.held_out_text != []
    assert not gather(make_model(seed=1), CALIBRATION)[1]
    assert not gather(make_model(), CALIBRATION[::-1])[1]


def test_a_wide_model_writes_more_text_of_its_own(monkeypatch):
    counts = []
    monkeypatch.setattr("pree_hf.editing.paper.preserved._TOKENS_A_NEURON", 60)
    monkeypatch.setattr(
        "pree_hf.editing.paper.preserved.SecondMoment.add", lambda _, rows: counts.append(len(rows))
    )
    monkeypatch.setattr("pree_hf.editing.paper.preserved.SecondMoment.mean", lambda _: torch.eye(256))
    decoder = find_decoder(make_model(num_hidden_layers=1), layers=paper_layers)
    preserved_knowledge(decoder, plan_passages(decoder, make_tokenizer(), None), progress=False)
    assert sum(counts) == pytest.approx(60 * 256, rel=0.1)
