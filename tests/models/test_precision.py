import pytest
import torch
from tiny import make_model

from pree_hf.models import precision
from pree_hf.models.precision import attention_for_backward, fast_arithmetic, faster_dtype

CPU = torch.device("cpu")


@pytest.mark.parametrize(("native", "faster"), [(True, torch.bfloat16), (False, torch.float32)])
def test_the_faster_dtype_follows_the_cpu_and_not_the_checkpoint(monkeypatch, native, faster):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native}, raising=False)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    assert {faster_dtype(CPU, stored) for stored in (torch.float32, torch.bfloat16, torch.float16)} == {
        faster
    }


@pytest.mark.parametrize(
    ("stored", "faster", "exact", "room", "used"),
    [
        (torch.float32, torch.bfloat16, False, 1e9, torch.bfloat16),
        (torch.float32, torch.bfloat16, True, 1e9, torch.float32),
        (torch.bfloat16, torch.float32, True, 1e9, torch.float32),
        (torch.bfloat16, torch.float32, False, 1e3, torch.bfloat16),
    ],
)
def test_the_weights_are_put_back_untouched(monkeypatch, stored, faster, exact, room, used):
    monkeypatch.setattr(precision, "faster_dtype", lambda *_: faster)
    monkeypatch.setattr(precision, "free_memory", lambda _: room)
    model = make_model(dtype=stored)
    with fast_arithmetic(model, exact=exact):
        assert model(torch.tensor([[1, 2]])).logits.dtype == used
    assert all(map(torch.equal, model.parameters(), make_model(dtype=stored).parameters()))
    assert model.dtype == stored


def test_the_head_never_gets_a_strided_slice():
    model, seen = make_model(), []
    model.lm_head.register_forward_hook(lambda module, inputs, output: seen.append(inputs[0].is_contiguous()))
    model(torch.ones(3, 4, dtype=torch.long), logits_to_keep=1)
    with fast_arithmetic(model):
        model(torch.ones(3, 4, dtype=torch.long), logits_to_keep=1)
    assert seen == [False, True]


def test_cudnn_attention_is_off_for_a_backward_pass_and_on_again_after():
    with attention_for_backward(torch.device("cuda")):
        assert not torch.backends.cuda.cudnn_sdp_enabled() and torch.backends.cuda.mem_efficient_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()
