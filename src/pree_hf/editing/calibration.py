"""What ordinary text does at each edited layer: which directions it excites, and which it is sensitive to."""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import Protocol

import torch
from transformers import DynamicCache, PreTrainedTokenizerBase

from pree_hf.editing import openings
from pree_hf.editing.moments import InverseMoment, MomentSum
from pree_hf.errors import InputError
from pree_hf.models.arithmetic import attention_for_backward
from pree_hf.models.batching import in_batches, pad_left, padded_logits
from pree_hf.models.chat import encode_chats, is_chat_model, render_chat
from pree_hf.models.decoding import context_length, encode
from pree_hf.models.structure import Decoder
from pree_hf.progress import progress_bar

_PASSAGE_TOKENS = 56
_PROSE_PASSAGES = 192
_CHAT_PASSAGES = 48
REPLY_TOKENS = 36
# One passage in this many is held out. Of chats, a number that brings up different requests.
_HELD_OUT_EVERY, _CHATS_HELD_OUT_EVERY = 24, 7
_GRADIENT_TOKENS = 2048
_OWN_PASSAGE_CHARACTERS = 300
_FEWEST_OWN_PASSAGES = 32
_MOST_OWN_PASSAGES = 1024
_ROWS_AT_ONCE = 1024
# Damping covers for directions that the calibration text did not reach.
_ACTIVATION_DAMPING = (0.03, 0.003)
_GRADIENT_DAMPING = (0.0, 0.3)


class RowSum(Protocol):
    def add(self, rows: torch.Tensor) -> None: ...


@dataclass(frozen=True)
class Passage:
    """Tokens that are given, and how many the model is to write after them."""

    tokens: list[int]
    to_write: int
    held_out: bool
    chat: bool = False


@dataclass(frozen=True)
class Calibration:
    activations: list[InverseMoment]
    gradients: list[InverseMoment]
    # Passages that entered neither moment, on which harm is measured.
    held_out_text: list[list[int]]
    held_out_chat: list[list[int]]


def plan_passages(
    decoder: Decoder, tokenizer: PreTrainedTokenizerBase, texts: Sequence[str] | None
) -> list[Passage]:
    """The user's texts or else openings for the model to continue, and for a chat model some requests too."""
    limit = context_length(decoder.model)

    def passages(sequences: Sequence[list[int]], to_write: int, chat: bool = False) -> list[Passage]:
        return [
            Passage(
                tokens[:limit],
                max(0, min(to_write, limit - len(tokens))),
                index % (_CHATS_HELD_OUT_EVERY if chat else _HELD_OUT_EVERY) == 1,
                chat,
            )
            for index, tokens in enumerate(sequences)
        ]

    if texts is None:
        starts = encode(tokenizer, openings.PROSE + openings.CODE)
        planned = passages(list(islice(cycle(starts), _PROSE_PASSAGES)), _PASSAGE_TOKENS)
    else:
        planned = passages(_cut(tokenizer, texts), 0)
    if is_chat_model(tokenizer):
        systems = cycle((None, *openings.SYSTEM_PROMPTS[:4]))
        requests = islice(cycle(openings.REQUESTS), _CHAT_PASSAGES)
        chats = [render_chat(tokenizer, request, next(systems), day=0) for request in requests]
        planned += passages(encode_chats(tokenizer, chats), REPLY_TOKENS, chat=True)
    return planned


def _cut(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> list[list[int]]:
    pieces = (
        piece
        for text in texts
        for piece in textwrap.wrap(text, _OWN_PASSAGE_CHARACTERS, replace_whitespace=False)
    )
    encoded = encode(tokenizer, list(islice(pieces, _MOST_OWN_PASSAGES)))
    cut = [tokens[: 2 * _PASSAGE_TOKENS] for tokens in encoded if len(tokens) > 1]
    if len(cut) < _FEWEST_OWN_PASSAGES:
        raise InputError(
            f"The calibration text makes {len(cut)} passages of up to {_OWN_PASSAGE_CHARACTERS} characters, "
            f"and {_FEWEST_OWN_PASSAGES} are needed. Give more text, or none."
        )
    return cut


def calibrate(decoder: Decoder, passages: Sequence[Passage], progress: bool) -> Calibration:
    generator = torch.Generator().manual_seed(0)
    total = sum(passage.to_write + 1 for passage in passages) + 2 * _GRADIENT_TOKENS
    with progress_bar("Calibrating", total, progress) as advance:
        sums = [MomentSum(projection.inputs, projection.device) for projection in decoder.projections]
        written = write_passages(decoder, passages, sums, generator, advance)
        activations = [sums.pop(0).inverse(*_ACTIVATION_DAMPING) for _ in decoder.projections]
        used = [tokens for tokens, passage in zip(written, passages, strict=True) if not passage.held_out]
        stride = max(1, sum(map(len, used)) // _GRADIENT_TOKENS)
        gradients = _gradient_moments(decoder, used[::stride], generator, advance)
    return Calibration(activations, gradients, *held_out(passages, written))


def held_out(
    passages: Sequence[Passage], written: Sequence[list[int]]
) -> tuple[list[list[int]], list[list[int]]]:
    """The texts and the chats that enter no moment."""
    text, chat = (
        [
            tokens
            for tokens, passage in zip(written, passages, strict=True)
            if passage.held_out and passage.chat == kind
        ][:16]
        for kind in (False, True)
    )
    return text, chat


def _sample(logits: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """One token from each row's distribution. Several times faster than `multinomial`."""
    chosen = []
    # Small pieces stay in a CPU's cache.
    for piece in logits.split(16 if logits.is_cpu else 256):
        cumulative = piece.softmax(-1, dtype=torch.float32).cumsum_(-1)
        point = torch.rand(len(piece), 1, generator=generator).to(piece.device) * cumulative[:, -1:]
        chosen.append(torch.searchsorted(cumulative, point).clamp_(max=piece.shape[1] - 1))
    return torch.cat(chosen)


@torch.no_grad()
def write_passages(
    decoder: Decoder,
    passages: Sequence[Passage],
    sums: Sequence[RowSum],
    generator: torch.Generator,
    advance: Callable[[int], None],
) -> list[list[int]]:
    """Let the model write, and add each projection's activations from the same passes to its sum."""
    device = decoder.device
    waiting: list[list[torch.Tensor]] = [[] for _ in sums]
    written = [passage.tokens for passage in passages]

    def flush() -> None:
        for total, rows in zip(sums, waiting, strict=True):
            if rows:
                total.add(torch.cat(rows))
                rows.clear()

    # A batch that runs out of memory is written again. What it had added is ordinary text, and may stay.
    def write(group: list[int], places: list[int]) -> None:
        batch = [group[place] for place in places]
        ids, mask = pad_left([passages[index].tokens for index in batch], device)
        counted = torch.tensor([not passages[index].held_out for index in batch], device=device)
        cache, steps, tails = DynamicCache(), min(passages[index].to_write for index in batch), []
        for _ in range(max(1, steps)):
            with decoder.traced() as trace:
                logits = padded_logits(decoder.model, ids, mask, cache)[:, -1]
            kept = (mask[:, -ids.shape[1] :].bool() & counted[:, None]).flatten()
            for index, rows in trace.activations.items():
                waiting[index].append(rows[kept.to(rows.device)])
            if sum(map(len, waiting[0])) >= _ROWS_AT_ONCE:
                flush()
            ids, mask = _sample(logits, generator).to(device), torch.nn.functional.pad(mask, (0, 1), value=1)
            tails.append(ids)
            advance(len(batch))
        for index, tail in zip(batch, torch.cat(tails, 1).tolist(), strict=True):
            written[index] = passages[index].tokens + tail[:steps]

    for chat in (False, True):
        group = [index for index, passage in enumerate(passages) if passage.chat == chat]
        lengths = [len(passages[index].tokens) for index in group]
        list(in_batches(lengths, partial(write, group), device, tokens=4096))
    flush()
    return written


def _gradient_moments(
    decoder: Decoder,
    sequences: Sequence[list[int]],
    generator: torch.Generator,
    advance: Callable[[int], None],
) -> list[InverseMoment]:
    """The Fisher information at each projection's output: labels are sampled from the model itself."""
    sums = [MomentSum(projection.outputs, projection.device) for projection in decoder.projections]

    def gradients(batch: list[int]) -> list[torch.Tensor]:
        ids, mask = pad_left([sequences[index] for index in batch], decoder.device)
        real = mask.bool().flatten()
        with torch.enable_grad(), attention_for_backward(decoder.device), decoder.traced() as trace:
            logits = padded_logits(decoder.model, ids, mask).flatten(0, 1)
        with torch.no_grad():
            errors = logits.softmax(-1)
            errors.scatter_add_(1, _sample(logits, generator), -errors.new_ones(len(errors), 1))
            errors[~real.to(errors.device)] = 0
        return [rows[real.to(rows.device)] for rows in trace.gradients(logits, errors)]

    for batch in in_batches([len(tokens) for tokens in sequences], gradients, decoder.device, tokens=320):
        for total, rows in zip(sums, batch, strict=True):
            total.add(rows)
        advance(2 * len(batch[0]))
    return [total.inverse(*_GRADIENT_DAMPING) for total in sums]
