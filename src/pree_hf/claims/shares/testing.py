"""The test of a claim's share, at a cost that neither the claim nor a checkpoint can raise past a bound.

The claimant runs it too, so that no share is spent on a claim that a checker could not finish.
"""

import hashlib
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pree_hf.errors import ModelError
from pree_hf.keys.mark import parse_matrices
from pree_hf.keys.mark_claim import SHARE_TRIES, MarkClaim
from pree_hf.marks.locating import Locator, Reader
from pree_hf.marks.shares import Reference, share_log10_p
from pree_hf.marks.signs import Signs
from pree_hf.tensors.base import Matrix, Values, Weights

# An honest test reads a few hundredths of these, unless a format is read a whole matrix at a time.
_MOST_SUSPECT_BYTES, _MOST_BASE_BYTES = 2**32, 2**30
_MOST_READS = 2**14
# A read may be compared with the sketch of every matrix that the claim lists.
_MOST_COMPARISONS = 2**28
# Each block may be looked for in all of them.
_MOST_STORED = 2**13


class ShareResult(NamedTuple):
    log10_p: float
    # The digest of all that was read of the suspect.
    rows: str


def committed_reference(claim: MarkClaim, base: Weights) -> Reference:
    """Raises unless it has the committed digest. Any other could be the suspect less the claimant's signs."""
    locator = _locator(claim, base, _Meter(claim, _MOST_BASE_BYTES))
    reference = Reference(locator, claim.share, bytes.fromhex(claim.salt))
    if reference.digest.hex() != claim.reference:
        raise ModelError("Its weights are not those that the claim commits to.")
    return reference


def score_share(
    claim: MarkClaim, suspect: Weights, reference: Reference | None, enough: float
) -> ShareResult:
    """Reads until the p-value is `enough`."""
    locator = _locator(claim, suspect, meter := _Meter(claim, _MOST_SUSPECT_BYTES))
    signs = Signs(tuple(locator.matrices), {claim.share: claim.share_key})
    log10_p = share_log10_p(locator, signs, bytes.fromhex(claim.salt), reference, SHARE_TRIES, enough)
    return ShareResult(log10_p, meter.hash.hexdigest())


class _Meter:
    def __init__(self, claim: MarkClaim, most_bytes: int) -> None:
        self._reads, self._bytes = min(_MOST_READS, _MOST_COMPARISONS // len(claim.matrices)), most_bytes
        self.hash = hashlib.sha256()

    def charge(self, cost: int) -> None:
        self._reads, self._bytes = self._reads - 1, self._bytes - cost
        if min(self._reads, self._bytes) < 0:
            raise ModelError("The claim would have more of it read than a check may take.")


class _Metered(Matrix):
    def __init__(self, matrix: Matrix, meter: _Meter) -> None:
        self._matrix, self._meter, self.rows, self.columns = matrix, meter, matrix.rows, matrix.columns

    def read(self, start: int, stop: int, width: int | None = None) -> Values:
        self._meter.charge(self.cost(start, stop, width))
        values = self._matrix.read(start, stop, width)
        self._meter.hash.update(np.ascontiguousarray(values).data)
        return values

    def cost(self, start: int, stop: int, width: int | None = None) -> int:
        return self._matrix.cost(start, stop, width)


def _locator(claim: MarkClaim, weights: Weights, meter: _Meter) -> Locator:
    metered = {name: _Metered(matrix, meter) for name, matrix in weights.matrices.items()}
    reader = Reader(replace(weights, matrices=metered))
    if len(reader.upright) > _MOST_STORED:
        raise ModelError(f"It declares a huge model: it has over {_MOST_STORED:,} matrices.")
    return Locator(parse_matrices(tuple(claim.matrices)), claim.transposed, reader)
