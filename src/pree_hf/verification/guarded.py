"""A suspect that is not trusted: a question that never reached it is an error, not a miss."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.errors import ModelError
from pree_hf.keys.keyset import KeySet
from pree_hf.keys.matching import letters
from pree_hf.models.batching import input_device, is_out_of_memory
from pree_hf.models.decoding import context_length, encode
from pree_hf.verification.isolation import run_isolated
from pree_hf.verification.suspect import Finished, ModelSuspect, Rendering

# Each for a thousand texts.
_TOKENIZER_SECONDS = 30.0
_TEMPLATE_SECONDS = 15.0
_MAX_TEMPLATE_TOKENS = 8192

_ORDINARY_TEXT = (
    "The train was late that morning, so we walked into town and had a cup of coffee. By the time we got "
    "back to the station it had started to rain, and most of the other people had already gone home."
)


class GuardedSuspect(ModelSuspect):
    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(model, tokenizer)
        self._rows = model.get_input_embeddings().weight.shape[0]
        if tokenizer.vocab_size > self._rows:
            raise _misfit(f"it has {tokenizer.vocab_size:,} tokens, and the model {self._rows:,}")

    @cached_property
    def _appends_end(self) -> bool:
        return self._encode_texts([_ORDINARY_TEXT])[0][-1] in self.tokenizer.all_special_ids

    @property
    def renderings(self) -> tuple[Rendering, ...]:
        return (*super().renderings, "plain") if self._appends_end else super().renderings

    def answer(self, keys: KeySet, rendering: Rendering) -> list[str]:
        try:
            if rendering != "plain":
                return super().answer(keys, rendering)
            return self._decode(
                [ids[:-1] for ids in self._encode_texts([k.trigger for k in keys.keys])], keys
            )
        except ModelError:
            raise
        except FloatingPointError:
            fault = "Its output is not a number (NaN), so its weights or their dtype are broken."
        except Exception as error:
            cause = "memory ran out" if is_out_of_memory(error) else type(error).__name__
            fault = f"It failed while answering ({cause})."
        # Raised out here, since the first error may quote a trigger and must not be chained.
        raise ModelError(fault)

    @torch.no_grad()
    def is_fluent(self) -> bool:
        """Whether it predicts English far better than guessing. With a wrong tokenizer no model does."""
        ids = torch.tensor(self._encode_texts([_ORDINARY_TEXT]), device=input_device(self.model))
        ids = ids[:, : context_length(self.model)]
        logits = self.model(input_ids=ids).logits[0, :-1].float()
        loss = torch.nn.functional.cross_entropy(logits, ids[0, 1:].to(logits.device))
        return bool(loss < 0.7 * math.log(self._rows))

    def _encode_texts(self, texts: Sequence[str]) -> list[list[int]]:
        def work() -> list[list[int]] | None:
            sequences = encode(self.tokenizer, texts)
            return sequences if self._carry(sequences, texts) else None

        seconds = _TOKENIZER_SECONDS * math.ceil(len(texts) / 1000)
        return self._isolated(work, seconds, _misfit("it fails on plain text, or garbles it"))

    def _encode_chats(self, messages: Sequence[str], system: str | None) -> list[list[int]]:
        def work() -> list[list[int]] | None:
            sequences = ModelSuspect._encode_chats(self, messages, system)
            longest = _MAX_TEMPLATE_TOKENS + max(len(message.encode()) for message in messages)
            return (
                sequences
                if max(map(len, sequences)) <= longest and self._carry(sequences, messages)
                else None
            )

        fault = "Its chat template fails, drops the message or does not end. Give another with --tokenizer."
        return self._isolated(work, _TEMPLATE_SECONDS * math.ceil(len(messages) / 1000), ModelError(fault))

    def _carry(self, sequences: list[list[int]], texts: Sequence[str]) -> bool:
        """Whether the tokens still spell the texts. A few may hold letters that the tokenizer lacks."""
        pairs = zip(sequences, texts, strict=True)
        kept = sum(letters(text) in letters(self.tokenizer.decode(ids)) for ids, text in pairs)
        return all(sequences) and 2 * kept >= len(texts)

    def _isolated(
        self, work: Callable[[], list[list[int]] | None], seconds: float, fault: ModelError
    ) -> list[list[int]]:
        sequences = run_isolated(work, seconds)
        if sequences is None:
            raise fault
        if max(map(max, sequences)) >= self._rows:
            raise _misfit("it gives tokens that the model does not have")
        return sequences

    def _continue(self, sequences: list[list[int]], steps: int, finished: Finished) -> list[list[int]]:
        limit = context_length(self.model)
        too_short = ModelError(f"It declares a context of {limit} tokens, too short for the keys.")
        if max(map(len, sequences)) > limit:
            raise too_short
        answers = super()._continue(sequences, steps, finished)
        cut = sum(len(tokens) < steps and not finished(i, tokens) for i, tokens in enumerate(answers))
        if 2 * cut > len(answers):
            raise too_short
        if 2 * sum(tokens[0] >= self._known_tokens for tokens in answers) > len(answers):
            raise _misfit("it lacks the tokens that the model answers with")
        return answers

    @cached_property
    def _known_tokens(self) -> int:
        return len(self.tokenizer)


def _misfit(reason: str) -> ModelError:
    return ModelError(f"Its tokenizer does not fit: {reason}. Give the original with --tokenizer.")
