"""Which slices of a suspect the owner's test reads: a few from every depth, at places no thief can guess."""

import random
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, zip_longest
from typing import NamedTuple

from pree_hf.marks.locating import Locator, Piece, Stored, numbers_in
from pree_hf.marks.signs import BLOCK_WEIGHTS

# Enough to match the columns of a permuted matrix by.
_ROWS_IF_PERMUTED = 32
# A slice of plain weights costs less.
_CHEAP_BYTES = 2**20
_GOLDEN = (5**0.5 - 1) / 2


class Slice(NamedTuple):
    piece: Piece
    start: int
    stop: int

    @property
    def cost(self) -> int:
        return self.piece.cost(self.start, self.stop)


def slice_cost(stored: Stored) -> int:
    return stored.cost(0, min(stored.rows, max(1, BLOCK_WEIGHTS // stored.columns)))


def by_depth(locator: Locator, seed: bytes) -> list[Stored]:
    """One matrix of each layer, then a second, and so on. Any first few layers are spread over the depth."""
    layers: defaultdict[tuple[int, ...], list[Stored]] = defaultdict(list)
    for stored in locator.candidates:
        layers[tuple(numbers_in(stored.name)[:1])].append(stored)
    # Embeddings and heads carry no mark. They come last, as a thief's names may have no numbers.
    outside = layers.pop((), [])

    def shuffled(some: list[Stored]) -> list[Stored]:
        return sorted(some, key=lambda one: (max(slice_cost(one), _CHEAP_BYTES), _drawn(seed, one).random()))

    spread = sorted(enumerate(sorted(layers)), key=lambda layer: layer[0] * _GOLDEN % 1)
    turns = zip_longest(*(shuffled(layers[number]) for _, number in spread))
    return [*filter(None, chain.from_iterable(turns)), *shuffled(outside)]


def slices_of(piece: Piece, seed: bytes, permuted: bool) -> Iterator[Slice]:
    """All of a piece, from a random slice on. Where a slice costs about as much as all, it is one slice."""
    height = min(piece.rows, max(_ROWS_IF_PERMUTED if permuted else 1, BLOCK_WEIGHTS // piece.stored.columns))
    if 2 * piece.cost(0, height) > piece.cost(0, piece.rows):
        height = piece.rows
    starts = range(0, piece.rows, height)
    first = _drawn(seed, piece.stored).randrange(max(1, piece.rows // height))
    for start in chain(starts[first:], starts[:first]):
        yield Slice(piece, start, min(piece.rows, start + height))


def _drawn(seed: bytes, stored: Stored) -> random.Random:
    return random.Random(seed + stored.name.encode(errors="replace"))
