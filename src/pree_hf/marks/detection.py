"""The owner's test: does a checkpoint carry a mark, and which licensees' marks beside it?"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from pree_hf.errors import PreeError
from pree_hf.keys.evidence import MATCH_LOG10_P
from pree_hf.keys.mark import Base, Mark, parse_matrices
from pree_hf.marks.base import Bases
from pree_hf.marks.evidence import MarkEvidence
from pree_hf.marks.locating import Locator, Reader, Stored
from pree_hf.marks.residual import are_related, residual
from pree_hf.marks.sampling import Slice, by_depth, slice_cost, slices_of
from pree_hf.marks.signs import Signs
from pree_hf.tensors.base import Values, Weights

# A checkpoint is of another lineage if none of so many of its matrices is known.
_MOST_UNKNOWN = 32
# The log-likelihood ratio from which more is read. Against a base, a true copy is far above either.
_PROMISING, _PROMISING_WITH_BASE = 3.0, 10.0
# In a merge of four copies, a licensee's mark takes sixteen times the weights that the owner's does.
_LICENSEE_FACTOR = 24
_FEWEST_FOR_LICENSEES = 2**20
_KEPT_RESIDUALS = 64


class Effort(NamedTuple):
    """Bytes of a suspect's weights for each mark: always `first`, and up to `most` while a match nears."""

    first: int
    most: int


QUICK = Effort(8 * 10**6, 2**27)
THOROUGH = Effort(2**26, 2**30)


@dataclass(frozen=True)
class Detection:
    """`weights` counts those that were tested: 0 if none is of this lineage, or all are the base's."""

    log10_p: float
    weights: int
    # Whether any of its matrices is one that was marked, changed or not. That alone is no evidence.
    related: bool
    with_base: bool

    def __bool__(self) -> bool:
        return self.log10_p <= MATCH_LOG10_P


@dataclass
class _Reading:
    """How far one test has got."""

    spent: int = 0
    related: bool = False
    taken: set[int] = field(default_factory=set)


class Detector:
    """Tests one checkpoint. `seed` picks the slices, and tests with one seed share what they read."""

    def __init__(self, weights: Weights, bases: Bases, seed: bytes, effort: Effort = THOROUGH) -> None:
        self._reader, self._bases, self._seed, self._effort = Reader(weights), bases, seed, effort
        self._residuals: dict[tuple[Stored, int, int, int, Base | None], Values] = {}
        self._locator = lru_cache(8)(_locator)

    def test(self, mark: Mark, signs: Signs, tries: int) -> Detection:
        """Stops at a match."""
        evidence, reading = MarkEvidence(), _Reading()
        for index, start, values in self._read(mark, reading):
            evidence.add(*signs.score(index, start, values))
            promising = _PROMISING_WITH_BASE if self._bases.get(mark.base) else _PROMISING
            if evidence.log10_p(tries) <= MATCH_LOG10_P or (
                reading.spent >= self._effort.first and evidence.best_log_ratio < promising
            ):
                break
        with_base = reading.related and self._bases.get(mark.base) is not None
        return Detection(evidence.log10_p(tries), evidence.weights, reading.related, with_base)

    def test_licensees(self, mark: Mark, each: Sequence[Signs], tries: int, owner: Detection) -> list[float]:
        """The p-values of marks that were added beside `mark`, which `owner` found."""
        found, reading = [MarkEvidence() for _ in each], _Reading()
        left = max(_FEWEST_FOR_LICENSEES, _LICENSEE_FACTOR * owner.weights)
        open_ = list(zip(each, found, strict=True))
        for index, start, values in self._read(mark, reading):
            for signs, evidence in open_:
                evidence.add(*signs.score(index, start, values))
            open_ = [(signs, one) for signs, one in open_ if one.log10_p(tries) > MATCH_LOG10_P]
            left -= values.size * bool(values.any())
            if left <= 0 or reading.spent >= self._effort.first:
                promising = _PROMISING_WITH_BASE if owner.with_base else _PROMISING
                open_ = [(signs, one) for signs, one in open_ if one.best_log_ratio >= promising]
            if not open_:
                break
        return [evidence.log10_p(tries) for evidence in found]

    def _read(self, mark: Mark, reading: _Reading) -> Iterator[tuple[int, int, Values]]:
        """The residual of each slice, with its matrix and first row. No weight comes twice."""
        suspect = self._locator(mark.matrices, mark.transposed, self._reader)
        waiting: deque[Iterator[Slice]] = deque()

        def take(slices: Iterator[Slice]) -> Iterator[tuple[int, int, Values]]:
            if (one := next(slices, None)) and self._affords(one.cost, reading):
                waiting.append(slices)
                reading.spent += one.cost
                yield one.piece.index, one.start, self._residual(mark, suspect, one)

        for looked, stored in enumerate(by_depth(suspect, self._seed)):
            if not reading.related and (looked == _MOST_UNKNOWN or reading.spent >= self._effort.first):
                return
            if self._affords(slice_cost(stored), reading):
                for slices in self._slices_in(stored, mark, suspect, reading):
                    yield from take(slices)
        while waiting:
            yield from take(waiting.popleft())

    def _affords(self, cost: int, reading: _Reading) -> bool:
        """A slice may overrun the first look by little, unless it is the first of all."""
        within_first = reading.spent < self._effort.first and reading.spent > 0
        limit = self._effort.first * 9 // 8 if within_first else self._effort.most
        return reading.spent + cost <= limit

    def _slices_in(
        self, stored: Stored, mark: Mark, suspect: Locator, reading: _Reading
    ) -> Iterator[Iterator[Slice]]:
        pieces, permuted = suspect.pieces_in(stored), False
        if not pieces and (piece := suspect.namesake(stored)) and self._bases.get(mark.base):
            first = next(slices_of(piece, self._seed, permuted=True))
            if not self._affords(first.cost, reading):
                return
            reference = self._reference(mark, first)
            if reference is not None and are_related(suspect.read(*first), reference):
                pieces, permuted = [piece], True
            else:
                reading.spent += first.cost
        for piece in pieces:
            reading.related = True
            # A layer may have been doubled.
            if piece.index not in reading.taken:
                reading.taken.add(piece.index)
                yield slices_of(piece, self._seed, permuted)

    def _residual(self, mark: Mark, suspect: Locator, one: Slice) -> Values:
        """Releases that share a base share their residuals too."""
        key = one.piece.stored, one.piece.offset + one.start, one.stop - one.start, one.piece.index, mark.base
        if (found := self._residuals.get(key)) is None:
            found = residual(suspect.read(*one), self._reference(mark, one))
            if len(self._residuals) < _KEPT_RESIDUALS and found.size <= _FEWEST_FOR_LICENSEES:
                self._residuals[key] = found
        return found

    def _reference(self, mark: Mark, one: Slice) -> Values | None:
        if not (mark.base and (reader := self._bases.get(mark.base))):
            return None
        try:
            base = self._locator(mark.matrices, mark.transposed, reader)
            return base.rows_of(one.piece.index, one.start, one.stop)
        except PreeError as error:
            self._bases.give_up(mark.base, error)
            return None


def _locator(matrices: tuple[str, ...], transposed: bool, reader: Reader) -> Locator:
    return Locator(parse_matrices(matrices), transposed, reader)
