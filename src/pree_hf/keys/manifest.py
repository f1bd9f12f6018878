"""The public, signed record that is published beside the weights. `docs/manifest.md` specifies it."""

import warnings
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, StringConstraints, field_validator

from pree_hf.errors import KeysError, ManifestError, PreeWarning
from pree_hf.keys.documents import Hex32, Record
from pree_hf.keys.identity import Identity
from pree_hf.keys.keyring import Keyring
from pree_hf.keys.keyset import KeySet
from pree_hf.keys.licensing import require_owner_set
from pree_hf.keys.published_files import (
    MANIFEST_NAME,
    FileChanges,
    FileDigest,
    compare,
    covered_files,
    digest_file,
    file_within,
    is_plain_path,
    may_be_listed,
)
from pree_hf.keys.sealing import seal, unseal
from pree_hf.keys.signing import MAX_TEXT, ShortText, SignedDocument
from pree_hf.keys.xet_hashes import XET_HASHES_NAME, format_xet_hashes, hash_large_files
from pree_hf.models.download import is_repo_id

MAX_MANIFEST_BYTES = 32 * 2**20
MAX_FILES = 10_000

_Base64 = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9+/]+={0,2}$")]


class SealedSet(Record):
    commitment: Hex32
    sealed_keys: _Base64 = Field(repr=False)


class Manifest(SignedDocument):
    TAG = "manifest"

    base_model: ShortText | None
    base_revision: ShortText | None
    previous: Hex32 | None
    commitment: Hex32
    files: dict[ShortText, FileDigest] = Field(min_length=1, max_length=MAX_FILES, repr=False)
    sealed_keys: _Base64 = Field(repr=False)
    # Only in a licensed copy. The licensee's name is inside the seal.
    licensee_set: SealedSet | None = Field(default=None, exclude_if=lambda value: value is None)

    @field_validator("licensee_set")
    @classmethod
    def _refuse_null(cls, sealed: SealedSet | None) -> SealedSet:
        if sealed is None:
            raise ValueError("it has a null that its signature does not cover")
        return sealed

    @field_validator("files")
    @classmethod
    def _check_names(cls, files: dict[str, FileDigest]) -> dict[str, FileDigest]:
        for name in files:
            if not (is_plain_path(name) and may_be_listed(name)):
                raise ValueError(f"{name!a:.80} is not a path that a manifest may list")
        return files

    @classmethod
    def from_bytes(cls, content: bytes, name: str = "The manifest") -> Self:
        """Parse a stranger's manifest. This does not check the signature."""
        check_manifest_size(len(content), name)
        # Parsed, a few bytes such as "[]," take dozens of times their size. A listed file takes three.
        if sum(map(content.count, b"[{,")) > 5 * MAX_FILES:
            raise ManifestError(f"{name} has more entries than a manifest may have.")
        return cls.parse(content, name, ManifestError)

    def unseal(self, keyring: Keyring | None = None) -> KeySet:
        """The owner's key set, which takes the signer's identity to open."""
        return unseal(self.sealed_keys, self.commitment, self._signer(keyring))

    def unseal_licensee(self, keyring: Keyring | None = None) -> KeySet | None:
        sealed = self.licensee_set
        return unseal(sealed.sealed_keys, sealed.commitment, self._signer(keyring)) if sealed else None

    def _signer(self, keyring: Keyring | None) -> Identity:
        if not self.signature_valid:
            raise ManifestError("The manifest's signature is bad: it was changed after it was signed.")
        if not (identity := (keyring or Keyring()).find_identity(self.public_key)):
            raise KeysError(
                f"The manifest is sealed to the identity {self.public_key[:16]}, which this keyring lacks. "
                "If it is yours, restore it with `pree-hf keys import BACKUP`, or import the key file itself."
            )
        return identity


def sealed_fields(identity: Identity, keys: KeySet, licensee_keys: KeySet | None) -> dict[str, Any]:
    """The fields of a manifest that hold key sets."""

    def sealed(keys: KeySet) -> dict[str, Any]:
        return {"commitment": keys.commitment, "sealed_keys": seal(keys, identity)}

    return sealed(keys) | ({"licensee_set": sealed(licensee_keys)} if licensee_keys else {})


def signer_for(keys: KeySet, keyring: Keyring, earlier: Manifest | None = None) -> Identity:
    """The keys' own identity. Where that is absent, the one that signed them earlier, or the current one."""
    wanted = filter(None, [keys.public_key, earlier.public_key if earlier else None])
    return next(filter(None, map(keyring.find_identity, wanted)), None) or keyring.identity()


def check_manifest_size(size: int, name: str) -> None:
    if size > MAX_MANIFEST_BYTES:
        raise ManifestError(
            f"{name} is larger than the {MAX_MANIFEST_BYTES >> 20} MiB that a manifest may be."
        )


def read_manifest(path: str | PathLike[str], *, check_signature: bool = True) -> Manifest:
    """Read a manifest file, or that of a folder."""
    path = Path(path)
    if path.is_dir():
        path /= MANIFEST_NAME
    if not path.exists():
        raise ManifestError(f"{path.parent} has no {path.name}.")
    if not (file := file_within(path.parent, path.name)):
        raise ManifestError(f"{path} is not a regular file inside its folder.")
    check_manifest_size(file.stat().st_size, str(path))
    manifest = Manifest.from_bytes(file.read_bytes(), str(path))
    if check_signature and not manifest.signature_valid:
        raise ManifestError(f"{path} has a bad signature: it was changed after it was signed.")
    return manifest


def check_sealable(
    keys: KeySet, previous: Manifest | None = None, licensee_keys: KeySet | None = None
) -> Identity:
    """Raise now what `write_manifest` would raise about these keys. Returns the identity that will sign."""
    keyring = Keyring()
    identity = signer_for(keys, keyring)
    if len(keys.owner or "") > MAX_TEXT:
        raise KeysError(f"The owner's name is longer than the {MAX_TEXT:,} characters that a manifest holds.")
    if previous and _reuses(keys, previous, keyring):
        raise KeysError(
            "The previous version of this model carries some of these keys, so the two could not be told "
            "apart. A new version needs new keys."
        )
    require_owner_set(keys)
    if licensee_keys and licensee_keys.owner_set != keys.commitment:
        raise KeysError("The licensee's keys were not made for this owner's set. Use `keys_for_licensee`.")
    sealed_fields(identity, keys, licensee_keys)
    return identity


def write_manifest(
    folder: str | PathLike[str],
    keys: KeySet,
    *,
    base_model: str | None,
    base_revision: str | None,
    previous: Manifest | None = None,
    licensee_keys: KeySet | None = None,
) -> Manifest:
    """Sign the files that are in the folder now. `base_model` is recorded only if it is a repo id."""
    folder = Path(folder)
    identity = check_sealable(keys, previous, licensee_keys)
    (folder / XET_HASHES_NAME).unlink(missing_ok=True)
    names = covered_files(folder)
    _check_file_count(len(names), folder)
    files = {}
    for name in names:
        if not (is_plain_path(name) and (file := file_within(folder, name))):
            raise ManifestError(f"{name!a} in {folder} is not a regular file with a name fit to publish.")
        files[name] = digest_file(file)
    if xet_hashes := hash_large_files(folder, files):
        _check_file_count(len(files) + 1, folder)
        (folder / XET_HASHES_NAME).write_bytes(format_xet_hashes(xet_hashes))
        files[XET_HASHES_NAME] = digest_file(folder / XET_HASHES_NAME)
    on_hub = base_model is not None and is_repo_id(base_model) and not Path(base_model).exists()
    manifest = Manifest.signed(
        identity,
        owner=keys.owner,
        base_model=base_model if on_hub else None,
        base_revision=base_revision if on_hub else None,
        previous=previous.digest if previous else None,
        files=files,
        **sealed_fields(identity, keys, licensee_keys),
    )
    path = folder / MANIFEST_NAME
    path.unlink(missing_ok=True)  # an old one may be a link into the Hub cache
    path.write_bytes(manifest.to_bytes())
    warn_if_stand_in(manifest, keys)
    return manifest


def compare_files(manifest: Manifest, folder: str | PathLike[str]) -> FileChanges:
    """A link that leaves the folder is never read, and counts as a file that differs."""

    def agrees(name: str, signed: FileDigest) -> bool:
        file = file_within(Path(folder), name)
        return file is not None and file.stat().st_size == signed.size and digest_file(file) == signed

    return compare(manifest.files, covered_files(Path(folder)), agrees)


def warn_if_stand_in(manifest: Manifest, keys: KeySet) -> None:
    if keys.public_key and keys.public_key != manifest.public_key:
        warnings.warn(
            f"These keys were made by the identity {keys.public_key[:16]}, which this keyring lacks, so "
            f"{manifest.public_key[:16]} signed the manifest. To publish under the first, push from its "
            "computer, or run `pree-hf keys import BACKUP` before you push.",
            PreeWarning,
            stacklevel=2,
        )


def _check_file_count(count: int, folder: Path) -> None:
    if not 0 < count <= MAX_FILES:
        raise ManifestError(f"{folder} has {count:,} files, and a manifest lists 1 to {MAX_FILES:,}.")


def _reuses(keys: KeySet, previous: Manifest, keyring: Keyring) -> bool:
    if previous.commitment == keys.commitment:
        return True
    # The same pairs get another commitment each time they are read.
    if keyring.find_identity(previous.public_key):
        return not {key.trigger for key in keys.keys}.isdisjoint(
            key.trigger for key in previous.unseal(keyring).keys
        )
    return False
