"""An audit's finished work, so that a second run resumes. A path is made of all that decides its content."""

import hashlib
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from pree_hf.storage import cache_folder, write_private

# Raised whenever the same inputs come to give another row.
CACHE_VERSION = 5


def folder_for(*inputs: object) -> Path:
    return cache_folder() / "audits" / digest([CACHE_VERSION, version("pree-hf"), *inputs])


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def keep(path: Path, content: bytes) -> None:
    with suppress(OSError):  # a cache that cannot be written only costs time
        write_private(path, content, replace=True)
