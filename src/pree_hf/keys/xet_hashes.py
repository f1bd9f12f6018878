"""The Xet hashes of a model's large files, which are all that a Xet V2 repo lists of them.

They are in a file of their own, which the manifest signs like any other.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pree_hf.errors import KeysError
from pree_hf.keys.documents import Document, Hex32
from pree_hf.keys.published_files import FileDigest, digest_bytes

XET_HASHES_NAME = "pree_xet_hashes.json"
# Room for as many files as a manifest lists.
MAX_XET_HASHES_BYTES = 2 * 2**20
# A smaller file is quickly downloaded.
_LARGE = 2**20


class _XetHashes(Document):
    by_sha256: dict[Hex32, Hex32]


def is_large(file: FileDigest) -> bool:
    return file.size >= _LARGE


def hash_large_files(folder: Path, files: Mapping[str, FileDigest]) -> dict[str, str]:
    """Their Xet hashes, by their SHA-256."""
    paths = {file.sha256: str(folder / name) for name, file in files.items() if is_large(file)}
    if not paths:
        return {}
    import hf_xet  # only now, since it opens a log in the user's home

    hashed = hf_xet.hash_files(list(paths.values()))
    return {sha256: one.hash for sha256, one in zip(paths, hashed, strict=True)}


def format_xet_hashes(hashes: Mapping[str, str]) -> bytes:
    return _XetHashes(format_version=1, by_sha256=dict(sorted(hashes.items()))).to_bytes()


def parse_xet_hashes(content: bytes, signed: FileDigest) -> dict[str, str]:
    """Empty unless this is the signed file, and sound. Without them, the files are downloaded."""
    if digest_bytes(content) == signed:
        with suppress(KeysError):
            return _XetHashes.from_bytes(content).by_sha256
    return {}
