"""Putting permuted neurons back into the order of the base, by their likeness to it."""

import numpy as np

from pree_hf.marks.residual import balanced, unit_rows
from pree_hf.tensors.base import Values

# Shorter columns are alike by chance, and more of them take too long to pair.
_FEWEST_ROWS, _MOST_COLUMNS = 16, 2**15
# So many are paired first, to see whether the rest is worth it.
_TRIED, _AT_ONCE = 64, 512
# The cosines from which two columns, or two whole rows, are one.
_SAME_COLUMN, _SAME_ROW = 0.9, 0.6
_QUANTILES = 64
_ENOUGH_ROWS = 512


def with_columns_like(rows: Values, reference: Values) -> Values | None:
    """For each column of the reference, the most like it among those of `rows`, if they are alike."""
    order = _column_order(rows, reference)
    return None if order is None else rows[:, order[0]] * order[1]


def with_rows_like(whole: Values, reference: Values) -> Values | None:
    """For each row of the reference, the most like it in a whole matrix, in any order of the columns."""
    whole = unit_rows(whole)
    if pairs := _pairs(whole, reference, _SAME_ROW):
        return whole[pairs[0]]
    # The sorted magnitudes of a row are the same in any order of the columns. They pair most rows rightly.
    theirs, wanted = _profiles(whole), _profiles(unit_rows(reference))
    guess = (wanted @ theirs.T - (theirs**2).sum(1) / 2).argmax(1)
    if not (order := _column_order(whole[guess], reference, _SAME_ROW)):
        return None
    # What each order gets right improves the next.
    for _ in range(2):
        moved = whole[:, order[0]] * order[1]
        guess, signs = _pairs(moved, reference, 0) or (guess, np.ones(len(guess), np.float32))
        if not (order := _column_order(whole[guess] * signs[:, None], reference, _SAME_ROW)):
            return None
    return with_columns_like(whole[guess] * signs[:, None], reference)


def _column_order(
    rows: Values, reference: Values, least: float = _SAME_COLUMN
) -> tuple[np.ndarray, Values] | None:
    if len(rows) < _FEWEST_ROWS or rows.shape[1] > _MOST_COLUMNS:
        return None
    return _pairs(balanced(rows[:_ENOUGH_ROWS]).T, balanced(reference[:_ENOUGH_ROWS]).T, least)


def _pairs(theirs: Values, wanted: Values, least: float) -> tuple[np.ndarray, Values] | None:
    """For each wanted row, which of theirs has the largest cosine with it, and the sign of that."""
    theirs, wanted = unit_rows(theirs) / np.float32(theirs.shape[1]), unit_rows(wanted)
    if np.median(abs(wanted[:_TRIED] @ theirs.T).max(1)) < least:
        return None
    parts = np.array_split(wanted, -(-len(wanted) // _AT_ONCE))
    best = np.concatenate([abs(part @ theirs.T).argmax(1) for part in parts])
    return best, np.sign(np.einsum("ij,ij->i", wanted, theirs[best]))


def _profiles(rows: Values) -> Values:
    ordered = np.sort(abs(rows), axis=1)
    return ordered[:, np.linspace(0, rows.shape[1] - 1, _QUANTILES).astype(int)]
