"""Second moments, streamed, and the solves that they precondition.

A narrow layer's moment is kept whole. A wide one, which takes 0.8 GB at 8B parameters, is never formed: it is
kept as its strongest directions (a Nyström sketch) plus the diagonal that they leave over.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from pree_hf.errors import ModelError
from pree_hf.models.arithmetic import faster_dtype

WIDEST_WHOLE = 3072
SKETCH_RANK = 1024

Solve = Callable[[torch.Tensor], torch.Tensor]


def moment_rows(width: int) -> int:
    """How many rows of this width a moment takes."""
    return width if width <= WIDEST_WHOLE else SKETCH_RANK


@dataclass(frozen=True)
class Moment:
    """`matrix` is the moment if square. Otherwise `matrixᵀ matrix` is, apart from the diagonal."""

    matrix: torch.Tensor
    diagonal: torch.Tensor

    def solver(self, damping: torch.Tensor, spared: torch.Tensor | None = None) -> Solve:
        """A function that multiplies rows by `(moment + diag(damping) + sparedᵀ spared)⁻¹`."""
        matrix, diagonal = self.matrix.to(damping.device), self.diagonal.to(damping.device)
        spared = matrix[:0] if spared is None else spared
        if len(matrix) == len(diagonal):
            inverse = torch.cholesky_inverse(_cholesky(matrix.addmm(spared.T, spared), damping))
            return lambda rows: rows @ inverse
        # Woodbury's identity.
        scale = ((diagonal - matrix.square().sum(0)).clamp(min=0) + damping).rsqrt()
        factor = torch.cat([matrix, spared]) * scale
        core = _cholesky(factor @ factor.T, factor.new_ones(len(factor)))
        basis = torch.linalg.solve_triangular(core, factor, upper=False)
        return lambda rows: (rows * scale - (rows * scale) @ basis.T @ basis) * scale


class MomentSum:
    """Gathers the mean outer product of rows."""

    def __init__(self, width: int, device: torch.device) -> None:
        self._sum = torch.zeros(moment_rows(width), width, device=device)
        self._squares = torch.zeros(width, device=device)
        self._count = 0
        self._probe_scale: torch.Tensor | None = None

    def add(self, rows: torch.Tensor) -> None:
        rows = rows.to(self._sum.device)
        precise = rows.float()
        squares = precise.square()
        if len(self._sum) == len(self._squares):
            # float16 would overflow.
            fast = rows.to(faster_dtype(rows.device, torch.float32))
            self._sum += fast.T @ fast
        else:
            if self._probe_scale is None:
                # A few huge coordinates would otherwise use up the probes' precision.
                spread = squares.mean(0)
                self._probe_scale = (spread + spread.median() + 1e-20).rsqrt()
            self._sum.addmm_(self._probes() @ precise.T, precise)
        self._squares += squares.sum(0)
        self._count += len(rows)

    def result(self) -> Moment:
        matrix = self._sum / self._count
        if not matrix.isfinite().all():
            raise ModelError(
                "The model's activations overflow on ordinary text. Load it in bfloat16 or float32."
            )
        if self._probe_scale is not None:
            values, vectors = torch.linalg.eigh((matrix @ self._probes().T).cpu().double())
            kept = values > values[-1] * 1e-6
            matrix = (vectors[:, kept] * values[kept].rsqrt()).T.to(matrix) @ matrix
        return Moment(matrix.cpu(), self._squares.cpu() / self._count)

    def _probes(self) -> torch.Tensor:
        """The same random directions each time. Drawing them again is cheaper than holding them."""
        assert self._probe_scale is not None
        generator = torch.Generator(self._sum.device).manual_seed(0)
        return torch.randn(self._sum.shape, generator=generator, device=self._sum.device) * self._probe_scale


def _cholesky(matrix: torch.Tensor, damping: torch.Tensor) -> torch.Tensor:
    """Of `matrix + diag(damping)`, with more damping if rounding has left the sum indefinite."""
    for factor in (1, 4, 16, 64):
        matrix.diagonal().add_(damping, alpha=factor)
        lower, failed = torch.linalg.cholesky_ex(matrix)
        if not failed:
            return lower
    raise ModelError("The model's activations are too degenerate to edit. Load it in float32.")
