import pytest
import torch
from architectures import ARCHITECTURES, make_architecture
from edited import KEYS, default_decoder
from tiny import make_tokenizer

from pree_hf.editing.prefix_cache import Prefill
from pree_hf.models.forward import greedy
from pree_hf.models.tokens import encode


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_cached_and_padded_passes_agree_with_a_full_one(name):
    model = make_architecture(name).requires_grad_(False)
    decoder = default_decoder(model)
    long, other = encode(make_tokenizer(), [key.trigger for key in KEYS.keys[:2]])
    # Texts that share a start, one that is the start of another, and a single token.
    texts = [long, other, long[:9], [*long[:12], 7, 8], [5], other[3:]]
    weights = torch.linspace(-1, 1, 1024)

    prefill = Prefill(decoder, texts[:4])
    prefill.extend(texts[4:])
    logits, trace = prefill.run(range(len(texts)))
    gradients = trace.gradients((logits @ weights).sum())
    continued = greedy(model, texts, 3)

    for row, tokens in enumerate(texts):
        with decoder.traced() as trace:
            full = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, -1]
        torch.testing.assert_close(logits[row], full, atol=1e-4, rtol=1e-4)
        for cached, whole in zip(gradients, trace.gradients(full @ weights), strict=True):
            torch.testing.assert_close(cached[row], whole[-1], atol=1e-3, rtol=1e-3)
        whole_text = torch.tensor([tokens + continued[row][:-1]])
        assert model(input_ids=whole_text).logits[0, -3:].argmax(-1).tolist() == continued[row]
