"""A tokenizer's vocabulary, without the rules that a thief can put around it.

No normaliser, pre-tokenizer, added token, post-processor or decoder of the suspect's is used here.
"""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

from tokenizers import decoders, pre_tokenizers
from transformers import PreTrainedTokenizerBase

# How byte-level and SentencePiece vocabularies write a space.
_BYTE_SPACE, _PIECE_SPACE = "\u0120", "\u2581"
_SAMPLED_TOKENS = 2000
# A tokenizer may call any word special, so special tokens are told by their look.
_SPECIAL = re.compile(r"[<\[].+[>\]]")


def looks_special(tokenizer: PreTrainedTokenizerBase, token: int | None) -> bool:
    return token is not None and bool(_SPECIAL.fullmatch(tokenizer.convert_ids_to_tokens(token) or ""))


class BareVocabulary:
    """A `Reader`, which can also spell a text in two ways."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, space: str) -> None:
        self._backend, self._model, self._space = (
            tokenizer.backend_tokenizer,
            tokenizer.backend_tokenizer.model,
            space,
        )
        self.end = tokenizer.eos_token_id if looks_special(tokenizer, tokenizer.eos_token_id) else None
        if space == _BYTE_SPACE:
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

    @property
    def is_byte_level(self) -> bool:
        return self._space == _BYTE_SPACE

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
        find, ids = self._model.token_to_id, []
        for word in self._words(text):
            parts = list(word)
            while merges := [
                (rank, place)
                for place, pair in enumerate(pairwise(parts))
                if (rank := find("".join(pair))) is not None
            ]:
                place = min(merges)[1]
                parts[place : place + 2] = [parts[place] + parts[place + 1]]
            for part in parts:
                ids += (
                    [find(part)]
                    if find(part) is not None
                    else [find(f"<0x{byte:02X}>") for byte in part.encode()]
                )
        return [token for token in ids if token is not None]

    def spells(self, ids: Sequence[int], text: str) -> bool:
        """Whether these are the text and nothing else, with no added token and no known word in pieces."""
        words = (
            self._model.token_to_id(self._space + word) for word in re.findall(r" ([A-Za-z]+)(?![^ ])", text)
        )
        return (
            self.decode(ids).removeprefix(" ") == text.removeprefix(" ")
            and all(self._model.id_to_token(token) for token in ids)
            and set(words) <= {None, *ids}
        )

    def _words(self, text: str) -> list[str]:
        return [word for word, _ in self._splitter.pre_tokenize_str(text)]
