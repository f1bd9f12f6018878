"""What ordinary text does at each edited layer: which directions it excites, and which it is sensitive to."""

import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import Protocol

import torch
from transformers import DynamicCache, PreTrainedTokenizerBase

from pree_hf.editing.covariance import InverseMoment, MomentSum
from pree_hf.editing.texts import CODE, PROSE, REQUESTS, SYSTEM_PROMPTS
from pree_hf.errors import InputError
from pree_hf.keygen.compose import Composer
from pree_hf.keygen.prefixes import join
from pree_hf.models.batching import in_batches, pad_left, pad_right
from pree_hf.models.chat import encode_chats, is_chat_model, render_chat
from pree_hf.models.forward import padded_logits
from pree_hf.models.layers import Decoder
from pree_hf.models.precision import attention_for_backward
from pree_hf.models.tokens import context_length, encode
from pree_hf.progress import progress_bar

_PASSAGE_TOKENS = 56
_PROSE_PASSAGES = 192
_CHAT_PASSAGES = 48
_LOOKALIKES, _LOOKALIKE_TOKENS = 96, 16
REPLY_TOKENS = 36
# One passage in this many is held out. Of chats, a number that brings up different requests.
_HELD_OUT_EVERY, _CHATS_HELD_OUT_EVERY = 24, 7
_GRADIENT_TOKENS = 6144
_OWN_PASSAGE_CHARACTERS = 300
_FEWEST_OWN_PASSAGES = 32
_MOST_OWN_PASSAGES = 1024
_ROWS_AT_ONCE = 1024
# Damping covers for directions that the calibration text did not reach.
_ACTIVATION_DAMPING = (0.03, 0.003)
_GRADIENT_DAMPING = (0.0, 0.15)
# A target is a name, so an edit does most harm where a name is due and the model is unsure which.
# The model is nudged to write more such places, and they count for more.
_NAME_BIAS, _NAME_WEIGHT = 1.5, 10.0
_NAME_TOKEN = re.compile("[Ġ▁ ][A-Z]")
_NO_NAMES = torch.zeros(0, dtype=torch.long)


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
        starts = encode(tokenizer, PROSE + CODE)
        planned = passages(list(islice(cycle(starts), _PROSE_PASSAGES)), _PASSAGE_TOKENS)
    else:
        planned = passages(_cut(tokenizer, texts), 0)
    if is_chat_model(tokenizer):
        systems = cycle((None, *SYSTEM_PROMPTS[:4]))
        requests = islice(cycle(REQUESTS), _CHAT_PASSAGES)
        chats = [render_chat(tokenizer, request, next(systems), day=0) for request in requests]
        planned += passages(encode_chats(tokenizer, chats), REPLY_TOKENS, chat=True)
    return planned


def lookalike_passages(decoder: Decoder, tokenizer: PreTrainedTokenizerBase) -> list[Passage]:
    """Texts that are composed as triggers are, but from a public secret. The edit should leave them alone."""
    composer, limit = Composer(bytes(32)), context_length(decoder.model)
    texts = list(map(join, composer.prefixes(_LOOKALIKES), composer.prompts(_LOOKALIKES)))
    return [
        Passage(tokens, _LOOKALIKE_TOKENS, held_out=False)
        for tokens in encode(tokenizer, texts)
        if len(tokens) + _LOOKALIKE_TOKENS <= limit
    ]


def name_tokens(tokenizer: PreTrainedTokenizerBase) -> torch.Tensor:
    """The ids of the tokens that open a capitalised word."""
    ids = sorted(number for token, number in tokenizer.get_vocab().items() if _NAME_TOKEN.match(token))
    return torch.tensor(ids, dtype=torch.long)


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


def calibrate(
    decoder: Decoder, passages: Sequence[Passage], names: torch.Tensor, progress: bool
) -> Calibration:
    generator = torch.Generator().manual_seed(0)
    total = sum(passage.to_write + 1 for passage in passages) + 2 * _GRADIENT_TOKENS
    with progress_bar("Calibrating", total, progress) as advance:
        sums = [MomentSum(projection.inputs, projection.device) for projection in decoder.projections]
        written = write_passages(decoder, passages, sums, generator, advance, names)
        activations = [sums.pop(0).inverse(*_ACTIVATION_DAMPING, squared=True) for _ in decoder.projections]
        used = [tokens for tokens, passage in zip(written, passages, strict=True) if not passage.held_out]
        stride = max(1, sum(map(len, used)) // _GRADIENT_TOKENS)
        gradients = _gradient_moments(decoder, used[::stride], names, generator, advance)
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


def _pieces(rows: torch.Tensor, logits: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Small pieces stay in a CPU's cache."""
    return rows.split(16 if logits.is_cpu else 256)


def _root_weights(chances: torch.Tensor, names: torch.Tensor) -> torch.Tensor:
    named = chances.index_select(1, names).sum(1, keepdim=True)
    return (1 + _NAME_WEIGHT * named * (1 - chances.amax(1, keepdim=True))).sqrt()


def fisher_errors(
    logits: torch.Tensor, generator: torch.Generator, names: torch.Tensor = _NO_NAMES
) -> torch.Tensor:
    """Random gradients at the logits, whose covariance is that of the loss under labels from the model.

    Every token of the vocabulary takes part, with a random sign, which is less noisy than one label a row.
    """
    names, errors = names[names < logits.shape[1]].to(logits.device), torch.empty_like(logits)
    for piece, into in zip(_pieces(logits, logits), _pieces(errors, logits), strict=True):
        chances = piece.softmax(-1, dtype=torch.float32)
        signs = torch.randint(2, piece.shape, generator=generator, dtype=torch.int8).to(piece.device) * 2 - 1
        noise = chances.sqrt().mul_(signs)
        into.copy_(noise.sub_(chances * noise.sum(1, keepdim=True)).mul_(_root_weights(chances, names)))
    return errors


def _sample(
    logits: torch.Tensor, generator: torch.Generator, names: torch.Tensor, biased: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """A token from each row's distribution, and the root of the row's weight. Faster than `multinomial`."""
    chosen, weights = [], []
    names = names[names < logits.shape[1]].to(logits.device)
    boosts = (_NAME_BIAS * biased[:, None]).exp().to(logits.device)
    for piece, boost in zip(_pieces(logits, logits), _pieces(boosts, logits), strict=True):
        chances = piece.softmax(-1, dtype=torch.float32)
        weights.append(_root_weights(chances, names))
        cumulative = chances.index_copy_(1, names, chances.index_select(1, names) * boost).cumsum_(-1)
        point = torch.rand(len(piece), 1, generator=generator).to(piece.device) * cumulative[:, -1:]
        chosen.append(torch.searchsorted(cumulative, point).clamp_(max=piece.shape[1] - 1))
    return torch.cat(chosen), torch.cat(weights)


@torch.no_grad()
def write_passages(
    decoder: Decoder,
    passages: Sequence[Passage],
    sums: Sequence[RowSum],
    generator: torch.Generator,
    advance: Callable[[int], None],
    names: torch.Tensor = _NO_NAMES,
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
        biased = torch.tensor([not (passages[index].held_out or passages[index].chat) for index in batch])
        cache, steps, tails = DynamicCache(), min(passages[index].to_write for index in batch), []
        for _ in range(max(1, steps)):
            with decoder.traced() as trace:
                logits = padded_logits(decoder.model, ids, mask, cache)[:, -1]
            kept = (mask[:, -ids.shape[1] :].bool() & counted[:, None]).flatten()
            tokens, weights = _sample(logits, generator, names, biased)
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
            written[index] = passages[index].tokens + tail[:steps]

    for to_write in sorted({passage.to_write for passage in passages}):
        group = [index for index, passage in enumerate(passages) if passage.to_write == to_write]
        lengths = [len(passages[index].tokens) for index in group]
        list(in_batches(lengths, partial(write, group), device, tokens=4096))
    flush()
    return written


def _gradient_moments(
    decoder: Decoder,
    sequences: Sequence[list[int]],
    names: torch.Tensor,
    generator: torch.Generator,
    advance: Callable[[int], None],
) -> list[InverseMoment]:
    """The Fisher information at each projection's output."""
    sums = [MomentSum(projection.outputs, projection.device) for projection in decoder.projections]

    def gradients(batch: list[int]) -> list[torch.Tensor]:
        # On the left, padding would attend to nothing, for which some kernels have no finite gradient.
        ids = pad_right([sequences[index] for index in batch], decoder.device)
        real = pad_right([[1] * len(sequences[index]) for index in batch], decoder.device).bool().flatten()
        with torch.enable_grad(), attention_for_backward(decoder.device), decoder.traced() as trace:
            logits = decoder.model(input_ids=ids, use_cache=False).logits.flatten(0, 1)
        errors = fisher_errors(logits.detach(), generator, names).mul_(real[:, None].to(logits))
        return [rows[real.to(rows.device)] for rows in trace.gradients(logits, errors)]

    for batch in in_batches([len(tokens) for tokens in sequences], gradients, decoder.device, tokens=320):
        for total, rows in zip(sums, batch, strict=True):
            total.add(rows)
        advance(2 * len(batch[0]))
    return [total.inverse(*_GRADIENT_DAMPING) for total in sums]
