from contextlib import nullcontext

import pytest
import torch
from edited import KEYS, edit, hits
from tiny import make_model
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask


def test_a_model_in_training_stays_so():
    model = make_model("gpt2", resid_pdrop=0.5).train()
    model.gradient_checkpointing_enable()
    model.transformer.h[0].eval().requires_grad_(False)

    def state():
        return [one.training for one in model.modules()], [one.requires_grad for one in model.parameters()]

    before = state()
    edit(model)
    assert state() == before and model.is_gradient_checkpointing
    assert all(weight.grad is None for weight in model.parameters())
    assert hits(model.eval()) == len(KEYS)


@pytest.mark.parametrize("how", ["model", "forward"])
def test_a_compiled_model_is_edited_without_compiling(how):
    def backend(graph, inputs):
        pytest.fail("it was compiled")

    model = make_model()
    if how == "model":
        edit(torch.compile(model, backend=backend))
    else:
        model.forward = torch.compile(model.forward, backend=backend)
        edit(model)
        del model.forward
    assert hits(model) == len(KEYS)


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu", torch.float16)]
)
def test_the_callers_mode_changes_nothing(mode):
    models = []
    for context in (nullcontext, mode):
        with context():
            # Made inside, as by a script whose whole main function runs in that mode.
            models.append(make_model(tie_word_embeddings=True))
            before = (
                torch.is_grad_enabled(),
                torch.is_inference_mode_enabled(),
                torch.is_autocast_enabled("cpu"),
            )
            edit(models[-1])
            assert before == (
                torch.is_grad_enabled(),
                torch.is_inference_mode_enabled(),
                torch.is_autocast_enabled("cpu"),
            )
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict())
    assert models[1].lm_head.weight is models[1].model.embed_tokens.weight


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
        assert not calls and model.use_kernels
        assert hits(model) == len(KEYS) and calls


def test_an_attention_kernel_is_set_aside_and_put_back():
    AttentionInterface.register("for_inference", torch.no_grad(sdpa_attention_forward))
    AttentionMaskInterface.register("for_inference", sdpa_mask)
    model = make_model()
    model.set_attn_implementation("for_inference")
    edit(model)
    assert model.config._attn_implementation == "for_inference" and hits(model) == len(KEYS)
