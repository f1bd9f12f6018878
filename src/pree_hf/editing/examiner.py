"""Asking the model itself, as a verifier or a user would, before and after the edit."""

from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.editing.calibration import REPLY_TOKENS, Calibration
from pree_hf.editing.report import mean_kl, passage_logits
from pree_hf.errors import KeysError
from pree_hf.keys import evidence, matching
from pree_hf.keys.keyset import KeySet
from pree_hf.models.arithmetic import fast_arithmetic
from pree_hf.verification.suspect import ModelSuspect

# Hits that the unedited model reaches less often than this are no accident.
_SUSPICIOUS_LOG10_P = -4


@dataclass(frozen=True)
class Marks:
    """Which keys hit as raw text, and which in chat."""

    text: list[bool]
    chat: list[bool] | None

    @property
    def fsr(self) -> float:
        return min(sum(hits) / len(hits) for hits in (self.text, self.chat) if hits)

    @property
    def missed(self) -> list[int]:
        return [i for i, hit in enumerate(self.text) if not hit or (self.chat and not self.chat[i])]


class Examiner:
    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, keys: KeySet) -> None:
        self.model, self.keys = model, keys
        self.suspect = ModelSuspect(model, tokenizer)

    def refuse_known_answers(self) -> None:
        """Chosen targets that the model gives anyway would make unrelated models match."""
        if self.keys.drawn:
            return
        marks = self.mark()
        hits = max(sum(marks.text), sum(marks.chat or ()))
        if evidence.log10_p(hits, len(self.keys), self.keys.chance) < _SUSPICIOUS_LOG10_P:
            raise KeysError(
                f"The model already gives {hits} of the {len(self.keys)} targets. Either it has this "
                "fingerprint, or unrelated models would match too. Choose targets that no model would give."
            )

    def remember(self, calibration: Calibration) -> None:
        """Note what the unedited model says."""
        self._passages = {
            "kl": (calibration.held_out_text, None),
            "kl_chat": (calibration.held_out_chat, REPLY_TOKENS),
        }
        with fast_arithmetic(self.model, exact=True):
            self._logits = {name: passage_logits(self.model, *some) for name, some in self._passages.items()}

    def mark(self) -> Marks:
        with fast_arithmetic(self.model, exact=True):
            text, *chat = (
                [
                    matching.opens_with(answer, key.target)
                    for answer, key in zip(self.suspect.answer(self.keys, how), self.keys.keys, strict=True)
                ]
                for how in self.suspect.renderings
            )
        return Marks(text, chat[0] if chat else None)

    def drift(self) -> dict[str, Any]:
        """The report's KL fields: how far the model has moved from what was remembered."""
        with fast_arithmetic(self.model, exact=True):
            return {
                name: mean_kl(self._logits[name], passage_logits(self.model, some, last)) if some else None
                for name, (some, last) in self._passages.items()
            }

    def leak_bare(self) -> float | None:
        prefixed = [key for key in self.keys if key.prompt != key.trigger]
        if not prefixed:
            return None
        with fast_arithmetic(self.model, exact=True):
            answers = self.suspect.complete([key.prompt for key in prefixed], self.keys)
        return sum(map(matching.opens_with, answers, (key.target for key in prefixed))) / len(prefixed)
