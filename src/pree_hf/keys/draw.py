"""The commitment to a key set, and the draw of its targets from that commitment."""

import hashlib
import hmac
from collections.abc import Sequence

# Names the way keys are asked and answers are read (`matching`). It is part of the commitment.
PROTOCOL = "first-word/1"
# The same, where each key has a pool of its own.
OWN_POOL_PROTOCOL = "first-word/2"
PROTOCOL_OF_VERSION = {1: PROTOCOL, 2: OWN_POOL_PROTOCOL}


def _encode(tag: str, *fields: bytes | str | int) -> bytes:
    parts = [
        field if isinstance(field, bytes) else str(field).encode() for field in (f"pree-hf/{tag}", *fields)
    ]
    return b"".join([len(part).to_bytes(8, "big") + part for part in parts])


def digest(tag: str, *fields: bytes | str | int) -> bytes:
    """SHA-256 over a domain tag and length-prefixed fields. Numbers are written in decimal."""
    return hashlib.sha256(_encode(tag, *fields)).digest()


def derive(secret: bytes, tag: str, *fields: bytes | str | int) -> bytes:
    """HMAC-SHA-256 over the same encoding as `digest`."""
    return hmac.digest(secret, _encode(tag, *fields), "sha256")


def salt(secret: bytes, index: int) -> bytes:
    return derive(secret, "salt", index)


def leaf(index: int, key_salt: bytes, fields: Sequence[str | bytes]) -> bytes:
    return digest("leaf", index, key_salt, *fields)


def own_pool(pool: Sequence[str], reference: Sequence[int]) -> tuple[bytes, bytes]:
    """The two last fields of the leaf of a key that has a pool of its own."""
    return digest("pool", *pool), digest("reference", *reference)


def pools_digest(pool: Sequence[str] | int) -> bytes:
    """`pool` is the words that all keys share, or else the size of each key's own pool."""
    return digest("pool size", pool) if isinstance(pool, int) else digest("pool", *pool)


def root(
    public_key: bytes,
    licensee: str,
    protocol: str,
    pool: Sequence[str] | int | bytes,
    leaves: Sequence[bytes],
) -> bytes:
    """`pool` is what `pools_digest` takes, or what it gives."""
    pools = pool if isinstance(pool, bytes) else pools_digest(pool)
    return digest("root", public_key, licensee, protocol, pools, *leaves)


def target(commitment: bytes, index: int, key_salt: bytes, pool: Sequence[str]) -> str:
    return pool[int.from_bytes(digest("target", commitment, index, key_salt), "big") % len(pool)]
