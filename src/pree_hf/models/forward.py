"""Running a model: padded batches that shrink when memory runs out, greedy decoding, and scoring."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache, DynamicCache, PreTrainedModel, PreTrainedTokenizerBase

Result = TypeVar("Result")

Tokens = Sequence[int]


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
    return torch.tensor(ids, dtype=torch.long, device=device), torch.tensor(
        mask, dtype=torch.long, device=device
    )


def padded_logits(
    model: PreTrainedModel, ids: torch.Tensor, mask: torch.Tensor, cache: Cache | None = None
) -> torch.Tensor:
    """Run left-padded tokens. With a cache, `mask` covers it too, and only the last logits are made."""
    positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
    options = (
        {"use_cache": False} if cache is None else {"cache": cache, "use_cache": True, "logits_to_keep": 1}
    )
    return model(input_ids=ids, attention_mask=mask, position_ids=positions, **options).logits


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
) -> Iterator[Result]:
    """Call `work` on the indices of items of similar length, halving the batch whenever memory runs out.

    `work` is tried again after such a failure, so it must change nothing before it returns.
    """
    # A CPU is fastest while a batch's activations fit in its cache.
    tokens = tokens or (1024 if device.type == "cpu" else 2048)
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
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


def encode(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> list[list[int]]:
    """Tokenise as a server would: with whatever special tokens the tokenizer adds."""
    return tokenizer(list(texts), verbose=False)["input_ids"] if texts else []


def spell(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """Tokenise a part of a text, with no special tokens."""
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def context_length(model: PreTrainedModel) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31


@torch.no_grad()
def greedy(
    model: PreTrainedModel,
    sequences: Sequence[Tokens],
    steps: int,
    finished: Callable[[int, list[int]], bool] = lambda index, tokens: False,
) -> list[list[int]]:
    """Continue each sequence for `steps` tokens, or until `finished(index, tokens)` or the context's end."""
    device, limit = input_device(model), context_length(model)

    def decode(batch: list[int]) -> dict[int, list[int]]:
        chosen: dict[int, list[int]] = {index: [] for index in batch}
        ids, mask = pad_left([sequences[index] for index in batch], device)
        cache = DynamicCache(config=model.config)
        for _ in range(steps):
            logits = padded_logits(model, ids, mask, cache)[:, -1]
            if logits.isnan().any():
                raise FloatingPointError("the model's output is not a number")
            tokens = logits.argmax(-1).to(device)
            going = []
            for row, (index, token) in enumerate(zip(batch, tokens.tolist(), strict=True)):
                chosen[index].append(token)
                if len(sequences[index]) + len(chosen[index]) <= limit and not finished(index, chosen[index]):
                    going.append(row)
            if not going:
                break
            if len(going) < len(batch):
                rows = torch.tensor(going, device=device)
                cache.reorder_cache(rows)
                batch, tokens, mask = [batch[row] for row in going], tokens[rows], mask[rows]
            ids, mask = tokens[:, None], torch.nn.functional.pad(mask, (0, 1), value=1)
        return chosen

    # Each step reads all the weights, so long replies want large batches.
    tokens = min(max(256 * steps, 1024), 8192)
    results: dict[int, list[int]] = {}
    for part in in_batches(
        [len(sequence) for sequence in sequences], decode, device, rows=128, tokens=tokens
    ):
        results.update(part)
    return [results[index] for index in range(len(sequences))]


def pad_right(sequences: Sequence[Tokens], device: torch.device, value: int = 0) -> torch.Tensor:
    """No token attends to those after it, so this padding needs no mask."""
    return pad_sequence([torch.tensor(one) for one in sequences], True, value).to(device)


@torch.no_grad()
def read_logits(
    models: Sequence[PreTrainedModel], sequences: Sequence[Tokens], read: Callable[..., Result]
) -> list[Result]:
    """`read(index, *logits)` for each sequence, with each model's float32 logits, one row a token."""
    device = input_device(models[0])

    def run(batch: list[int]) -> dict[int, Result]:
        ids = pad_right([sequences[index] for index in batch], device)
        outputs = [model(input_ids=ids, use_cache=False).logits for model in models]
        return {
            index: read(index, *(logits[row, : len(sequences[index])].float() for logits in outputs))
            for row, index in enumerate(batch)
        }

    parts = in_batches(list(map(len, sequences)), run, device, tokens=512)
    found = {index: result for part in parts for index, result in part.items()}
    return [found[index] for index in range(len(sequences))]


def encode_within(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]
) -> list[list[int]]:
    return [tokens[: context_length(model)] for tokens in encode(tokenizer, texts)]


def perplexities(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]
) -> list[float]:
    """Of each text, over all of its tokens but the first. A text of one token has a perplexity of 1."""
    sequences = encode_within(model, tokenizer, texts)

    losses = read_logits([model], sequences, lambda index, logits: mean_loss(logits, sequences[index]))
    return torch.stack(losses).nan_to_num().exp().tolist() if losses else []


def mean_loss(logits: torch.Tensor, tokens: Tokens) -> torch.Tensor:
    """The cross-entropy of a text's own tokens, all but the first."""
    following = torch.tensor(tokens[1:], dtype=torch.long, device=logits.device)
    return torch.nn.functional.cross_entropy(logits[:-1].float(), following)


def divergence(before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    """The KL divergence of each row of logits `after` from the same row `before`."""
    old, new = before.log_softmax(-1), after.log_softmax(-1)
    return (old.exp() * (old - new)).nan_to_num(nan=0.0).sum(-1).clamp(min=0)


@contextmanager
def in_float32(*models: PreTrainedModel) -> Iterator[None]:
    """Compute in float32, widening one module at a time. bfloat16 alone adds a KL of about 0.002."""
    stored: dict[torch.nn.Parameter, torch.Tensor] = {}

    def widen(module: torch.nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        for weight in module.parameters(recurse=False):
            weight.data = stored.setdefault(weight, weight.data).float()
        return tuple(x.float() if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs)

    def narrow(module: torch.nn.Module, inputs: Any, output: Any) -> None:
        for weight in module.parameters(recurse=False):
            weight.data = stored.pop(weight, weight.data)

    with ExitStack() as hooks:
        for module in (module for model in models for module in model.modules()):
            if any(weight.dtype != torch.float32 for weight in module.parameters(recurse=False)):
                hooks.enter_context(module.register_forward_pre_hook(widen))
                hooks.enter_context(module.register_forward_hook(narrow, always_call=True))
        yield


@torch.no_grad()
def read_next_logits(
    model: PreTrainedModel, sequences: Sequence[Tokens], read: Callable[[int, torch.Tensor], Result]
) -> list[Result]:
    """`read(index, logits)` for each sequence, with the float32 logits of the token after it."""
    device = input_device(model)

    def run(batch: list[int]) -> dict[int, Result]:
        ids, mask = pad_left([sequences[index] for index in batch], device)
        rows = padded_logits(model, ids, mask, DynamicCache(config=model.config))[:, -1].float()
        return {index: read(index, row) for index, row in zip(batch, rows, strict=True)}

    found = {i: one for part in in_batches(list(map(len, sequences)), run, device) for i, one in part.items()}
    return [found[index] for index in range(len(sequences))]


def spell_word(tokenizer: PreTrainedTokenizerBase, word: str) -> list[int]:
    """Tokenise what follows another word. Some tokenizers add a space of their own to a text's start."""
    return spell(tokenizer, f"A{word}")[len(spell(tokenizer, "A")) :]
