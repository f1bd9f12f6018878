import torch
from tiny import make_model

from pree_hf.models.forward import divergence, read_outputs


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
