"""What every claim has, whether it reveals keys or a share of a mark."""

import re
from os import PathLike
from typing import Any, Literal, Self

from pydantic import Field

from pree_hf.errors import InputError
from pree_hf.keys import draw
from pree_hf.keys.crypto import Identity, ShortText, SignedDocument
from pree_hf.keys.documents import Hex32
from pree_hf.keys.keyset import MAX_KEYS, KeySet

KIND: Literal["pree-hf claim"] = "pree-hf claim"


class ClaimFile(SignedDocument):
    """A stranger's file. Nothing in it can be trusted before `fault` has returned None."""

    TAG = NOUN = "claim"
    ERROR = InputError
    MAX_BYTES = 16 * 2**20
    MAX_ENTRIES = 2 * MAX_KEYS
    NEWEST_VERSION = 2

    kind: Literal["pree-hf claim"]
    # Where the claimant found the evidence. These only guide a reader: a checker names the suspect.
    suspect: ShortText | None
    suspect_commit: ShortText | None
    suspect_model: ShortText | None
    commitment: Hex32
    protocol: ShortText
    leaves: list[Hex32] = Field(min_length=1, max_length=MAX_KEYS, fail_fast=True, repr=False)

    @classmethod
    def on(cls, keys: KeySet, identity: Identity, /, **fields: Any) -> Self:
        leaves = [leaf.hex() for leaf in keys.leaves()]
        of_set = {"owner": keys.owner, "commitment": keys.commitment, "protocol": keys.protocol}
        return cls.signed(identity, kind=KIND, leaves=leaves, **of_set, **fields)

    @classmethod
    def fields_of(cls, content: bytes, name: str) -> dict[str, Any]:
        cls.check_size(len(content), name)
        if not is_claim(content):
            raise InputError(f"{name} is not a claim. Give a file that `pree-hf claim` wrote.")
        return super().fields_of(content, name)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Errors call the file by its path alone, since it may be no claim."""
        return cls.from_bytes(cls.read(path, str(path)), str(path))

    def _fault_of_signer(self, pools: bytes) -> str | None:
        """Unless the commitment holds the signer's key, a claim could borrow anyone's manifest."""
        if not self.signature_valid:
            return "it was changed after it was signed"
        leaves = list(map(bytes.fromhex, self.leaves))
        root = draw.root(bytes.fromhex(self.public_key), "", self.protocol, pools, leaves)
        if root.hex() != self.commitment:
            return "its commitment was not made by its signer for this pool and this number of keys"
        return None


def is_claim(content: bytes) -> bool:
    # Without zeros, ASCII is the same in every encoding that JSON may have.
    return re.search(rb'"kind"\s*:\s*"%b"' % KIND.encode(), content.replace(b"\0", b"")) is not None
