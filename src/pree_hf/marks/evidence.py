"""From the scores of several slices to one p-value, which holds whenever the reading stops."""

import math

import numpy as np

# What a copy might be like: the mark's size beside the noise in one weight,
_STRENGTHS = 2.0 ** np.arange(-11, 0.5, 0.5)
# and the share of its slices that still carry it.
_KEPT = np.array([[1.0], [0.5], [0.1]])
with np.errstate(divide="ignore"):
    _LOG_KEPT, _LOG_LOST = np.log(_KEPT), np.log1p(-_KEPT)


class MarkEvidence:
    """The mean likelihood ratio over those kinds of copy. No weight's sign may be added twice.

    For weights made without the signs it is a supermartingale, so by Ville's inequality it ever reaches
    1 / p with a probability of at most p. With `either_sign`, half of the mean is for a copy in which any
    slice may carry the mark reversed, as after a thief has subtracted too much of a guess at it.
    """

    def __init__(self, either_sign: bool = False) -> None:
        self._log_ratios = np.zeros((1 + either_sign, len(_KEPT), len(_STRENGTHS)))
        self.weights = 0

    def add(self, z: float, weights: int) -> None:
        expected = _STRENGTHS * math.sqrt(weights)
        gains = [expected * z]
        if len(self._log_ratios) > 1:
            gains.append(np.logaddexp(expected * z, -expected * z) - math.log(2))
        ratios = np.array(gains)[:, None] - expected**2 / 2
        self._log_ratios += np.logaddexp(_LOG_LOST, _LOG_KEPT + ratios)
        self.weights += weights

    @property
    def best_log_ratio(self) -> float:
        """No evidence, since it pays for no choice. It tells whether more is worth reading."""
        return float(self._log_ratios.max())

    def log10_p(self, tries: int = 1) -> float:
        log_mean = self.best_log_ratio + math.log(np.exp(self._log_ratios - self.best_log_ratio).mean())
        return min(0.0, math.log10(tries) - log_mean / math.log(10)) if self.weights else 0.0
