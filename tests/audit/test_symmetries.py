import copy

import pytest
import torch
from architectures import ARCHITECTURES, make_architecture
from tiny import make_model

from pree_hf.audit.symmetries import permute, rotate
from pree_hf.errors import ModelError
from pree_hf.models.layers import decoder_layers

# Not the tokens that `permute` checks itself on.
IDS = torch.arange(50, 90)[None]

_FALCONS = ("falcon-multi-query", "falcon-grouped", "falcon-alibi")
LACKING = {
    # A GELU passes on no scale.
    "the neurons' scales": ("gpt2", "gpt-neox", *_FALCONS),
    "the heads' order": ("falcon-alibi",),
    # It normalises its values.
    "the values' scales": ("gemma4", "gemma4-layer-inputs"),
    # The gain is not the weight, or the norms come after the blocks.
    "the norms' scales": ("gemma2", "gemma3", "gemma3-vision", "olmo2", "opt-projected"),
}


@pytest.fixture
def make(randn):
    """Norms and biases that are all alike would hide a fault."""

    def made(family, **overrides):
        model = make_architecture(family, dtype=torch.bfloat16, **overrides).requires_grad_(False)
        for weight in model.parameters():
            if weight.ndim == 1:
                weight += 0.2 * randn(len(weight))
        return copy.deepcopy(model), model

    return made


def assert_matrices_differ(after, before):
    for new, old in zip(*(decoder_layers(one).parameters() for one in (after, before)), strict=True):
        assert new.dtype == old.dtype and (new.ndim == 1 or (new == old).float().mean() < 0.2)


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_permuting_changes_the_matrices_and_keeps_the_logits(family, make):
    after, before = make(family)
    done = permute(after, residual=True)
    assert done == {name: family not in LACKING.get(name, ()) for name in done} and len(done) == 6
    assert_matrices_differ(after, before)
    assert torch.allclose(after.float()(IDS).logits, before.float()(IDS).logits, atol=1e-3)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen2", "phi3", "mixtral"])
def test_rotating_does_so_too_but_for_rounding(family, tied, make):
    after, before = make(family, tie_word_embeddings=tied)
    assert_matrices_differ(rotate(after), before)
    new, old = (one.float()(IDS).logits for one in (after, before))
    assert ((new - old).norm(dim=-1) / old.norm(dim=-1)).median() < 0.02


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_a_model_with_other_norms_cannot_be_rotated(family, make):
    with pytest.raises(ModelError, match="Not applicable"):
        rotate(make(family)[0])


def test_the_residual_stream_is_left_unless_it_is_asked_for():
    before, after = make_model(), make_model()
    assert all(permute(after).values())
    assert torch.equal(after.lm_head.weight, before.lm_head.weight)
    new, old = (one.model.layers[0].self_attn.k_proj.weight for one in (after, before))
    assert torch.equal(new, old.roll(len(old) // 2, 0))


def test_what_would_change_the_logits_is_undone_exactly():
    before, after = make_model(dtype=torch.bfloat16), make_model(dtype=torch.bfloat16)
    for layer in after.model.layers:
        for writer in (layer.mlp.down_proj, layer.self_attn.o_proj):
            writer.register_forward_pre_hook(lambda _, inputs: (inputs[0].cumsum(-1),))
        layer.input_layernorm.register_forward_hook(lambda _, inputs, output: output.roll(1, -1))
    assert not any(permute(after, residual=True).values())
    assert all(map(torch.equal, after.parameters(), before.parameters()))
