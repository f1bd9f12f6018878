"""Padded batches that shrink when memory runs out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

Result = TypeVar("Result")


def input_device(model: PreTrainedModel) -> torch.device:
    """Where token ids go. An offloaded model's own `device` is `meta`."""
    embedding = model.get_input_embeddings()
    if embedding.weight.device.type != "meta":
        return embedding.weight.device
    device = getattr(getattr(embedding, "_hf_hook", None), "execution_device", None)
    return torch.device("cpu" if device is None else device)


def pad_left(sequences: Sequence[Sequence[int]], device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Token ids and their attention mask. Needs no pad token, and ignores the tokenizer's padding side."""
    width = max(map(len, sequences))
    ids = [[0] * (width - len(tokens)) + list(tokens) for tokens in sequences]
    mask = [[0] * (width - len(tokens)) + [1] * len(tokens) for tokens in sequences]
    tensor = partial(torch.tensor, dtype=torch.long, device=device)
    return tensor(ids), tensor(mask)


def rows_at_once(logits: torch.Tensor) -> int:
    """For arithmetic on logits. Small pieces stay in a CPU's cache."""
    return 16 if logits.is_cpu else 256


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU and MPS allocators raise a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        sign in str(error) for sign in ("can't allocate memory", "out of memory")
    )


def in_batches(
    lengths: Sequence[int],
    work: Callable[[list[int]], Result],
    device: torch.device,
    *,
    rows: int = 1024,
    tokens: int | None = None,
    among: Iterable[int] | None = None,
) -> Iterator[Result]:
    """Call `work` on the indices of items of similar length, halving the batch whenever memory runs out.

    `work` is tried again after such a failure, so it must change nothing before it returns. With `among`,
    only those items are run.
    """
    # A CPU is fastest while a batch's activations fit in its cache.
    tokens = tokens or (1024 if device.type == "cpu" else 2048)
    order = sorted(range(len(lengths)) if among is None else among, key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        longest = max(1, lengths[order[start]])
        batch = order[start : start + max(1, min(rows, tokens // longest))]
        # Once a batch is worth running, much shorter items would add more padding than they save.
        batch = [i for n, i in enumerate(batch) if n * longest < tokens / 2 or lengths[i] > 0.8 * longest]
        try:
            result = work(batch)
        except (RuntimeError, MemoryError) as error:
            if len(batch) == 1 or not is_out_of_memory(error):
                raise
            rows = len(batch) // 2
            continue
        start += len(batch)
        yield result


def pad_right(sequences: Sequence[Sequence[int]], device: torch.device, value: int = 0) -> torch.Tensor:
    """No token attends to those after it, so this padding needs no mask."""
    return pad_sequence([torch.tensor(one) for one in sequences], True, value).to(device)


def map_batches(
    lengths: Sequence[int], work: Callable[[list[int]], Iterable[Result]], device: torch.device, **limits: Any
) -> list[Result]:
    """`in_batches` for `work` that gives one result for each index. They come back in the items' order."""
    batches = in_batches(lengths, lambda batch: list(zip(batch, work(batch), strict=True)), device, **limits)
    found = dict(chain.from_iterable(batches))
    return [found[index] for index in range(len(lengths))]
