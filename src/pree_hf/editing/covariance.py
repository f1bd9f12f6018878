"""Second moments, gathered in a stream and kept as their damped inverses.

A narrow layer's moment is inverted whole. A wide one, which takes 0.8 GB at 8B parameters, is never formed:
it is modelled as its strongest directions (a Nyström sketch) plus the diagonal that they leave over.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from pree_hf.editing.config import CalibrationConfig
from pree_hf.errors import ModelError
from pree_hf.models.precision import faster_dtype

_SKETCH_SHIFT = 1e-6

Solve = Callable[[torch.Tensor], torch.Tensor]


def moment_rows(width: int, config: CalibrationConfig) -> int:
    """How many rows of this width a moment takes."""
    return width if width <= config.widest_whole else config.sketch_rank


class InverseMoment(NamedTuple):
    """The inverse is `matrix` if `diagonal` is empty, and otherwise `diag(diagonal) - matrixᵀ matrix`."""

    matrix: torch.Tensor
    diagonal: torch.Tensor

    def narrowed(self, device: torch.device, held: torch.dtype) -> "InverseMoment":
        """In bfloat16 where that is faster, or where the weights are held in it for want of room."""
        if len(self.diagonal):
            # The sketched form is a difference of nearly equal terms, which half precision would ruin.
            return self
        dtype = held if held == torch.bfloat16 else faster_dtype(device, torch.float32)
        return self._replace(matrix=self.matrix.to(dtype))

    def solver(self, device: torch.device, held: torch.dtype, preserved: torch.Tensor) -> Solve:
        """A function that multiplies rows by `(moment + preservedᵀ preserved)⁻¹`."""
        diagonal, matrix = self.diagonal.to(device), self.narrowed(device, held).matrix.to(device)

        def solve(rows: torch.Tensor) -> torch.Tensor:
            rows = rows.to(matrix)
            return rows * diagonal - rows @ matrix.T @ matrix if len(diagonal) else rows @ matrix

        if not len(preserved):
            return solve
        preserved = preserved.to(device, torch.float32)
        solved = solve(preserved) if len(diagonal) else preserved @ self.matrix.to(preserved)
        correction = _woodbury(preserved, solved)
        if not len(diagonal):
            matrix = self.matrix.to(preserved).addmm(correction.T, correction, alpha=-1).to(matrix)
            return solve
        return lambda rows: solve(rows) - rows.to(matrix) @ correction.T @ correction


class MomentSum:
    """Gathers the mean outer product of rows."""

    def __init__(self, width: int, device: torch.device, config: CalibrationConfig) -> None:
        self._sum = torch.zeros(moment_rows(width, config), width, device=device)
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

    def inverse(self, own_share: float, mean_share: float, squared: bool = False) -> InverseMoment:
        """Each diagonal entry is first raised by these shares of itself and of a typical entry.

        With `squared`, a whole moment M counts as `M + M² / typical entry`. Harm grows faster than M says in
        the directions that most tokens share, since a change to every token adds up through attention.
        """
        matrix, diagonal = self._sum / self._count, self._squares / self._count
        refuse_overflow(matrix)
        damping = own_share * diagonal + mean_share * diagonal.median() + 1e-20
        if self._probe_scale is None:
            inverse = torch.cholesky_inverse(_cholesky(matrix, damping))
            if squared:
                # 1 / (m + m² / t) = 1 / m - 1 / (m + t)
                inverse -= torch.cholesky_inverse(_cholesky(matrix, diagonal.median() + 1e-20))
            return InverseMoment(inverse.cpu(), torch.zeros(0))

        core = matrix @ self._probes().T
        # The shift drops the directions that only rounding gave.
        lower = _cholesky(core, core.diagonal().sum().expand(len(core)) * _SKETCH_SHIFT + 1e-20)
        factor = torch.linalg.solve_triangular(lower, matrix, upper=False)
        rest = 1 / ((diagonal - factor.square().sum(0)).clamp(min=0) + damping)
        return InverseMoment(_woodbury(factor, factor * rest).cpu(), rest.cpu())

    def _probes(self) -> torch.Tensor:
        """The same random directions each time. Drawing them again is cheaper than holding them."""
        assert self._probe_scale is not None
        generator = torch.Generator(self._sum.device).manual_seed(0)
        return torch.randn(self._sum.shape, generator=generator, device=self._sum.device) * self._probe_scale


def refuse_overflow(moment: torch.Tensor) -> None:
    if not moment.isfinite().all():
        raise ModelError("The model overflows on ordinary text. Load it in bfloat16 or float32.")


def _woodbury(rows: torch.Tensor, solved: torch.Tensor) -> torch.Tensor:
    """Z such that `(M + rowsᵀ rows)⁻¹ = M⁻¹ - Zᵀ Z`, given `solved = rows M⁻¹`."""
    core = _cholesky(rows @ solved.T, rows.new_ones(len(rows)))
    return torch.linalg.solve_triangular(core, solved, upper=False)


def _cholesky(matrix: torch.Tensor, damping: torch.Tensor) -> torch.Tensor:
    """Of `matrix + diag(damping)`, with more damping if rounding has left the sum indefinite."""
    for factor in (1, 4, 16, 64, 256):
        matrix.diagonal().add_(damping, alpha=factor)
        lower, failed = torch.linalg.cholesky_ex(matrix)
        if not failed:
            return lower
    raise ModelError("The model's activations are too degenerate to edit. Load it in float32.")
