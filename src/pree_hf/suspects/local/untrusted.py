"""A suspect that is not trusted: a question that never reached it is an error, not a miss."""

import math
from collections.abc import Sequence
from contextlib import suppress
from operator import eq

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.errors import ModelError
from pree_hf.keys.keyset import KeySet
from pree_hf.models.forward import context_length, input_device, is_out_of_memory
from pree_hf.suspects.base import Rendering
from pree_hf.suspects.local.model import Finished, LocalSuspect, Reader
from pree_hf.suspects.local.owner_tokens import OwnerTokens
from pree_hf.suspects.local.untrusted_tokenizer import ORDINARY_TEXT, UntrustedTokenizer, misfit

# The bare vocabulary spells a rare word otherwise than an honest tokenizer does, which is no reason to ask.
_SAME_SHARE = 0.9


class UntrustedSuspect(LocalSuspect):
    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | ModelError) -> None:
        """Given the reason why it has no tokenizer, it can still be asked by the owner's token ids."""
        super().__init__(model, tokenizer)
        self._own = UntrustedTokenizer(tokenizer, self.rows)

    @property
    def renderings(self) -> tuple[Rendering, ...]:
        """Those of a server that runs these files."""
        return (*super().renderings, "plain") if self._own.appends_end() else super().renderings

    @property
    def public_renderings(self) -> tuple[Rendering, ...]:
        """Those that take nothing from the owner but the texts. A claim pays for four."""
        return (*super().renderings, "plain", "ranked")

    def renderings_for(self, keys: KeySet) -> tuple[Rendering, ...]:
        """Those that put other tokens to the model, or read its answers otherwise. No target has a say."""
        usual = super().renderings
        asked: dict[Rendering, list[list[int]]] = {rendering: [] for rendering in usual}
        further: tuple[Rendering, ...] = ("plain", "ranked", "owner_text", "owner_chat")
        for rendering in (*usual, *further):
            # A usual one that fails here fails again when it is asked, and is reported then.
            with suppress(ModelError):
                sequences = self.questions(keys, rendering)
                if rendering in usual or not self._repeats(keys, rendering, sequences, list(asked.values())):
                    asked[rendering] = sequences
        return tuple(asked)

    def require_reached(self, keys: KeySet) -> None:
        """Raise if misses on these keys say nothing about the weights."""
        self._own.require_faithful([key.trigger for key in keys])

    def answer(self, keys: KeySet, rendering: Rendering) -> list[str]:
        try:
            return super().answer(keys, rendering)
        except ModelError:
            raise
        except FloatingPointError:
            fault = "Its output is not a number (NaN), so its weights or their dtype are broken."
        except Exception as error:
            cause = "memory ran out" if is_out_of_memory(error) else type(error).__name__
            fault = f"It failed while answering ({cause})."
        # Raised out here, since the first error may quote a trigger and must not be chained.
        raise ModelError(fault)

    def questions(self, keys: KeySet, rendering: Rendering) -> list[list[int]]:
        if rendering in ("plain", "ranked"):
            return self._own.encode_bare([key.trigger for key in keys], ranked=rendering == "ranked")
        if rendering.startswith("owner"):
            chat = rendering == "owner_chat"
            texts = [key.chat_message if chat else key.trigger for key in keys]
            return OwnerTokens(keys, self.rows).questions(texts, chat)
        return super().questions(keys, rendering)

    @torch.no_grad()
    def is_fluent(self) -> bool:
        """Whether it predicts English far better than guessing. With a wrong tokenizer no model does."""
        ids = torch.tensor(self._encode_texts([ORDINARY_TEXT]), device=input_device(self.model))
        ids = ids[:, : context_length(self.model)]
        logits = self.model(input_ids=ids).logits[0, :-1].float()
        loss = torch.nn.functional.cross_entropy(logits, ids[0, 1:].to(logits.device))
        return bool(loss < 0.7 * math.log(self.rows))

    def _repeats(
        self, keys: KeySet, rendering: Rendering, sequences: list[list[int]], earlier: list[list[list[int]]]
    ) -> bool:
        if not rendering.startswith("owner"):
            return any(sum(map(eq, sequences, other)) >= _SAME_SHARE * len(sequences) for other in earlier)
        words = OwnerTokens(keys, self.rows).words
        return sequences in earlier and all(
            self._own.reader.decode(ids).strip() == word.strip() for ids, word in words.items()
        )

    def _reader(self, keys: KeySet, rendering: Rendering) -> Reader:
        return OwnerTokens(keys, self.rows) if rendering.startswith("owner") else self._own.reader

    def _encode_texts(self, texts: Sequence[str]) -> list[list[int]]:
        return self._own.encode(texts)

    def _encode_chats(self, messages: Sequence[str], system: str | None) -> list[list[int]]:
        return self._own.encode_chats(messages, system)

    def _continue(
        self, sequences: list[list[int]], steps: int, finished: Finished, reader: Reader
    ) -> list[list[int]]:
        limit = context_length(self.model)
        too_short = ModelError(f"It declares a context of {limit} tokens, too short for the keys.")
        if max(map(len, sequences)) > limit:
            raise too_short
        answers = super()._continue(sequences, steps, finished, reader)
        cut = sum(len(tokens) < steps and not finished(i, tokens) for i, tokens in enumerate(answers))
        if 2 * cut > len(answers):
            raise too_short
        known = self.rows if isinstance(reader, OwnerTokens) else len(self.tokenizer)
        if 2 * sum(tokens[0] >= known for tokens in answers) > len(answers):
            raise misfit("it lacks the tokens that the model answers with")
        return answers
