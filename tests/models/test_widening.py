import pytest
import torch
from architectures import make_architecture
from edited import edit, hits, state
from tiny import make_model

from pree_hf.models import precision, widening
from pree_hf.models.precision import copied_bytes, fast_arithmetic

IDS = torch.arange(3, 17).view(2, 7)


@pytest.fixture(autouse=True)
def _large_on_a_cpu_without_bfloat16(monkeypatch):
    monkeypatch.setattr(precision, "cpu_has_bfloat16", lambda: False)
    monkeypatch.setattr(precision, "_MOST_COPIED", 0)
    monkeypatch.setattr(precision, "_FEW_VALUES", 2048)
    monkeypatch.setattr(widening, "_PIECE", 5000)


def logits_and_gradient(model):
    embedded = model.get_input_embeddings()(IDS).detach().requires_grad_()
    logits = model(inputs_embeds=embedded, use_cache=False).logits
    return logits, torch.autograd.grad(logits[..., 5].sum(), embedded)[0]


@pytest.mark.parametrize(
    "name",
    [
        "llama",
        "qwen2",
        "gpt2",
        "falcon-alibi",
        "qwen2-moe",
        "gpt-oss",
        "qwen3.5",
        "nemotron-h",
        "deepseek-v3",
    ],
)
def test_a_large_model_computes_in_float32_without_a_copy_of_its_matrices(name):
    model, wide = (make_architecture(name, dtype=torch.bfloat16).requires_grad_(False) for _ in range(2))
    was = state(model)
    assert copied_bytes(model, torch.float32) < model.get_memory_footprint()
    with fast_arithmetic(model, exact=True):
        assert torch.bfloat16 in {weight.dtype for weight in model.parameters()}
        found = logits_and_gradient(model)
    # Experts round their inputs to the dtype of their weights.
    allowed = 0.02 if any("experts" in name for name, _ in model.named_parameters()) else 1e-4
    for one, exact in zip(found, logits_and_gradient(wide.float()), strict=True):
        assert (one - exact).norm() < allowed * exact.norm()
    assert state(model) == was


def test_it_does_so_in_inference_mode_too():
    with torch.inference_mode():
        model = make_model(dtype=torch.bfloat16)
        with fast_arithmetic(model):
            logits = model(IDS).logits
        torch.testing.assert_close(logits, model.float()(IDS).logits, atol=1e-4, rtol=1e-4)
    assert not logits.requires_grad


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_such_a_model_takes_the_edit(dtype):
    model = make_model(dtype=dtype)
    report = edit(model)
    assert report.fsr == 1 and hits(model) == report.total and model.dtype == dtype
