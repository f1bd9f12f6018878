"""What is stored of a mark in the weights, and the commitment that its signs are drawn from.

`docs/reference/formats.md` specifies both.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, NamedTuple

from pydantic import Field, StringConstraints

from pree_hf.keys import draw
from pree_hf.keys.documents import Hex32, SecretRecord

# A claim reveals one of them, and the rest still work.
SHARES = 8
MAX_MATRICES = 100_000
# So many of a matrix's first weights give their signs to its sketch.
SKETCH_BITS = 256

_SIZE = r"[1-9][0-9]{0,8}"
# One string for each matrix, since a key file gives each item of a list a line of its own.
MatrixLine = Annotated[str, StringConstraints(pattern=rf"^[!-~]{{1,200}} {_SIZE}x{_SIZE} [0-9a-f]{{64}}$")]


class MarkedMatrix(NamedTuple):
    name: str
    rows: int
    columns: int
    # By which it is known in a copy, whatever its name and place there.
    sketch: bytes

    def __str__(self) -> str:
        return f"{self.name} {self.rows}x{self.columns} {self.sketch.hex()}"


@lru_cache(maxsize=16)
def parse_matrices(lines: tuple[str, ...]) -> tuple[MarkedMatrix, ...]:
    fields = (line.split() for line in lines)
    return tuple(
        MarkedMatrix(name, int(shape.split("x")[0]), int(shape.split("x")[1]), bytes.fromhex(sketch))
        for name, shape, sketch in fields
    )


class Base(SecretRecord):
    """Where the reference was found: a repo at a commit, or else a folder, whose path is private."""

    name: str
    commit: str | None = None


class Mark(SecretRecord):
    """The signs follow from this and the key set's secret."""

    matrices: tuple[MatrixLine, ...] = Field(
        repr=False, min_length=1, max_length=MAX_MATRICES, fail_fast=True
    )
    # Whether the matrices are inputs by outputs, as GPT-2's are. Other formats store those transposed.
    transposed: bool = False
    base: Base | None = None
    # For each share, the digest of the base's weights where a claim tests it. Empty without a base.
    references: tuple[Hex32, ...] = Field(default=(), repr=False, max_length=SHARES)

    def reference(self, share: int) -> bytes:
        return bytes.fromhex("".join(self.references[share : share + 1]))

    def leaves(self, salts: Sequence[bytes]) -> list[bytes]:
        return [share_leaf(share, salt, self.reference(share)) for share, salt in enumerate(salts)]


def share_salt(secret: bytes, share: int) -> bytes:
    return draw.derive(secret, "mark salt", share)


def share_leaf(share: int, salt: bytes, reference: bytes) -> bytes:
    return draw.digest("mark leaf", share, salt, reference)


def mark_root(
    public_key: str, commitment: str, matrices: Sequence[str], transposed: bool, leaves: Sequence[bytes]
) -> bytes:
    """Binds all that shapes the test to the owner's public key and to the key set's `commitment`."""
    layout = draw.digest("mark matrices", int(transposed), "\n".join(matrices))
    return draw.digest("mark root", bytes.fromhex(public_key), bytes.fromhex(commitment), layout, *leaves)


def share_key(root: bytes, share: int, salt: bytes) -> bytes:
    """The AES key of one share's signs."""
    return draw.digest("mark signs", root, share, salt)
