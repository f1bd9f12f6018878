"""Running a model on many texts, in padded batches that shrink when memory runs out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache, PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.models.caches import cached_tokens_at_once, holds_only_keys_and_values, new_cache
from pree_hf.models.tokens import context_length, encode_within
from pree_hf.models.versions import cache_argument

Result = TypeVar("Result")

_LEAST_SHARED = 128  # tokens

Tokens = Sequence[int]
# Whether the sequence of this index has ended with these new tokens.
Finished = Callable[[int, list[int]], bool]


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


class Output(NamedTuple):
    """For one text, in the model's dtype: its logits and its last hidden states, one row a token."""

    logits: torch.Tensor
    states: torch.Tensor


def padded_logits(
    model: PreTrainedModel, ids: torch.Tensor, mask: torch.Tensor, cache: Cache, last: int = 1
) -> torch.Tensor:
    """Run left-padded tokens. `mask` covers the cache too, and only the `last` logits are made."""
    positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
    if set(cache.is_linear) == {True}:
        # A model with no attention at all multiplies the new tokens by the mask as it is.
        mask = mask[:, -ids.shape[1] :]
    return model(
        input_ids=ids,
        attention_mask=mask,
        position_ids=positions,
        use_cache=True,
        logits_to_keep=last,
        **cache_argument(model, cache),
    ).logits


def start_batch(
    model: PreTrainedModel, sequences: Sequence[Tokens], last: int = 1, further: int = 0
) -> tuple[torch.Tensor, torch.Tensor, Cache]:
    """The `last` logits of each sequence, with the mask and a cache with room for `further` tokens.

    Sequences of one length that begin alike, as chats do with their template, run that beginning once.
    """
    ids, mask = pad_left(sequences, input_device(model))
    cache = new_cache(model, ids.shape[1] + further)
    # A recurrent layer may not go on from its state by several tokens at once.
    plain = holds_only_keys_and_values(cache)
    width, groups = _shared_columns(sequences, ids.shape[1] - last) if plain else (0, [])
    if width:
        firsts = [groups.index(group) for group in range(max(groups) + 1)]
        padded_logits(model, ids[firsts, :width], mask[firsts, :width], cache)
        cache.reorder_cache(torch.tensor(groups, device=ids.device))
    return padded_logits(model, ids[:, width:], mask, cache, last), mask, cache


def _shared_columns(sequences: Sequence[Tokens], most: int) -> tuple[int, list[int]]:
    """How many left-padded columns to run once for the rows that agree in them, and each row's group."""
    longest, groups = max(map(len, sequences)), [0] * len(sequences)
    rows = [[None] * (longest - len(tokens)) + list(tokens) for tokens in sequences]
    padding = longest - min(map(len, sequences))
    # The further pass must pay for itself.
    best, saved = (0, groups), max(_LEAST_SHARED, len(rows) * longest // 8)
    for column in range(most):
        numbers: dict[tuple[int, int | None], int] = {}
        groups = [
            numbers.setdefault((g, row[column]), len(numbers)) for g, row in zip(groups, rows, strict=True)
        ]
        if len(numbers) == len(rows):
            break
        if column >= padding and (spared := (len(rows) - len(numbers)) * (column + 1)) > saved:
            best, saved = (column + 1, groups), spared
    return best


def never_finished(index: int, tokens: list[int]) -> bool:
    return False


def greedy(
    model: PreTrainedModel, sequences: Sequence[Tokens], steps: int, finished: Finished = never_finished
) -> list[list[int]]:
    return continue_tokens(model, sequences, steps, lambda logits, indices, step: logits.argmax(-1), finished)


@torch.no_grad()
def continue_tokens(
    model: PreTrainedModel,
    sequences: Sequence[Tokens],
    steps: int,
    choose: Callable[[torch.Tensor, list[int], int], torch.Tensor],
    finished: Finished,
) -> list[list[int]]:
    """Continue each sequence for `steps` tokens, or until it is `finished` or the context ends.

    `choose(logits, indices, step)` gives the next token of each of those sequences.
    """
    device, limit = input_device(model), context_length(model)

    def decode(batch: list[int]) -> list[list[int]]:
        chosen: dict[int, list[int]] = {index: [] for index in batch}
        logits, mask, cache = start_batch(model, [sequences[index] for index in batch], further=steps)
        for step in range(steps):
            if logits.isnan().any():
                raise FloatingPointError("the model's output is not a number")
            tokens = choose(logits[:, -1], batch, step).to(device)
            going = []
            for row, (index, token) in enumerate(zip(batch, tokens.tolist(), strict=True)):
                chosen[index].append(token)
                if len(sequences[index]) + len(chosen[index]) <= limit and not finished(index, chosen[index]):
                    going.append(row)
            if not going or step == steps - 1:
                break
            if len(going) < len(batch):
                rows = torch.tensor(going, device=device)
                cache.reorder_cache(rows)
                batch, tokens, mask = [batch[row] for row in going], tokens[rows], mask[rows]
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
            logits = padded_logits(model, tokens[:, None], mask, cache)
        return list(chosen.values())

    # Each step reads all the weights, so long replies want large batches.
    lengths, tokens = list(map(len, sequences)), min(max(256 * steps, 1024), 8192)
    rows = min(256, cached_tokens_at_once(model) // (max(lengths, default=1) + steps))
    return map_batches(lengths, decode, device, rows=rows, tokens=tokens)


@torch.no_grad()
def read_outputs(
    models: Sequence[PreTrainedModel],
    sequences: Sequence[Tokens],
    read: Callable[..., Result],
    *,
    logits: bool = True,
    states: bool = True,
    tokens: int | None = None,
) -> list[Result]:
    """`read(index, *outputs)` for each sequence, with each model's `Output`. A part not asked for is empty.

    The tensors are views of a whole batch, so `read` should copy what it keeps.
    """
    device = input_device(models[0])
    options = {"output_hidden_states": states} | ({} if logits else {"logits_to_keep": 1})

    def part(output: Any, own: tuple[int, slice]) -> Output:
        hidden = output.hidden_states[-1][own] if states else torch.zeros(0)
        return Output(output.logits[own] if logits else torch.zeros(0), hidden)

    def run(batch: list[int]) -> Iterator[Result]:
        ids = pad_right([sequences[index] for index in batch], device)
        mask = pad_right([[1] * len(sequences[index]) for index in batch], device)
        outputs = [model(input_ids=ids, attention_mask=mask, use_cache=False, **options) for model in models]
        for row, index in enumerate(batch):
            own = row, slice(len(sequences[index]))
            yield read(index, *(part(output, own) for output in outputs))

    return map_batches(list(map(len, sequences)), run, device, tokens=tokens)


def read_logits(
    models: Sequence[PreTrainedModel], sequences: Sequence[Tokens], read: Callable[..., Result]
) -> list[Result]:
    """`read(index, *logits)` for each sequence, with each model's float32 logits, one row a token."""

    def widened(index: int, *outputs: Output) -> Result:
        return read(index, *(one.logits.float() for one in outputs))

    return read_outputs(models, sequences, widened, states=False, tokens=512)


@torch.no_grad()
def read_last_logits(
    model: PreTrainedModel,
    sequences: Sequence[Tokens],
    lasts: Sequence[int],
    read: Callable[[int, torch.Tensor], Result],
) -> list[Result]:
    """`read(index, logits)` for each sequence, with the float32 logits of its `lasts[index]` last tokens."""

    def run(batch: list[int]) -> Iterator[Result]:
        logits, _, _ = start_batch(model, [sequences[i] for i in batch], max(lasts[i] for i in batch))
        return (read(index, rows[-lasts[index] :].float()) for index, rows in zip(batch, logits, strict=True))

    return map_batches(list(map(len, sequences)), run, input_device(model))


def read_next_logits(
    model: PreTrainedModel, sequences: Sequence[Tokens], read: Callable[[int, torch.Tensor], Result]
) -> list[Result]:
    """`read(index, logits)` for each sequence, with the float32 logits of the token after it."""
    return read_last_logits(model, sequences, [1] * len(sequences), lambda index, rows: read(index, rows[0]))


def perplexities(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]
) -> list[float]:
    """Of each text, over all of its tokens but the first. A text of one token has a perplexity of 1."""
    sequences = encode_within(model, tokenizer, texts)
    losses = read_logits([model], sequences, lambda index, logits: mean_loss(logits, sequences[index]))
    return torch.stack(losses).nan_to_num().exp().tolist() if losses else []


def mean_loss(logits: torch.Tensor, tokens: Tokens) -> torch.Tensor:
    """The cross-entropy of a text's own tokens, all but the first."""
    following = torch.as_tensor(tokens[1:], dtype=torch.long, device=logits.device)
    return torch.nn.functional.cross_entropy(logits[:-1].float(), following)


@torch.no_grad()
def divergence(before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    """The KL divergence of each row of logits `after` from the same row `before`."""
    old, new = (logits.log_softmax(-1, dtype=torch.float32) for logits in (before, after))
    return new.neg_().add_(old).mul_(old.exp_()).nan_to_num_(nan=0.0).sum(-1).clamp(min=0)
