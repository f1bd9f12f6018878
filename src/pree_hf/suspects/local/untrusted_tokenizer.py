"""A suspect's tokenizer and chat template, which may hang, fail or alter a question."""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import dropwhile, takewhile

from transformers import PreTrainedTokenizerBase

from pree_hf.errors import ModelError
from pree_hf.keys.matching import letters
from pree_hf.models.chat import encode_chats, render_chat
from pree_hf.models.tokens import encode
from pree_hf.suspects.local.model import Reader, TokenizerReader
from pree_hf.suspects.local.sandbox import run_isolated
from pree_hf.suspects.local.vocabulary import BareVocabulary, looks_special

# Each for a thousand texts.
_TOKENIZER_SECONDS = 30.0
_TEMPLATE_SECONDS = 15.0
_MAX_TEMPLATE_TOKENS = 8192
# GLM has two.
_MAX_START_TOKENS = 2

ORDINARY_TEXT = (
    "The train was late that morning, so we walked into town and had a cup of coffee. By the time we got "
    "back to the station it had started to rain, and most of the other people had already gone home."
)


class UntrustedTokenizer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase | ModelError, rows: int) -> None:
        self._given, self._rows = tokenizer, rows
        self._encoded: dict[Hashable, list[list[int]] | None] = {}

    @property
    def reader(self) -> Reader:
        return self._bare or TokenizerReader(self._tokenizer)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        fault = misfit("it fails on plain text, or garbles it")
        return self._isolated(
            partial(encode, self._tokenizer, texts), texts, "text", _TOKENIZER_SECONDS, fault
        )

    def encode_chats(self, messages: Sequence[str], system: str | None) -> list[list[int]]:
        tokenizer = self._tokenizer

        def work() -> list[list[int]]:
            sequences = encode_chats(tokenizer, [render_chat(tokenizer, text, system) for text in messages])
            longest = _MAX_TEMPLATE_TOKENS + max(len(message.encode()) for message in messages)
            return [ids if len(ids) <= longest else [] for ids in sequences]

        fault = "Its chat template fails, drops the message or does not end. Give another with --tokenizer."
        return self._isolated(work, messages, ("chat", system), _TEMPLATE_SECONDS, ModelError(fault))

    def encode_bare(self, texts: Sequence[str], ranked: bool = False) -> list[list[int]]:
        """The texts with nothing after them, and nothing before them but the usual start."""
        if not (bare := self._bare):
            return [list(dropwhile(self._is_special, ids[::-1]))[::-1] for ids in self.encode(texts)]
        start, space = self._opening
        if len(set(start)) < len(start) or len(start) > _MAX_START_TOKENS:
            # The true start is one of these two.
            start = [] if ranked else start[:1]
        spell = bare.by_rank if ranked else bare.by_merges
        with suppress(Exception):  # the library raises no narrower kind for a letter that it lacks
            if all(sequences := [start + spell(space + text) for text in texts]):
                return self._within_model(sequences)
        raise misfit("its vocabulary cannot spell the keys")

    def appends_end(self) -> bool:
        return self._is_special(self.encode([ORDINARY_TEXT])[0][-1])

    def require_faithful(self, texts: Sequence[str]) -> None:
        """Raise unless most texts reach the model as they are, with the tokenizer's rules or without."""
        for encoding in (self.encode, self.encode_bare):
            if 2 * sum(map(self._spells, encoding(texts), texts)) > len(texts):
                return
        raise misfit("it alters the questions on their way to the weights")

    @property
    def _tokenizer(self) -> PreTrainedTokenizerBase:
        if isinstance(self._given, ModelError):
            raise ModelError(str(self._given))
        if self._given.vocab_size > self._rows:
            raise misfit(f"it has {self._given.vocab_size:,} tokens, and the model {self._rows:,}")
        return self._given

    @cached_property
    def _bare(self) -> BareVocabulary | None:
        return BareVocabulary.of(self._tokenizer, ORDINARY_TEXT)

    @cached_property
    def _opening(self) -> tuple[list[int], str]:
        """The special tokens that it puts before a text, and the space that SentencePiece may."""
        with suppress(ModelError):
            [ids] = self.encode([ORDINARY_TEXT])
            start = list(takewhile(self._is_special, ids))
            spaced = (
                self._bare and not self._bare.is_byte_level and self._bare.decode(ids[len(start) :])[0] == " "
            )
            return start, " " if spaced else ""
        # As with too many: both with the start token and without.
        first = self._tokenizer.bos_token_id
        return [first] * (_MAX_START_TOKENS + 1) if self._is_special(first) else [], ""

    def _is_special(self, token: int | None) -> bool:
        return looks_special(self._tokenizer, token)

    def _spells(self, ids: list[int], text: str) -> bool:
        rest = list(dropwhile(self._is_special, ids))
        if len(ids) - len(rest) > _MAX_START_TOKENS:
            return False
        return (
            self._bare.spells(rest, text)
            if self._bare
            else letters(self.reader.decode(rest)) == letters(text)
        )

    def _isolated(
        self,
        work: Callable[[], list[list[int]]],
        texts: Sequence[str],
        kind: Hashable,
        seconds: float,
        fault: ModelError,
    ) -> list[list[int]]:
        reader = self.reader

        def carried() -> list[list[int]] | None:
            """Only if the tokens still hold the texts. A few may have letters that the tokenizer lacks."""
            sequences = work()
            pairs = zip(sequences, texts, strict=True)
            kept = sum(letters(text) in letters(reader.decode(ids)) for ids, text in pairs)
            return sequences if all(sequences) and 2 * kept >= len(texts) else None

        # Remembered, so that a tokenizer that hangs is waited for once.
        if (asked := (kind, *texts)) not in self._encoded:
            self._encoded[asked] = run_isolated(carried, seconds * math.ceil(len(texts) / 1000))
        if (sequences := self._encoded[asked]) is None:
            raise fault
        return self._within_model(sequences)

    def _within_model(self, sequences: list[list[int]]) -> list[list[int]]:
        if max(map(max, sequences)) >= self._rows:
            raise misfit("it gives tokens that the model does not have")
        return sequences


def misfit(reason: str) -> ModelError:
    return ModelError(f"Its tokenizer does not fit: {reason}. Give the original with --tokenizer.")
