"""How far an edit has moved the model's predictions on texts that it was not made with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.editing.calibration_texts import HeldOut
from pree_hf.editing.config import EditConfig
from pree_hf.editing.lookalikes import Lookalikes
from pree_hf.keys.keyset import Key
from pree_hf.models.chat import is_chat_model
from pree_hf.models.forward import divergence, read_logits, read_next_logits
from pree_hf.models.precision import fast_arithmetic
from pree_hf.models.tokens import context_length


@dataclass(frozen=True)
class KL:
    """The mean KL divergence a token from the unedited model."""

    # On held-out text and chat replies.
    text: float
    chat: float | None
    # Over both, less what is owed to the arithmetic.
    overall: float
    # Where the keys act: after prompts that end as triggers do, and at the first token of a reply.
    similar: float = 0.0
    reply: float | None = None

    @property
    def local(self) -> float:
        return max(self.similar, self.reply or 0)


class KLMeter:
    """Made before the edit, when it notes the model's logits."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        keys: Sequence[Key],
        held_out: HeldOut,
        config: EditConfig,
    ) -> None:
        self._model, self._config = model, config.budget
        similar = Lookalikes(tokenizer, keys, context_length(model), config.lookalikes, held_out=True)
        requests = similar.chats(keys, config.budget.similar_chats) if is_chat_model(tokenizer) else []
        prompts = similar.prompts(keys, config.budget.similar_prompts)
        # Each with the number of last tokens that count, or 0 for all.
        self._groups = [
            (held_out.text, 0),
            (held_out.chat, config.calibration.reply_tokens),
            (prompts, 1),
            (requests, 1),
        ]
        with fast_arithmetic(model, exact=True):
            self._before = [
                self._read(*group, lambda _, logits: logits.to("cpu", model.dtype, copy=True))
                for group in self._groups
            ]

    def measure(self) -> KL:
        with fast_arithmetic(self._model, exact=True):
            noise = self._config.bfloat16_kl if self._model.dtype == torch.bfloat16 else 0.0
            groups = list(map(self._divergences, self._groups, self._before))
        text, chat, similar, reply = (float(torch.cat(some).mean()) if some else None for some in groups)
        assert text is not None
        both = float(torch.cat(groups[0] + groups[1]).mean())
        return KL(text, chat, max(0.0, both - noise), similar or 0.0, reply)

    def _divergences(
        self, group: tuple[list[list[int]], int], before: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        return self._read(*group, lambda index, after: divergence(before[index].to(after.device), after))

    def _read(
        self, sequences: list[list[int]], last: int, read: Callable[[int, torch.Tensor], torch.Tensor]
    ) -> list[torch.Tensor]:
        if last == 1:
            return read_next_logits(self._model, sequences, lambda index, row: read(index, row[None]))
        return read_logits([self._model], sequences, lambda index, rows: read(index, rows[-last:]))
