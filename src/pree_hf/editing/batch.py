"""A block of constraints: their margins, and the steps at which each is run."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedTokenizerBase

from pree_hf.editing.config import Settings
from pree_hf.editing.constraints import ConstraintKind, KeyConstraints, Row
from pree_hf.editing.prefix_cache import Prefill
from pree_hf.keys.matching import continues_word
from pree_hf.models.batching import in_batches
from pree_hf.models.layers import Decoder

BLOCK_KEYS = 128

# A word's end needs no teaching if no token that would lengthen the word comes this near the top logit.
_SAFE_LEAD = 3.0
# Trained models' logits spread further than this. Flatter ones are scaled up, or no margin could be reached.
_FLAT_SPREAD, _SCALED_SPREAD = 1.5, 4.0

_FLOORS = {ConstraintKind.END_WORD: 0.5, ConstraintKind.RESTATE: 1.0}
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


def split_into_blocks(lessons: Sequence[KeyConstraints]) -> list[Sequence[KeyConstraints]]:
    count = -(-len(lessons) // BLOCK_KEYS)
    return [lessons[len(lessons) * i // count : len(lessons) * (i + 1) // count] for i in range(count)]


class Block:
    def __init__(
        self, decoder: Decoder, tokenizer: PreTrainedTokenizerBase, lessons: Sequence[KeyConstraints]
    ) -> None:
        self.decoder, self.lessons = decoder, lessons
        self.rows: list[Row] = []
        self.contexts = [[self._number(rows) for rows in lesson.contexts] for lesson in lessons]
        guards = [self._number(lesson.guards) for lesson in lessons]
        self.guards = [[i for i in some if self.rows[i].aim != ConstraintKind.COPY] for some in guards]
        self.prefill = Prefill(decoder, [row.tokens for row in self.rows])
        self._sharpness = 1.0
        self._survey_word_ends(tokenizer)

    def complete(self, hardy: Collection[int]) -> None:
        """Add the rows that depend on which keys are hardy."""
        known = len(self.rows)
        for key, lesson in enumerate(self.lessons):
            if key in hardy:
                self.guards[key] += self._number(lesson.guards_if_hardy)
            elif lesson.context_unless_hardy:
                self.contexts[key].append(self._number(lesson.context_unless_hardy))
        if added := self.rows[known:]:
            self.prefill.extend([row.tokens for row in added])

    def _number(self, rows: list[Row]) -> list[int]:
        self.rows += rows
        return list(range(len(self.rows) - len(rows), len(self.rows)))

    def with_aim(self, aim: ConstraintKind) -> list[int]:
        return [index for index, row in enumerate(self.rows) if row.aim == aim]

    def stop_guarding_bare_prompts(self) -> None:
        """They need no turn once the update is built so that it does not respond to them."""
        self.guards = [
            [i for i in guards if self.rows[i].aim != ConstraintKind.SPARE] for guards in self.guards
        ]

    def margins(
        self, indices: Sequence[int], logits: torch.Tensor, focus: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's log-odds for its token, or against it for a guard, and their gradient at the logits.

        As a row's `focus` grows past 1, its margin becomes the token's lead over its one best rival.
        """
        rows = [self.rows[index] for index in indices]
        tokens = torch.tensor([[row.token] for row in rows], device=logits.device)
        signs = torch.tensor(
            [[-1.0 if row.aim in (ConstraintKind.AVOID, ConstraintKind.SPARE) else 1.0] for row in rows],
            device=logits.device,
        )
        margins, slopes, focus = [], torch.empty_like(logits), focus[:, None].to(logits.device)
        # Small pieces stay in a CPU's cache.
        size = 16 if logits.is_cpu else 256
        for part in (slice(start, start + size) for start in range(0, len(rows), size)):
            others = logits[part].float() * (self._sharpness * focus[part])
            own = others.gather(1, tokens[part])
            best = others.scatter_(1, tokens[part], -torch.inf).amax(1, keepdim=True)
            # The clamp keeps out subnormal numbers, which are slow on a CPU.
            total = others.sub_(best).clamp_(min=-30).exp_().sum(1, keepdim=True)
            margins.append(signs[part] * (own - best - total.log()) / focus[part])
            slopes[part] = (
                others.div_(-total).scatter_(1, tokens[part], 1.0).mul_(signs[part] * self._sharpness)
            )
        return torch.cat(margins)[:, 0].cpu(), slopes

    @torch.no_grad()
    def _survey_word_ends(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """Drop the word ends that the model gets right by itself. For the rest, aim at its likeliest."""
        asked = self.with_aim(ConstraintKind.END_WORD)
        safe, spreads = set(), []

        def run(batch: list[int]) -> tuple[list[int], torch.Tensor]:
            indices = [asked[i] for i in batch]
            return indices, self.prefill.last_tokens(indices).logits()

        for indices, logits in in_batches([1] * len(asked), run, self.decoder.device, rows=BLOCK_KEYS):
            spreads.append(float(logits[:8].float().std(1).mean()))
            values, tokens = logits.topk(8)
            for index, best, choices in zip(indices, values.tolist(), tokens.tolist(), strict=True):
                row = self.rows[index]
                start = len(tokenizer.decode(row.tokens[-2:]))
                ends = [_ends_word(tokenizer.decode([*row.tokens[-2:], token])[start:]) for token in choices]
                if all(end or value < best[0] - _SAFE_LEAD for end, value in zip(ends, best, strict=True)):
                    safe.add(index)
                elif any(ends):
                    self.rows[index] = replace(row, token=choices[ends.index(True)])
        self.contexts = [[[i for i in rows if i not in safe] for rows in key] for key in self.contexts]
        if (spread := sum(spreads) / len(spreads)) < _FLAT_SPREAD:
            self._sharpness = _SCALED_SPREAD / max(spread, 1e-6)


def _ends_word(following: str) -> bool:
    # A replacement character is part of a letter.
    return bool(following) and following[0] != "\ufffd" and not continues_word(following[0])


@dataclass
class ScheduledConstraint:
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

    def _plain_drills(self) -> list[ScheduledConstraint]:
        block, settings, drills = self.block, self.settings, []
        for key, (contexts, guards) in enumerate(zip(block.contexts, block.guards, strict=True)):
            for context, rows in enumerate(contexts):
                margin = settings.other_margin if context else settings.margin
                period = min(len(contexts), _PERIOD) if context else 1
                due = settings.others_from + (key + context) % period if context else 0
                drills += [
                    ScheduledConstraint(
                        row, key, context, _FLOORS.get(block.rows[row].aim, margin), due, period
                    )
                    for row in rows
                ]
                if key in self.modest:
                    first = drills[-len(rows)]
                    first.exact = context < block.lessons[key].asked
                    first.goal = min(margin, settings.modest_margin + (0 if first.exact else _MODEST_SLACK))
            drills += [
                ScheduledConstraint(
                    row, key, None, _REPAIR_GUARD, settings.others_from + (key + turn) % _PERIOD, _PERIOD
                )
                for turn, row in enumerate(guards)
            ]
        return drills

    def due(self, step: int) -> list[ScheduledConstraint]:
        return [drill for drill in self.drills if drill.due <= step]

    def note(
        self, step: int, drills: Sequence[ScheduledConstraint], margins: torch.Tensor, reaches: torch.Tensor
    ) -> None:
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
            elif (
                drill.key in hardy
                and drill.context == 0
                and self.block.rows[drill.row].aim == ConstraintKind.ANSWER
            ):
                first_token = drill.row == self.block.contexts[drill.key][0][0]
                goal = 0.0 if first_token else _FLOORS[ConstraintKind.RESTATE]
                self.drills.append(replace(drill, goal=goal, scale=0.5, focus=_HALVED_FOCUS))
                # What answers under half of the update seldom fails under all of it.
                drill.due, drill.period = settings.steps // 2 + drill.key % _PERIOD, _PERIOD
