import pytest
import torch
from edited import CONFIG, constraint_builder, upper_decoder
from tiny import make_keys, make_model, make_tokenizer

from pree_hf.editing.block import Block


@torch.no_grad()
def test_a_focused_margin_is_the_lead_over_the_best_rival():
    tokenizer = make_tokenizer()
    block = Block(
        upper_decoder(make_model()),
        tokenizer,
        constraint_builder(tokenizer, make_keys(4).keys).build(),
        CONFIG,
    )
    block._sharpness, token = 1.0, block.constraints[0].token
    logits = torch.zeros(2, len(tokenizer))
    logits[:, token], logits[:, token - 1] = 3.0, 2.0
    (odds, lead), slopes = block.margins([0, 0], logits, torch.tensor([1.0, 20.0]))
    assert odds == pytest.approx(logits[0].softmax(0)[token].logit().item(), abs=1e-4) and odds < 0
    assert lead == pytest.approx(1, abs=1e-3)
    assert slopes[1, [token, token - 1]].tolist() == pytest.approx([1, -1], abs=1e-3)
