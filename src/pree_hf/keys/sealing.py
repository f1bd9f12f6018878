"""A key set encrypted to its owner, fit to publish."""

import base64
import secrets
import zlib
from contextlib import suppress

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from pree_hf.errors import KeysError, ManifestError
from pree_hf.keys.identity import Identity
from pree_hf.keys.keyset import KeySet

_NONCE_BYTES = 12
_MIN_PADDED_BYTES = 32 * 2**10
_MAX_PADDED_BYTES = 16 * 2**20


def encrypt(key: bytes, content: bytes, context: bytes, nonce: bytes | None = None) -> str:
    """AES-256-GCM, by default under a random nonce, as the base64 of nonce, ciphertext and tag."""
    nonce = nonce or secrets.token_bytes(_NONCE_BYTES)
    return base64.b64encode(nonce + AESGCM(key).encrypt(nonce, content, context)).decode()


def decrypt(key: bytes, encrypted: str, context: bytes) -> bytes | None:
    """None if the key or the context is another, or the text was altered."""
    with suppress(InvalidTag, ValueError):
        raw = base64.b64decode(encrypted, validate=True)
        return AESGCM(key).decrypt(raw[:_NONCE_BYTES], raw[_NONCE_BYTES:], context)
    return None


def seal(keys: KeySet, identity: Identity) -> str:
    packed = zlib.compress(keys.to_bytes())
    # A power of two, so that the length gives away neither the number of keys nor how long they are.
    size = max(_MIN_PADDED_BYTES, 1 << (len(packed) - 1).bit_length())
    if size > _MAX_PADDED_BYTES:
        raise KeysError(
            f"These keys compress to over {_MAX_PADDED_BYTES >> 20} MiB, which is more than a manifest "
            "holds. Use fewer or shorter keys."
        )
    commitment = bytes.fromhex(keys.commitment)
    # Keyed by the content, so that sealing again gives the same manifest and a second push changes nothing.
    nonce = identity.derive("nonce", packed)[:_NONCE_BYTES]
    return encrypt(identity.derive("seal", commitment), packed.ljust(size, b"\0"), commitment, nonce)


def unseal(sealed: str, commitment: str, identity: Identity) -> KeySet:
    context = bytes.fromhex(commitment)
    padded = decrypt(identity.derive("seal", context), sealed, context)
    if padded is None:
        raise ManifestError("The manifest's sealed keys do not belong to its signer and its commitment.")
    return KeySet.from_bytes(zlib.decompressobj().decompress(padded))
