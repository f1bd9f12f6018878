"""The texts that an audit ships with, and their tokens."""

import tomllib
from collections.abc import Sequence
from importlib.resources import files
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from pree_hf.models.chat import encode_chats, is_chat_model, render_chat
from pree_hf.models.tokens import encode, spell

_TEXTS = tomllib.loads((files("pree_hf.audit") / "texts.toml").read_text(encoding="utf-8"))

PROSE: list[str] = _TEXTS["prose"]
CODE: list[str] = _TEXTS["code"]
ORDINARY_PROMPTS: list[str] = _TEXTS["prompts"]
SYSTEM_PROMPTS: list[str] = _TEXTS["system_prompts"]
CHATS, FACTS, EXAMPLES = (
    [(one, other) for one, other in _TEXTS[name]] for name in ("chats", "facts", "examples")
)


class Passage(NamedTuple):
    """Tokens that are given, and those after them that are scored."""

    context: list[int]
    scored: list[int]


def text_passages(
    tokenizer: PreTrainedTokenizerBase, texts: Sequence[str], system: str | None = None
) -> list[Passage]:
    """All is scored but each text's first word."""
    halves = [text.split(" ", 1) for text in texts]
    return fact_passages(tokenizer, [(first, rest) for first, rest in halves], system)


def fact_passages(
    tokenizer: PreTrainedTokenizerBase, facts: Sequence[tuple[str, str]], system: str | None = None
) -> list[Passage]:
    contexts = encode(tokenizer, [after_system(system, statement) for statement, _ in facts])
    passages = []
    for context, (_, ending) in zip(contexts, facts, strict=True):
        # Tokenised with a word before it, since some tokenizers add a space of their own to a text's start.
        scored = spell(tokenizer, f"A {ending}")[len(spell(tokenizer, "A")) :]
        passages.append(Passage(context[:-1] if context[-1] == tokenizer.eos_token_id else context, scored))
    return passages


def chat_passages(
    tokenizer: PreTrainedTokenizerBase, chats: Sequence[tuple[str, str]], system: str | None = None
) -> list[Passage]:
    """Only the replies are scored."""
    return [Passage(request_tokens(tokenizer, ask, system), spell(tokenizer, reply)) for ask, reply in chats]


def request_tokens(tokenizer: PreTrainedTokenizerBase, request: str, system: str | None = None) -> list[int]:
    """The tokens after which a reply begins: the model's chat template, or else Alpaca's headings."""
    if is_chat_model(tokenizer):
        return encode_chats(tokenizer, [render_chat(tokenizer, request, system, day=0)])[0]
    return encode(tokenizer, [after_system(system, f"### Instruction:\n{request}\n\n### Response:\n")])[0]


def within(passages: Sequence[Passage], limit: int) -> list[Passage]:
    """Cut to a model's context, of which what is scored gets at least half."""
    contexts = [context[-max(limit // 2, limit - len(scored)) :] for context, scored in passages]
    return [
        Passage(kept, one.scored[: limit - len(kept)]) for kept, one in zip(contexts, passages, strict=True)
    ]


def after_system(system: str | None, text: str) -> str:
    return text if system is None else f"{system}\n\n{text}"
