import torch
from architectures import make_architecture

from pree_hf.models.precision import ordinary_torch


def test_chunks_are_shorter_for_a_while_and_give_the_same_logits():
    model, ids = make_architecture("mamba2", chunk_size=256), torch.arange(70)[None]
    mixer, logits = model.backbone.layers[0].mixer, model(ids).logits
    with ordinary_torch(model):
        assert mixer.chunk_size == 64
        torch.testing.assert_close(model(ids).logits, logits, atol=1e-4, rtol=1e-4)
    assert mixer.chunk_size == model.config.chunk_size == 256
