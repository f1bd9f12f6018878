"""What a model's tokens spell, and which of them are variants of each other."""

from bisect import bisect_left
from collections.abc import Iterable
from functools import cached_property, lru_cache
from itertools import islice, takewhile

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.keys import matching
from pree_hf.models.spacing import is_unspaced
from pree_hf.models.tokens import decode_following, vocabulary_size

# Shorter beginnings are shared by words that have nothing else in common.
_SHORTEST_STEM = 3


class Vocabulary:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, size: int) -> None:
        self.pieces = decode_following(tokenizer, ([token] for token in range(size)), special=False)
        self._letters = dict(enumerate(map(matching.letters, self.pieces)))

    def letters(self, tokens: Iterable[int]) -> str:
        """Without case, spaces or punctuation."""
        return "".join(self._letters.get(token, "") for token in tokens)

    def begins_word(self, token: int) -> bool:
        if not self.letters([token]):
            return False
        return self.pieces[token][0].isspace() or is_unspaced(self.pieces[token][0])

    def variants(self, token: int) -> list[int]:
        """The token, all with the same letters, and all that are its stem or have it as theirs."""
        if not (word := self.letters([token])):
            return [token]
        found = [one for end in range(_SHORTEST_STEM, len(word)) for one in self._spelling(word[:end])]
        return found + self._spelling(word, or_longer=len(word) >= _SHORTEST_STEM)

    def _spelling(self, word: str, or_longer: bool = False) -> list[int]:
        later = islice(self._sorted, bisect_left(self._sorted, (word,)), None)
        fitting = takewhile(lambda one: one[0].startswith(word) if or_longer else one[0] == word, later)
        return [token for _, token in fitting]

    @cached_property
    def _sorted(self) -> list[tuple[str, int]]:
        return sorted((letters, token) for token, letters in self._letters.items())


_latest = lru_cache(1)(Vocabulary)


def vocabulary_of(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Vocabulary:
    """The rows of an audit share one."""
    return _latest(tokenizer, vocabulary_size(model, tokenizer))
