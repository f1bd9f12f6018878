"""The runs of consecutive keys that a claim may rest on, and the evidence that each one takes.

Every key of the run that is hidden counts as a miss, so picking lucky keys gains nothing. Picking a lucky run
is paid for as one try for each run that there is.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence
from functools import cached_property, lru_cache
from itertools import chain, combinations

from pree_hf.keys import evidence
from pree_hf.keys.keyset import KeySet

# A forger can draw targets again and again, at a few hashes a try, so the bar is one of computing power.
CLAIM_LOG10_P = -80 * math.log10(2)
# The most of a suspect's checkpoints that a checker tries, and each is asked in at most 4 renderings.
CHECKPOINTS = 4
TRIES = 4 * CHECKPOINTS
# Keys that are revealed beyond those needed, since answers can flip on other hardware.
SPARES = 4
MAX_REVEALED = 1000

# With pools of 32 words, this is the shortest block that proves a claim and has all its spares.
BLOCK = 25
MAX_BLOCKS = 40
# Answers and ranks.
_KINDS_OF_EVIDENCE = 2
# Plain, and less the reference.
_FORMS_OF_RANKS = 2


@lru_cache(maxsize=1024)
def fewest_hits(count: int, pool_size: int, tries: int) -> int:
    """Among `count` keys, for a claim. Above `count` if no number is enough."""

    def proves(hits: int) -> bool:
        return evidence.log10_p(hits, count, 1 / pool_size, tries) <= CLAIM_LOG10_P

    return bisect_left(range(count + 1), True, key=proves)


class Runs:
    """Those of one key set. A run is made of whole blocks, and in version 1 the whole set is one block."""

    def __init__(self, version: int, count: int, pool_size: int) -> None:
        blocks = 1 if version == 1 else min(max(1, count // BLOCK), MAX_BLOCKS)
        self._edges = [count * number // blocks for number in range(blocks + 1)]
        spans = sorted(combinations(range(blocks + 1), 2), key=lambda span: span[1] - span[0])
        # Those of the fewest blocks first, and the whole set last.
        self.all = [range(self._edges[first], self._edges[last]) for first, last in spans]
        self.blocks, self.pool_size = self.all[:blocks], pool_size
        self.tries = TRIES if version == 1 else TRIES * _KINDS_OF_EVIDENCE * len(self.all)

    def block_of(self, index: int) -> int:
        return min(bisect_right(self._edges, index), len(self._edges) - 1) - 1

    def around(self, indices: Collection[int]) -> range:
        """The shortest run that holds these keys."""
        return range(self._edges[self.block_of(min(indices))], self._edges[self.block_of(max(indices)) + 1])

    def is_one_block(self, run: range) -> bool:
        return self.block_of(run[0]) == self.block_of(run[-1])

    def log10_p(self, hits: int, run: range) -> float:
        return evidence.log10_p(hits, len(run), 1 / self.pool_size, self.tries)

    def ranks_log10_p(self, ranks: Sequence[int], run: range) -> float:
        """Each other key of the run counts as if its target ranked last."""
        return evidence.ranks_log10_p(ranks, self.pool_size, len(run), self.tries * _FORMS_OF_RANKS)

    def hits_needed(self, run: range) -> int:
        return fewest_hits(len(run), self.pool_size, self.tries)

    def spares(self, hits: Sequence[int], run: range) -> int:
        """How many more of these sorted hits lie in the run than a claim takes. Negative if fewer do."""
        return len(within(hits, run)) - self.hits_needed(run)

    @cached_property
    def usable(self) -> list[range]:
        """Those for which a claim can reveal enough keys."""
        return [run for run in self.all if self.hits_needed(run) <= min(len(run), MAX_REVEALED - SPARES)]

    def nearest(self, indices: Sequence[int]) -> range:
        """The run in which these sorted keys come nearest to a proof."""
        return max(self.usable, key=lambda run: self.spares(indices, run))

    def claims_in(self, indices: Collection[int]) -> int:
        """How many claims these keys last for, against copies that answer them all."""
        left, claims = sorted(indices), 0
        for run in self.usable:
            start, needed = bisect_left(left, run.start), self.hits_needed(run)
            while (count := bisect_left(left, run.stop) - start) >= needed:
                del left[start : start + min(count, needed + SPARES)]
                claims += 1
        return claims


def used_up(keys: KeySet, spent: Collection[int]) -> tuple[frozenset[int], int]:
    """The keys of the blocks that are mostly spent, and the tries that it costs to leave those out."""
    if not (spent and keys.pool_size):
        return frozenset(), 1
    blocks, indices = Runs(keys.format_version, len(keys), keys.pool_size).blocks, sorted(spent)
    used = [block for block in blocks if 2 * len(within(indices, block)) > len(block)]
    if len(used) in (0, len(blocks)):
        return frozenset(), 1
    return frozenset(chain(*used)), len(blocks) * math.comb(len(blocks), len(used))


def within(indices: Sequence[int], run: range) -> Sequence[int]:
    """`indices` are sorted."""
    return indices[bisect_left(indices, run.start) : bisect_left(indices, run.stop)]
