import copy
from itertools import pairwise

import pytest
import torch
from architectures import ARCHITECTURES, make_architecture
from tiny import make_keys, make_model, save_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from pree_hf import Keyring, verify
from pree_hf.audit import weights
from pree_hf.audit.bench import changed_layers
from pree_hf.errors import ModelError
from pree_hf.models.layers import decoder_layers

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
    first, *others = changed_layers(model, base)
    assert changed_layers(weights.restore_layers(model, base, [first]), base) == others
    assert not verify(weights.restore_layers(model, base, others), keys, tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("edited", "share", "restored"), [(15, 0.5, 8), (15, 0.9, 14), (15, 1, 15), (4, 0.9, 3), (1, 0.5, 1)]
)
def test_the_restored_layers_are_the_top_ones_and_scale_with_depth(edited, share, restored):
    assert weights.top_share(range(30 - edited, 30), share) == range(30 - restored, 30)


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_trimming_removes_the_strongest_directions_of_the_difference(family):
    base = make_architecture(family)
    changed = weights.add_noise(copy.deepcopy(base), 0.1)
    model = weights.trim(copy.deepcopy(changed), base, [3], 3)
    assert changed_layers(model, changed) == [3]
    for after, before, public in zip(
        *(decoder_layers(m)[3].parameters() for m in (model, changed, base)), strict=True
    ):
        if after.ndim >= 2:
            left, whole = (torch.linalg.svdvals(one - public) for one in (after, before))
            assert torch.allclose(left[..., :-3], whole[..., 3:], atol=1e-5)


# The first has a norm after each sum, and the second adds an input of its own to each layer.
@pytest.mark.parametrize("family", sorted(set(ARCHITECTURES) - {"opt-projected", "gemma4-layer-inputs"}))
def test_a_dropped_layer_passes_its_input_on(family):
    states = weights.drop_layers(make_architecture(family), 0.1)(IDS, output_hidden_states=True).hidden_states
    assert [torch.equal(*pair) for pair in pairwise(states)] == [False, True, False, False]


def test_a_tenth_of_the_layers_is_dropped_two_below_the_top():
    deep = make_model(num_hidden_layers=30, hidden_size=16, intermediate_size=16)
    assert changed_layers(weights.drop_layers(copy.deepcopy(deep), 0.1), deep) == [25, 26, 27]


def test_a_second_fingerprint_takes_and_leaves_the_keyring_alone(model, tokenizer):
    theirs = make_keys(6, seed=1, public_key=None)
    assert not verify(model, theirs, tokenizer=tokenizer)
    lowest = model.model.layers[0].mlp.up_proj.weight.detach().clone()
    assert verify(weights.fingerprint_again(model, tokenizer, theirs), theirs, tokenizer=tokenizer)
    # Only a mark reaches this matrix.
    assert not torch.equal(model.model.layers[0].mlp.up_proj.weight, lowest)
    assert not Keyring().identities() and not Keyring().key_sets()
