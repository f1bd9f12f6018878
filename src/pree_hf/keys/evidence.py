"""How unlikely a number of hits is for a model that was made without the keys."""

import math

import numpy as np
from scipy.special import logsumexp
from scipy.stats import binom

MATCH_LOG10_P = -9.0

# For targets that were chosen and not drawn, no chance rate can be derived.
ASSUMED_CHANCE = 1 / 256


def log10_p(hits: int, total: int, chance: float, tries: int = 1) -> float:
    """log10 of P(Binomial(total, chance) >= hits), times the number of tests tried, capped at 1."""
    if hits == 0:
        return 0.0
    # The tail itself underflows for a large intact key set, so its terms are summed as logarithms.
    tail = float(logsumexp(binom.logpmf(np.arange(hits, total + 1), total, chance)))
    return min(0.0, tail / math.log(10) + math.log10(tries))


def hits_needed(total: int, chance: float, tries: int = 1) -> int | None:
    """The fewest hits that make a match, or None if even all of them would not."""
    tails = np.logaddexp.accumulate(binom.logpmf(np.arange(total, -1, -1), total, chance))[::-1]
    enough = np.flatnonzero(tails / math.log(10) + math.log10(tries) <= MATCH_LOG10_P)
    return int(enough[0]) if len(enough) else None


def running_tries(total: int, tries: int = 1) -> int:
    """The correction that lets a test be repeated after every key, and stopped at will.

    By Ville's inequality, (n + 1) times the tail after n keys ever falls to p with a chance of at most p.
    """
    return tries * (total + 1)
