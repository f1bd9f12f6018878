"""What the editor needs of a method of editing."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.editing.backup import Backup
from pree_hf.editing.calibration_texts import plan_texts
from pree_hf.editing.config import EditConfig
from pree_hf.editing.constraints import ConstraintBuilder
from pree_hf.editing.evaluation import KL, Budget, Evaluator, Hits
from pree_hf.errors import FingerprintError
from pree_hf.keys.keyset import Key, KeySet
from pree_hf.models.chat import is_chat_model
from pree_hf.models.forward import Tokens
from pree_hf.models.layers import Decoder
from pree_hf.models.tokens import context_length

# Called once all is measured on the unedited model, with held-out texts. All changes go through its result.
Begin = Callable[[Sequence[Tokens]], Backup]


@dataclass(frozen=True)
class Outcome:
    hits: Hits  # as raw text alone, if the keys were edited in as that alone
    kl: KL
    calibration_cached: bool
    budget: Budget | None = None


@dataclass(repr=False)
class EditMethod(ABC):
    """A method, set up for one model. Making it runs nothing, so a model without weights will do."""

    remedy: ClassVar[str]  # what to try if the fingerprint does not take

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    presets: Sequence[EditConfig]
    projection: str | None
    calibration: Sequence[str] | None
    progress: bool

    def __post_init__(self) -> None:
        self.config = self.presets[0]
        self.decoder = self.find_decoder(self.model, self.config, self.projection)
        self.texts = plan_texts(self.model, self.tokenizer, self.calibration, self.config.calibration)

    def constraints(self, keys: Sequence[Key], raw_only: bool = False) -> ConstraintBuilder:
        """Raises if the model cannot take these keys."""
        in_chat = is_chat_model(self.tokenizer) and not raw_only
        builder = ConstraintBuilder(self.tokenizer, keys, context_length(self.model), self.config, in_chat)
        builder.refuse_unfit(self.model.get_input_embeddings().weight.shape[0])
        return builder

    @staticmethod
    @abstractmethod
    def find_decoder(model: PreTrainedModel, config: EditConfig, projection: str | None = None) -> Decoder:
        """The matrices to edit."""

    @abstractmethod
    def memory(self, builder: ConstraintBuilder | None) -> dict[torch.device, int]:
        """Bytes on each device beside the weights, for these keys or else for the fewest."""

    @abstractmethod
    def edit(self, builder: ConstraintBuilder, evaluator: Evaluator, begin: Begin) -> Outcome:
        """Change the weights, after a call of `begin`."""

    def refuse_weak(self, hits: Hits, key_sets: Sequence[KeySet]) -> None:
        if hits.fsr < (least := self.config.repair.least_fsr):
            raise FingerprintError(
                f"The fingerprint did not take: the FSR reached {hits.fsr:.2f}, short of {least}. "
                f"The model is as it was. {self.remedy}"
            )
