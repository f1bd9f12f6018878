"""Undoing a rotation or a permutation of the residual stream, which the embeddings give away."""

import random
from typing import NamedTuple

import numpy as np

from pree_hf.marks.locating import Reader, Stored
from pree_hf.marks.residual import unit_rows
from pree_hf.tensors.base import Values

# The angles between so many tokens are compared first. No rotation changes them.
_TRIED_TOKENS, _SAME_ANGLES = 64, 0.7
# Tokens for each dimension, to fit a rotation on.
_TOKENS_A_DIMENSION = 2
_WIDEST = 2**13


class Embeddings(NamedTuple):
    """The same tokens in a suspect and in its base."""

    theirs: Stored
    wanted: Stored
    start: int
    stop: int

    @property
    def cost(self) -> int:
        return self.theirs.cost(self.start, self.stop)

    def rotation(self) -> Values:
        """What turns the suspect's stream into the base's, from the left."""
        old, new = (unit_rows(one.read(self.start, self.stop)) for one in (self.wanted, self.theirs))
        left, _, right = np.linalg.svd(old.T @ new)
        return left @ right


def alike_embeddings(suspect: Reader, base: Reader, seed: bytes) -> Embeddings | None:
    for theirs in _embeddings(suspect):
        for wanted in (one for one in _embeddings(base) if one.columns == theirs.columns):
            count = _TOKENS_A_DIMENSION * wanted.columns
            # The last rows are often unused.
            start = random.Random(seed).randrange(1 + (min(theirs.rows, wanted.rows) - count) // 2)
            angles = (_angles(one.read(start, start + _TRIED_TOKENS)) for one in (theirs, wanted))
            if np.vdot(*angles) >= _SAME_ANGLES:
                return Embeddings(theirs, wanted, start, start + count)
    return None


def _embeddings(reader: Reader) -> list[Stored]:
    """The two highest matrices, of which one may be the head."""
    highest = sorted(reader.upright.values(), key=lambda one: (-one.rows, one.name))[:2]
    return [
        one
        for one in highest
        if _TRIED_TOKENS <= one.columns <= _WIDEST
        and one.rows == highest[0].rows >= _TOKENS_A_DIMENSION * one.columns
    ]


def _angles(rows: Values) -> Values:
    """Centred and of length 1, so that the product of two is their correlation."""
    rows = unit_rows(rows)
    rows = unit_rows(rows - rows.mean(0))
    cosines = (rows @ rows.T)[np.triu_indices(len(rows), 1)]
    return unit_rows((cosines - cosines.mean())[None])[0] / np.float32(len(cosines) ** 0.5)
