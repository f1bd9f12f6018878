"""What the manifest of a folder or a Hub repo tells: to anyone, and to its owner."""

from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from pree_hf.errors import ManifestError
from pree_hf.hub.repo import Repo
from pree_hf.keyring.store import Keyring
from pree_hf.keys.keyset import KeySet
from pree_hf.keys.manifest import Manifest, compare_files, read_manifest
from pree_hf.keys.published_files import MANIFEST_NAME, FileChanges, compare
from pree_hf.models.source import locate
from pree_hf.progress import working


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
    source: str | PathLike[str],
    revision: str | None = None,
    keyring: Keyring | None = None,
    *,
    progress: bool = False,
) -> Inspection:
    """Check the signature and the digests of a folder or a repo. Needs no secret."""
    with working("Comparing the files", progress):
        published = _open(source, revision)
        manifest = published.manifest()
        changes = published.changes(manifest)
    known = bool((keyring or Keyring()).signer_of(manifest))
    return Inspection(str(source), published.commit, manifest, changes, known)


def recover(
    source: str | PathLike[str], revision: str | None = None, keyring: Keyring | None = None
) -> KeySet:
    """Open the keys sealed in the manifest of a folder or a repo, and add them to the keyring.

    Returns the owner's set. That of a licensed copy's licensee is added too. A manifest is older than any
    claim, so it cannot tell which keys are spent.
    """
    keyring, manifest = keyring or Keyring(), _open(source, revision).manifest()
    key_sets = keyring.unseal(manifest)
    for keys in key_sets:
        keyring.add(keys)
    return key_sets[0]


@dataclass
class _Folder:
    path: Path
    commit = None

    def manifest(self) -> Manifest:
        return read_manifest(self.path, check_signature=False)

    def changes(self, manifest: Manifest) -> FileChanges:
        return compare_files(manifest, self.path)


class _Commit:
    def __init__(self, repo: Repo, commit: str) -> None:
        self._repo, self.commit, self._files = repo, commit, repo.files(commit)

    def manifest(self) -> Manifest:
        if MANIFEST_NAME not in self._files:
            raise ManifestError(f"{self._repo.id} has no {MANIFEST_NAME} at commit {self.commit[:12]}.")
        return self._repo.manifest(self.commit, self._files[MANIFEST_NAME])

    def changes(self, manifest: Manifest) -> FileChanges:
        self._repo.trust(self.commit, manifest)
        return compare(
            manifest.files,
            list(self._files),
            lambda name, signed: self._repo.holds(self.commit, self._files[name], signed),
        )


def _open(source: str | PathLike[str], revision: str | None) -> _Folder | _Commit:
    if Path(source).name == MANIFEST_NAME and Path(source).is_file():
        source = Path(source).parent
    commit = locate(source, revision).commit
    return _Commit(Repo(str(source)), commit) if commit else _Folder(Path(source).expanduser())
