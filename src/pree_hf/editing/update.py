"""The change to the weights while it is being solved for. The model feels it through hooks."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from pree_hf.editing.calibration import Calibration
from pree_hf.editing.config import SolverConfig
from pree_hf.editing.covariance import InverseMoment
from pree_hf.editing.preserved import PreservedRows
from pree_hf.models.layers import Decoder
from pree_hf.models.offload import whole_input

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
