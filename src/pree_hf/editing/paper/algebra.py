"""Eq. 4 to 6. Activations and values are rows here, and columns in the paper."""

import torch
from torch import Tensor


class SecondMoment:
    """Gathers `K₀K₀ᵀ`, as a mean over tokens."""

    def __init__(self, width: int, device: torch.device) -> None:
        self._sum, self._count = torch.zeros(width, width, device=device), 0

    def add(self, rows: Tensor) -> None:
        # In half precision, the rounding of the few huge activations would drown the small eigenvalues.
        rows = rows.to(self._sum)
        self._sum.addmm_(rows.T, rows)
        self._count += len(rows)

    def mean(self) -> Tensor:
        return self._sum / self._count


def occupied_directions(moment: Tensor, threshold: float) -> Tensor:
    """Orthonormal rows U that span all but the moment's null space, so that Eq. 6 has `P = I - UᵀU`."""
    values, vectors = torch.linalg.eigh(moment)
    return vectors[:, values >= threshold].T.contiguous()


def project(rows: Tensor, occupied: Tensor) -> Tensor:
    """Eq. 6: `rows P`."""
    return rows - rows @ occupied.T @ occupied


def closed_form(activations: Tensor, residuals: Tensor, occupied: Tensor, ridge: float) -> Tensor:
    """Eq. 5, as inputs by outputs: the Δ in the null space that minimises `‖K Δ - R‖² + ridge ‖Δ‖²`.

    The inverse is moved past K, which leaves a system with a row for each key and not for each neuron.
    """
    free = project(activations, occupied)
    exact = free.cpu().double()
    gram = exact @ exact.T
    gram.diagonal().add_(ridge)
    return free.T @ torch.linalg.solve(gram, residuals.cpu().double()).to(free)
