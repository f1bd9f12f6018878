"""The owner's Ed25519 key: it signs manifests, and opens the key sets sealed in them."""

from typing import Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import Field, model_validator

from pree_hf.keys import draw
from pree_hf.keys.documents import Document, Hex32


class Identity(Document):
    """Secret: its `repr` shows only the public key."""

    public_key: Hex32
    private_key: Hex32 = Field(repr=False)

    @classmethod
    def generate(cls) -> Self:
        signer = Ed25519PrivateKey.generate()
        return cls(
            format_version=1,
            public_key=signer.public_key().public_bytes_raw().hex(),
            private_key=signer.private_bytes_raw().hex(),
        )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self._signer().public_key().public_bytes_raw().hex() != self.public_key:
            raise ValueError("its private key does not belong to its public key")
        return self

    def _signer(self) -> Ed25519PrivateKey:
        return Ed25519PrivateKey.from_private_bytes(bytes.fromhex(self.private_key))

    def sign(self, message: bytes) -> bytes:
        return self._signer().sign(message)

    def derive(self, tag: str, *fields: bytes) -> bytes:
        """A 256-bit key for one purpose, which only this identity can compute."""
        return draw.derive(bytes.fromhex(self.private_key), tag, *fields)


def is_signed_by(public_key: str, message: bytes, signature: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(bytes.fromhex(public_key)).verify(signature, message)
    except InvalidSignature:
        return False
    return True
