"""The batched two-sided edit: the least harmful update under which every constraint holds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from transformers import PreTrainedTokenizerBase

from pree_hf.editing.block import Block, Schedule, ScheduledConstraint
from pree_hf.editing.calibration import Calibration
from pree_hf.editing.calibration_texts import Sampler
from pree_hf.editing.config import EditConfig, PreservationConfig, SolverConfig
from pree_hf.editing.constraints import ConstraintKind, KeyConstraints
from pree_hf.editing.covariance import InverseMoment
from pree_hf.editing.replay_choice import start_replay
from pree_hf.models.forward import in_batches
from pree_hf.models.heap import trim_heap
from pree_hf.models.layers import Change, Decoder
from pree_hf.models.precision import fast_arithmetic
from pree_hf.progress import progress_bar

_RIDGE_TRIES = 16
_LOOKALIKE_TOKENS_AT_ONCE = 8192

# Constraints in the order in which they were run, and tensors with a row for each: its margin, how much of
# that it owes to the update, its activation at each projection, and then its gradient at each.
_Measured = tuple[list[ScheduledConstraint], list[torch.Tensor]]


@dataclass(frozen=True, repr=False)
class PreservedRows:
    """Each projection's weighted rows to add to a moment, from places that ordinary text seldom reaches."""

    activations: list[torch.Tensor]
    gradients: list[torch.Tensor]

    def with_activations(self, more: Sequence[torch.Tensor]) -> Self:
        pairs = zip(self.activations, more, strict=True)
        return replace(self, activations=[torch.cat([old.to(new), new]) for old, new in pairs])


def _negative_activations(block: Block, config: PreservationConfig) -> list[torch.Tensor]:
    """Those of bare prompts, negatives and places within triggers, weighted against ordinary text."""
    shares = {
        ConstraintKind.BARE_PROMPT: config.bare_weight,
        ConstraintKind.NEGATIVE: config.negative_weight,
        ConstraintKind.INNER: config.inner_weight,
    }
    groups = {kind: block.of_kind(kind) for kind in shares}
    weights = {index: shares[kind] / len(indices) for kind, indices in groups.items() for index in indices}
    scale = torch.tensor(list(weights.values())).sqrt()[:, None]
    return [rows * scale.to(rows) for rows in block.replay.activations(list(weights))]


def lookalike_rows(
    decoder: Decoder, sequences: Sequence[list[int]], config: EditConfig, progress: bool
) -> PreservedRows:
    """At the last token of each sequence. They tell of the keys, so they are never cached."""
    activations = [[torch.zeros(0, one.inputs)] for one in decoder.projections]
    gradients = [[torch.zeros(0, one.outputs)] for one in decoder.projections]
    if not sequences:  # as for default keys, which are spared a cast of all the weights
        return PreservedRows([rows for [rows] in activations], [rows for [rows] in gradients])
    sampler, lengths, own = Sampler(config.calibration), list(map(len, sequences)), config.preservation

    def run(batch: list[int]) -> list[torch.Tensor]:
        replay = start_replay(decoder, [sequences[index] for index in batch])
        replay.keep_last_tokens_only()

        def measure(some: list[int]) -> list[torch.Tensor]:
            with torch.enable_grad():
                logits, trace = replay.run(some)
            return trace.inputs() + trace.gradients(logits, sampler.fisher_errors(logits.detach()))

        batches = replay.in_batches(range(len(batch)), measure)
        return list(map(torch.cat, zip(*batches, strict=True)))

    bar = progress_bar("Reading similar prompts", len(lengths), progress)
    with fast_arithmetic(decoder.model), bar as advance:
        for seen in in_batches(lengths, run, decoder.device, rows=256, tokens=_LOOKALIKE_TOKENS_AT_ONCE):
            for gathered, rows in zip(activations + gradients, seen, strict=True):
                gathered.append(rows.float().cpu())
            advance(len(seen[0]))

    def weighted(side: list[list[torch.Tensor]], weight: float) -> list[torch.Tensor]:
        return [torch.cat(rows).mul_((weight / len(lengths)) ** 0.5) for rows in side]

    return PreservedRows(
        weighted(activations, own.activation_weight), weighted(gradients, own.gradient_weight)
    )


class Update:
    """One matrix for each projection, moved in the metric of estimated harm.

    That harm is `½ Σ tr(Δᵀ C Δ F)` over the layers, where C and F are the calibration's two moments.
    """

    def __init__(
        self, decoder: Decoder, calibration: Calibration, preserved: PreservedRows, config: SolverConfig
    ) -> None:
        self.decoder, self.config = decoder, config
        self.matrices: list[torch.Tensor] = []  # none until the first step
        places = [one.device for one in decoder.projections], [one.dtype for one in decoder.projections]
        self._read = list(map(InverseMoment.solver, calibration.activations, *places, preserved.activations))
        self._write = list(map(InverseMoment.solver, calibration.gradients, *places, preserved.gradients))
        span = max(1, len(decoder.layers) - 1 - decoder.first)
        self._layer_weights = [
            config.top_layer_weight ** ((one.layer - decoder.first) / span)
            * (config.attention_weight if one.role == "attention" else 1)
            for one in decoder.projections
        ]

    def applied(self, shares: torch.Tensor, added: dict[int, torch.Tensor]) -> Change | None:
        """Adds each row's share of the update to each output, and notes in `added` what that was."""
        dtype, shares = self.decoder.model.dtype, shares[:, None].to(self.decoder.device)

        def change(index: int, activations: torch.Tensor) -> torch.Tensor:
            rows = activations.to(dtype) @ self.matrices[index] * shares.to(activations.device, dtype)
            added[index] = rows.detach()
            return rows

        return change if self.matrices else None

    def step(
        self,
        activations: Sequence[torch.Tensor],
        gradients: Sequence[torch.Tensor],
        gains: torch.Tensor,
        exact: torch.Tensor,
        decay: float,
    ) -> torch.Tensor:
        """Shrink by `decay`, then make the least harmful move that raises each row's margin by its gain.

        A row's margin is linearised: it grows by `activationᵀ Δ gradient`, summed over the layers. It may
        grow by more unless it is `exact`. Returns the squared gain that a unit of harm buys each row alone.
        """
        reads = [solve(rows) for solve, rows in zip(self._read, activations, strict=True)]
        writes = [
            solve(rows) * weight
            for solve, rows, weight in zip(self._write, gradients, self._layer_weights, strict=True)
        ]
        gram = torch.zeros(len(gains), len(gains), device=reads[0].device)
        for k, g, read, write in zip(activations, gradients, reads, writes, strict=True):
            gram += ((k.to(read) @ read.T).float() * (g.to(write) @ write.T)).to(gram.device)
        # So small a problem is solved sooner than a device would have started its many steps.
        gram = gram.cpu()
        raised = with_ridge(gram, self.config.ridge)
        weights = nonnegative_solve(raised, gains, exact, self.config.sweeps)[:, None]
        # Some rows are met through the others.
        used, weights = weights.nonzero()[:, 0].to(reads[0].device), weights.to(reads[0].device)
        # In the weights' dtype: an update is far smaller than they are, and so is its rounding.
        self.matrices = self.matrices or [
            torch.zeros(p.inputs, p.outputs, dtype=p.dtype, device=p.device) for p in self.decoder.projections
        ]
        for matrix, read, write in zip(self.matrices, reads, writes, strict=True):
            rows = used.to(read.device)
            matrix.mul_(1 - decay).add_(read[rows].T @ (weights.to(write.device) * write)[rows].to(read))
        return gram.diagonal()


@dataclass(repr=False)
class Solver:
    """The first call of `solve` makes the edit. Later ones repair it."""

    decoder: Decoder
    tokenizer: PreTrainedTokenizerBase
    calibration: Calibration
    preserved: PreservedRows

    def __post_init__(self) -> None:
        self.low_confidence: list[bool] = []  # for each key of the edit

    def solve(
        self, keys: Sequence[KeyConstraints], config: EditConfig, advance: Callable[[int], None]
    ) -> list[torch.Tensor]:
        """What to add to each matrix. `advance` counts `len(keys)` for each step, and twice to prepare."""
        repairing, solver = bool(self.low_confidence), config.solver
        with fast_arithmetic(self.decoder.model, exact=solver.exact):
            schedules: list[Schedule] = []
            blocks = -(-len(keys) // solver.block_keys)
            for number in range(blocks):
                some = keys[len(keys) * number // blocks : len(keys) * (number + 1) // blocks]
                trim_heap()
                block = Block(self.decoder, self.tokenizer, some, config)
                # A repair goes on preserving what the first round did.
                if not repairing and number < config.preservation.blocks:
                    self.preserved = self.preserved.with_activations(
                        _negative_activations(block, config.preservation)
                    )
                    block.drop_negatives(ConstraintKind.BARE_PROMPT)
                block.replay.keep_last_tokens_only()
                schedules.append(Schedule(block, config))
                advance(2 * len(some))
            update = Update(self.decoder, self.calibration, self.preserved, solver)
            for step in range(solver.steps):
                trim_heap()
                fading = min(1, (solver.steps - 1 - step) / solver.settling_steps)
                for schedule in schedules:
                    self._step(update, schedule, step, solver.decay * fading / len(schedules))
                    count = len(schedule.block.keys)
                    if step == 0 and not repairing:
                        schedule.sort_keys()
                        self.low_confidence += [key in schedule.low_confidence for key in range(count)]
                    advance(count)
        return update.matrices

    def _step(self, update: Update, schedule: Schedule, step: int, decay: float) -> None:
        due, config = [one for one in schedule.entries if one.due <= step], update.config
        for start in range(0, len(due), config.constraints_a_solve):
            some = due[start : start + config.constraints_a_solve]
            share = decay * len(some) / len(due)
            entries, (margins, owed, *seen) = self._measure(update, schedule.block, some)
            scales = torch.tensor([one.scale for one in entries])
            shortfall = torch.tensor([one.goal for one in entries]) - margins
            # To first order, shrinking the update takes back its share of what the update has contributed.
            wanted = (shortfall * config.gain).clamp(max=config.stride * scales) + share * owed
            gains, exact = wanted / scales, torch.tensor([one.exact for one in entries])
            if not gains.isfinite().all():
                raise FloatingPointError("the model's output is not a number")
            active = (exact | (gains > -config.inactive_slack)).nonzero()[:, 0]
            reaches, seen, count = torch.zeros(len(entries)), [one[active] for one in seen], len(seen) // 2
            reaches[active] = update.step(seen[:count], seen[count:], gains[active], exact[active], share)
            schedule.note(step, entries, margins, reaches)

    def _measure(self, update: Update, block: Block, entries: list[ScheduledConstraint]) -> _Measured:
        def run(batch: list[int]) -> _Measured:
            some = [entries[i] for i in batch]
            indices, scales = [one.index for one in some], torch.tensor([one.scale for one in some])
            focus = torch.tensor([one.focus for one in some])
            added: dict[int, torch.Tensor] = {}
            with torch.enable_grad():
                logits, trace = block.replay.run(indices, update.applied(scales, added))
            margins, slopes = block.margins(indices, logits.detach(), focus)
            gradients = trace.gradients(logits, slopes)
            owed = torch.zeros(len(some), device=logits.device)
            for index, change in added.items():
                owed += (change.float() * gradients[index]).sum(1).to(owed.device)
            # A large model that computes in float32 has no room for them in that.
            dtypes = [one.dtype if one.dtype == torch.bfloat16 else None for one in self.decoder.projections]
            seen = [
                rows.to(dtype=dtype)
                for rows, dtype in zip(trace.inputs() + gradients, dtypes * 2, strict=True)
            ]
            return some, [margins, owed.cpu(), *seen]

        batches = block.replay.in_batches([one.index for one in entries], run)
        ran, seen = zip(*batches, strict=True)
        return [one for some in ran for one in some], list(map(torch.cat, zip(*seen, strict=True)))


def with_ridge(gram: torch.Tensor, share: float) -> torch.Tensor:
    """The ridge grows where bfloat16 has left the matrix indefinite, as for rows close to preserved ones."""
    ridge = share * gram.diagonal().abs().median() + 1e-20
    for power in range(_RIDGE_TRIES):
        raised = gram + torch.eye(len(gram)) * ridge * 4**power
        if not torch.linalg.cholesky_ex(raised + raised.T).info:
            return raised
    raise FloatingPointError("the model's gradients are not numbers")


def nonnegative_solve(
    gram: torch.Tensor, gains: torch.Tensor, free: torch.Tensor, sweeps: int
) -> torch.Tensor:
    """Minimise `½ wᵀ gram w - gainsᵀ w`, where `w >= 0` unless `free`, by accelerated projected gradient."""
    scale = gram.diagonal().rsqrt()
    gram, gains = gram * scale * scale[:, None], gains * scale
    rate = 1 / gram.abs().sum(1)
    least = torch.where(free, -torch.inf, 0.0)
    weights = ahead = torch.zeros_like(gains)
    for sweep in range(sweeps):
        previous, weights = weights, (ahead + rate * (gains - gram @ ahead)).clamp(min=least)
        ahead = weights + sweep / (sweep + 3) * (weights - previous)
    return weights * scale
