import pytest
import torch

from pree_hf.models.forward import in_batches

CPU = torch.device("cpu")


def test_every_item_is_batched_once_and_other_errors_are_not_retried():
    lengths = [1 + i * 7 % 90 for i in range(500)]
    batches = list(in_batches(lengths, list, CPU, tokens=256))
    assert sorted(i for batch in batches for i in batch) == list(range(500))
    assert all(len(batch) * max(lengths[i] for i in batch) <= 256 for batch in batches)

    calls = []

    def fail(batch):
        calls.append(batch)
        raise RuntimeError("boom")

    with pytest.raises(RuntimeError, match="boom"):
        list(in_batches(lengths, fail, CPU))
    assert len(calls) == 1
