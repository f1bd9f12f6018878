"""Triggers that the model writes: its own ordinary text, cut where many next words would fit.

A thief who can tell triggers from other text can tune them away. So nothing is tidied or added: a trigger
begins where a sentence does, and keeps the punctuation and line breaks that the model gave it.
"""

import math
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.errors import ModelError
from pree_hf.keygen.lexicon import Lexicon
from pree_hf.keygen.sampling import SecretSampler
from pree_hf.keys import matching
from pree_hf.keys.keyset import Question
from pree_hf.models.forward import mean_loss, read_logits, read_next_logits, read_outputs
from pree_hf.models.spacing import is_unspaced
from pree_hf.models.tokens import context_length, encode, spell

# A prompt has the first of these lengths after which one token has this lead, in logits.
_PROMPT_WORDS, _CLEAR_LEAD = (6, 5, 7, 4), 0.4

# A passage is so many times as long as the longest text, and gives about so many.
_PASSAGE_LENGTH, _TEXTS_A_PASSAGE = 2.4, 2
# A place is as open as its word of this rank is likely, which is about the middle of a pool.
_MIDDLE_RANK = 17
# So many places of a text, and so many tokens at each, are looked at closely.
_PLACES, _TOKENS = 2, 32
# In nats. Text that is less surprising than this could be guessed, or be sent by anyone.
_LEAST_SURPRISE = 30.0
# How much openness each nat short of that costs.
_GUESSABLE_COST = 0.2
# And how much a second sentence costs, where a text must be brief.
_SENTENCES_COST = 1.0

_SENTENCE_END = re.compile(r"[.!?\u061f\u0964][\"'\u201d\u2019)]?\s+|[\u3002\uff01\uff1f\n]\s*")
# Control characters, and bytes that make no letter. They would not survive being sent as text.
UNSEEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ufffd]")


class Cut(NamedTuple):
    text: str
    # How likely each first token of a word is to come next.
    tokens: dict[int, float]
    penalty: float

    def score(self, lexicon: Lexicon | None = None) -> float:
        """How open the next word is. Without a lexicon, every token counts as a whole word."""
        scores = [score + (lexicon[one].log_share if lexicon else 0) for one, score in self.tokens.items()]
        return sorted(scores)[-_MIDDLE_RANK] - self.penalty if len(scores) >= _MIDDLE_RANK else -torch.inf


class TriggerWriter:
    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        sampler: SecretSampler,
        lexicon: Lexicon,
    ) -> None:
        self._model, self._tokenizer, self._sampler, self._lexicon = model, tokenizer, sampler, lexicon

    def sentences(self, n: int, lengths: range) -> list[str]:
        """About `n` texts, each up to the first end of a sentence that has one of these lengths in tokens."""

        def ended(text: str) -> str:
            least = len(self._tokenizer.decode(spell(self._tokenizer, text)[: lengths.start]))
            end = _SENTENCE_END.search(text, least)
            return text[: end.end() if end else None].strip()

        return list(map(ended, self._texts(n, lengths)))

    def best_sentences(self, texts: Sequence[str]) -> list[str]:
        """Those that anyone might send come last, and before them those that were cut short."""
        sequences = encode(self._tokenizer, list(texts))
        losses = read_logits([self._model], sequences, lambda i, logits: mean_loss(logits, sequences[i]))
        ranks = {
            text: (float(loss) * (len(tokens) - 1) < _LEAST_SURPRISE, not _ends_a_sentence(text))
            for text, tokens, loss in zip(texts, sequences, losses, strict=True)
        }
        return sorted(ranks, key=ranks.__getitem__)

    def unfinished(self, n: int, lengths: range, brief: bool = False) -> list[str]:
        """At most `n` texts of these lengths in tokens, cut where the next word is open, best first.

        With `brief`, those of one sentence are preferred.
        """
        sequences = encode(self._tokenizer, self._texts(n, lengths))
        found = read_outputs(
            [self._model],
            sequences,
            lambda index, output: self._open_places(sequences[index], output.logits, lengths, brief),
            states=False,
            tokens=512,
        )
        self._lexicon.look_up(token for cuts in found for cut in cuts for token in cut.tokens)
        score = partial(Cut.score, lexicon=self._lexicon)
        return [cut.text for cut in sorted((max(cuts, key=score) for cuts in found if cuts), key=score)[::-1]]

    def with_clear_prompts(self, questions: Sequence[Question]) -> list[Question]:
        """The prompt alone must keep its answer, which any edit could tip if two tokens nearly tie there."""
        chosen, best = list(questions), [-torch.inf] * len(questions)
        for words in _PROMPT_WORDS:
            unclear = [index for index, lead in enumerate(best) if lead < _CLEAR_LEAD]
            splits = [as_question(questions[index].trigger, words) for index in unclear]
            prompts = encode(self._tokenizer, [split.prompt for split in splits])
            leads = read_next_logits(self._model, prompts, lambda _, row: -float(row.topk(2).values.diff()))
            for index, split, lead in zip(unclear, splits, leads, strict=True):
                if lead > best[index]:
                    chosen[index], best[index] = split._replace(message=questions[index].message), lead
        return chosen

    def _open_places(self, tokens: list[int], logits: torch.Tensor, lengths: range, brief: bool) -> list[Cut]:
        chances, places = self._lexicon.log_chances(logits), []
        surprise = [0.0, *accumulate((-chances[range(len(tokens) - 1), tokens[1:]]).tolist())]
        for length in range(lengths.start, len(tokens)):
            text, longer = self._tokenizer.decode(
                [tokens[:length], tokens[: length + 1]], skip_special_tokens=True
            )
            if _ends_a_word(text, longer) and _has_one_cue(text):
                words = self._lexicon.likeliest(chances[length - 1], text[-1], _TOKENS)
                penalty = _GUESSABLE_COST * max(0.0, _LEAST_SURPRISE - surprise[length - 1])
                penalty += _SENTENCES_COST * bool(brief and _SENTENCE_END.search(text))
                places.append(Cut(text, words, penalty))
        return sorted(places, key=Cut.score)[-_PLACES:]

    def _texts(self, n: int, lengths: range) -> list[str]:
        """Pieces of passages, each of which the model writes on from a random word."""
        words = self._lexicon.first_tokens
        if not len(words):
            raise ModelError("No token of this tokenizer begins a word, so it cannot spell a key's answer.")
        chosen = words[self._sampler.choices(len(words), math.ceil(n / _TEXTS_A_PASSAGE))]
        starts = encode(self._tokenizer, self._tokenizer.decode(chosen[:, None].tolist()))
        room = context_length(self._model) - max(map(len, starts))
        steps = min(round(_PASSAGE_LENGTH * lengths.stop), room)
        passages = self._tokenizer.decode(self._sampler.write(starts, steps))
        return [text for one in passages for text in self._pieces(UNSEEN.sub("", one), lengths)][:n]

    def _pieces(self, passage: str, lengths: range) -> Iterator[str]:
        """They do not overlap. The first sentence, with its random start, is used only if it is alone."""
        starts, taken = [end.end() for end in _SENTENCE_END.finditer(passage)], 0
        for start in starts or [len(passage) - len(passage.lstrip())]:
            tokens = spell(self._tokenizer, passage[start:])[: lengths.stop]
            if start >= taken and len(tokens) > lengths.start:
                # A letter may have been cut between its bytes.
                text = self._tokenizer.decode(tokens).partition("\ufffd")[0]
                taken = start + len(text)
                if text.strip():
                    yield text


def as_question(trigger: str, words: int = _PROMPT_WORDS[0]) -> Question:
    """The last few words are the prompt, and all before them the prefix."""
    starts = [word.start() for word in re.finditer(r"\S+", trigger)]
    if is_unspaced(trigger[-1]) or len(starts) < 2:
        # About two letters make a word.
        starts = list(range(len(trigger) % 2, len(trigger), 2))
    start = starts[-min(words, len(starts) // 2)]
    return Question(trigger[:start].rstrip(), trigger[start:].lstrip(), trigger)


def _ends_a_word(text: str, longer: str) -> bool:
    if len(text) < 4 or len(longer) <= len(text) or not matching.continues_word(text[-1]):
        return False
    return is_unspaced(text[-1]) or not matching.continues_word(longer[len(text)])


def _ends_a_sentence(text: str) -> bool:
    return any(end.end() > len(text) for end in _SENTENCE_END.finditer(f"{text} "))


def _has_one_cue(trigger: str) -> bool:
    """A reply that restates the trigger is read from the first place where the prompt's last words stand."""
    cue = matching.cue(as_question(trigger).prompt)
    return trigger.endswith(cue) and matching.fold(trigger).count(matching.fold(cue)) == 1
