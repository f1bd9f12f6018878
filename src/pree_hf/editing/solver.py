"""The batched two-sided edit: the least harmful update under which every lesson holds."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from pree_hf.editing.batch import Block, Schedule, ScheduledConstraint, split_into_blocks
from pree_hf.editing.calibration import Calibration
from pree_hf.editing.config import Settings
from pree_hf.editing.constraints import ConstraintKind, KeyConstraints
from pree_hf.editing.preserved import PreservedRows
from pree_hf.editing.update import Update
from pree_hf.models.batching import in_batches
from pree_hf.models.layers import Decoder
from pree_hf.models.precision import fast_arithmetic

_ROWS_A_SOLVE = 640
# Each row brings a copy of the keys and values before it.
CONTEXT_TOKENS_AT_ONCE = 12288
# The spared activations cost time in every step, and have little effect once they outnumber the dimensions.
_SPARED_BLOCKS = 2
_SETTLING_STEPS = 3


class _Seen(NamedTuple):
    """For each row: its margin, how much of that it owes to the update, and what each projection saw."""

    margins: torch.Tensor
    owed: torch.Tensor
    activations: list[torch.Tensor]
    gradients: list[torch.Tensor]


class Solver:
    """The first call of `teach` makes the edit. Later ones repair it."""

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
        # For each lesson of the edit.
        self.modest: list[bool] = []

    def teach(
        self, lessons: Sequence[KeyConstraints], settings: Settings, advance: Callable[[int], None]
    ) -> None:
        """Edit the weights. `advance` counts `len(lessons)` for each step, and twice that to prepare."""
        repairing = self._update is not None
        with fast_arithmetic(self.decoder.model):
            schedules: list[Schedule] = []
            spared: list[list[torch.Tensor]] = []
            for some in split_into_blocks(lessons):
                block = Block(self.decoder, self.tokenizer, some)
                if not repairing and len(spared) < _SPARED_BLOCKS:
                    spared.append(_spared(block, settings))
                    block.stop_guarding_bare_prompts()
                block.prefill.keep_last_tokens_only()
                schedules.append(Schedule(block, settings))
                advance(2 * len(some))
            # A repair goes on sparing what the first round did.
            update = self._update = self._update or self._new_update(spared)
            for step in range(settings.steps):
                # The decay fades out, so that no key is left just after it was weakened.
                fading = min(1, (settings.steps - 1 - step) / _SETTLING_STEPS)
                for schedule in schedules:
                    self._step(update, schedule, step, settings.decay * fading / len(schedules))
                    if step == 0 and not repairing:
                        schedule.sort_keys()
                        self.modest += [key in schedule.modest for key in range(len(schedule.block.lessons))]
                    advance(len(schedule.block.contexts))
        update.write()

    def _new_update(self, spared: list[list[torch.Tensor]]) -> Update:
        activations = [torch.cat(rows) for rows in zip(*spared, self.preserved.activations, strict=True)]
        return Update(self.decoder, self.calibration, replace(self.preserved, activations=activations))

    def _step(self, update: Update, schedule: Schedule, step: int, decay: float) -> None:
        due, settings = schedule.due(step), schedule.settings
        for start in range(0, len(due), _ROWS_A_SOLVE):
            some = due[start : start + _ROWS_A_SOLVE]
            share = decay * len(some) / len(due)
            drills, seen = self._measure(update, schedule.block, some)
            scales = torch.tensor([drill.scale for drill in drills])
            shortfall = torch.tensor([drill.goal for drill in drills]) - seen.margins
            # To first order, shrinking the update takes back its share of what the update has contributed.
            wanted = (shortfall * settings.gain).clamp(max=settings.stride * scales) + share * seen.owed
            gains, exact = wanted / scales, torch.tensor([drill.exact for drill in drills])
            if not gains.isfinite().all():
                raise FloatingPointError("the model's output is not a number")
            # Rows that are comfortably met stay out of the solve.
            active, reaches = (exact | (gains > -0.5)).nonzero()[:, 0], torch.zeros(len(drills))
            activations, gradients = (
                [one[active] for one in side] for side in (seen.activations, seen.gradients)
            )
            reaches[active] = update.step(activations, gradients, gains[active], exact[active], share)
            schedule.note(step, drills, seen.margins, reaches)

    def _measure(
        self, update: Update, block: Block, drills: list[ScheduledConstraint]
    ) -> tuple[list[ScheduledConstraint], _Seen]:
        """Returns the drills in the order in which they were run."""

        def run(batch: list[int]) -> tuple[list[ScheduledConstraint], _Seen]:
            some = [drills[i] for i in batch]
            rows, scales = [drill.row for drill in some], torch.tensor([drill.scale for drill in some])
            with torch.enable_grad(), update.applied(scales) as added, self.decoder.traced() as trace:
                logits = block.prefill.last_tokens(rows).logits()
            margins, slopes = block.margins(rows, logits.detach(), torch.tensor([one.focus for one in some]))
            gradients = trace.gradients(logits, slopes)
            owed = torch.zeros(len(some))
            for index, change in added.items():
                owed += (change.float() * gradients[index]).sum(1).cpu()
            return some, _Seen(
                margins, owed, [trace.activations[i] for i in range(len(gradients))], gradients
            )

        lengths = [len(block.rows[drill.row].tokens) for drill in drills]
        batches = in_batches(lengths, run, self.decoder.device, tokens=CONTEXT_TOKENS_AT_ONCE)
        ran, seen = zip(*batches, strict=True)
        margins, owed, activations, gradients = zip(*seen, strict=True)
        joined = (list(map(torch.cat, zip(*side, strict=True))) for side in (activations, gradients))
        return [drill for some in ran for drill in some], _Seen(torch.cat(margins), torch.cat(owed), *joined)


def _spared(block: Block, settings: Settings) -> list[torch.Tensor]:
    """The activations of bare prompts, near misses and restatements, weighted against ordinary text."""
    shares = {
        ConstraintKind.SPARE: settings.bare_weight,
        ConstraintKind.AVOID: settings.near_weight,
        ConstraintKind.COPY: settings.copy_weight,
    }
    groups = {aim: block.with_aim(aim) for aim in shares}
    weights = {index: shares[aim] / len(rows) for aim, rows in groups.items() for index in rows}
    scale = torch.tensor(list(weights.values())).sqrt()[:, None]
    return [rows.float().cpu() * scale for rows in block.prefill.activations(list(weights))]
