"""What is left of a suspect's rows once the reference is taken away.

Nothing here sees a sign, so whatever is fitted, the p-value holds.
"""

import numpy as np

from pree_hf.tensors.base import Values

# In standard deviations. Outliers say little about a faint mark.
_CLIP = 1.5
# Below this, a residual is the rounding of this arithmetic.
_NOTHING = 1e-6
_RELATED = 0.5
_FEWEST_ROWS_TO_RESCALE = 4
_RESCALING_STEPS = 4
_FEWEST_ROWS_TO_MATCH = 16
_MOST_COLUMNS_TO_MATCH = 2**15
_TRIED_COLUMNS = 64
_SAME_COLUMN = 0.9


def residual(rows: Values, reference: Values | None) -> Values:
    """Scales of rows and of columns are undone, and so is a permutation of the columns."""
    left = _unit(rows)
    if reference is not None:
        reference = _unit(reference)
        if np.abs(_overlap(left, reference)).mean() < _RELATED:
            left = _unit(_unpermuted(left, reference))
        left = _fitted(left, reference)
    spread = _spread(left)
    return left.clip(-_CLIP * spread, _CLIP * spread) if spread > _NOTHING else np.zeros_like(left)


def are_related(rows: Values, reference: Values) -> bool:
    """Whether the rows are the reference's, changed a little and with their columns in any order."""
    rows, reference = _unit(rows), _unit(reference)
    return bool(np.abs(_overlap(_unit(_unpermuted(rows, reference)), reference)).mean() >= _RELATED)


def _unit(rows: Values) -> Values:
    """Each row with a mean square of 1, or all zeros if it has no finite one."""
    with np.errstate(all="ignore"):
        scales = 1 / np.sqrt(_overlap(rows, rows))
        usable = np.isfinite(scales) & (scales > 0)
        return rows * scales if usable.all() else np.where(usable, rows * scales, np.float32(0))


def _overlap(rows: Values, others: Values) -> Values:
    return np.einsum("ij,ij->i", rows, others)[:, None] / np.float32(rows.shape[1])


def _spread(values: Values) -> float:
    return float(_overlap(values, values).mean()) ** 0.5


def _less(rows: Values, reference: Values) -> Values:
    """A row that is unlike the reference's keeps all but nothing of it, as if there were no reference."""
    overlap = _overlap(rows, reference)
    left = rows - overlap * reference
    return np.negative(left, out=left, where=overlap < -_RELATED)


def _fitted(rows: Values, reference: Values) -> Values:
    """Columns are rescaled for as long as that helps. AWQ scales them, and so may a thief."""
    left = _less(rows, reference)
    for _ in range(_RESCALING_STEPS if len(rows) >= _FEWEST_ROWS_TO_RESCALE else 0):
        aligned = reference * _overlap(rows, reference)
        with np.errstate(all="ignore"):
            scales = np.einsum("ij,ij->j", aligned, aligned) / np.einsum("ij,ij->j", rows, aligned)
        rescaled = _unit(rows * np.nan_to_num(scales, nan=1, posinf=1, neginf=1))
        closer = _less(rescaled, reference)
        # Fitting one number a column takes a little from any residual.
        if _spread(closer) >= 0.8 * _spread(left):
            break
        rows, left = rescaled, closer
    return left


def _unpermuted(rows: Values, reference: Values) -> Values:
    """For each column of the reference the nearest of `rows`, if the first few have a near one."""
    if len(rows) < _FEWEST_ROWS_TO_MATCH or rows.shape[1] > _MOST_COLUMNS_TO_MATCH:
        return rows
    theirs, wanted = _unit(rows.T) / np.float32(len(rows)), _unit(reference.T)
    if np.median((wanted[:_TRIED_COLUMNS] @ theirs.T).max(1)) < _SAME_COLUMN:
        return rows
    parts = np.array_split(wanted, -(-len(wanted) // 512))
    return rows[:, np.concatenate([(part @ theirs.T).argmax(1) for part in parts])]
