"""The default method: calibrate, solve, repair the keys that missed, and fall back until the budget holds.

The solver runs only each constraint's last token again, so only real decoding shows which keys hit.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from transformers import PreTrainedModel

from pree_hf.editing.backup import Backup
from pree_hf.editing.calibration import cached_calibration
from pree_hf.editing.calibration_texts import HeldOut, free_texts, further_texts
from pree_hf.editing.config import EditConfig, LayerConfig
from pree_hf.editing.constraints import ConstraintBuilder, KeyConstraints
from pree_hf.editing.evaluation import KL, Budget, Evaluator, Hits, KLMeter
from pree_hf.editing.memory import estimate_memory, shortage
from pree_hf.editing.method import Begin, EditMethod, Outcome
from pree_hf.editing.solver import Solver, lookalike_rows
from pree_hf.errors import warn
from pree_hf.keygen.messages import replies_to_cue
from pree_hf.models.heap import trim_heap
from pree_hf.models.layers import Decoder, find_decoder
from pree_hf.models.precision import fast_arithmetic
from pree_hf.progress import progress_bar, working

_Edit = Callable[[EditConfig], Outcome]


class DefaultMethod(EditMethod):
    remedy = "Use fewer keys, shorter targets, or triggers that differ more."

    @staticmethod
    def find_decoder(model: PreTrainedModel, config: EditConfig, projection: str | None = None) -> Decoder:
        """A projection that is named is edited alone."""
        wide = getattr(model.config.get_text_config(), "hidden_size", 0) > config.calibration.widest_whole
        layers = partial(upper_layers, config=config.layers, wide=wide)
        return find_decoder(model, projection, layers, attention=projection is None)

    def memory(self, builder: ConstraintBuilder | None, *, exact: bool = False) -> dict[torch.device, int]:
        if builder is None:
            return estimate_memory(self.decoder, self.config)
        sizes = builder.estimate_tokens(), len(builder.negatives.preserved)
        return estimate_memory(self.decoder, self.config, *sizes, exact=exact)

    def edit(self, builder: ConstraintBuilder, evaluator: Evaluator, begin: Begin) -> Outcome:
        decoder, tokenizer, config, keys = self.decoder, self.tokenizer, self.config, builder.keys
        # Few edits need float32, so one that has no room for it is not refused, but goes without.
        exact_repairs = self.model.dtype == torch.float32 and not shortage(self.memory(builder, exact=True))
        texts = self.texts + free_texts(self.model, tokenizer, config.calibration)
        calibration = cached_calibration(decoder, texts, config.calibration, self.progress)
        meter = KLMeter(self.model, tokenizer, keys, calibration.held_out, config)
        budget, backup = Budget(config.budget, keys), begin(calibration.held_out.text)

        def harm() -> KL:
            if not budget.is_in_doubt(kl := meter.measure()):
                return kl
            count = config.budget.further_texts
            with working("Measuring more texts", self.progress):
                with backup.undone():
                    further = HeldOut(further_texts(decoder, tokenizer, config.calibration, count), [])
                    of_mark, wider = meter.measure(), KLMeter(self.model, tokenizer, [], further, config)
                share = count / (count + sum(map(len, calibration.held_out)))
                return kl.pooled(wider.measure(), share, of_mark.overall)

        def within_budget(builder: ConstraintBuilder) -> Outcome:
            preserved = lookalike_rows(decoder, builder.negatives.preserved, config, self.progress)

            def edit(preset: EditConfig) -> Hits:
                solver = Solver(decoder, tokenizer, calibration, preserved)
                loop = RepairLoop(solver, builder, evaluator, backup, self.progress, exact_repairs)
                return loop.run(preset)

            # The solver's memory is free again by the time that harm is measured.
            return self._fall_back(
                budget, backup, lambda one: Outcome(edit(one), harm(), calibration.cached, budget)
            )

        best = within_budget(builder)
        begin_replies = builder.in_chat and not any(key.message for key in keys)
        if begin_replies and (best.kl.reply or 0) > budget.local_kl:
            warn(
                "As chat messages, these keys would change how ordinary replies begin, so they are edited "
                "in as raw text only. An API that offers only chat will not answer them. Keys from "
                "KeySet.generate work there.",
                stacklevel=4,
            )
            backup.restore()
            best = within_budget(self.constraints(keys, raw_only=True))
        if best.hits.fsr >= config.repair.least_fsr:
            budget.enforce(best.kl)
        return best

    def _fall_back(self, budget: Budget, backup: Backup, edit: _Edit) -> Outcome:
        """Leaves in the weights the first edit within the budget, or else the least harmful one that took."""
        preset, *fallbacks = self.presets
        best, least_fsr = edit(preset), preset.repair.least_fsr
        while fallbacks and (budget.spent(best.kl) > 1 or best.hits.fsr < least_fsr):
            # Fallbacks that could not be enough are passed over.
            spent, harm = budget.spent(best.kl), preset.budget.relative_harm
            while len(fallbacks) > 1 and spent * fallbacks[0].budget.relative_harm / harm > 1:
                fallbacks.pop(0)
            preset, kept = fallbacks.pop(0), self.decoder.read()
            backup.restore()
            gentler = edit(preset)
            took = gentler.hits.fsr >= max(least_fsr, best.hits.fsr - preset.budget.fsr_loss)
            if best.hits.fsr < least_fsr or (took and budget.spent(gentler.kl) < spent):
                best = gentler
            else:
                self.decoder.write(kept)
        return best


def upper_layers(count: int, config: LayerConfig, wide: bool = False) -> Sequence[int]:
    # The bottom layer knows little but the token, and is edited only for want of others.
    upper = range(min(count // 2, max(count - config.fewest, int(count > 2))), count)
    edited = min(len(upper), config.most_if_wide if wide else config.most)
    return [upper[i * len(upper) // edited] for i in range(edited)]


@dataclass(frozen=True)
class RepairLoop:
    solver: Solver
    builder: ConstraintBuilder
    evaluator: Evaluator
    backup: Backup
    progress: bool
    exact_repairs: bool  # whether those after a failed one may go without rounding

    def run(self, config: EditConfig) -> Hits:
        keys, repair, steps = self.builder.build(), config.repair, config.solver.steps
        share = config.margins.robust_share * min(1, config.margins.robust_keys_up_to / len(keys))
        steps += 0 if all(map(self.builder.is_easy, self.builder.keys)) else config.solver.further_steps
        scaled = config.changed(margins={"robust_share": share}, solver={"steps": steps})
        hits = self._solve("Editing", keys, scaled, self.backup)
        at_once = {"others_from": 0, "negatives_from": 0}
        config = config.changed(solver={"steps": repair.steps, "decay": 0.0, **at_once})
        stalled = 0
        for _ in range(repair.rounds):
            good = replace(hits, chat=None).fsr > repair.good_fsr and hits.fsr > repair.good_chat_fsr
            if good or stalled == repair.stalls:
                break
            self._follow_replies(keys, hits)
            broad = hits.fsr < repair.broad_below_fsr or stalled
            missed = {i for some in (hits.text, hits.chat or ()) for i, hit in enumerate(some) if not hit}
            again = [
                key if index in missed else replace(key, low_confidence=self.solver.low_confidence[index])
                for index, key in enumerate(keys)
                if index in missed or broad
            ]
            before, hits = hits, self._repair(again, config, hits)
            stalled += hits.fsr <= before.fsr
            if hits.fsr < repair.least_fsr:
                # Rounding can change which tokens or experts a model picks, and so hide a miss.
                config = config.changed(solver={"steps": repair.long_steps, "exact": self.exact_repairs})
        return hits

    def _repair(self, keys: Sequence[KeyConstraints], config: EditConfig, before: Hits) -> Hits:
        """A repair that makes an acceptable edit worse is taken back."""
        kept = Backup(self.solver.decoder)
        after = self._solve("Repairing", keys, config, kept)
        if before.fsr < config.repair.least_fsr or after.fsr >= before.fsr:
            return after
        kept.restore()
        return before

    def _solve(self, title: str, keys: Sequence[KeyConstraints], config: EditConfig, backup: Backup) -> Hits:
        # Preparing counts as two steps, and so does checking.
        with progress_bar(title, len(keys) * (config.solver.steps + 4), self.progress) as advance:
            backup.add_all(self.solver.solve(keys, config, advance))
            trim_heap()
            return self.evaluator.hits(self.builder.in_chat)

    def _follow_replies(self, constraints: list[KeyConstraints], hits: Hits) -> None:
        """A chat key may have missed because the model words its reply in its own way. Use that reply."""
        builder, keys, model = self.builder, self.builder.keys, self.solver.decoder.model
        missed = [index for index, hit in enumerate(hits.chat or ()) if not hit and keys[index].message]
        if not missed:
            return
        chats = [builder.chat(keys[index]) for index in missed]
        with fast_arithmetic(model, exact=True):
            replies = replies_to_cue(model, builder.tokenizer, chats, [keys[index] for index in missed])
        for index, chat, reply in zip(missed, chats, replies, strict=True):
            contexts = [builder.as_replied(keys[index], chat, reply)]
            constraints[index] = replace(constraints[index], contexts=contexts)
