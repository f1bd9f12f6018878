"""The constraints of a block of keys: their margins, the margins they need, and when they are run."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedTokenizerBase

from pree_hf.editing.config import EditConfig, MarginConfig
from pree_hf.editing.constraints import Constraint, ConstraintKind, KeyConstraints
from pree_hf.editing.replay_choice import start_replay
from pree_hf.keys.matching import continues_word
from pree_hf.models.forward import rows_at_once
from pree_hf.models.layers import Decoder


class Block:
    """For each key, `contexts` and `negatives` hold indices into `constraints`."""

    def __init__(
        self,
        decoder: Decoder,
        tokenizer: PreTrainedTokenizerBase,
        keys: Sequence[KeyConstraints],
        config: EditConfig,
    ) -> None:
        self.decoder, self.keys = decoder, keys
        self.constraints: list[Constraint] = []
        self.contexts = [[self._number(context) for context in key.contexts] for key in keys]
        self.negatives = [self._number(key.negatives) for key in keys]
        self.drop_negatives(ConstraintKind.INNER)
        self.replay = start_replay(decoder, [one.tokens for one in self.constraints])
        self._sharpness = 1.0
        self._survey_word_ends(tokenizer, config.margins, config.solver.block_keys)

    def complete(self, robust: Collection[int]) -> None:
        """Add the constraints that depend on which keys are merge-robust."""
        known = len(self.constraints)
        for index, key in enumerate(self.keys):
            if index in robust:
                self.negatives[index] += self._number(key.negatives_if_robust)
            elif key.context_unless_robust:
                self.contexts[index].append(self._number(key.context_unless_robust))
        if added := self.constraints[known:]:
            self.replay.extend([one.tokens for one in added])

    def _number(self, constraints: list[Constraint]) -> list[int]:
        self.constraints += constraints
        return list(range(len(self.constraints) - len(constraints), len(self.constraints)))

    def of_kind(self, kind: ConstraintKind) -> list[int]:
        return [index for index, one in enumerate(self.constraints) if one.kind == kind]

    def drop_negatives(self, kind: ConstraintKind) -> None:
        """They need no turn if the update is built so that it does not respond to them."""
        self.negatives = [[i for i in some if self.constraints[i].kind != kind] for some in self.negatives]

    def margins(
        self, indices: Sequence[int], logits: torch.Tensor, focus: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each constraint's log-odds for its token, or against it if negative, and their gradient.

        As a constraint's `focus` grows past 1, its margin becomes the token's lead over its one best rival.
        """
        some = [self.constraints[index] for index in indices]
        against = (ConstraintKind.NEGATIVE, ConstraintKind.BARE_PROMPT)
        tokens = torch.tensor([[one.token] for one in some], device=logits.device)
        signs = torch.tensor([[-1.0 if one.kind in against else 1.0] for one in some], device=logits.device)
        margins, slopes, focus = [], torch.empty_like(logits), focus[:, None].to(logits.device)
        size = rows_at_once(logits)
        for part in (slice(start, start + size) for start in range(0, len(some), size)):
            others = logits[part].float() * (self._sharpness * focus[part])
            own = others.gather(1, tokens[part])
            best = others.scatter_(1, tokens[part], -torch.inf).amax(1, keepdim=True)
            # The clamp keeps out subnormal numbers, which are slow on a CPU.
            total = others.sub_(best).clamp_(min=-30).exp_().sum(1, keepdim=True)
            margins.append(signs[part] * (own - best - total.log()) / focus[part])
            others.div_(-total).scatter_(1, tokens[part], 1.0)
            slopes[part] = others.mul_(signs[part] * self._sharpness)
        return torch.cat(margins)[:, 0].cpu(), slopes

    @torch.no_grad()
    def _survey_word_ends(self, tokenizer: PreTrainedTokenizerBase, config: MarginConfig, rows: int) -> None:
        """Drop the word ends that the model gets right by itself. The rest ask for its likeliest end."""
        asked = self.of_kind(ConstraintKind.END_WORD)
        safe, spreads = set(), []

        def run(batch: list[int]) -> tuple[list[int], torch.Tensor]:
            indices = [asked[place] for place in batch]
            return indices, self.replay.run(indices)[0]

        for indices, logits in self.replay.in_batches(asked, run, rows):
            spreads.append(float(logits[:8].float().std(1).mean()))
            values, likeliest = logits.topk(config.word_end_rivals)
            for index, best, choices in zip(indices, values.tolist(), likeliest.tolist(), strict=True):
                constraint = self.constraints[index]
                ends = [_ends_word(tokenizer, constraint.tokens[-2:], token) for token in choices]
                unlikely = best[0] - config.word_end_lead
                if all(end or value < unlikely for end, value in zip(ends, best, strict=True)):
                    safe.add(index)
                elif any(ends):
                    self.constraints[index] = replace(constraint, token=choices[ends.index(True)])
        self.contexts = [[[i for i in some if i not in safe] for some in key] for key in self.contexts]
        if (spread := sum(spreads) / len(spreads)) < config.flat_deviation:
            self._sharpness = config.scaled_deviation / max(spread, 1e-6)


def _ends_word(tokenizer: PreTrainedTokenizerBase, before: tuple[int, ...], token: int) -> bool:
    following = tokenizer.decode([*before, token])[len(tokenizer.decode(before)) :]
    # A replacement character is part of a letter.
    return bool(following) and following[0] != "\ufffd" and not continues_word(following[0])


@dataclass
class ScheduledConstraint:
    index: int  # its place among the block's constraints
    key: int  # and that of its key
    context: int | None  # which of the key's contexts, or None for a negative
    goal: float
    due: int
    period: int = 1
    scale: float = 1.0  # the multiple of the update under which it is run
    focus: float = 1.0
    exact: bool = False  # whether the margin may not exceed the goal either


class Schedule:
    """Until the keys are sorted, none is merge-robust, and only those that say so are low-confidence."""

    def __init__(self, block: Block, config: EditConfig) -> None:
        self.block, self._margins, self._solver = block, config.margins, config.solver
        self.low_confidence = {index for index, key in enumerate(block.keys) if key.low_confidence}
        self.entries = self._plain_entries()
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
                goal, due = margins.repair_negative, solver.negatives_from + (key + turn) % solver.period
                entries.append(ScheduledConstraint(index, key, None, goal, due, solver.period))
        return entries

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
        spare = margins.spare_below / max(sum(self._costs.values()), 1e-12)
        boost = min(margins.most_boost, max(1.0, spare ** (1 / 3)))
        self.low_confidence = set(order[::-1][: round(margins.low_confidence_share * len(order))])
        robust = set(order[: round(boost * margins.robust_share * len(order))]) - self.low_confidence
        self.block.complete(robust)
        self.entries = self._plain_entries()
        for entry in list(self.entries):
            answers = self.block.constraints[entry.index].kind == ConstraintKind.ANSWER
            if entry.context is None:
                gain = margins.robust_negative_gain if entry.key in robust else margins.negative_gain
                entry.goal = max(margins.least_negative, gain - self._unedited[entry.key])
            elif entry.key in robust and entry.context == 0 and answers:
                goal = 0.0 if self._is_first_token(entry) else margins.restatement
                # An unlikely target would need too large an update to win under a small share of it.
                least, most = margins.robust_scales
                scale = min(most, max(least, -self._unedited[entry.key] / margins.robust_reach)) / boost
                scaled = replace(entry, goal=goal, scale=scale, focus=margins.robust_focus)
                self.entries.append(scaled)
                # What answers under a part of the update seldom fails under all of it.
                entry.due, entry.period = solver.steps // 2 + entry.key % solver.period, solver.period

    def _is_first_token(self, entry: ScheduledConstraint) -> bool:
        return entry.index == self.block.contexts[entry.key][0][0]
