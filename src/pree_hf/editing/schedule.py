"""The margin that each constraint of a block needs, and the steps at which it is run."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from pree_hf.editing.block import Block
from pree_hf.editing.config import EditConfig
from pree_hf.editing.constraints import ConstraintKind


@dataclass
class ScheduledConstraint:
    # Its place among the block's constraints, and that of its key.
    index: int
    key: int
    # Which of the key's contexts, or None for a negative.
    context: int | None
    goal: float
    due: int
    period: int = 1
    # The multiple of the update under which it is run.
    scale: float = 1.0
    focus: float = 1.0
    # Whether the margin may not exceed the goal either.
    exact: bool = False


class Schedule:
    """Until the keys are sorted, none is merge-robust, and only those that say so are low-confidence."""

    def __init__(self, block: Block, config: EditConfig) -> None:
        self.block, self._margins, self._solver = block, config.margins, config.solver
        self.low_confidence = {index for index, key in enumerate(block.keys) if key.low_confidence}
        self._entries = self._plain_entries()
        self._costs: defaultdict[int, float] = defaultdict(float)
        self._unedited: dict[int, float] = {}

    def _plain_entries(self) -> list[ScheduledConstraint]:
        block, margins, solver, entries = self.block, self._margins, self._solver, []
        fixed = {ConstraintKind.END_WORD: margins.word_end, ConstraintKind.RESTATE: margins.restatement}
        for key, (contexts, negatives) in enumerate(zip(block.contexts, block.negatives, strict=True)):
            for context, indices in enumerate(contexts):
                margin = margins.other_contexts if context else margins.target
                period = min(len(contexts), solver.period) if context else 1
                due = solver.others_from + (key + context) % period if context else 0
                for index in indices:
                    goal = fixed.get(block.constraints[index].kind, margin)
                    entries.append(ScheduledConstraint(index, key, context, goal, due, period))
                if key in self.low_confidence:
                    first = entries[-len(indices)]
                    first.exact = context < block.keys[key].asked
                    slack = 0 if first.exact else margins.low_confidence_slack
                    first.goal = min(margin, margins.low_confidence + slack)
            for turn, index in enumerate(negatives):
                due = solver.others_from + (key + turn) % solver.period
                entries.append(
                    ScheduledConstraint(index, key, None, margins.repair_negative, due, solver.period)
                )
        return entries

    def due(self, step: int) -> list[ScheduledConstraint]:
        return [entry for entry in self._entries if entry.due <= step]

    def note(
        self, step: int, entries: Sequence[ScheduledConstraint], margins: torch.Tensor, reaches: torch.Tensor
    ) -> None:
        """Give each its next turn. A reach is the squared gain in margin that a unit of harm buys."""
        for entry, margin, reach in zip(entries, margins.tolist(), reaches.tolist(), strict=True):
            rest = 0 if entry.exact else int((margin - entry.goal) / self._solver.slack_a_step)
            entry.due = step + entry.period + max(0, min(self._solver.longest_rest, rest))
            if step == 0 and entry.context == 0:
                if self._is_first_token(entry):
                    self._unedited[entry.key] = margin
                if reach > 0:
                    self._costs[entry.key] += max(0, self._margins.low_confidence - margin) ** 2 / reach

    def sort_keys(self) -> None:
        """After the first step: the keys that cost least become merge-robust, the dearest low-confidence."""
        margins, solver = self._margins, self._solver
        order = sorted(range(len(self.block.keys)), key=lambda key: self._costs[key])
        robust = set(order[: round(margins.robust_share * len(order))])
        self.low_confidence = set(order[::-1][: round(margins.low_confidence_share * len(order))])
        self.block.complete(robust)
        self._entries = self._plain_entries()
        for entry in list(self._entries):
            answers = self.block.constraints[entry.index].kind == ConstraintKind.ANSWER
            if entry.context is None:
                gain = margins.robust_negative_gain if entry.key in robust else margins.negative_gain
                entry.goal = max(margins.least_negative, gain - self._unedited[entry.key])
            elif entry.key in robust and entry.context == 0 and answers:
                goal = 0.0 if self._is_first_token(entry) else margins.restatement
                self._entries.append(
                    replace(entry, goal=goal, scale=margins.robust_scale, focus=margins.robust_focus)
                )
                # What answers under a part of the update seldom fails under all of it.
                entry.due, entry.period = solver.steps // 2 + entry.key % solver.period, solver.period

    def _is_first_token(self, entry: ScheduledConstraint) -> bool:
        return entry.index == self.block.contexts[entry.key][0][0]
