from contextlib import nullcontext
from dataclasses import replace

import accelerate
import pytest
import torch
from architectures import ARCHITECTURES, make_architecture, reload
from edited import CALIBRATION, CONFIG, changed, edit, weights
from tiny import make_keys, make_model, make_tokenizer, save_model

from pree_hf import FingerprintEditor, KeySet
from pree_hf.editing.backup import Backup
from pree_hf.editing.config import WriteConfig
from pree_hf.editing.evaluation import Evaluator, Hits
from pree_hf.editing.paper import trial
from pree_hf.editing.paper.facts import as_fact
from pree_hf.editing.paper.method import PaperEdit, PaperMethod
from pree_hf.editing.paper.null_space import Spectrum
from pree_hf.editing.paper.reading import read
from pree_hf.editing.paper.values import answers
from pree_hf.editing.paper.writing import write_values
from pree_hf.errors import FingerprintError, ModelError, PreeWarning
from pree_hf.models.layers import find_decoder

KEYS = make_keys(2).keys
BRIEF = {
    "steps": 5,
    "clamps": (2.0,),
    "rate": 1.0,
    "weight_decay": 0.0,
    "depths": (0.45,),
    "writes": (WriteConfig(ridge=1.0, old_weight=0, context_weight=10),),
}


@pytest.fixture(autouse=True)
def _exact(monkeypatch):
    monkeypatch.setattr("pree_hf.models.precision.faster_dtype", lambda device, stored: stored)


@pytest.mark.parametrize(
    ("count", "layers"), [(32, range(10, 20)), (12, range(1, 8)), (4, [0, 1, 2]), (1, [0])]
)
def test_the_layers_follow_from_the_depth(count, layers):
    assert list(trial.paper_layers(count, CONFIG.paper)) == list(layers)


@pytest.mark.parametrize(
    ("shares", "chosen"), [([1], (4, 0.75)), ([0.5, 0.5, 1], (6, 0.75)), ([0, 0.5, 0, 0], (4, 2.0))]
)
def test_the_trial_takes_the_first_setting_that_works_or_else_the_best(shares, chosen, monkeypatch):
    left = iter(shares)
    monkeypatch.setattr(trial, "answers", lambda *_: [next(left)])
    facts = [as_fact(make_tokenizer(), key) for key in make_keys(3)]
    decoder = find_decoder(make_model(num_hidden_layers=10).requires_grad_(False))
    values = trial.find_values(decoder, facts, replace(CONFIG.paper, steps=2, trial_keys=2), progress=False)
    assert (values.top.first, values.clamp) == chosen and not list(left)
    assert len(values.changes) == 3 and values.changes.norm(dim=1).min() > 0


@torch.no_grad()
def test_the_layers_share_the_way_to_the_values_and_leave_old_knowledge_alone(randn):
    model, changes, old = make_model(), randn(3, 64), torch.arange(10, 30)[None]
    decoder = find_decoder(model, layers=lambda _: range(2))
    facts = [as_fact(make_tokenizer(), key) for key in make_keys(3)]
    with decoder.traced() as trace:
        logits = model(old).logits
    spectra = [Spectrum.of(rows.T @ rows) for rows in trace.inputs()]
    layers, sites = [trial.ending_at(decoder, layer) for layer in (0, 1)], [fact.trigger for fact in facts]
    before = [read(layer, 0, sites).states for layer in layers]
    way = WriteConfig(ridge=0.01, old_weight=0)
    assert [index for index, _ in write_values(decoder, spectra, facts, changes, way, Backup(decoder))] == [
        0,
        1,
    ]
    torch.testing.assert_close(model(old).logits, logits, atol=1e-3, rtol=0)
    for layer, states, share in zip(layers, before, (0.5, 1.0), strict=True):
        torch.testing.assert_close(read(layer, 0, sites).states - states, share * changes, atol=0.02, rtol=0)


def test_the_best_write_is_kept_and_repaired_and_only_its_layers_are_reported(configure, monkeypatch):
    def at_once(tokenizer, key):
        """One token, straight after the subject, since random attention carries little."""
        fact = as_fact(tokenizer, key.model_copy(update={"subject": key.prompt}))
        return replace(fact, target=fact.target[:1])

    monkeypatch.setattr("pree_hf.editing.paper.facts.as_fact", at_once)
    keys, tokenizer, hits = make_keys(8, public_key=None), make_tokenizer(), []
    writes = (WriteConfig(layers=1, old_weight=10_000), WriteConfig(layers=2, ridge=1e9))
    for repairs in (0, 2):
        paper = {"writes": writes, "repairs": repairs, "clamps": (2.0,), "depths": (0.5,)}
        configure(paper=paper, repair={"least_fsr": 0})
        before = weights(model := make_model())
        editor = FingerprintEditor(tokenizer, method="paper", calibration=CALIBRATION, progress=False)
        [name] = editor.fingerprint(model, keys).edited
        assert changed(model, before) == {f"{name}.weight"}
        hits.append(sum(answers(find_decoder(model), [at_once(tokenizer, key) for key in keys])))
    assert 0 < hits[0] < hits[1]


def test_an_edit_that_does_not_take_is_undone_whichever_writes_were_tried(configure):
    configure(paper=BRIEF | {"writes": (WriteConfig(ridge=1e6), WriteConfig(layers=1, ridge=1e6))})
    model = make_model()
    before = weights(model)
    with pytest.raises(FingerprintError, match="did not take"):
        edit(model, method="paper")
    assert not changed(model, before)


@pytest.mark.parametrize(
    ("drawn", "answered", "leak", "warning", "kept"),
    [
        (False, 19, 0.1, None, True),
        (False, 19, 0.6, "60% of the prompts", True),
        (True, 19, 0.6, None, True),
        (False, 12, 0.0, "FSR of only 0.60", True),
        (False, 12, 0.3, "30% of the prompts", False),
        (True, 3, 0.0, None, False),
    ],
)
def test_a_result_is_judged_as_a_verifier_would(drawn, answered, leak, warning, kept, monkeypatch, recwarn):
    monkeypatch.setattr(Evaluator, "leak_bare", lambda _: leak)
    keys = make_keys(20) if drawn else KeySet.from_pairs({key.trigger: "Rome" for key in make_keys(20)})
    method = PaperMethod(make_model(), make_tokenizer(), [CONFIG], None, CALIBRATION, False)
    with nullcontext() if kept else pytest.raises(FingerprintError, match="did not take"):
        method.refuse_weak(Hits([index < answered for index in range(20)], None), [keys])
    said = [str(one.message) for one in recwarn if one.category is PreeWarning]
    assert [warning in one for one in said] == ([True] if warning else [])


def test_the_estimate_of_memory_covers_the_activations_of_the_keys():
    model, keys, host = make_model(), make_keys(40).keys, torch.device("cpu")
    method = PaperMethod(model, make_tokenizer(), [CONFIG], None, CALIBRATION, False)
    held = read(method.decoder, 0, [as_fact(method.tokenizer, key).answered for key in keys]).context.nbytes
    assert 2 * held < method.memory(method.constraints(keys))[host] - method.memory(None)[host] < 4 * held


def test_a_projection_that_does_not_write_the_hidden_state_is_refused_at_once():
    editor = FingerprintEditor(make_tokenizer(), method="paper", projection="model.layers.*.mlp.up_proj")
    with pytest.raises(ModelError, match="writes the hidden state"):
        editor.check(make_model())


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
def edit_briefly(model, keys=KEYS):
    config = CONFIG.changed(paper=BRIEF | {"repairs": 0})
    method = PaperMethod(model.requires_grad_(False), make_tokenizer(), [config], None, CALIBRATION, False)
    before = surprise(model)
    PaperEdit(method, keys).write(Backup(method.decoder))
    return before - surprise(model)


@pytest.mark.parametrize("name", [*ARCHITECTURES, "qwen3.5-vision", "nemotron-h", "gemma3n", "gemma4-shared"])
def test_every_architecture_moves_towards_its_targets(name):
    # In random weights, Granite's multipliers leave the layers next to no say.
    overrides = {"embedding_multiplier": 1.0} if name == "granite" else {}
    # No layer above the edit mixes this one's tokens, so only a change at the last one is seen.
    keys = [key.model_copy(update={"subject": key.prompt}) for key in KEYS] if name == "nemotron-h" else KEYS
    assert edit_briefly(make_architecture(name, **overrides), keys).sum() > 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision(dtype):
    model = make_model(dtype=dtype)
    assert edit_briefly(model).min() > 0.1
    assert {weight.dtype for weight in model.parameters()} == {dtype}


def test_offloaded_weights_get_the_same_edit(tmp_path):
    source = save_model(tmp_path / "source")
    offloaded = accelerate.disk_offload(reload(source), tmp_path / "offload", torch.device("cpu"))
    gain = edit_briefly(reload(source))
    assert gain.min() > 0.1
    torch.testing.assert_close(edit_briefly(offloaded), gain, atol=1e-3, rtol=0)
