"""Testing one share of a mark, as the checker of a claim does, against a reference that was committed to."""

import hashlib
from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from pree_hf.keys import draw
from pree_hf.keys.mark import SHARES, MarkedMatrix
from pree_hf.marks.aligning import Aligner
from pree_hf.marks.evidence import MarkEvidence
from pree_hf.marks.locating import Locator
from pree_hf.marks.residual import residual
from pree_hf.marks.signs import Signs, block_rows
from pree_hf.tensors.base import Values

# The blocks of a share whose reference is committed to, and the most that are read without a reference.
WINDOW_WEIGHTS, WINDOW_BLOCKS = 2**23, 256
MOST_WEIGHTS, MOST_BLOCKS = 2**28, 4096
# With a reference: the most bytes of the suspect, and the blocks after which an unrelated one is left.
_MOST_BYTES, _MOST_UNKNOWN = 2**31, 32


class Block(NamedTuple):
    matrix: int
    start: int
    stop: int


def blocks_of(
    matrices: Sequence[MarkedMatrix], share: int, salt: bytes, weights: int, most: int
) -> Iterator[Block]:
    """A share's first blocks, up to so many weights or blocks, in an order that is secret until a claim."""
    for block in islice(_in_order(matrices, share, salt), most):
        weights -= (block.stop - block.start) * matrices[block.matrix].columns
        if weights < 0:
            return
        yield block


def _in_order(matrices: Sequence[MarkedMatrix], share: int, salt: bytes) -> Iterator[Block]:
    drawn = sorted((draw.digest("mark order", salt, index), index) for index in range(len(matrices)))
    left = [(int.from_bytes(digest[-8:], "big"), index) for digest, index in drawn]
    for turn in count():
        going_on = []
        for first, index in left:
            rows, height = matrices[index].rows, block_rows(matrices[index])
            starts = range((share - index) % SHARES * height, rows, SHARES * height)
            if turn < len(starts):
                start = starts[(first + turn) % len(starts)]
                yield Block(index, start, min(rows, start + height))
                going_on.append((first, index))
        if not (left := going_on):
            return


class Reference:
    """The base's weights in one share's window. Its `digest` went into the hash that the signs come from."""

    def __init__(self, base: Locator, share: int, salt: bytes) -> None:
        window = blocks_of(base.matrices, share, salt, WINDOW_WEIGHTS, WINDOW_BLOCKS)
        self.blocks: dict[Block, Values | None] = {}
        for block in window:
            # The layout in memory changes how sums are rounded, and must be no choice of a claimant's.
            rows = base.rows_of(*block)
            self.blocks[block] = None if rows is None else np.ascontiguousarray(rows, "<f4")

    @property
    def digest(self) -> bytes:
        hashes = (
            b"" if rows is None else hashlib.sha256(rows.data).digest() for rows in self.blocks.values()
        )
        return draw.digest("mark reference", *hashes)


def share_log10_p(
    suspect: Locator, signs: Signs, salt: bytes, reference: Reference | None, tries: int, enough: float
) -> float:
    """Reads until the p-value is `enough`, or the blocks end. `signs` has the key of one share.

    The caller has checked the digest of `reference`, and `tries` pays for testing with it and without.
    """
    (share,) = signs.share_keys
    evidence = MarkEvidence()
    blocks = blocks_of(signs.matrices, share, salt, MOST_WEIGHTS, MOST_BLOCKS)
    for block, rows, base in _aligned(suspect, reference, salt) if reference else _found(suspect, blocks):
        evidence.add(*signs.score(block.matrix, block.start, residual(rows, base)))
        if evidence.log10_p(tries) <= enough:
            break
    return evidence.log10_p(tries)


def _found(suspect: Locator, blocks: Iterator[Block]) -> Iterator[tuple[Block, Values, Values | None]]:
    for block in blocks:
        if (rows := suspect.rows_of(*block)) is not None:
            yield block, rows, None


def _aligned(
    suspect: Locator, reference: Reference, salt: bytes
) -> Iterator[tuple[Block, Values, Values | None]]:
    aligner = Aligner(suspect, salt)
    known = ((block, base) for block, base in reference.blocks.items() if base is not None)
    for looked, (block, base) in enumerate(known):
        if looked == _MOST_UNKNOWN and not aligner.related:
            return
        rows = aligner.rows_like(block.matrix, block.start, base, _MOST_BYTES - aligner.spent)
        if rows is not None:
            yield block, rows, base
