"""How far an edit has moved the model's predictions on other texts, and how far it may."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.editing.calibration_texts import HeldOut
from pree_hf.editing.config import BudgetConfig, EditConfig
from pree_hf.editing.evaluation import Hits
from pree_hf.editing.lookalikes import Lookalikes
from pree_hf.errors import FingerprintError, PreeWarning
from pree_hf.keys.keyset import Key
from pree_hf.models.chat import is_chat_model
from pree_hf.models.forward import divergence, read_logits, read_next_logits
from pree_hf.models.layers import Decoder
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


@dataclass(frozen=True)
class Attempt:
    hits: Hits
    kl: KL


class Budget:
    def __init__(self, config: BudgetConfig, keys: Sequence[Key]) -> None:
        self.kl = config.kl * max(1, len(keys) / config.keys)
        self.local_kl = config.local_factor * self.kl
        self._bare = any(key.prompt == key.trigger for key in keys)

    def is_held(self, kl: KL) -> bool:
        return kl.overall <= self.kl and kl.local <= self.local_kl

    def spent(self, kl: KL) -> float:
        """The share that is used of what the edit tries to keep to, at the place where that is highest."""
        # Without a prefix, real prompts took about ten times the harm that composed look-alikes showed.
        return max(kl.overall / self.kl, kl.local / self.local_kl, self._bare * kl.similar / self.kl)

    def hold(
        self,
        decoder: Decoder,
        originals: Sequence[torch.Tensor],
        presets: Sequence[EditConfig],
        edit: Callable[[EditConfig], Attempt],
    ) -> Attempt:
        """Leaves in the weights the first edit within the budget, or else the least harmful one that took."""
        preset, *fallbacks = presets
        best, least_fsr = edit(preset), preset.repair.least_fsr
        while fallbacks and (self.spent(best.kl) > 1 or best.hits.fsr < least_fsr):
            # Fallbacks that could not be enough are passed over.
            spent, harm = self.spent(best.kl), preset.budget.relative_harm
            while len(fallbacks) > 1 and spent * fallbacks[0].budget.relative_harm / harm > 1:
                fallbacks.pop(0)
            preset, kept = fallbacks.pop(0), decoder.read()
            decoder.write(originals)
            gentler = edit(preset)
            took = gentler.hits.fsr >= max(least_fsr, best.hits.fsr - preset.budget.fsr_loss)
            if best.hits.fsr < least_fsr or (took and self.spent(gentler.kl) < spent):
                best = gentler
            else:
                decoder.write(kept)
        return best

    def enforce(self, kl: KL) -> None:
        if kl.local > self.local_kl:
            place = (
                "on ordinary prompts that are like the triggers"
                if kl.similar > self.local_kl
                else "at the start of ordinary replies"
            )
            raise FingerprintError(
                f"These keys would damage the model. Even the gentlest edit has a KL divergence of "
                f"{kl.local:.2f} {place}, over the budget of {self.local_kl:.2f}. The model is as it "
                "was. Use fewer keys or less ordinary triggers, or give them to KeySet.generate as prompts "
                "(--prompts). The strength 'strong' allows more harm."
            )
        if kl.overall > self.kl:
            warnings.warn(
                f"Even the gentlest edit that takes has a KL divergence of {kl.overall:.3f}, over the "
                f"budget of {self.kl:.3f}. Fewer keys or shorter targets harm less.",
                PreeWarning,
                stacklevel=5,
            )
