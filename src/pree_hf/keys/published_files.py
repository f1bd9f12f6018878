"""The files of a model folder that a manifest vouches for, found without leaving the folder."""

import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import Field

from pree_hf.keys.documents import Hex32, Record
from pree_hf.storage import walk

MANIFEST_NAME = "pree_manifest.json"

# The card may be edited later. The Hub and its clients write the others by themselves.
_UNCOVERED_FILES = (MANIFEST_NAME, "README.md", ".gitattributes")
_UNCOVERED_FOLDERS = (".cache/", ".git/")
# The Hub adds these to a repo. Any other name in their folder could be loaded, and stays covered.
_EVAL_RESULT = re.compile(r"\.eval_results/[^/]+\.ya?ml")


class FileDigest(Record):
    # The upper bound is the largest integer that every JSON parser keeps exact.
    size: int = Field(ge=0, lt=2**53)
    sha256: Hex32


@dataclass(frozen=True)
class FileChanges:
    """False when the files are exactly those that were signed."""

    differing: tuple[str, ...]
    missing: tuple[str, ...]
    added: tuple[str, ...]

    def __bool__(self) -> bool:
        return bool(self.differing or self.missing or self.added)


def is_eval_result(name: str) -> bool:
    return bool(_EVAL_RESULT.fullmatch(name))


def is_covered(name: str) -> bool:
    return may_be_listed(name) and not is_eval_result(name)


def may_be_listed(name: str) -> bool:
    """Some manifests list evaluation results. Those entries are not compared."""
    return name not in _UNCOVERED_FILES and not name.startswith(_UNCOVERED_FOLDERS)


def is_plain_path(name: str) -> bool:
    """Whether this names something inside a folder, on any system, in characters that can be seen."""
    parts = name.split("/")
    return name.isprintable() and not {"", ".", ".."} & set(parts) and not {"\\", ":"} & set(name)


def covered_files(folder: Path) -> list[str]:
    """Names relative to the folder. A link to a folder is listed as one name, and not followed."""
    return sorted(filter(is_covered, walk(folder, _UNCOVERED_FOLDERS)))


def digest_file(path: Path) -> FileDigest:
    with path.open("rb") as file:
        return FileDigest(sha256=hashlib.file_digest(file, "sha256").hexdigest(), size=file.tell())


def digest_bytes(content: bytes) -> FileDigest:
    return FileDigest(sha256=hashlib.sha256(content).hexdigest(), size=len(content))


def compare(
    signed: Mapping[str, FileDigest], names: list[str], agrees: Callable[[str, FileDigest], bool]
) -> FileChanges:
    """`agrees` is asked only about names that are present, so a manifest cannot direct a read."""
    present = set(filter(is_covered, names))
    return FileChanges(
        differing=tuple(name for name in sorted(present & set(signed)) if not agrees(name, signed[name])),
        missing=tuple(sorted(set(filter(is_covered, signed)) - present)),
        added=tuple(sorted(present - set(signed))),
    )
