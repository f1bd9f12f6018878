"""The paper's method, as the editor runs it."""

import warnings
from collections.abc import Sequence
from functools import partial
from statistics import fmean

import torch
from transformers import PreTrainedModel

from pree_hf.editing.config import EditConfig
from pree_hf.editing.constraint_builder import ConstraintBuilder
from pree_hf.editing.evaluation import Evaluator, Hits
from pree_hf.editing.harm import KLMeter
from pree_hf.editing.memory import estimate_paper_memory
from pree_hf.editing.method import EditMethod, Outcome
from pree_hf.editing.paper.edit import edit_as_published, paper_layers
from pree_hf.editing.paper.null_space import preserved_knowledge
from pree_hf.errors import PreeWarning
from pree_hf.keys.evidence import MATCH_LOG10_P, log10_p
from pree_hf.keys.keyset import KeySet
from pree_hf.models.layers import Decoder, find_decoder


class PaperMethod(EditMethod):
    remedy = "Use the default method."

    @staticmethod
    def find_decoder(model: PreTrainedModel, config: EditConfig, projection: str | None = None) -> Decoder:
        return find_decoder(model, projection, partial(paper_layers, config=config.paper))

    def memory(self, builder: ConstraintBuilder | None) -> dict[torch.device, int]:
        return estimate_paper_memory(self.decoder)

    def edit(
        self, builder: ConstraintBuilder, evaluator: Evaluator, originals: Sequence[torch.Tensor]
    ) -> Outcome:
        occupied, held_out, cached = preserved_knowledge(self.decoder, self.texts, self.config, self.progress)
        meter = KLMeter(self.model, self.tokenizer, builder.keys, held_out, self.config)
        edit_as_published(
            self.decoder, self.tokenizer, builder.keys, occupied, self.config.paper, self.progress
        )
        return Outcome(evaluator.hits(), meter.measure(), cached)

    def refuse_weak(self, hits: Hits, key_sets: Sequence[KeySet]) -> None:
        """This method has no repairs, so its result is kept as long as it is a match."""
        least = self.config.repair.least_fsr
        if hits.fsr < least and all(
            fmean(some) >= least or log10_p(sum(some), len(keys), keys.chance) <= MATCH_LOG10_P
            for keys, some in zip(key_sets, hits.by_set(hits.text), strict=True)
        ):
            in_chat = "" if hits.chat is None else f" as raw text and {fmean(hits.chat):.2f} in chat"
            warnings.warn(
                f"The paper's method reached an FSR of only {fmean(hits.text):.2f}{in_chat}. "
                "The default method is stronger.",
                PreeWarning,
                stacklevel=4,
            )
        else:
            super().refuse_weak(hits, key_sets)
