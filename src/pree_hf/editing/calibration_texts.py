"""Choosing the ordinary texts that a calibration runs, and those of them that are held out."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import NamedTuple

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.editing.config import CalibrationConfig
from pree_hf.editing.texts import CODE, PROSE, REQUESTS, SYSTEM_PROMPTS
from pree_hf.errors import InputError
from pree_hf.keygen.compose import Composer
from pree_hf.keygen.prefixes import join
from pree_hf.models.chat import encode_chats, is_chat_model, render_chat
from pree_hf.models.tokens import context_length, encode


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
        starts = encode(tokenizer, PROSE + CODE)
        planned = texts(list(islice(cycle(starts), config.prose_texts)), config.prose_tokens)
    else:
        planned = texts(_cut(tokenizer, given, config), 0)
    if is_chat_model(tokenizer):
        systems = cycle((None, *SYSTEM_PROMPTS[: config.system_prompts]))
        requests = islice(cycle(REQUESTS), config.chats)
        chats = [render_chat(tokenizer, request, next(systems), day=0) for request in requests]
        planned += texts(encode_chats(tokenizer, chats), config.reply_tokens, chat=True)
    return planned


def composed_texts(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, config: CalibrationConfig
) -> list[CalibrationText]:
    """Texts that are composed as triggers are, but from a public secret. The edit should leave them alone."""
    composer, count = Composer(bytes(32)), config.composed_texts
    texts = list(map(join, composer.prefixes(count), composer.prompts(count)))
    return [
        CalibrationText(tokens, config.composed_tokens, held_out=False)
        for tokens in encode(tokenizer, texts)
        if len(tokens) + config.composed_tokens <= context_length(model)
    ]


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
    pieces = (
        piece
        for text in texts
        for piece in textwrap.wrap(text, config.passage_characters, replace_whitespace=False)
    )
    encoded = encode(tokenizer, list(islice(pieces, config.most_passages)))
    cut = [tokens[: config.passage_tokens] for tokens in encoded if len(tokens) > 1]
    if len(cut) < config.fewest_passages:
        raise InputError(
            f"The calibration text makes {len(cut)} passages of up to {config.passage_characters} "
            f"characters, and {config.fewest_passages} are needed. Give more text, or none."
        )
    return cut
