"""What manifests and claims share: a public document under one signature."""

import json
from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, StringConstraints

from pree_hf.keys import draw
from pree_hf.keys.documents import Document, Hex32
from pree_hf.keys.identity import Identity, is_signed_by

MAX_TEXT = 1000

ShortText = Annotated[str, StringConstraints(max_length=MAX_TEXT)]


class SignedDocument(Document):
    # Goes into the digest, so that a signature on one kind of document is none on another.
    TAG: ClassVar[str]

    owner: ShortText | None
    public_key: Hex32
    created: str = Field(pattern=r"^[0-9]{4}(-[0-9]{2}){2}T[0-9]{2}(:[0-9]{2}){2}Z$")
    signature: str = Field(pattern=r"^[0-9a-f]{128}$", repr=False)

    @classmethod
    def signed(cls, identity: Identity, **fields: Any) -> Self:
        """`created` is now, unless it is given."""
        fields.setdefault("created", datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"))
        draft = cls(format_version=1, public_key=identity.public_key, signature="0" * 128, **fields)
        return draft.model_copy(update={"signature": identity.sign(bytes.fromhex(draft.digest)).hex()})

    def signed_anew(self, identity: Identity, **changes: Any) -> Self:
        fields = self.model_dump(exclude={"format_version", "public_key", "signature"})
        return self.signed(identity, **fields | changes)

    @property
    def digest(self) -> str:
        """The hash of every field but the signature, which is what is signed."""
        fields = self.model_dump(exclude={"signature"})
        canonical = json.dumps(fields, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
        return draw.digest(self.TAG, canonical).hex()

    @property
    def signature_valid(self) -> bool:
        return is_signed_by(self.public_key, bytes.fromhex(self.digest), bytes.fromhex(self.signature))
