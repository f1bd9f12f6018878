"""How unlikely a number of hits, or a list of ranks, is for a model that was made without the keys."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Kind = Literal["answers", "ranks", "mark"]

MATCH_LOG10_P = -9.0

# For targets that were chosen and not drawn, no chance rate can be derived.
ASSUMED_CHANCE = 1 / 256

_RANKS_SHARE = 0.1
# The additions that one table of the ranks' tail may take, and the fewest steps that make it worth having.
_TABLE_WORK, _FEWEST_STEPS, _MOST_STEPS = 10**8, 32, 2**14
# Far more than all that can underflow in such a table.
_UNDERFLOW = 1e-290


def log10_p(hits: int, total: int, chance: float, tries: float = 1) -> float:
    """log10 of P(Binomial(total, chance) >= hits), times the number of tests tried, capped at 1."""
    if hits == 0:
        return 0.0
    # The tail itself underflows for a large intact key set, so its terms are summed as logarithms.
    tail = float(np.logaddexp.reduce(_log_binomial(total, chance)[hits:]))
    return min(0.0, tail / math.log(10) + math.log10(tries))


def hits_needed(total: int, chance: float, tries: float = 1) -> int | None:
    """The fewest hits that make a match, or None if even all of them would not."""
    tails = np.logaddexp.accumulate(_log_binomial(total, chance)[::-1])[::-1]
    enough = np.flatnonzero(tails / math.log(10) + math.log10(tries) <= MATCH_LOG10_P)
    return int(enough[0]) if len(enough) else None


def _log_binomial(total: int, chance: float) -> NDArray[np.float64]:
    """The log of the chance of each number of hits, from 0."""
    # scipy.stats would take longer to import than a mark takes to test.
    from scipy.special import gammaln, xlog1py, xlogy

    hits, misses = np.arange(total + 1), np.arange(total, -1, -1)
    ways = gammaln(total + 1) - gammaln(hits + 1) - gammaln(misses + 1)
    return ways + xlogy(hits, chance) + xlog1py(misses, -chance)


def ranks_share(total: int, chance: float, tries: int) -> float:
    """The share of a false match's chance that goes to ranks, where answers are tried too.

    Hits are whole numbers, so `hits_needed` uses less than all of it. Ranks take only of what that leaves.
    """
    needed = hits_needed(total, chance, tries)
    used = 10 ** (log10_p(needed, total, chance, tries) - MATCH_LOG10_P) if needed else 0.0
    return min(_RANKS_SHARE, (1 - used) / 2)


def running_tries(total: int, tries: float = 1) -> float:
    """The correction that lets a test be repeated after every key, and stopped at will.

    By Ville's inequality, (n + 1) times the tail after n keys ever falls to p with a chance of at most p.
    """
    return tries * (total + 1)


def rank(scores: Sequence[float | None], index: int) -> int:
    """The place of `scores[index]`, from 1. Ties, NaN and None count against it, whichever side has them."""
    own = scores[index]
    return len(scores) - sum(own is not None and other is not None and other < own for other in scores)


def ranks_log10_p(ranks: Sequence[int], pool_size: int, total: int, tries: float = 1) -> float:
    """log10 of the chance that `total` uniform ranks have as large a sum of log(K / rank), times `tries`.

    Keys whose ranks are not given count as the last rank. The result is never below the exact tail.
    """
    if len(ranks) > total or not all(1 <= one <= pool_size for one in ranks):
        raise ValueError(f"Expected at most {total} ranks, each from 1 to {pool_size}.")
    if not (observed := math.fsum(math.log(pool_size / one) for one in ranks)):
        return 0.0
    tail = _chernoff_bound(observed, pool_size, total)
    steps = min(_MOST_STEPS, 2 * _TABLE_WORK // (total**2 * pool_size))
    if steps >= _FEWEST_STEPS:
        reached = math.ceil(observed / math.log(pool_size) * steps - 1e-6)
        tail = min(tail, math.log(_rounded_tails(pool_size, total, steps)[reached] + _UNDERFLOW))
    return min(0.0, tail / math.log(10) + math.log10(tries))


def _gains(pool_size: int) -> NDArray[np.float64]:
    return np.log(pool_size / np.arange(1, pool_size + 1))


def _chernoff_bound(observed: float, pool_size: int, total: int) -> float:
    """The log of a bound that never underflows. Every tilt gives one, so the best of a few will do."""
    tilts = np.geomspace(1e-3, 64, 400)
    cumulants = np.logaddexp.reduce(np.outer(tilts, _gains(pool_size)), axis=1) - math.log(pool_size)
    return float(np.min(total * cumulants - tilts * observed))


@lru_cache(maxsize=16)
def _rounded_tails(pool_size: int, total: int, steps: int) -> NDArray[np.float64]:
    """The chance of each sum or more, with every gain rounded up to one of `steps` parts of the largest."""
    gains = _gains(pool_size)
    values, counts = np.unique(np.ceil(gains / gains[0] * steps).astype(int), return_counts=True)
    chances = np.ones(1)
    for _ in range(total):
        before, chances = chances, np.zeros(len(chances) + steps)
        for value, count in zip(values, counts, strict=True):
            chances[value : value + len(before)] += count / pool_size * before
    return np.cumsum(chances[::-1])[::-1]
