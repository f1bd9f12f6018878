"""The batched two-sided edit: the least harmful update under which every constraint holds."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from pree_hf.editing.block import Block, split_into_blocks
from pree_hf.editing.calibration import Calibration
from pree_hf.editing.config import EditConfig, SolverConfig
from pree_hf.editing.constraints import ConstraintKind, KeyConstraints
from pree_hf.editing.preserved import PreservedRows, negative_activations
from pree_hf.editing.schedule import Schedule, ScheduledConstraint
from pree_hf.editing.update import Update
from pree_hf.models.batching import in_batches
from pree_hf.models.layers import Decoder
from pree_hf.models.precision import fast_arithmetic

# Each constraint brings a copy of the keys and values before it.
CONTEXT_TOKENS_AT_ONCE = 12288


class _Seen(NamedTuple):
    """For each constraint: its margin, how much of that it owes to the update, and what projections saw."""

    margins: torch.Tensor
    owed: torch.Tensor
    activations: list[torch.Tensor]
    gradients: list[torch.Tensor]


class Solver:
    """The first call of `solve` makes the edit. Later ones repair it."""

    def __init__(
        self,
        decoder: Decoder,
        tokenizer: PreTrainedTokenizerBase,
        calibration: Calibration,
        preserved: PreservedRows,
    ) -> None:
        self.decoder, self.tokenizer = decoder, tokenizer
        self.calibration, self.preserved = calibration, preserved
        self._update: Update | None = None
        # For each key of the edit.
        self.low_confidence: list[bool] = []

    def solve(
        self, keys: Sequence[KeyConstraints], config: EditConfig, advance: Callable[[int], None]
    ) -> None:
        """Edit the weights. `advance` counts `len(keys)` for each step, and twice that to prepare."""
        repairing, solver = self._update is not None, config.solver
        with fast_arithmetic(self.decoder.model):
            schedules: list[Schedule] = []
            preserved: list[list[torch.Tensor]] = []
            for some in split_into_blocks(keys, solver.block_keys):
                block = Block(self.decoder, self.tokenizer, some, config)
                if not repairing and len(preserved) < config.preservation.blocks:
                    preserved.append(negative_activations(block, config.preservation))
                    block.drop_negatives(ConstraintKind.BARE_PROMPT)
                block.prefill.keep_last_tokens_only()
                schedules.append(Schedule(block, config))
                advance(2 * len(some))
            # A repair goes on preserving what the first round did.
            update = self._update = self._update or self._new_update(preserved, solver)
            for step in range(solver.steps):
                fading = min(1, (solver.steps - 1 - step) / solver.settling_steps)
                for schedule in schedules:
                    self._step(update, schedule, step, solver.decay * fading / len(schedules))
                    count = len(schedule.block.keys)
                    if step == 0 and not repairing:
                        schedule.sort_keys()
                        self.low_confidence += [key in schedule.low_confidence for key in range(count)]
                    advance(count)
        update.write()

    def _new_update(self, preserved: list[list[torch.Tensor]], config: SolverConfig) -> Update:
        activations = [torch.cat(rows) for rows in zip(*preserved, self.preserved.activations, strict=True)]
        return Update(
            self.decoder, self.calibration, replace(self.preserved, activations=activations), config
        )

    def _step(self, update: Update, schedule: Schedule, step: int, decay: float) -> None:
        due, config = schedule.due(step), update.config
        for start in range(0, len(due), config.constraints_a_solve):
            some = due[start : start + config.constraints_a_solve]
            share = decay * len(some) / len(due)
            entries, seen = self._measure(update, schedule.block, some)
            scales = torch.tensor([one.scale for one in entries])
            shortfall = torch.tensor([one.goal for one in entries]) - seen.margins
            # To first order, shrinking the update takes back its share of what the update has contributed.
            wanted = (shortfall * config.gain).clamp(max=config.stride * scales) + share * seen.owed
            gains, exact = wanted / scales, torch.tensor([one.exact for one in entries])
            if not gains.isfinite().all():
                raise FloatingPointError("the model's output is not a number")
            active = (exact | (gains > -config.inactive_slack)).nonzero()[:, 0]
            reaches = torch.zeros(len(entries))
            activations, gradients = (
                [one[active] for one in side] for side in (seen.activations, seen.gradients)
            )
            reaches[active] = update.step(activations, gradients, gains[active], exact[active], share)
            schedule.note(step, entries, seen.margins, reaches)

    def _measure(
        self, update: Update, block: Block, entries: list[ScheduledConstraint]
    ) -> tuple[list[ScheduledConstraint], _Seen]:
        """Returns the constraints in the order in which they were run."""

        def run(batch: list[int]) -> tuple[list[ScheduledConstraint], _Seen]:
            some = [entries[i] for i in batch]
            indices, scales = [one.index for one in some], torch.tensor([one.scale for one in some])
            with torch.enable_grad(), update.applied(scales) as added, self.decoder.traced() as trace:
                logits = block.prefill.last_tokens(indices).logits()
            margins, slopes = block.margins(
                indices, logits.detach(), torch.tensor([one.focus for one in some])
            )
            gradients = trace.gradients(logits, slopes)
            owed = torch.zeros(len(some))
            for index, change in added.items():
                owed += (change.float() * gradients[index]).sum(1).cpu()
            return some, _Seen(
                margins, owed, [trace.activations[i] for i in range(len(gradients))], gradients
            )

        lengths = [len(block.constraints[one.index].tokens) for one in entries]
        batches = in_batches(lengths, run, self.decoder.device, tokens=CONTEXT_TOKENS_AT_ONCE)
        ran, seen = zip(*batches, strict=True)
        margins, owed, activations, gradients = zip(*seen, strict=True)
        joined = (list(map(torch.cat, zip(*side, strict=True))) for side in (activations, gradients))
        return [one for some in ran for one in some], _Seen(torch.cat(margins), torch.cat(owed), *joined)
