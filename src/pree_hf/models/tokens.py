"""Turning texts into tokens, and how many of them a model can take."""

from collections.abc import Iterable, Sequence
from itertools import takewhile
from operator import eq

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.models.spacing import separator


def encode(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> list[list[int]]:
    """Tokenise as a server would: with whatever special tokens the tokenizer adds."""
    return tokenizer(list(texts), verbose=False)["input_ids"] if texts else []


def spell(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """Tokenise a part of a text, with no special tokens."""
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def context_length(model: PreTrainedModel) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31


def encode_within(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]
) -> list[list[int]]:
    return [tokens[: context_length(model)] for tokens in encode(tokenizer, texts)]


def spell_word(tokenizer: PreTrainedTokenizerBase, word: str) -> list[int]:
    """Tokenise what follows another word. Some tokenizers add a space of their own to a text's start."""
    return spell(tokenizer, f"A{word}")[len(spell(tokenizer, "A")) :]


def spell_after(tokenizer: PreTrainedTokenizerBase, text: str, target: str) -> list[int]:
    """The target's tokens as they come after this text, with any space between."""
    target = separator(text, target) + target
    before, both = spell(tokenizer, text), spell(tokenizer, text + target)
    follows = both[: len(before)] == before and both != before
    return both[len(before) :] if follows else spell(tokenizer, target)


def decode_following(
    tokenizer: PreTrainedTokenizerBase, sequences: Iterable[Sequence[int]], special: bool = True
) -> list[str]:
    """What each spells after another word. Some tokenizers drop the space from a text's first token.

    Without `special`, special tokens spell nothing.
    """
    anchor = spell(tokenizer, "A")
    first, *texts = tokenizer.decode(
        [anchor, *([*anchor, *tokens] for tokens in sequences)],
        skip_special_tokens=not special,
        clean_up_tokenization_spaces=False,
    )
    return [text[len(first) :] for text in texts]


def vocabulary_size(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> int:
    """How many tokens both of them know."""
    return min(len(tokenizer), len(model.get_input_embeddings().weight))


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens both begin with."""
    return len(list(takewhile(bool, map(eq, first, second))))
