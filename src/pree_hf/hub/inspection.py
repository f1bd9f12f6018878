"""What the manifest of a folder or a Hub repo tells: to anyone, and to its owner."""

import re
import tempfile
from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, RepoFile

from pree_hf.errors import ManifestError
from pree_hf.keys.keyring import Keyring
from pree_hf.keys.keyset import KeySet
from pree_hf.keys.manifest import Manifest, check_manifest_size, compare_files, read_manifest
from pree_hf.keys.published_files import MANIFEST_NAME, FileChanges, FileDigest, compare, digest_file
from pree_hf.models.download import locate
from pree_hf.models.hub_errors import explain_hub_errors


@dataclass(frozen=True)
class Inspection:
    """Whether files are as they were signed. It says nothing of whose fingerprint they carry."""

    source: str
    commit: str | None
    manifest: Manifest
    changes: FileChanges
    known_signer: bool

    @property
    def intact(self) -> bool:
        return self.manifest.signature_valid and not self.changes

    def __bool__(self) -> bool:
        return self.intact

    def to_dict(self) -> dict[str, Any]:
        return {
            "source": self.source,
            "commit": self.commit,
            "intact": self.intact,
            "signature_valid": self.manifest.signature_valid,
            "known_signer": self.known_signer,
            **asdict(self.changes),
            "file_count": len(self.manifest.files),
            "digest": self.manifest.digest,
            "licensee_commitment": sealed.commitment if (sealed := self.manifest.licensee_set) else None,
            **self.manifest.model_dump(
                exclude={"format_version", "files", "sealed_keys", "licensee_set", "signature"}
            ),
        }


def inspect(
    source: str | PathLike[str], revision: str | None = None, keyring: Keyring | None = None
) -> Inspection:
    """Check the signature and the digests of a folder or a repo. Needs no secret."""
    published = open_published(source, revision)
    manifest = published.manifest()
    # Anyone can write a known public key into a manifest. Only its holder can sign for it.
    known = manifest.signature_valid and bool((keyring or Keyring()).find_identity(manifest.public_key))
    return Inspection(str(source), published.commit, manifest, published.changes(manifest), known)


def recover(
    source: str | PathLike[str], revision: str | None = None, keyring: Keyring | None = None
) -> KeySet:
    """Open the keys sealed in the manifest of a folder or a repo, and add them to the keyring.

    Returns the owner's set. That of a licensed copy's licensee is added too. A manifest is older than any
    claim, so it cannot tell which keys are spent.
    """
    keyring, manifest = keyring or Keyring(), open_published(source, revision).manifest()
    keys = manifest.unseal(keyring)
    for each in filter(None, [keys, manifest.unseal_licensee(keyring)]):
        keyring.add(each)
    return keys


@dataclass
class _Folder:
    path: Path
    commit = None

    def manifest(self) -> Manifest:
        return read_manifest(self.path, check_signature=False)

    def changes(self, manifest: Manifest) -> FileChanges:
        return compare_files(manifest, self.path)


class _Repo:
    def __init__(self, repo_id: str, commit: str) -> None:
        self.repo_id, self.commit = repo_id, commit
        with explain_hub_errors(repo_id):
            tree = HfApi().list_repo_tree(repo_id, revision=commit, recursive=True)
            self.files = {entry.path: entry for entry in tree if isinstance(entry, RepoFile)}

    def manifest(self) -> Manifest:
        if MANIFEST_NAME not in self.files:
            raise ManifestError(f"{self.repo_id} has no {MANIFEST_NAME} at commit {self.commit[:12]}.")
        name = f"{MANIFEST_NAME} in {self.repo_id}"
        check_manifest_size(self.files[MANIFEST_NAME].size, name)
        with tempfile.TemporaryDirectory() as scratch:
            return Manifest.from_bytes(self._download(MANIFEST_NAME, scratch).read_bytes(), name)

    def changes(self, manifest: Manifest) -> FileChanges:
        return compare(manifest.files, list(self.files), self._agrees)

    def _agrees(self, name: str, signed: FileDigest) -> bool:
        file = self.files[name]
        if file.size != signed.size:
            return False
        # The Hub masks this digest where it withholds the file.
        if file.lfs and re.fullmatch("[0-9a-f]{64}", file.lfs.sha256):
            return file.lfs.sha256 == signed.sha256
        with tempfile.TemporaryDirectory() as scratch:
            return digest_file(self._download(name, scratch)) == signed

    def _download(self, name: str, scratch: str) -> Path:
        # Not through the user's cache: the question is what the Hub serves.
        with explain_hub_errors(self.repo_id):
            return Path(HfApi().hf_hub_download(self.repo_id, name, revision=self.commit, cache_dir=scratch))


def open_published(source: str | PathLike[str], revision: str | None) -> _Folder | _Repo:
    if Path(source).name == MANIFEST_NAME and Path(source).is_file():
        source = Path(source).parent
    found = locate(source, revision)
    return _Repo(found.name, found.commit) if found.commit else _Folder(Path(source).expanduser())
