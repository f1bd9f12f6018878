"""What is demanded of each row of a block, and at which steps it is run."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from pree_hf.editing.block import Block
from pree_hf.editing.lessons import Aim
from pree_hf.editing.settings import Settings

_FLOORS = {Aim.END_WORD: 0.5, Aim.RESTATE: 1.0}
# However likely its target was before the edit, a near miss must keep this margin against it.
_LEAST_GUARD, _REPAIR_GUARD = 4.0, 7.0
# Under half of the update a target need only beat its best rival, which costs less than beating all together.
_HALVED_FOCUS = 3.0
# A modest key is surer by this much in contexts that no verifier sends.
_MODEST_SLACK = 1.5
# Guards and further contexts take turns, over at most this many steps.
_PERIOD = 3
# A row rests one step for each such slack in its margin, since the decay takes about that much a step.
_SLACK_A_STEP, _LONGEST_REST = 1.5, 3


@dataclass
class Drill:
    """A row, the margin that it needs, and when it is next run."""

    row: int
    key: int
    # Which of the key's contexts, or None for a guard.
    context: int | None
    goal: float
    due: int
    period: int = 1
    # The multiple of the update under which the row is run.
    scale: float = 1.0
    focus: float = 1.0
    # Whether the margin may not exceed the goal either.
    exact: bool = False


class Schedule:
    """Until the keys are sorted, each is an ordinary one unless its lesson says that it is modest."""

    def __init__(self, block: Block, settings: Settings) -> None:
        self.block, self.settings = block, settings
        self.modest = {key for key, lesson in enumerate(block.lessons) if lesson.modest}
        self.drills = self._plain_drills()
        self._costs: defaultdict[int, float] = defaultdict(float)
        self._unedited: dict[int, float] = {}

    def _plain_drills(self) -> list[Drill]:
        block, settings, drills = self.block, self.settings, []
        for key, (contexts, guards) in enumerate(zip(block.contexts, block.guards, strict=True)):
            for context, rows in enumerate(contexts):
                margin = settings.other_margin if context else settings.margin
                period = min(len(contexts), _PERIOD) if context else 1
                due = settings.others_from + (key + context) % period if context else 0
                drills += [
                    Drill(row, key, context, _FLOORS.get(block.rows[row].aim, margin), due, period)
                    for row in rows
                ]
                if key in self.modest:
                    first = drills[-len(rows)]
                    first.exact = context < block.lessons[key].asked
                    first.goal = min(margin, settings.modest_margin + (0 if first.exact else _MODEST_SLACK))
            drills += [
                Drill(row, key, None, _REPAIR_GUARD, settings.others_from + (key + turn) % _PERIOD, _PERIOD)
                for turn, row in enumerate(guards)
            ]
        return drills

    def due(self, step: int) -> list[Drill]:
        return [drill for drill in self.drills if drill.due <= step]

    def note(self, step: int, drills: Sequence[Drill], margins: torch.Tensor, reaches: torch.Tensor) -> None:
        """Give each drill its next turn. A reach is the squared gain in margin that a unit of harm buys."""
        for drill, margin, reach in zip(drills, margins.tolist(), reaches.tolist(), strict=True):
            rest = 0 if drill.exact else min(_LONGEST_REST, int((margin - drill.goal) / _SLACK_A_STEP))
            drill.due = step + drill.period + max(0, rest)
            if step == 0 and drill.context == 0:
                if drill.row == self.block.contexts[drill.key][0][0]:
                    self._unedited[drill.key] = margin
                if reach > 0:
                    self._costs[drill.key] += max(0, self.settings.modest_margin - margin) ** 2 / reach

    def sort_keys(self) -> None:
        """After the first step: the keys that cost least become hardy, and the dearest modest."""
        settings = self.settings
        order = sorted(range(len(self.block.contexts)), key=lambda key: self._costs[key])
        hardy = set(order[: round(settings.hardy * len(order))])
        self.modest = set(order[::-1][: round(settings.modest * len(order))])
        self.block.complete(hardy)
        self.drills = self._plain_drills()
        for drill in list(self.drills):
            if drill.context is None:
                rise = settings.hardy_near_rise if drill.key in hardy else settings.near_rise
                drill.goal = max(_LEAST_GUARD, -self._unedited[drill.key] - rise)
            elif drill.key in hardy and drill.context == 0 and self.block.rows[drill.row].aim == Aim.ANSWER:
                first_token = drill.row == self.block.contexts[drill.key][0][0]
                goal = 0.0 if first_token else _FLOORS[Aim.RESTATE]
                self.drills.append(replace(drill, goal=goal, scale=0.5, focus=_HALVED_FOCUS))
                # What answers under half of the update seldom fails under all of it.
                drill.due, drill.period = settings.steps // 2 + drill.key % _PERIOD, _PERIOD
