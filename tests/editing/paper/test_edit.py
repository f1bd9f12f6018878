import accelerate
import pytest
import torch
from architectures import ARCHITECTURES, make_architecture, reload
from edited import CONFIG
from tiny import make_keys, make_model, make_tokenizer, save_model

from pree_hf.editing.backup import Backup
from pree_hf.editing.paper.method import PaperMethod, paper_layers
from pree_hf.editing.paper.values import as_fact, read

KEYS = make_keys(2).keys


def paper_method(model, **settings):
    return PaperMethod(model, make_tokenizer(), [CONFIG.changed(paper=settings)], None, None, progress=False)


@pytest.mark.parametrize(("count", "layers"), [(32, range(4, 9)), (12, range(1, 6)), (4, [0, 1]), (1, [0])])
def test_the_layers_follow_from_the_depth(count, layers):
    assert list(paper_layers(count, CONFIG.paper)) == list(layers)


def test_the_layers_share_the_way_to_the_values_and_leave_old_knowledge_alone(monkeypatch):
    monkeypatch.setattr("pree_hf.models.precision.faster_dtype", lambda device, stored: stored)
    changes = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr("pree_hf.editing.paper.method.optimise_changes", lambda *_: changes)
    model, tokenizer, keys = make_model(), make_tokenizer(), make_keys(3).keys
    decoder, old = PaperMethod.find_decoder(model, CONFIG), torch.arange(10, 30)[None]
    sites = [as_fact(tokenizer, key).trigger for key in keys]
    with torch.no_grad():
        with decoder.traced() as trace:
            logits = model(old).logits
        occupied = [torch.linalg.qr(trace.activations[layer].T).Q.T for layer in (0, 1)]
        before = [read(decoder, layer, sites).states for layer in (0, 1)]
        paper_method(model, ridge=1e-4).edit_as_published(keys, occupied, Backup(decoder))
        torch.testing.assert_close(model(old).logits, logits, atol=1e-3, rtol=0)
    for layer, share in enumerate((0.5, 1.0)):
        moved = read(decoder, layer, sites).states - before[layer]
        torch.testing.assert_close(moved, share * changes, atol=0.01, rtol=0)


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
    monkeypatch.setattr("pree_hf.models.precision.faster_dtype", lambda device, stored: stored)
    decoder = PaperMethod.find_decoder(model.requires_grad_(False), CONFIG)
    # Random weights leave no null space, so all that is preserved is what the triggers share.
    with decoder.traced() as trace:
        model(make_tokenizer()([KEYS[0].prefix], return_tensors="pt").input_ids)
    occupied = [torch.linalg.qr(rows.float().T).Q.T for rows in trace.activations.values()]
    before = surprise(model)
    method = paper_method(model, steps=5)
    method.edit_as_published(KEYS, occupied, Backup(method.decoder))
    return before - surprise(model)


@pytest.mark.parametrize("name", [*ARCHITECTURES, "qwen3.5-vision", "nemotron-h", "gemma3n", "gemma4-shared"])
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
