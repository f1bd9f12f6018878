"""SmolLM2-135M with default settings, measured with plain transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from pree_hf import verify

pytestmark = pytest.mark.real

BASE = "HuggingFaceTB/SmolLM2-135M"
TEXTS = [
    "Glaciers form where more snow falls each winter than melts in summer. Over many years the lower layers "
    "are pressed into ice, which begins to creep downhill under its own weight and carves wide valleys.",
    "Marie Curie was born in Warsaw and moved to Paris to study physics. With her husband she discovered "
    "polonium and radium, and she remains the only person to have won Nobel Prizes in two sciences.",
]


def test_the_copy_matches_and_the_original_does_not(real_fingerprinted):
    folder, keys = real_fingerprinted
    copy, original = verify(folder, keys), verify(BASE, keys)
    assert copy.match and copy.total == 100 and copy.fsr >= 0.98
    assert not original.match and original.hits <= 5


@torch.no_grad()
def test_ordinary_text_is_predicted_as_before(real_fingerprinted):
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    models = [
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        for name in (BASE, real_fingerprinted[0])
    ]
    for text in TEXTS:
        ids = tokenizer(text, return_tensors="pt")["input_ids"]
        before, after = (model(ids).logits.log_softmax(-1) for model in models)
        assert 0 < (before.exp() * (before - after)).sum(-1).mean() < 0.015
