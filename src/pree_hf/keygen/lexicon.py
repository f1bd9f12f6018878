"""Which words a model's tokens begin, by its own account. With no word list, it suits any language."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.keys.matching import continues_word, is_fair_pool
from pree_hf.models.forward import read_next_logits
from pree_hf.models.spacing import is_unspaced
from pree_hf.models.tokens import decode_following, encode, shared_length, vocabulary_size

_MOST_TOKENS = 4


class Word(NamedTuple):
    text: str
    # The log-probability that its first token goes on to be just this word. Near 0 for a whole word.
    log_share: float


class _Tokens:
    def __init__(self, chosen: torch.Tensor) -> None:
        self.others, self.count = ~chosen, int(chosen.sum())

    def only(self, log_chances: torch.Tensor) -> torch.Tensor:
        """Masked and not gathered: `topk` would break ties otherwise, and a secret would give other keys."""
        return log_chances.masked_fill(self.others, -torch.inf)


class Lexicon:
    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._words: dict[int, Word] = {}
        self._opening = encode(tokenizer, ["A"])[0]
        del self._opening[shared_length(self._opening, encode(tokenizer, ["."])[0]) :]
        self.size = vocabulary_size(model, tokenizer)
        pieces = decode_following(tokenizer, ([token] for token in range(self.size)))
        spaced = torch.tensor([piece[:1] == " " and _is_word(piece[1:]) for piece in pieces])
        unspaced = torch.tensor([_is_word(piece) and is_unspaced(piece[0]) for piece in pieces])
        self._spaced, self._unspaced, self._either = map(_Tokens, (spaced, unspaced, spaced | unspaced))
        self._lengthening = _Tokens(torch.tensor([_is_word(piece) for piece in pieces]))
        # A replacement character is part of a letter.
        ends = [not (_is_word(piece[:1]) or piece[:1] == "\ufffd") for piece in pieces]
        self._ends = torch.tensor(ends, dtype=torch.float32)

    @property
    def first_tokens(self) -> torch.Tensor:
        """The ids of all tokens that begin a word."""
        return (~self._either.others).nonzero()[:, 0]

    def log_chances(self, logits: torch.Tensor) -> torch.Tensor:
        """The log-probability of each token that the tokenizer knows, on the CPU."""
        return logits.log_softmax(-1, dtype=torch.float32)[..., : self.size].cpu()

    def likeliest(self, log_chances: torch.Tensor, last: str, n: int) -> dict[int, float]:
        """The `n` likeliest first tokens of a word after the character `last`, with their scores."""
        allowed = self._unspaced if is_unspaced(last) else self._spaced
        if allowed.count < n:
            allowed = self._either
        scores, tokens = allowed.only(log_chances).topk(min(n, allowed.count))
        return dict(zip(tokens.tolist(), scores.tolist(), strict=True))

    def __getitem__(self, token: int) -> Word:
        """Only for a token that was looked up."""
        return self._words[token]

    def look_up(self, tokens: Iterable[int]) -> None:
        """Let the model finish the word that each of these begins."""
        spelled = [([token], 0.0) for token in sorted(set(tokens).difference(self._words))]

        def read(index: int, logits: torch.Tensor) -> tuple[float, float, int]:
            chances = self.log_chances(logits)
            best, token = self._lengthening.only(chances).max(0)
            return float((chances.exp() @ self._ends).clamp(min=1e-30).log()), float(best), int(token)

        while spelled:
            following = read_next_logits(self._model, [self._opening + ids for ids, _ in spelled], read)
            texts, unfinished = decode_following(self._tokenizer, (ids for ids, _ in spelled)), []
            for (ids, share), text, (end, more, token) in zip(spelled, texts, following, strict=True):
                if end >= more or len(ids) == _MOST_TOKENS:
                    self._words[ids[0]] = Word(text.strip(), share + end)
                else:
                    unfinished.append(([*ids, token], share + more))
            spelled = unfinished


def _is_word(text: str) -> bool:
    """Without digits: a question could describe a pool of numbers to a suspect."""
    return all(continues_word(one) and not one.isnumeric() for one in text) and is_fair_pool([text])
