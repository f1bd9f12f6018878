import pytest
import torch
from architectures import make_architecture
from tiny import make_model

from pree_hf.models import caches
from pree_hf.models.forward import divergence, greedy, read_last_logits, read_outputs


def test_kl_agrees_with_torch(randn):
    before, after = randn(2, 7, 30), randn(2, 7, 30)
    pair = (torch.distributions.Categorical(logits=logits) for logits in (before, after))
    torch.testing.assert_close(divergence(before, after), torch.distributions.kl_divergence(*pair))


def test_each_text_of_a_batch_is_read_as_if_it_ran_alone():
    model, texts = make_model(), [[5, 6], [7, 8, 9, 10], [11], [12, 13, 14]]
    read = read_outputs([model], texts, lambda index, output: (index, output))
    for place, (index, output) in enumerate(read):
        alone = model(torch.tensor([texts[place]]), output_hidden_states=True)
        assert index == place
        torch.testing.assert_close(
            tuple(output), (alone.logits[0], alone.hidden_states[-1][0]), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma4-shared", "falcon-alibi", "lfm2"])
@torch.no_grad()
def test_a_start_that_texts_share_is_run_once_and_changes_no_result(name):
    model, tokens = make_architecture(name), []
    texts = [[*range(10 + i % 2, 40), *range(100 + 9 * i, 104 + 9 * i + i % 3)] for i in range(18)]
    alone = [greedy(model, [text], 1 + index % 4)[0] for index, text in enumerate(texts)]
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: tokens.append(ids[0].numel()))

    read = read_last_logits(model, texts, [2] * len(texts), lambda _, logits: logits)
    # Whether Gemma 4's cache holds only keys and values depends on the version of transformers.
    if name != "gemma4-shared":
        assert (sum(tokens) < 0.6 * sum(map(len, texts))) == (name != "lfm2")
    for text, logits in zip(texts, read, strict=True):
        torch.testing.assert_close(logits, model(torch.tensor([text])).logits[0, -2:], atol=1e-4, rtol=1e-4)
    assert greedy(model, texts, 4, lambda index, chosen: len(chosen) > index % 4) == alone


def test_a_batch_keeps_its_cache_within_the_room(monkeypatch):
    model, rows = make_model(), []
    monkeypatch.setattr(caches, "_CACHE_BYTES", 30 * 4 * caches.cached_width(model) * len(model.model.layers))
    monkeypatch.setattr(model, "num_parameters", lambda: 0)
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: rows.append(len(ids[0])))
    assert len(greedy(model, [[token] * 6 for token in range(8)], 4)) == 8
    assert max(rows) == 3
