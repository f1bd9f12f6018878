"""The default method: calibrate, then solve under constraints until the harm budget holds."""

import warnings
from collections.abc import Sequence
from functools import partial

import torch
from transformers import PreTrainedModel

from pree_hf.editing.budget import Attempt, Budget
from pree_hf.editing.calibration import cached_calibration
from pree_hf.editing.calibration_texts import composed_texts
from pree_hf.editing.config import EditConfig, LayerConfig
from pree_hf.editing.constraint_builder import ConstraintBuilder
from pree_hf.editing.evaluation import Evaluator, Hits
from pree_hf.editing.harm import KLMeter
from pree_hf.editing.memory import estimate_memory
from pree_hf.editing.method import EditMethod, Outcome
from pree_hf.editing.preserved import lookalike_rows
from pree_hf.editing.repair import RepairLoop
from pree_hf.editing.solver import Solver
from pree_hf.errors import PreeWarning
from pree_hf.models.layers import Decoder, find_decoder


class DefaultMethod(EditMethod):
    remedy = "Use fewer keys, shorter targets, or triggers that differ more."

    @staticmethod
    def find_decoder(model: PreTrainedModel, config: EditConfig, projection: str | None = None) -> Decoder:
        """A projection that is named is edited alone."""
        wide = getattr(model.config.get_text_config(), "hidden_size", 0) > config.calibration.widest_whole
        layers = partial(upper_layers, config=config.layers, wide=wide)
        return find_decoder(model, projection, layers, attention=projection is None)

    def memory(self, builder: ConstraintBuilder | None) -> dict[torch.device, int]:
        if builder is None:
            return estimate_memory(self.decoder, self.config)
        sizes = len(builder.keys), builder.estimate_tokens(), len(builder.negatives.preserved)
        return estimate_memory(self.decoder, self.config, *sizes)

    def edit(
        self, builder: ConstraintBuilder, evaluator: Evaluator, originals: Sequence[torch.Tensor]
    ) -> Outcome:
        decoder, tokenizer, config, keys = self.decoder, self.tokenizer, self.config, builder.keys
        texts = self.texts + composed_texts(self.model, tokenizer, config.calibration)
        calibration = cached_calibration(decoder, tokenizer, texts, config.calibration, self.progress)
        meter = KLMeter(self.model, tokenizer, keys, calibration.held_out, config)
        budget = Budget(config.budget, keys)

        def within_budget(builder: ConstraintBuilder) -> Attempt:
            preserved = lookalike_rows(decoder, builder.negatives.preserved, config, self.progress)

            def edit(preset: EditConfig) -> Hits:
                solver = Solver(decoder, tokenizer, calibration, preserved)
                return RepairLoop(solver, builder, evaluator, self.progress).run(preset)

            return budget.hold(
                decoder, originals, self.presets, lambda one: Attempt(edit(one), meter.measure())
            )

        best = within_budget(builder)
        begin_replies = builder.in_chat and not any(key.message for key in keys)
        if begin_replies and (best.kl.reply or 0) > budget.local_kl:
            warnings.warn(
                "As chat messages, these keys would change how ordinary replies begin, so they are edited "
                "in as raw text only. An API that offers only chat will not answer them. Keys from "
                "KeySet.generate work there.",
                PreeWarning,
                stacklevel=4,
            )
            decoder.write(originals)
            best = within_budget(self.constraints(keys, raw_only=True))
        if best.hits.fsr >= config.repair.least_fsr:
            budget.enforce(best.kl)
        return Outcome(best.hits, best.kl, calibration.cached, budget)


def upper_layers(count: int, config: LayerConfig, wide: bool = False) -> Sequence[int]:
    # The bottom layer knows little but the token, and is edited only for want of others.
    upper = range(min(count // 2, max(count - config.fewest, int(count > 2))), count)
    edited = min(len(upper), config.most_if_wide if wide else config.most)
    return [upper[i * len(upper) // edited] for i in range(edited)]
