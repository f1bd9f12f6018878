"""Finding the marked matrices among a checkpoint's, which may be renamed, fused or at another depth.

A matrix is known by its sketch: the signs of its first weights, which were noted before it was marked.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from pree_hf.keys.mark import SKETCH_BITS, MarkedMatrix
from pree_hf.tensors.base import Matrix, Values, Weights

# The mean agreement of signs. Chance gives 0, with a standard deviation of 1/16.
SAME_SKETCH = 0.4
# No read fetches more. A format that packs columns together is read a whole matrix at a time.
MAX_READ_BYTES = 2**28
_KEPT_READS = 96
_LARGEST_KEPT = 2**19
# Each costs a request.
_MOST_SEARCHED = 2048
# Of numbered matrices of one shape in one layer.
_MOST_ALIKE = 4
_NUMBER = re.compile(r"(?<![A-Za-z0-9])[0-9]{1,9}(?![A-Za-z0-9])")


def sketch_of(first_weights: Values) -> bytes:
    return np.packbits(first_weights.ravel()[:SKETCH_BITS] > 0).tobytes().ljust(SKETCH_BITS // 8, b"\0")


def sign_agreement(sketches: Values, signs: Values) -> Values:
    """Of one sketch, or of each in a row of its own. A weight of 0 counts neither way."""
    return sketches @ signs / max(1, SKETCH_BITS * abs(signs).sum()) ** 0.5


def numbers_in(name: str) -> list[int]:
    """The layer's, and then an expert's."""
    return list(map(int, _NUMBER.findall(name)))


def depth_of(name: str) -> int:
    return sum(numbers_in(name)[:1])


def _role_of(name: str) -> str:
    """What follows the layer's number."""
    return _NUMBER.split(name, maxsplit=1)[-1]


class Stored:
    """One matrix of a checkpoint, or its transpose. Several marks share what is read of it."""

    def __init__(self, name: str, matrix: Matrix, transposed: bool) -> None:
        self.name, self._matrix, self.transposed = name, matrix, transposed
        self.rows, self.columns = (matrix.rows, matrix.columns)[:: -1 if transposed else 1]
        self.depth, self.role = depth_of(name), _role_of(name)
        self._firsts: dict[int, Values] = {}

    def read(self, start: int, stop: int, width: int | None = None) -> Values:
        if self.transposed:
            return self._matrix.read(0, width or self.columns)[:, start:stop].T
        return self._matrix.read(start, stop, width)

    def cost(self, start: int, stop: int, width: int | None = None) -> int:
        if self.transposed:
            return self._matrix.cost(0, width or self.columns)
        return self._matrix.cost(start, stop, width)

    def first_signs(self, row: int) -> Values:
        """Of the weights from this row on, with zeros for any that are missing or cannot be read."""
        if row not in self._firsts:
            signs = np.zeros(SKETCH_BITS, np.float32)
            if self.cost_of_first(row) <= MAX_READ_BYTES:
                found = np.sign(np.nan_to_num(self.read(*self._first(row)).ravel()[:SKETCH_BITS]))
                signs[: len(found)] = found
            self._firsts[row] = signs
        return self._firsts[row]

    def cost_of_first(self, row: int) -> int:
        return self.cost(*self._first(row))

    def _first(self, row: int) -> tuple[int, int, int]:
        return row, min(self.rows, row - (-SKETCH_BITS // self.columns)), min(self.columns, SKETCH_BITS)


class Reader:
    """A checkpoint's matrices, with a memory of the latest small reads. Threads may share one."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self._kept = lru_cache(_KEPT_READS)(Stored.read)

    @cached_property
    def upright(self) -> dict[str, Stored]:
        """Of experts that are stored one by one, only the first few: the others cannot be placed."""
        found, taken = {}, Counter[tuple[int, int, int]]()
        for name in sorted(self.weights.matrices, key=lambda name: numbers_in(name)[1:]):
            matrix = self.weights.matrices[name]
            taken[kind := (depth_of(name), matrix.rows, matrix.columns)] += 1
            if (
                matrix.rows
                and matrix.columns
                and (taken[kind] <= _MOST_ALIKE or not any(numbers_in(name)[1:]))
            ):
                found[name] = Stored(name, matrix, False)
        return found

    @cached_property
    def transposed(self) -> list[Stored]:
        return [Stored(name, self.weights.matrices[name], True) for name in self.upright]

    def read(self, stored: Stored, start: int, stop: int) -> Values:
        small = (stop - start) * stored.columns <= _LARGEST_KEPT
        return self._kept(stored, start, stop) if small else stored.read(start, stop)


class Piece(NamedTuple):
    """The first `rows` rows of the marked matrix `index`, which lie in `stored` from row `offset` on."""

    index: int  # type: ignore[assignment]
    stored: Stored
    offset: int
    rows: int

    def cost(self, start: int, stop: int) -> int:
        return self.stored.cost(self.offset + start, self.offset + stop)


class Locator:
    """Pairs one mark's matrices with one checkpoint's. It sees no sign, so its choices cost no p-value."""

    def __init__(self, matrices: Sequence[MarkedMatrix], transposed: bool, reader: Reader) -> None:
        self.matrices, self.reader = matrices, reader
        self._by_width: defaultdict[int, list[int]] = defaultdict(list)
        for index, matrix in enumerate(matrices):
            self._by_width[matrix.columns].append(index)
        self._by_name = {matrix.name: index for index, matrix in enumerate(matrices)}
        every = [*reader.upright.values(), *(reader.transposed if transposed else ())]
        # Those that could hold a marked matrix.
        self.candidates = [one for one in every if one.columns in self._by_width]
        self._sketches: dict[int, Values] = {}
        self._found: dict[int, Piece | None] = {}
        self._pieces: dict[Stored, list[Piece]] = {}

    def pieces_in(self, stored: Stored) -> list[Piece]:
        """One, or several if matrices were fused into it. Of one that was split, only the start is found."""
        if stored not in self._pieces:
            self._pieces[stored] = list(self._walk(stored))
        return self._pieces[stored]

    def namesake(self, stored: Stored) -> Piece | None:
        """What it is by its name and shape alone. Permuting a matrix changes its sketch."""
        index = self._by_name.get(stored.name)
        if index is None or self.matrices[index][1:3] != (stored.rows, stored.columns):
            return None
        return Piece(index, stored, 0, stored.rows)

    def nearest(self, index: int, shift: int = 0) -> list[Stored]:
        """Where a marked matrix might lie, the likeliest first, if its layer has moved by about `shift`."""
        wanted = self.matrices[index]
        depth, role = depth_of(wanted.name) + shift, _role_of(wanted.name)

        def distance(one: Stored) -> tuple[int, bool, bool, str]:
            apart = min(abs(one.depth - depth), 1 + abs(one.depth - depth + shift))
            return apart, one.role != role, one.rows != wanted.rows, one.name

        fitting = (one for one in self.candidates if one.columns == wanted.columns)
        return sorted(fitting, key=distance)[:_MOST_SEARCHED]

    def find(self, index: int) -> Piece | None:
        """By its sketch, or else by its name. Where all names and shapes are as they were, by its name."""
        if index not in self._found:
            named = self.reader.upright.get(self.matrices[index].name)
            by_name = self.namesake(named) if named else None
            places = () if self._same_layout else self.nearest(index)
            pieces = (piece for one in places for piece in self.pieces_in(one))
            self._found[index] = next((piece for piece in pieces if piece.index == index), by_name)
        return self._found[index]

    @cached_property
    def _same_layout(self) -> bool:
        deepest = max((one.depth for one in self.candidates), default=0)
        named = (self.reader.upright.get(one.name) for one in self.matrices)
        unmoved = deepest == max(depth_of(one.name) for one in self.matrices)
        return unmoved and all(one and self.namesake(one) for one in named)

    def read(self, piece: Piece, start: int, stop: int) -> Values:
        return self.reader.read(piece.stored, piece.offset + start, piece.offset + stop)

    def rows_of(self, index: int, start: int, stop: int) -> Values | None:
        """These rows of a marked matrix, if the checkpoint has them and they can be read."""
        piece = self.find(index)
        if not piece or stop > piece.rows or piece.cost(start, stop) > MAX_READ_BYTES:
            return None
        return self.read(piece, start, stop)

    def _walk(self, stored: Stored) -> Iterator[Piece]:
        offset, indices, seen = 0, self._by_width[stored.columns], set()
        while offset < stored.rows:
            agreement = sign_agreement(self._sketches_of(stored.columns), stored.first_signs(offset))
            index = indices[int(agreement.argmax())]
            if agreement.max() < SAME_SKETCH or index in seen:
                return
            seen.add(index)
            rows = min(self.matrices[index].rows, stored.rows - offset)
            yield Piece(index, stored, offset, rows)
            offset += rows

    def _sketches_of(self, width: int) -> Values:
        if width not in self._sketches:
            packed = b"".join(self.matrices[index].sketch for index in self._by_width[width])
            bits = np.unpackbits(np.frombuffer(packed, np.uint8)).reshape(-1, SKETCH_BITS)
            self._sketches[width] = bits.astype(np.float32) * 2 - 1
        return self._sketches[width]
