"""A saved folder, checked without any network to be fit to publish."""

import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path

from pree_hf.errors import HubError, InputError, KeysError, ManifestError, PreeWarning, listing
from pree_hf.hub import file_kinds
from pree_hf.hub.card import CARD_NAME, decode_card
from pree_hf.hub.secret_scan import SecretScanner
from pree_hf.hub.signing import sealed_fields, signer_for, warn_if_stand_in
from pree_hf.keyring.store import Keyring
from pree_hf.keys.keyset import KeySet, KeysLike, as_key_set
from pree_hf.keys.manifest import MANIFEST_NAME, Manifest, compare_files, read_manifest
from pree_hf.keys.published_files import FileDigest, digest_file, is_covered, is_eval_result, is_plain_path
from pree_hf.keys.xet_hashes import XET_HASHES_NAME, hash_large_files, parse_xet_hashes
from pree_hf.models import checkpoints
from pree_hf.progress import progress_bar, working
from pree_hf.storage import file_within
from pree_hf.verification.recording import NOT_KNOWN_UNNATURAL, is_known_unnatural

GO_ON = "--allow-unfingerprinted"


@dataclass(frozen=True)
class Release:
    folder: Path
    manifest: Manifest
    keys: KeySet
    licensee_keys: KeySet | None
    card: str
    # What the manifest lists, and what was added to the folder since and may go with it.
    files: dict[str, FileDigest]
    # Of the large ones, by SHA-256. Their own file is not among `files`, since a push may add to it.
    xet_hashes: dict[str, str]
    # Published unsigned, like the card.
    eval_results: list[str]

    @property
    def key_sets(self) -> list[KeySet]:
        return [self.keys, self.licensee_keys] if self.licensee_keys else [self.keys]


def read_release(
    folder: Path,
    keys: KeysLike | None,
    allow_unfingerprinted: bool,
    progress: bool,
    check_signer: Callable[[str], None],
) -> Release:
    """`check_signer` gets the public key that will sign, before any large file is read."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give the output of `pree-hf fingerprint`.")
    if not (folder / MANIFEST_NAME).exists():
        raise ManifestError(
            f"{folder} has no {MANIFEST_NAME}. Make the folder with `pree-hf fingerprint` or `pree_hf.save`."
        )
    manifest, keyring = read_manifest(folder), Keyring()
    key_sets = _key_sets(manifest, None if keys is None else as_key_set(keys), keyring)
    keys, licensee_keys = key_sets[0], key_sets[1] if manifest.licensee_set else None
    check_signer(signer_for(keys, keyring, manifest).public_key)
    known = {each.commitment: each for each in (keys, licensee_keys, *keyring.key_sets()) if each}
    _refuse_secrets(folder, SecretScanner(known.values(), keyring.identities()), progress)

    with working("Comparing the files", progress):
        changes = compare_files(manifest, folder)
    if altered := (*changes.differing, *changes.missing):
        raise ManifestError(
            f"{folder} does not agree with its manifest. Changed or missing: {listing(altered)}. "
            "Restore them, or save the model again with `pree_hf.save`."
        )
    added = {name: (folder / name).stat().st_size for name in changes.added if not file_kinds.is_litter(name)}
    if unfit := [name for name in added if not _may_join(name)]:
        raise ManifestError(
            f"{folder} does not agree with its manifest. Added: {listing(unfit)}. Move them out."
        )
    signed = {name: file for name, file in manifest.files.items() if is_covered(name)}
    eval_results = {name: path.stat().st_size for name, path in _every_file(folder) if is_eval_result(name)}
    sizes = {name: file.size for name, file in signed.items()} | added | eval_results
    unchecked = [
        name
        for name, size in sizes.items()
        if checkpoints.may_hold_weights(name, size) and not file_kinds.is_saved_checkpoint(name)
    ]
    if unchecked and not allow_unfingerprinted:
        raise HubError(
            f"{folder} also has weights that may be unfingerprinted: {listing(unchecked)}. "
            f"Move them out, or publish them too with {GO_ON}."
        )
    card = decode_card((folder / CARD_NAME).read_bytes(), folder) if (folder / CARD_NAME).is_file() else ""
    with working("Hashing added files", progress):
        joining = {name: digest_file(folder / name) for name in added}
        xet_hashes = hash_large_files(folder, joining)
    if xet_file := signed.pop(XET_HASHES_NAME, None):
        xet_hashes |= parse_xet_hashes((folder / XET_HASHES_NAME).read_bytes(), xet_file)
    return Release(
        folder, manifest, keys, licensee_keys, card, signed | joining, xet_hashes, sorted(eval_results)
    )


def signed_here(release: Release, progress: bool) -> Release:
    """A folder from a rented machine may be signed by an identity that vanished with it."""
    manifest, keys, licensee_keys = release.manifest, release.keys, release.licensee_keys
    identity = signer_for(keys, Keyring(), manifest)
    if identity.public_key != manifest.public_key:
        warnings.warn(
            f"The folder is signed by {manifest.public_key[:16]}. The published manifest will be signed by "
            f"your identity {identity.public_key[:16]} instead.",
            PreeWarning,
            stacklevel=3,
        )
        with working("Sealing the keys", progress):
            keys = _with_token_ids(keys, release.folder)
            licensee_keys = licensee_keys and _with_token_ids(licensee_keys, release.folder)
            manifest = manifest.signed_anew(identity, **sealed_fields(identity, keys, licensee_keys))
    warn_if_stand_in(manifest, keys)
    if not is_known_unnatural(keys):
        warnings.warn(f"No copy can match yet. {NOT_KNOWN_UNNATURAL}", PreeWarning, stacklevel=3)
    return replace(release, manifest=manifest, keys=keys, licensee_keys=licensee_keys)


def _with_token_ids(keys: KeySet, folder: Path) -> KeySet:
    """Those that the editor noted may be in a seal that nobody can open. The folder has its tokenizer."""
    from pree_hf.models.loading import build_skeleton, plan_loading
    from pree_hf.suspects.local.model import LocalSuspect
    from pree_hf.suspects.local.owner_tokens import token_ids_of

    plan = plan_loading(folder)
    return keys.with_token_ids(token_ids_of(LocalSuspect(build_skeleton(plan), plan.tokenizer), keys))


def _may_join(name: str) -> bool:
    # A second `model.safetensors` would be loaded in place of the signed shards.
    other_weights = checkpoints.is_weights(name) and not file_kinds.is_saved_checkpoint(name)
    return (other_weights or file_kinds.is_document(name)) and is_plain_path(name)


def _key_sets(manifest: Manifest, given: KeySet | None, keyring: Keyring) -> list[KeySet]:
    """Each set with all that its key file, the keyring and the seal know of it. Only an edit finds some."""
    commitments = [sealed.commitment for sealed in manifest.sealed_sets]
    copies = list(filter(None, [given, *map(keyring.find, commitments)]))
    if keyring.signer_of(manifest) or not {copy.commitment for copy in copies}.issuperset(commitments):
        copies += keyring.unseal(manifest)
    key_sets = [
        reduce(KeySet.with_labels_of, (copy for copy in copies if copy.commitment == commitment))
        for commitment in commitments
    ]
    # The same pairs get another commitment each time they are read.
    if given and given.keys != key_sets[0].keys:
        raise KeysError("These are not the keys that the folder's manifest commits to. Leave --keys out.")
    return key_sets


def _refuse_secrets(folder: Path, scanner: SecretScanner, progress: bool) -> None:
    # Small files first, so that a key file is found before the weights are read.
    files = sorted((path.stat().st_size, name, path) for name, path in _every_file(folder))
    with progress_bar("Searching for secrets", sum(size for size, *_ in files), progress) as advance:
        for _, name, path in files:
            with path.open("rb") as file:
                if kind := scanner.find(file, advance):
                    raise HubError(
                        f"{name!r} in {folder} holds {kind}, which must stay secret. Nothing was uploaded. "
                        "Take the secret out of it, or move it out of the folder."
                    )


def _every_file(folder: Path, prefix: str = "") -> Iterator[tuple[str, Path]]:
    with os.scandir(folder / prefix) as entries:
        for entry in entries:
            name = prefix + entry.name
            if entry.is_dir(follow_symlinks=False):
                yield from _every_file(folder, f"{name}/")
            elif path := file_within(folder, name):
                yield name, path
            else:
                raise HubError(
                    f"{name!r} in {folder} is a link that leaves the folder, or no regular file. Remove it."
                )
