import copy

import pytest
import torch
from tiny import make_model, save_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from pree_hf import Keyring, verify
from pree_hf.audit import weights
from pree_hf.errors import ModelError

IDS = torch.arange(3, 40)[None]


def matrix(model):
    return model.model.layers[1].mlp.down_proj.weight.detach().clone()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize(
    "attack",
    [
        lambda model: weights.round_to_nearest(model, 8),
        lambda model: weights.round_to_nearest(model, 4),
        weights.round_to_nf4,
        lambda model: weights.prune(model, 0.3),
        lambda model: weights.add_noise(model, 0.1),
    ],
)
def test_every_matrix_of_the_layers_changes_and_nothing_else(attack, family):
    before = make_model(family, torch.bfloat16)
    after = attack(copy.deepcopy(before))
    for name, new, old in weights.paired_weights(after, before):
        in_a_layer = new.ndim == 2 and any(part.isdigit() for part in name.split("."))
        assert new.dtype == torch.bfloat16 and torch.equal(new, old) != in_a_layer, name
    assert not torch.equal(after(IDS).logits, before(IDS).logits)


@pytest.mark.parametrize("bits", [4, 8])
def test_rounding_goes_to_the_nearest_level_of_each_group(bits):
    model = make_model(intermediate_size=80)  # the last group is short
    before, after = matrix(model), matrix(weights.round_to_nearest(model, bits))
    for old, new in zip(before.split(32, 1), after.split(32, 1), strict=True):
        step = old.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
        assert torch.allclose(new / step, (new / step).round(), atol=1e-3)
        assert ((new - old).abs() <= 0.5001 * step).all()


def test_nf4_answers_as_bitsandbytes_itself_does(base, tmp_path):
    save_model(tmp_path, base)
    exact, rounded = base(IDS).logits, weights.round_to_nf4(base)(IDS).logits
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    real = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, device_map="cpu")
    logits = real(IDS).logits
    assert (logits - rounded).norm() < 0.2 * (logits - exact).norm()


def test_pruning_zeroes_the_smallest_of_each_row(base):
    before, after = matrix(base), matrix(weights.prune(base, 0.25))
    kept = after != 0
    assert (kept.sum(1) == 192).all() and torch.equal(after[kept], before[kept])
    assert (before.abs().where(~kept, 0).amax(1) <= before.abs().where(kept, 9).amin(1)).all()


def test_noise_has_the_size_asked_for(base):
    before, after = matrix(base), matrix(weights.add_noise(base, 0.2))
    assert (after - before).std() / before.std() == pytest.approx(0.2, rel=0.05)


def test_a_merge_takes_its_share_from_the_other_model(model, base):
    expected = 0.25 * matrix(model) + 0.75 * matrix(base)
    assert torch.allclose(matrix(weights.merge(model, base, 0.75)), expected, atol=1e-6)


def test_a_siblings_difference_is_added(model, base):
    sibling = weights.add_noise(copy.deepcopy(base), 0.1)
    expected = matrix(model) + matrix(sibling) - matrix(base)
    assert torch.allclose(matrix(weights.add_difference(model, sibling, base)), expected, atol=1e-6)


def test_a_model_of_another_shape_is_refused_before_any_change(model):
    before = matrix(model)
    with pytest.raises(ModelError, match="built differently"):
        weights.merge(model, make_model(num_hidden_layers=2, intermediate_size=128), 0.5)
    assert torch.equal(matrix(model), before)


def test_restoring_the_changed_layers_removes_the_fingerprint(model, base, tokenizer, keys):
    first, *others = weights.changed_layers(model, base)
    assert weights.changed_layers(weights.restore_layers(model, base, [first]), base) == others
    assert not verify(weights.restore_layers(model, base, others), keys, tokenizer=tokenizer)


def test_changed_layers_come_most_changed_first():
    base, model = make_model(), make_model()
    for layer, factor in ((0, 1.1), (2, 1.5)):
        model.model.layers[layer].mlp.up_proj.weight.data *= factor
    assert weights.changed_layers(model, base) == [2, 0]


def test_a_second_fingerprint_takes_and_leaves_the_keyring_alone(model, tokenizer):
    theirs = weights.thief_keys(model, tokenizer, 6)
    assert not verify(model, theirs, tokenizer=tokenizer)
    assert verify(weights.fingerprint_again(model, tokenizer, 6), theirs, tokenizer=tokenizer)
    assert not Keyring().identities() and not Keyring().key_sets()
