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


def residual(rows: Values, reference: Values | None) -> Values:
    """Scales of rows and of columns are undone."""
    left = unit_rows(rows)
    if reference is not None:
        reference = unit_rows(reference)
        if abs(_overlap(left, reference)).mean() < _RELATED and len(rows) >= _FEWEST_ROWS_TO_RESCALE:
            left = unit_rows(balanced(rows) * column_sizes(reference))
        left = _fitted(left, reference)
    spread = _spread(left)
    return left.clip(-_CLIP * spread, _CLIP * spread) if spread > _NOTHING else np.zeros_like(left)


def balanced(rows: Values) -> Values:
    """With rows and columns of about one size, whatever their scales were."""
    wide = np.nan_to_num(rows.astype(np.float64), posinf=0, neginf=0)
    for axis in (0, 1, 0, 1):
        sizes = np.sqrt(np.square(wide).mean(axis, keepdims=True))
        wide /= np.where(sizes > 0, sizes, 1)
    return wide.astype(np.float32)


def column_sizes(rows: Values) -> Values:
    return np.sqrt(np.square(unit_rows(rows)).mean(0))


def unit_rows(rows: Values) -> Values:
    """Each row with a mean square of 1, or all zeros if it has no finite one."""
    with np.errstate(all="ignore"):
        scales = 1 / np.sqrt(_overlap(rows, rows))
        usable = np.isfinite(scales) & (scales > 0)
        scaled = (rows * scales).astype(np.float32, copy=False)
        return scaled if usable.all() else np.where(usable, scaled, np.float32(0))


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
        rescaled = unit_rows(rows * np.nan_to_num(scales, nan=1, posinf=1, neginf=1))
        closer = _less(rescaled, reference)
        # Fitting one number a column takes a little from any residual.
        if _spread(closer) >= 0.8 * _spread(left):
            break
        rows, left = rescaled, closer
    return left
