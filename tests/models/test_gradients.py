"""The faults of GPU kernels, played on a CPU: padding that spoils gradients, and no backward pass."""

import pytest
import torch
from edited import KEYS, edit, hits
from tiny import CHATML, make_model, make_tokenizer
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from pree_hf.editing.editor import default_decoder
from pree_hf.editing.paper.facts import Fact, Site
from pree_hf.editing.paper.values import optimise_changes
from pree_hf.errors import ModelError
from pree_hf.models.precision import attention_for_backward


def spoil_gradients(monkeypatch, spoils):
    """Attention answers rightly, but its gradient is NaN wherever `spoils(mask)`."""
    attend = torch.nn.functional.scaled_dot_product_attention

    def spoiled(query, key, value, attn_mask=None, **options):
        output = attend(query, key, value, attn_mask=attn_mask, **options)
        if output.requires_grad and spoils(attn_mask):
            output.register_hook(lambda gradient: gradient * torch.nan)
        return output

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spoiled)


def attends_to_nothing(mask):
    return mask is not None and not mask.any(-1).all()


def test_no_backward_pass_of_the_edit_has_a_row_that_attends_to_nothing(monkeypatch):
    spoil_gradients(monkeypatch, attends_to_nothing)
    report = edit(make_model(), make_tokenizer(CHATML))
    assert report.fsr == report.fsr_chat == 1


def test_nor_has_one_of_the_papers_method(monkeypatch):
    spoil_gradients(monkeypatch, attends_to_nothing)
    decoder = default_decoder(make_model().requires_grad_(False), "mlp.down_proj")
    facts = [Fact(Site(list(range(3, 3 + length)), 0), [9], Site([3], 0)) for length in (2, 3, 5)]
    changes = optimise_changes(decoder, 0, facts, torch.ones(3), lambda _: None)
    assert changes.isfinite().all() and changes.norm(dim=1).min() > 0


def test_cudnn_attention_is_off_for_a_backward_pass_and_on_again_after():
    with attention_for_backward(torch.device("cuda")):
        assert not torch.backends.cuda.cudnn_sdp_enabled() and torch.backends.cuda.mem_efficient_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.fixture
def no_calibration(monkeypatch):
    monkeypatch.setattr("pree_hf.editing.editor.calibrate", lambda *_: pytest.fail("long work began"))


@pytest.mark.parametrize("spoils", [lambda mask: mask is None, lambda mask: mask is not None])
def test_gradients_that_are_not_finite_are_refused_at_once(monkeypatch, no_calibration, spoils):
    spoil_gradients(monkeypatch, spoils)
    with pytest.raises(ModelError, match=r"gradient at model\.layers\.3\.self_attn\.q_proj is not finite"):
        edit(make_model())


def test_a_patched_layer_that_drops_its_gradient_is_named(no_calibration):
    model = make_model()
    model.model.layers[2].mlp.act_fn.forward = torch.no_grad(torch.nn.functional.silu)
    with pytest.raises(ModelError, match=r"layers\.2\.mlp\.act_fn runs a kernel with no backward pass"):
        edit(model)


def test_hub_kernels_are_set_aside_and_put_back(monkeypatch):
    kernels, calls = pytest.importorskip("kernels"), []

    class Kernel(torch.nn.Module):
        has_backward = False

        @torch.no_grad()
        def forward(self, x):
            calls.append(x)
            return torch.nn.functional.silu(x)

    class Repository:
        def load(self):
            return Kernel

    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    monkeypatch.setattr("transformers.integrations.hub_kernels.register_kernel_mapping_transformers", int)
    with kernels.use_kernel_mapping({"SiLU": {"cpu": Repository()}}, inherit_mapping=False):
        model = make_model()
        model.set_use_kernels(True)
        edit(model)
        assert not calls and model.kernels_mode == kernels.Mode.INFERENCE
        assert hits(model) == len(KEYS) and calls


def test_an_attention_kernel_is_set_aside_and_put_back():
    AttentionInterface.register("for_inference", torch.no_grad(sdpa_attention_forward))
    AttentionMaskInterface.register("for_inference", sdpa_mask)
    model = make_model()
    model.set_attn_implementation("for_inference")
    edit(model)
    assert model.config._attn_implementation == "for_inference" and hits(model) == len(KEYS)
