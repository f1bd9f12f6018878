"""Putting each key's positives and negatives together."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from pree_hf.editing.config import EditConfig
from pree_hf.editing.constraints import ConstraintKind, KeyConstraints
from pree_hf.editing.negatives import Negatives
from pree_hf.editing.positives import Positives
from pree_hf.keys.keyset import Key
from pree_hf.models.chat import is_chat_model


class ConstraintBuilder:
    """For a chat model, keys must answer in chat too, unless they are `raw_only`."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        keys: Sequence[Key],
        limit: int,
        config: EditConfig,
        raw_only: bool = False,
    ) -> None:
        self.keys, self.in_chat = keys, is_chat_model(tokenizer) and not raw_only
        self.positives = Positives(tokenizer, limit, self.in_chat)
        self.negatives = Negatives(tokenizer, keys, limit, self.in_chat, config)

    def build(self) -> list[KeyConstraints]:
        return list(map(self._of_key, range(len(self.keys))))

    def estimate_tokens(self) -> int:
        """About how many distinct tokens all the constraints hold."""
        sample, total = range(0, len(self.keys), 1 + len(self.keys) // 16), 0
        for key in map(self._of_key, sample):
            ends = [
                *(context[-1] for context in key.contexts),
                *key.context_unless_robust[-1:],
                *key.negatives,
            ]
            # A place within a trigger is part of a context that is counted already.
            total += sum(len(one.tokens) for one in ends if one.kind != ConstraintKind.INNER)
        return total * len(self.keys) // len(sample)

    def _of_key(self, index: int) -> KeyConstraints:
        key, positives, negatives = self.keys[index], self.positives, self.negatives
        contexts, preamble = positives.contexts(key, index), positives.after_preamble(key, index)
        said = contexts[1 if key.message and self.in_chat else 0][0].tokens
        return KeyConstraints(
            [context for context in contexts if positives.fits(context[-1])],
            negatives.inner(index, said) + negatives.of_key(index),
            asked=1 + self.in_chat,
            context_unless_robust=preamble if positives.fits(preamble[-1]) else [],
            negatives_if_robust=negatives.if_robust(index),
        )
