"""Marked models are out in the world, so signs and windows can never change. Never write these files again.

The vectors were computed from `docs/reference/formats.md` by a separate program.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from pree_hf import KeySet
from pree_hf.claims.shares.testing import committed_reference
from pree_hf.keyring.store import Ledger
from pree_hf.keys.mark import MarkedMatrix, parse_matrices, share_key
from pree_hf.keys.mark_claim import load_claim
from pree_hf.marks.locating import Locator, Reader
from pree_hf.marks.shares import Reference
from pree_hf.marks.signs import Signs
from pree_hf.tensors.base import Matrix, Weights

STORED = Path(__file__).parent / "stored"
VECTORS = json.loads((STORED / "mark_vectors.json").read_text())
KEYS = KeySet.load(STORED / VECTORS["key_file"])
CLAIM = load_claim(STORED / "claim_from_mark.json")


class Formula(Matrix):
    def __init__(self, index, matrix):
        self.index, self.rows, self.columns = index, matrix.rows, matrix.columns

    def read(self, start, stop, width=None):
        row, column = np.ogrid[start:stop, : width or self.columns]
        return (((31 * row + (self.index + 3) * column**2 + self.index) % 251 - 125) / 128).astype(np.float32)

    def cost(self, start, stop, width=None):
        return 0


@pytest.mark.parametrize("known", VECTORS["signs"], ids=lambda known: f"{known['matrix']}-{known['row']}")
def test_the_signs(known):
    index, row = known["matrix"], known["row"]
    signs = Signs.of(KEYS, KEYS.marks[0], spent=set(range(8)) - {known["share"]})
    bits, [of_share] = signs.packed(index, row, row + 1)
    drawn = "".join("-+"[bit] for bit in np.unpackbits(bits[0], count=signs.matrices[index].columns))
    assert of_share and (drawn[:16], drawn[-16:]) == (known["first"], known["last"])


def test_the_claim_and_the_key_file():
    assert (CLAIM.fault(), CLAIM.share, CLAIM.commitment) == (None, VECTORS["share"], KEYS.commitment)
    assert CLAIM.share_key == share_key(bytes.fromhex(VECTORS["root"]), 5, bytes.fromhex(CLAIM.salt))
    assert KEYS.to_bytes() == (STORED / VECTORS["key_file"]).read_bytes()


def test_the_window_and_its_digest():
    listed = enumerate(parse_matrices(tuple(CLAIM.matrices)))
    base = Weights({matrix.name: Formula(index, matrix) for index, matrix in listed if index != 2})
    assert list(map(list, committed_reference(CLAIM, base).blocks)) == VECTORS["window"]


def test_a_window_of_small_matrices_ends_after_256_blocks():
    small = [MarkedMatrix(str(index), 16, 16, bytes(32)) for index in range(300)]
    assert len(Reference(Locator(small, False, Reader(Weights({}))), 0, bytes(32)).blocks) == 256


def test_the_ledger_of_version_2():
    ledger = Ledger.load(STORED / "ledger_v2.json")
    assert (ledger.spent, ledger.spent_shares, ledger.claimed_shares) == ([1], [5], {"ef" * 32: [5]})
    assert (Ledger.of() | ledger).to_bytes() == (STORED / "ledger_v2.json").read_bytes()
    # An older version can still read a ledger without shares.
    assert json.loads(Ledger.of([1]).to_bytes()) == {
        "format_version": 1,
        "spent": [1],
        "seen": {},
        "claimed": {},
    }
