"""The ordinary texts of a calibration: choosing their starts, and letting the model write the rest."""

import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, cycle, islice
from random import Random
from typing import NamedTuple

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.editing.config import CalibrationConfig
from pree_hf.editing.texts import CODE, PROSE, REQUESTS, SYSTEM_PROMPTS
from pree_hf.errors import InputError
from pree_hf.models.caches import cached_tokens_at_once, new_cache
from pree_hf.models.chat import encode_chats, is_chat_model, render_chat
from pree_hf.models.forward import in_batches, pad_left, padded_logits, rows_at_once
from pree_hf.models.layers import Decoder
from pree_hf.models.precision import fast_arithmetic
from pree_hf.models.tokens import context_length, encode

_ROWS_AT_ONCE = 512


@dataclass(frozen=True)
class CalibrationText:
    """Tokens that are given, and how many the model is to write after them."""

    tokens: list[int]
    to_write: int
    held_out: bool
    chat: bool = False


class HeldOut(NamedTuple):
    """The texts and the chats that entered no moment, on which harm is measured."""

    text: list[list[int]]
    chat: list[list[int]]


def plan_texts(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    given: Sequence[str] | None,
    config: CalibrationConfig,
) -> list[CalibrationText]:
    """The user's texts or else starts for the model to continue, and for a chat model some requests too."""
    limit = context_length(model)

    def texts(sequences: Sequence[list[int]], to_write: int, chat: bool = False) -> list[CalibrationText]:
        every = config.chats_held_out_every if chat else config.held_out_every
        return [
            CalibrationText(tokens[:limit], max(0, min(to_write, limit - len(tokens))), i % every == 1, chat)
            for i, tokens in enumerate(sequences)
        ]

    if given is None:
        starts, count = encode(tokenizer, PROSE + CODE), config.prose_texts
        spread = [starts[i * len(starts) // count][: config.start_tokens] for i in range(count)]
        planned = texts(spread, config.prose_tokens)
    else:
        planned = texts(_cut(tokenizer, given, config), 0)
    if is_chat_model(tokenizer):
        systems = cycle((None, *SYSTEM_PROMPTS[: config.system_prompts]))
        requests = islice(cycle(REQUESTS), config.chats)
        chats = [render_chat(tokenizer, request, next(systems), day=0) for request in requests]
        planned += texts(encode_chats(tokenizer, chats), config.reply_tokens, chat=True)
    return planned


def free_texts(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, config: CalibrationConfig, seed: int = 0
) -> list[CalibrationText]:
    """Random words, from which the model wanders into all that it writes, as it does for triggers."""
    tokens = Random(seed).choices(range(tokenizer.vocab_size), k=config.free_texts)
    words = (tokenizer.decode([token], skip_special_tokens=True) for token in tokens)
    spelled = encode(tokenizer, [word if word.strip().isalpha() else "The" for word in words])
    starts = [start[: config.start_tokens] for start in spelled]
    room = min(config.prose_tokens, context_length(model) - max(map(len, starts), default=0))
    return [CalibrationText(start, room, i % config.held_out_every == 1) for i, start in enumerate(starts)]


def further_texts(
    decoder: Decoder, tokenizer: PreTrainedTokenizerBase, config: CalibrationConfig, count: int
) -> list[list[int]]:
    """Free texts that no calibration has seen."""
    starts = free_texts(decoder.model, tokenizer, replace(config, free_texts=count), seed=1)
    ignored = [lambda rows: None] * len(decoder.projections)
    with fast_arithmetic(decoder.model):
        return write_texts(decoder, starts, ignored, Sampler(config), lambda count: None)


def held_out(
    texts: Sequence[CalibrationText], written: Sequence[list[int]], config: CalibrationConfig
) -> HeldOut:
    def of_kind(chat: bool) -> list[list[int]]:
        pairs = zip(written, texts, strict=True)
        return [tokens for tokens, one in pairs if one.held_out and one.chat == chat][: config.most_held_out]

    return HeldOut(of_kind(chat=False), of_kind(chat=True))


def _cut(
    tokenizer: PreTrainedTokenizerBase, texts: Sequence[str], config: CalibrationConfig
) -> list[list[int]]:
    wrapper = textwrap.TextWrapper(config.passage_characters, replace_whitespace=False)
    pieces = chain.from_iterable(map(wrapper.wrap, texts))
    encoded = encode(tokenizer, list(islice(pieces, config.most_passages)))
    cut = [tokens[: config.passage_tokens] for tokens in encoded if len(tokens) > 1]
    if len(cut) < config.fewest_passages:
        raise InputError(
            f"The calibration text makes {len(cut)} passages of up to {config.passage_characters} "
            f"characters, and {config.fewest_passages} are needed. Give more text, or none."
        )
    return cut


class Sampler:
    """Draws the same in every run. Places where the next token is open count for more."""

    def __init__(self, config: CalibrationConfig) -> None:
        self.config = config
        self._generator = cache(lambda device: torch.Generator(device).manual_seed(0))

    def fisher_errors(self, logits: torch.Tensor) -> torch.Tensor:
        """Random gradients at the logits, whose covariance is that of the loss under labels from the model.

        Every token of the vocabulary takes part, with a random sign: that is less noisy than one label a row.
        """
        errors, size = torch.empty_like(logits), rows_at_once(logits)
        for piece, into in zip(logits.split(size), errors.split(size), strict=True):
            chances = piece.softmax(-1, dtype=torch.float32)
            noise = chances.sqrt().mul_(self._signs(piece))
            noise.sub_(chances * noise.sum(1, keepdim=True))
            into.copy_(noise.mul_(self._root_weights(chances)))
        return errors

    def next_tokens(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """A token from each row's distribution, and the root of its weight. Faster than `multinomial`."""
        chosen, weights = [], []
        for piece in logits.split(rows_at_once(logits)):
            chances = piece.softmax(-1, dtype=torch.float32)
            weights.append(self._root_weights(chances))
            cumulative = chances.cumsum_(-1)
            point = cumulative[:, -1:] * cumulative.new_empty(len(piece), 1).uniform_(
                generator=self._generator(piece.device)
            )
            chosen.append(torch.searchsorted(cumulative, point).clamp_(max=piece.shape[1] - 1))
        return torch.cat(chosen), torch.cat(weights)

    def _signs(self, like: torch.Tensor) -> torch.Tensor:
        """Eight from each number that is drawn."""
        drawn = like.new_empty(len(like), 1, -(-like.shape[1] // 8), dtype=torch.uint8)
        drawn.random_(256, generator=self._generator(like.device))
        bits = drawn >> torch.arange(8, dtype=torch.uint8, device=like.device)[:, None] & 1
        return bits.view(torch.int8).flatten(1)[:, : like.shape[1]] * 2 - 1

    def _root_weights(self, chances: torch.Tensor) -> torch.Tensor:
        openness = (1 - chances.amax(1, keepdim=True)) ** self.config.open_power
        return (1 + self.config.open_weight * openness).sqrt()


@torch.no_grad()
def write_texts(
    decoder: Decoder,
    texts: Sequence[CalibrationText],
    gatherers: Sequence[Callable[[torch.Tensor], None]],
    sampler: Sampler,
    advance: Callable[[int], None],
) -> list[list[int]]:
    """Let the model write, and give each projection's activations from the same passes to its gatherer."""
    device = decoder.device
    waiting: list[list[torch.Tensor]] = [[] for _ in gatherers]
    written = [text.tokens for text in texts]

    def flush() -> None:
        for gather, rows in zip(gatherers, waiting, strict=True):
            if rows:
                gather(torch.cat(rows))
                rows.clear()

    # A batch that runs out of memory is written again. What it had added is ordinary text, and may stay.
    def write(batch: list[int]) -> None:
        ids, mask = pad_left([texts[index].tokens for index in batch], device)
        counted = torch.tensor([not texts[index].held_out for index in batch], device=device)
        steps, tails = min(texts[index].to_write for index in batch), []
        past = new_cache(decoder.model, ids.shape[1] + steps)
        for _ in range(max(1, steps)):
            with decoder.traced() as trace:
                logits = padded_logits(decoder.model, ids, mask, past)[:, -1]
            # As indices, since each use of a mask would wait for the device.
            kept = (mask[:, -ids.shape[1] :].bool() & counted[:, None]).flatten().nonzero()[:, 0]
            tokens, weights = sampler.next_tokens(logits)
            # Only the last position has logits, and so a weight of its own.
            weights = torch.nn.functional.pad(weights, (ids.shape[1] - 1, 0), value=1).view(-1, 1)
            for index, rows in trace.activations.items():
                waiting[index].append((rows * weights.to(rows))[kept.to(rows.device)])
            if sum(map(len, waiting[0])) >= _ROWS_AT_ONCE:
                flush()
            ids, mask = tokens.to(device), torch.nn.functional.pad(mask, (0, 1), value=1)
            tails.append(ids)
            advance(len(batch))
        for index, tail in zip(batch, torch.cat(tails, 1).tolist(), strict=True):
            written[index] = texts[index].tokens + tail[:steps]

    lengths = [len(text.tokens) for text in texts]
    for to_write in sorted({text.to_write for text in texts}):
        group = [index for index, text in enumerate(texts) if text.to_write == to_write]
        room = cached_tokens_at_once(decoder.model) // (max(lengths[index] for index in group) + to_write)
        rows = math.ceil(len(group) / math.ceil(len(group) / max(1, room)))
        list(in_batches(lengths, write, device, rows=rows, tokens=4096 if to_write else None, among=group))
    flush()
    return written
