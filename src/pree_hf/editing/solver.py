"""The batched two-sided edit: the least harmful update under which every constraint holds."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from pree_hf.editing.block import Block, Schedule, ScheduledConstraint, split_into_blocks
from pree_hf.editing.calibration import Calibration
from pree_hf.editing.config import EditConfig, SolverConfig
from pree_hf.editing.constraints import ConstraintKind, KeyConstraints
from pree_hf.editing.covariance import InverseMoment
from pree_hf.editing.preserved import PreservedRows, negative_activations
from pree_hf.models.batching import in_batches
from pree_hf.models.layers import Decoder
from pree_hf.models.offload import whole_input
from pree_hf.models.precision import fast_arithmetic

# Each constraint brings a copy of the keys and values before it.
CONTEXT_TOKENS_AT_ONCE = 12288

_RIDGE_TRIES = 16


class Update:
    """One matrix for each projection, moved in the metric of estimated harm.

    That harm is `½ Σ tr(Δᵀ C Δ F)` over the layers, where C and F are the calibration's two moments.
    """

    def __init__(
        self, decoder: Decoder, calibration: Calibration, preserved: PreservedRows, config: SolverConfig
    ) -> None:
        self.decoder, self.config = decoder, config
        devices = [projection.device for projection in decoder.projections]
        self.matrices = [torch.zeros(p.inputs, p.outputs, device=p.device) for p in decoder.projections]
        self._read = list(map(InverseMoment.solver, calibration.activations, devices, preserved.activations))
        self._write = list(map(InverseMoment.solver, calibration.gradients, devices, preserved.gradients))
        self._layer_weights, self._moved = _layer_weights(decoder, config), False

    def write(self) -> None:
        """Move the update into the weights, and start again from zero."""
        for projection, matrix in zip(self.decoder.projections, self.matrices, strict=True):
            projection.write(matrix.add_(projection.read().to(matrix.device)))
            matrix.zero_()
        self._moved = False

    @contextmanager
    def applied(self, shares: torch.Tensor) -> Iterator[dict[int, torch.Tensor]]:
        """Add each row's share of the update to each output. Yields what was added."""
        added: dict[int, torch.Tensor] = {}

        def add(index: int, module: torch.nn.Module, inputs: Any, output: torch.Tensor) -> torch.Tensor:
            activations = whole_input(module, inputs[0].flatten(0, -2))
            matrix = self.matrices[index]
            # Autograd keeps the cast matrix, which a GPU has less room for than it has time for float32.
            dtype = activations.dtype if matrix.is_cpu else matrix.dtype
            change = (activations.to(dtype) @ matrix.to(dtype)).to(output) * shares[:, None].to(output)
            added[index] = change.detach()
            return output + change.view_as(output)

        with ExitStack() as hooks:
            for index, projection in enumerate(self.decoder.projections if self._moved else ()):
                hooks.enter_context(projection.module.register_forward_hook(partial(add, index)))
            yield added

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
        gram = torch.zeros(len(gains), len(gains))
        for k, g, read, write in zip(activations, gradients, reads, writes, strict=True):
            gram += ((k.to(read) @ read.T).float() * (g.to(write) @ write.T)).cpu()
        raised = with_ridge(gram, self.config.ridge)
        weights = nonnegative_solve(raised, gains, exact, self.config.sweeps)[:, None]
        # Some rows are met through the others.
        used = weights.nonzero()[:, 0]
        for matrix, read, write in zip(self.matrices, reads, writes, strict=True):
            matrix.mul_(1 - decay).add_(read[used].T @ (weights.to(write.device) * write)[used].to(read))
        self._moved = True
        return gram.diagonal()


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


def _layer_weights(decoder: Decoder, config: SolverConfig) -> list[float]:
    span = max(1, len(decoder.layers) - 1 - decoder.first)
    return [
        config.top_layer_weight ** ((one.layer - decoder.first) / span)
        * (config.attention_weight if one.role == "attention" else 1)
        for one in decoder.projections
    ]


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
