"""Adding the mark: where it goes, how large it is, and that it comes out again exactly."""

import errno

import accelerate
import peft
import pytest
import torch
from architectures import make_architecture, reload
from edited import KEYS, changed, edit, weights
from marked import add_marks, tuned
from tiny import make_keys, make_model, make_tokenizer, save_model
from transformers import AutoConfig, AutoModelForCausalLM

from pree_hf import FingerprintEditor, Keyring, KeySet, save, verify
from pree_hf.editing.config import MarkConfig
from pree_hf.editing.marking import Marker, describe, marked, weights_to_mark
from pree_hf.errors import InputError, ModelError
from pree_hf.marks.planning import plan_marks
from pree_hf.marks.signs import Signs
from pree_hf.models import offload
from pree_hf.models.forward import divergence
from pree_hf.models.layers import decoder_layers

TEXTS = torch.randint(1000, (2, 80), generator=torch.Generator().manual_seed(0))


def marker_of(model, *key_sets):
    found, key_sets = weights_to_mark(model, decoder_layers(model)), key_sets or [KEYS]
    marks = plan_marks(*describe(found), key_sets, None)
    return Marker(list(found.values()), list(map(Signs.of, key_sets, marks)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_matrix_of_the_decoder_is_marked_and_comes_back_exactly(dtype, monkeypatch):
    monkeypatch.setattr(offload, "_PART_ON_CPU", 1000)
    model = make_model(dtype=dtype)
    model.model.layers[1].mlp.up_proj.weight.data[:, ::2] = 0
    before, marker = weights(model), marker_of(model, KEYS, make_keys(seed=1))
    marker.add(0.003)
    assert changed(model, before) == {name for name in before if name.endswith("_proj.weight")}
    assert not model.model.layers[1].mlp.up_proj.weight[:, ::2].any()
    old, new = before["model.layers.2.mlp.up_proj.weight"].float(), model.model.layers[2].mlp.up_proj.weight
    assert 0.0015 < (new - old).norm() / old.norm() < 0.0035
    noted = sum(len(restore.args[1]) for _, restore in marker._journal)
    assert noted < 0.1 * sum(before[name].numel() for name in changed(model, before))
    marker.remove()
    assert not changed(model, before)


@pytest.mark.parametrize(
    ("kind", "spared"),
    [
        ("qwen3_5_moe_text", {"gate", "shared_expert_gate", "conv1d", "in_proj_a", "in_proj_b"}),
        ("llama4_text", {"router"}),
        ("gpt_oss", {"router", "gate_up_proj_bias", "down_proj_bias"}),
        ("falcon_mamba", {"conv1d", "A_log", "dt_proj"}),
        ("jamba", {"router", "conv1d", "A_log", "dt_proj"}),
    ],
)
def test_routers_convolutions_and_decays_of_full_sized_models_are_spared(kind, spared):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind))
    found = weights_to_mark(model, decoder_layers(model))
    left = {name for name, one in model.named_parameters() if ".layers." in name and one.dim() > 1} - set(
        found
    )
    assert {name.removesuffix(".weight").rpartition(".")[2] for name in left} == spared


@pytest.mark.parametrize("interrupted", [(3,), (3, 4), (3, 5, 6)])
@pytest.mark.parametrize("written", [False, True])
def test_ctrl_c_around_any_write_is_undone(monkeypatch, interrupted, written):
    parts, calls = offload.Weight.parts, []

    def failing(write):
        def run(values):
            calls.append(1)
            if written or len(calls) not in interrupted:
                write(values)
            if len(calls) in interrupted:
                raise KeyboardInterrupt

        return run

    def parts_that_fail(weight):
        return ((part._replace(write=failing(part.write)), rows) for part, rows in parts(weight))

    monkeypatch.setattr(offload.Weight, "parts", parts_that_fail)
    model = make_model(dtype=torch.bfloat16)
    before = weights(model)
    with pytest.raises(KeyboardInterrupt), marked(model, marker_of(model), TEXTS.tolist(), MarkConfig()):
        pytest.fail("the marking went on")
    assert not changed(model, before)


@torch.no_grad()
def test_a_sensitive_model_gets_a_smaller_mark():
    def size_and_harm(model):
        before = model(TEXTS).logits
        with marked(model, marker_of(model), TEXTS.tolist(), MarkConfig()) as size:
            return size, float(divergence(before, model(TEXTS).logits).mean())

    assert size_and_harm(make_model())[0] == MarkConfig.size
    size, harm = size_and_harm(make_model(initializer_range=0.3))
    assert size < 0.8 * MarkConfig.size and harm == pytest.approx(MarkConfig.kl, rel=0.2)


def test_the_mark_counts_in_the_reported_harm(configure):
    plain = edit(make_model(), mark=False)
    configure(mark={"size": 0.05, "kl": 1.0})
    with pytest.warns(match="over the budget"):
        loud = edit(make_model())
    assert plain.mark_size is None and loud.kl > plain.kl + 0.01 and not loud.within_budget


def test_weights_on_the_disk_get_the_same_mark_and_stay_out_of_memory(tmp_path, home):
    source = save_model(tmp_path / "source")
    plain, on_disk = reload(source), accelerate.disk_offload(reload(source), tmp_path / "offload")
    for model in (plain, on_disk):
        marker_of(model).add(0.003)
    stored = offload.Weight(on_disk.model.layers[0].mlp.up_proj).whole()
    assert torch.equal(stored, plain.model.layers[0].mlp.up_proj.weight)
    assert not stored.untyped_storage().resizable() and not list(home.glob("cache/*"))


def test_a_disk_that_fills_up_leaves_the_model_as_it_was(tmp_path, monkeypatch):
    model = accelerate.disk_offload(reload(save_model(tmp_path / "source")), tmp_path / "offload")
    logits, write, written = model(TEXTS).logits, offload._file_backed, []

    def filling(tensor):
        written.append(tensor)
        if len(written) > 35:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(tensor)

    monkeypatch.setattr(offload, "_file_backed", filling)
    marker = marker_of(model, KEYS, make_keys(seed=1))
    with pytest.raises(ModelError, match="No space left"), marked(model, marker, [], MarkConfig()):
        pytest.fail("the marking went on")
    assert torch.equal(model(TEXTS).logits, logits)


@pytest.mark.parametrize("name", ["gpt2", "phi3", "gpt-neox", "qwen3-moe", "mixtral", "gemma3-vision"])
def test_a_saved_copy_matches_by_its_mark(name, tmp_path):
    base = make_architecture(name)
    model = tuned(base)
    (keys,) = add_marks(model, KEYS, base=save_model(tmp_path / "base", base))
    assert verify(save_model(tmp_path / "copy", model), keys, evidence="mark")
    assert not verify(save_model(tmp_path / "unedited", tuned(base)), keys, evidence="mark")


def test_the_mark_goes_under_an_adapter_and_takes_its_base(tmp_path):
    source = save_model(tmp_path / "source")
    config = peft.LoraConfig(r=16, target_modules=["up_proj"], init_lora_weights=False, lora_alpha=1)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = peft.get_peft_model(reload(source), config)
    before = weights(model)
    assert edit(model).mark_base == str(source)
    assert not any("lora_" in name for name in changed(model, before))
    assert verify(save(model, KEYS, tmp_path / "out"), evidence="mark")


def test_pairs_that_are_read_again_keep_their_mark(tmp_path):
    base = save_model(tmp_path / "base")
    pairs = [(key.trigger, key.target) for key in KEYS]
    Keyring().add(KeySet.from_pairs(pairs))
    model = tuned(make_model())
    FingerprintEditor(make_tokenizer(), base=base, progress=False).fingerprint(model, pairs)
    assert verify(model, pairs, evidence="mark")


@pytest.mark.parametrize("options", [{"mark": False}, {"method": "paper"}])
def test_a_base_without_a_mark_is_refused(options):
    assert not FingerprintEditor(**options).mark
    with pytest.raises(InputError, match="serves only the mark"):
        FingerprintEditor(base="them/base", **options)
