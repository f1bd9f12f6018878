"""Eq. 4 to 6: the directions that old knowledge, K₀, occupies, and the update that keeps out of them.

Activations and values are rows here, and columns in the paper.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice

import torch
from torch import Tensor

from pree_hf.editing.calibration_cache import Tensors, cached
from pree_hf.editing.calibration_texts import CalibrationText, HeldOut, Sampler, held_out, write_texts
from pree_hf.editing.config import EditConfig
from pree_hf.editing.covariance import refuse_overflow
from pree_hf.models.layers import Decoder
from pree_hf.models.precision import fast_arithmetic
from pree_hf.progress import progress_bar


def preserved_knowledge(
    decoder: Decoder, texts: Sequence[CalibrationText], config: EditConfig, progress: bool
) -> tuple[list[torch.Tensor], HeldOut, bool]:
    """The occupied directions at each projection, the held-out texts, and whether they were cached."""
    texts = _enough(texts, config.paper.tokens_a_neuron * max(one.inputs for one in decoder.projections))
    threshold = config.paper.null_threshold

    def compute() -> tuple[Tensors, HeldOut]:
        moments, occupied = [SecondMoment(one.inputs, one.device) for one in decoder.projections], []
        total, sampler = sum(max(1, text.to_write) for text in texts), Sampler(config.calibration)
        with fast_arithmetic(decoder.model), progress_bar("Calibrating", total, progress) as advance:
            written = write_texts(decoder, texts, [one.add for one in moments], sampler, advance)
        with progress_bar("Finding null spaces", len(moments), progress) as advance:
            while moments:
                occupied.append(occupied_directions(moments.pop(0).mean(), threshold).cpu())
                advance(1)
        return {"occupied": occupied}, held_out(texts, written, config.calibration)

    tensors, held, was_cached = cached(decoder, texts, config.calibration, {"threshold": threshold}, compute)
    return tensors["occupied"], held, was_cached


def _enough(texts: Sequence[CalibrationText], tokens: int) -> list[CalibrationText]:
    """Where the model writes its own text, have it go on until there are about this many tokens."""
    starts = [replace(one, held_out=False) for one in texts if one.to_write and not one.chat]
    if not starts:
        return list(texts)
    short = tokens - sum(len(one.tokens) + one.to_write for one in texts)
    return [*texts, *islice(cycle(starts), max(0, short // starts[0].to_write))]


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
    refuse_overflow(moment)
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
