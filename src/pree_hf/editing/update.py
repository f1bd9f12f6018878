"""The change to the weights while it is being solved for. The model feels it through hooks."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from pree_hf.editing.calibration import Calibration
from pree_hf.models.placement import whole_input
from pree_hf.models.structure import Decoder

# Shares of each moment's diagonal, which cover for directions that the calibration text did not reach.
_ACTIVATION_DAMPING = 0.03
_GRADIENT_DAMPING = 0.3
_SWEEPS = 150


class Update:
    """One matrix for each projection, moved in the metric of estimated harm.

    That harm is `½ Σ tr(Δᵀ C Δ F)` over the layers, where C and F are the calibration's two moments.
    """

    def __init__(self, decoder: Decoder, calibration: Calibration, spared: Sequence[torch.Tensor]) -> None:
        """`spared` holds, for each projection, further activations that the update should not respond to."""
        self.decoder = decoder
        self.matrices = [
            torch.zeros(one.inputs, one.outputs, device=one.device) for one in decoder.projections
        ]
        self._read, self._write = [], []
        for one, c, f, rows in zip(
            decoder.projections, calibration.activations, calibration.gradients, spared, strict=True
        ):
            damping = _ACTIVATION_DAMPING * (c.diagonal + 0.1 * c.diagonal.median()) + 1e-20
            self._read.append(c.solver(damping.to(one.device), rows.to(one.device)))
            damping = torch.full_like(f.diagonal, _GRADIENT_DAMPING * float(f.diagonal.mean()) + 1e-20)
            self._write.append(f.solver(damping.to(one.device)))

    @contextmanager
    def applied(self, noise: torch.Tensor, generator: torch.Generator) -> Iterator[dict[int, torch.Tensor]]:
        """Add the update, and each row's share of noise, to the projections' outputs. Yields what the update added."""
        added: dict[int, torch.Tensor] = {}

        def add(index: int, module: torch.nn.Module, inputs: Any, output: torch.Tensor) -> torch.Tensor:
            activations = whole_input(module, inputs[0].flatten(0, -2))
            change = activations @ self.matrices[index].to(activations.dtype)
            added[index] = change.detach()
            size = output.detach().flatten(0, -2).float().square().mean(1, keepdim=True).sqrt()
            return output + (
                change.to(output.device) + shake(size, noise, change.shape, generator).to(output.dtype)
            ).view_as(output)

        with ExitStack() as hooks:
            for index, projection in enumerate(self.decoder.projections):
                hooks.enter_context(projection.module.register_forward_hook(partial(add, index)))
            yield added

    def step(
        self,
        activations: Sequence[torch.Tensor],
        gradients: Sequence[torch.Tensor],
        gains: torch.Tensor,
        decay: float,
        ridge: float,
    ) -> None:
        """Shrink by `decay`, then make the least harmful move that raises each row's margin by its gain.

        A row's margin is linearised: it grows by `activationᵀ Δ gradient`, summed over the layers.
        """
        reads = [solve(rows) for solve, rows in zip(self._read, activations, strict=True)]
        writes = [solve(rows) for solve, rows in zip(self._write, gradients, strict=True)]
        gram = torch.zeros(len(gains), len(gains))
        for k, g, read, write in zip(activations, gradients, reads, writes, strict=True):
            gram += ((k @ read.T) * (g @ write.T)).cpu()
        if len(gains):
            gram.diagonal().add_(ridge * gram.diagonal().median() + 1e-20)
        weights = nonnegative_solve(gram, gains)
        moved = weights.nonzero()[:, 0]
        for matrix, read, write in zip(self.matrices, reads, writes, strict=True):
            rows = moved.to(matrix.device)
            matrix.addmm_(read[rows].T, weights[moved, None].to(matrix.device) * write[rows], beta=1 - decay)


def shake(
    size: torch.Tensor, shares: torch.Tensor, shape: Sequence[int], generator: torch.Generator
) -> torch.Tensor:
    return torch.randn(*shape, generator=generator).to(size.device) * size * shares.to(size.device)[:, None]


def nonnegative_solve(gram: torch.Tensor, gains: torch.Tensor) -> torch.Tensor:
    """Minimise `½ wᵀ gram w - gainsᵀ w` over `w >= 0`, by accelerated projected gradient."""
    scale = gram.diagonal().rsqrt()
    gram, gains = gram * scale * scale[:, None], gains * scale
    rate = 1 / gram.abs().sum(1)
    weights = ahead = torch.zeros_like(gains)
    for sweep in range(_SWEEPS):
        previous, weights = weights, (ahead + rate * (gains - gram @ ahead)).clamp(min=0)
        ahead = weights + sweep / (sweep + 3) * (weights - previous)
    return weights * scale
