"""Testing one share of a mark, as the checker of a claim does, against a reference that was committed to."""

import hashlib
from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from pree_hf.keys import draw
from pree_hf.keys.mark import SHARES, MarkedMatrix
from pree_hf.marks.evidence import MarkEvidence
from pree_hf.marks.locating import Locator
from pree_hf.marks.residual import residual
from pree_hf.marks.signs import Signs, block_rows
from pree_hf.tensors.base import Values

# The blocks of a share whose reference is committed to, and the most that are read without a reference.
WINDOW_WEIGHTS, WINDOW_BLOCKS = 2**23, 256
MOST_WEIGHTS, MOST_BLOCKS = 2**28, 4096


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
        self.blocks: dict[Block, Values | None] = {block: base.rows_of(*block) for block in window}

    @property
    def digest(self) -> bytes:
        hashes = (
            b"" if rows is None else hashlib.sha256(np.ascontiguousarray(rows, "<f4").data).digest()
            for rows in self.blocks.values()
        )
        return draw.digest("mark reference", *hashes)


def share_log10_p(
    suspect: Locator, signs: Signs, salt: bytes, reference: Reference | None, tries: int, enough: float
) -> float:
    """Reads until the p-value is `enough`, or the blocks end. `signs` has the key of one share.

    The caller has checked the digest of `reference`, and `tries` pays for testing with it and without.
    """
    (share,) = signs.share_keys
    known = reference.blocks if reference else {}
    evidence = MarkEvidence()
    for block in known or blocks_of(signs.matrices, share, salt, MOST_WEIGHTS, MOST_BLOCKS):
        if (rows := suspect.rows_of(*block)) is not None:
            evidence.add(*signs.score(block.matrix, block.start, residual(rows, known.get(block))))
            if evidence.log10_p(tries) <= enough:
                break
    return evidence.log10_p(tries)
