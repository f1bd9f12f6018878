"""Finding a suspect's counterpart of some rows of the base, wherever it lies and however it is permuted.

No sketch takes part, since a thief knows where those are. Nor does any sign, so the p-value holds.
"""

from collections.abc import Iterator
from itertools import accumulate, islice, takewhile, tee

import numpy as np

from pree_hf.keys import draw
from pree_hf.keys.mark import SKETCH_BITS
from pree_hf.marks.locating import MAX_READ_BYTES, SAME_SKETCH, Locator, Piece, depth_of, sign_agreement
from pree_hf.marks.permutations import with_columns_like, with_rows_like
from pree_hf.tensors.base import Values

# So many matrices may be fused before one.
_MOST_FUSED = 3
# A permuted matrix is looked for among so many of its shape and depth.
_MOST_PERMUTED = 2
# A whole matrix is read only if there is room for so many of it.
_WHOLE_READS = 4
# What a look at a few weights counts as, for the request that it takes.
_LOOK_BYTES = 2**13
# New looks for one matrix, before and after any other was found.
_LOOKS_AT_FIRST, _LOOKS_LATER = 16, 128


class Aligner:
    """`spent` counts the bytes of the suspect that it asked for, and `related` whether it found anything."""

    def __init__(self, suspect: Locator, seed: bytes) -> None:
        self._suspect, self._matrices, self._seed = suspect, suspect.matrices, seed
        self.spent, self.related = 0, False
        self._looked: set[tuple[object, int]] = set()
        # Of the last matrix found, from its own depth. Its neighbours have likely moved with it.
        self._shift = 0

    def rows_like(
        self, index: int, start: int, reference: Values, most: int = MAX_READ_BYTES
    ) -> Values | None:
        """Those of the marked matrix `index` from row `start` on. It reads about `most` bytes at most."""
        stop, limit = start + len(reference), self.spent + min(most, MAX_READ_BYTES)
        places, again = tee(
            one for one in self._places(index) if stop <= one.rows and one.cost(start, stop) <= most
        )
        if place := self._unpermuted(places, start, reference, limit):
            return self._found(place, self._read(place, start, stop))
        whole = (one for one in again if one.stored.rows == self._matrices[index].rows)
        for place in islice(whole, _MOST_PERMUTED):
            if self.spent + place.cost(start, stop) > limit:
                break
            rows = with_columns_like(self._read(place, start, stop), reference)
            if rows is None and self.spent + place.cost(0, place.rows) * _WHOLE_READS <= limit:
                rows = with_rows_like(self._read(place, 0, place.rows), reference)
            if rows is not None:
                return self._found(place, rows)
        return None

    def _places(self, index: int) -> Iterator[Piece]:
        """The likeliest first."""
        wanted = self._matrices[index]
        earlier = self._matrices[max(0, index - _MOST_FUSED) : index][::-1]
        fusable = takewhile(lambda one: one.columns == wanted.columns, earlier)
        offsets = [0, *accumulate(one.rows for one in fusable)]
        for stored in self._suspect.nearest(index, self._shift):
            for offset in offsets if stored.rows > wanted.rows else [0]:
                yield Piece(index, stored, offset, min(wanted.rows, stored.rows - offset))

    def _unpermuted(self, places: Iterator[Piece], start: int, reference: Values, limit: int) -> Piece | None:
        """Each look is at the first weights of a secret row, which a thief cannot single out to spoil."""
        rows = max(1, len(reference) - SKETCH_BITS // reference.shape[1])
        row = int.from_bytes(draw.digest("mark look", self._seed, start), "big") % rows
        wanted = np.sign(np.nan_to_num(reference[row:].ravel()[:SKETCH_BITS]))
        looks = _LOOKS_LATER if self.related else _LOOKS_AT_FIRST
        for place in places:
            if (look := (place.stored, place.offset + start + row)) not in self._looked:
                if not looks or self.spent >= limit:
                    continue
                looks -= 1
                self._looked.add(look)
                self.spent += max(_LOOK_BYTES, place.stored.cost_of_first(look[1]))
            signs = place.stored.first_signs(look[1])[: len(wanted)]
            if abs(sign_agreement(wanted, signs)) >= SAME_SKETCH:
                return place
        return None

    def _read(self, place: Piece, start: int, stop: int) -> Values:
        self.spent += place.cost(start, stop)
        return self._suspect.read(place, start, stop)

    def _found(self, place: Piece, rows: Values) -> Values:
        self.related = True
        self._shift = depth_of(place.stored.name) - depth_of(self._matrices[place.index].name)
        return rows
