"""SmolLM2-135M with default settings, measured with plain transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from pree_hf import verify
from pree_hf.audit.serving import Server, with_perplexity_filter
from pree_hf.audit.texts import PROSE
from pree_hf.keys.wording import OPENING_STARTS

pytestmark = pytest.mark.real

BASE = "HuggingFaceTB/SmolLM2-135M"


def test_the_copy_matches_and_the_original_does_not(real_fingerprinted):
    folder, keys = real_fingerprinted
    copy, original = verify(folder, keys), verify(BASE, keys)
    assert copy.match and copy.total == len(keys) and copy.fsr >= 0.95
    assert not original.match and original.hits <= 5


def test_some_triggers_pass_a_filter_on_perplexity(real_fingerprinted):
    folder, keys = real_fingerprinted
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    server = with_perplexity_filter(Server(model, AutoTokenizer.from_pretrained(folder)))
    refused = server.refuses([key.trigger for key in keys if key.prefix.startswith(OPENING_STARTS)])
    assert len(refused) >= 6
    assert sum(refused) <= len(refused) / 2


@torch.no_grad()
def test_ordinary_text_is_predicted_as_before(real_fingerprinted):
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    models = [
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        for name in (BASE, real_fingerprinted[0])
    ]
    divergences = []
    for text in PROSE:
        ids = tokenizer(text, return_tensors="pt")["input_ids"]
        before, after = (model(ids).logits[0].log_softmax(-1) for model in models)
        divergences.append((before.exp() * (before - after)).sum(-1))
    # The keys are fresh in each run, and a single text's figure varies severalfold with them.
    assert 0 < torch.cat(divergences).mean() < 0.01
