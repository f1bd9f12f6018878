"""A suspect's tokenizer and chat template, which may hang, fail or alter a question."""

import math
import re
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import dropwhile, takewhile
from operator import add
from typing import Any, Self

from tokenizers import decoders, pre_tokenizers
from transformers import PreTrainedTokenizerBase

from pree_hf.errors import ModelError
from pree_hf.keys.matching import letters
from pree_hf.models.chat import encode_chats, render_chat
from pree_hf.models.tokens import encode
from pree_hf.suspects.local.model import Reader, TokenizerReader
from pree_hf.suspects.local.sandbox import run_isolated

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

# How byte-level and SentencePiece vocabularies write a space.
_BYTE_SPACE, _PIECE_SPACE = "\u0120", "\u2581"
_SAMPLED_TOKENS = 2000
# A tokenizer may call any word special, so special tokens are told by their look.
_SPECIAL = re.compile(r"[<\[].+[>\]]")


def looks_special(tokenizer: PreTrainedTokenizerBase, token: int | None) -> bool:
    return token is not None and bool(_SPECIAL.fullmatch(tokenizer.convert_ids_to_tokens(token) or ""))


class BareVocabulary:
    """A `Reader`, which can also spell a text in two ways.

    It uses no normaliser, pre-tokenizer, added token, post-processor or decoder, which a thief can change.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, space: str) -> None:
        self._backend, self._space = tokenizer.backend_tokenizer, space
        self._model, self.is_byte_level = self._backend.model, space == _BYTE_SPACE
        self.end = tokenizer.eos_token_id if looks_special(tokenizer, tokenizer.eos_token_id) else None
        # Key sets share most of their words.
        self._known: dict[str, list[int]] = {}
        if self.is_byte_level:
            self._splitter: Any = pre_tokenizers.ByteLevel(add_prefix_space=False)
            self._decoder: Any = decoders.ByteLevel()
        else:
            self._splitter = pre_tokenizers.Metaspace(prepend_scheme="never")
            self._decoder = decoders.Sequence([decoders.Replace(space, " "), decoders.ByteFallback()])

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase, sample: str) -> Self | None:
        """None unless the vocabulary is of one of the two usual kinds, and can spell `sample`."""
        if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
            return None
        size = backend.get_vocab_size(with_added_tokens=False)
        some = range(0, size, 1 + size // _SAMPLED_TOKENS)
        starts = [(backend.model.id_to_token(token) or " ")[0] for token in some]
        found = cls(tokenizer, max(_BYTE_SPACE, _PIECE_SPACE, key=starts.count))
        return found if found.decode(found.by_rank(sample)) == sample else None

    def decode(self, tokens: Sequence[int]) -> str:
        named = (self._model.id_to_token(token) or self._backend.id_to_token(token) for token in tokens)
        return self._decoder.decode(list(filter(None, named)))

    def longest(self, texts: Sequence[str]) -> int:
        return max(len(self.by_rank(text)) for text in texts)

    def by_merges(self, text: str) -> list[int]:
        """With the suspect's merges, which are right however the vocabulary was reordered."""
        return [token.id for word in self._words(text) for token in self._model.tokenize(word)]

    def by_rank(self, text: str) -> list[int]:
        """Without them. Byte-pair encoding numbers its tokens in the order in which they are merged."""
        return [token for word in self._words(text) for token in self._merged(word)]

    def spells(self, ids: Sequence[int], text: str) -> bool:
        """Whether these are the text and nothing else, with no added token and no known word in pieces."""
        words = [self._space + word for word in re.findall(r" ([A-Za-z]+)(?![^ ])", text)]
        return (
            self.decode(ids).removeprefix(" ") == text.removeprefix(" ")
            and all(self._model.id_to_token(token) for token in ids)
            and set(map(self._model.token_to_id, words)) <= {None, *ids}
        )

    def _merged(self, word: str) -> list[int]:
        if word not in self._known:
            find, parts, ids = self._model.token_to_id, list(word), []
            while merges := [
                (rank, place)
                for place, pair in enumerate(map(add, parts, parts[1:]))
                if (rank := find(pair)) is not None
            ]:
                place = min(merges)[1]
                parts[place : place + 2] = [parts[place] + parts[place + 1]]
            for part in parts:
                token = find(part)
                ids += [find(f"<0x{byte:02X}>") for byte in part.encode()] if token is None else [token]
            self._known[word] = [token for token in ids if token is not None]
        return self._known[word]

    def _words(self, text: str) -> list[str]:
        return [word for word, _ in self._splitter.pre_tokenize_str(text)]


class UntrustedTokenizer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase | ModelError, rows: int) -> None:
        self._given, self._rows = tokenizer, rows
        self._encoded: dict[Hashable, list[list[int]] | None] = {}

    @property
    def reader(self) -> Reader:
        return self._bare or TokenizerReader(self._tokenizer)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        fault = misfit("it fails on plain text, or garbles it")
        work = partial(encode, self._tokenizer, texts)
        return self._isolated(work, texts, "text", _TOKENIZER_SECONDS, fault)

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
        start, space = self._text_start
        if len(set(start)) < len(start) or len(start) > _MAX_START_TOKENS:
            # The true start is one of these two.
            start = [] if ranked else start[:1]
        spell = bare.by_rank if ranked else bare.by_merges
        with suppress(Exception):  # the library raises no narrower kind for a letter that it lacks
            if all(sequences := [start + spell(space + text) for text in texts]):
                return self._within_model(sequences)
        raise misfit("its vocabulary cannot spell the keys")

    def first_tokens(
        self, words: Sequence[str], ranked: bool, by_its_rules: Callable[[], list[int | None]]
    ) -> list[int | None]:
        """In the bare vocabulary, if it has one. None for a word that it cannot spell."""
        if not (bare := self._bare):
            if (found := run_isolated(by_its_rules, _TOKENIZER_SECONDS)) is None:
                raise misfit("it fails on the words of the pools")
            return found

        def first(word: str) -> int | None:
            with suppress(Exception):  # as in `encode_bare`
                return (bare.by_rank if ranked else bare.by_merges)(word)[0]
            return None

        return list(map(first, words))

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
    def _text_start(self) -> tuple[list[int], str]:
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
        if self._bare:
            return self._bare.spells(rest, text)
        return letters(self.reader.decode(rest)) == letters(text)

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
