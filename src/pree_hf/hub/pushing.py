"""`push`: publish a saved folder in one commit."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import (
    CommitOperation,
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    ModelInfo,
    RepoFile,
)

from pree_hf.errors import (
    FingerprintError,
    HubError,
    InputError,
    KeysError,
    ManifestError,
    PreeError,
    PreeWarning,
    listing,
)
from pree_hf.hub import file_kinds
from pree_hf.hub.card import CARD_NAME, decode_card, prefer_published, with_disclosure
from pree_hf.hub.history import unfingerprinted_weights
from pree_hf.hub.push_checks import GO_ON, Release, read_release, signed_here
from pree_hf.hub.repo import Repo, listed_xet_hash
from pree_hf.keyring.store import Keyring
from pree_hf.keys.keyset import KeysLike
from pree_hf.keys.manifest import MANIFEST_NAME, MAX_FILES, Manifest
from pree_hf.keys.published_files import FileDigest, digest_bytes, is_covered, is_plain_path
from pree_hf.keys.xet_hashes import XET_HASHES_NAME, format_xet_hashes, is_large
from pree_hf.models.hub_errors import ask_hub, ask_hub_if_allowed, explain_hub_errors
from pree_hf.models.source import is_repo_id
from pree_hf.progress import working


@dataclass(frozen=True)
class Publication:
    """What a push did. After a dry run, which asks the Hub nothing, `commit` and `private` are None."""

    repo_id: str
    url: str
    hits: int
    total: int
    files: tuple[str, ...]
    dry_run: bool
    commit: str | None = None
    private: bool | None = None
    changed: bool = False
    removed: tuple[str, ...] = ()
    kept: tuple[str, ...] = ()


def push(
    folder: str | os.PathLike[str],
    repo_id: str,
    keys: KeysLike | None = None,
    private: bool = False,
    dry_run: bool = False,
    *,
    allow_unfingerprinted: bool = False,
    replace_card: bool = False,
    token: str | None = None,
    progress: bool = True,
    offer_backup: Callable[[str], object] | None = None,
) -> Publication:
    """Check a folder made by `save`, then make it the content of a Hub repo in one commit.

    `keys` defaults to the set that the manifest commits to. `offer_backup` is called with the signer's
    public key if that identity has no backup yet, and may make one.
    """
    if not is_repo_id(repo_id):
        raise InputError(f"{repo_id} is not a valid repo id. Write it as owner/name.")
    api, root = HfApi(token=token), Path(folder).expanduser()
    release = read_release(
        root,
        keys,
        allow_unfingerprinted,
        progress,
        lambda signer: _require_backup(signer, dry_run, offer_backup),
    )
    checked = None
    if not dry_run:
        with _explained(repo_id), working("Checking the repo", progress):
            if checked := _existing_repo(api, repo_id):
                _check_repo(api, checked, release, private, allow_unfingerprinted)

    hits, total = _ask_the_weights(release, progress)
    release = signed_here(release, progress)
    written = [CARD_NAME, MANIFEST_NAME, *_xet_file(release.xet_hashes)]
    names = tuple(sorted([*release.files, *release.eval_results, *written]))
    plan = Publication(repo_id, f"{api.endpoint}/{repo_id}", hits, total, names, dry_run)
    if dry_run:
        return plan
    for each in release.key_sets:
        Keyring().add(each)  # or `verify` would not try keys that came from a file
    with _explained(repo_id), working("Publishing", progress):
        made = ask_hub(repo_id, lambda: api.create_repo(repo_id, private=private or None, exist_ok=True))
        info = ask_hub(repo_id, lambda: api.model_info(made.repo_id))
        if not checked or (checked.id, checked.sha, checked.private) != (info.id, info.sha, info.private):
            _check_repo(api, info, release, private, allow_unfingerprinted)
        if release.licensee_keys and not info.private:
            message = (
                f"{info.id} is public, and this is a licensee's copy. Unless the repo is gated, anyone "
                "can leak it, and the licensee will be named. Make the repo private."
            )
            warnings.warn(message, PreeWarning, stacklevel=2)
        return _commit(api, info, release, plan, replace_card)


def _ask_the_weights(release: Release, progress: bool) -> tuple[int, int]:
    """The hits on the owner's keys, and their number."""
    # Only now, so that no earlier refusal waits for torch.
    with working("Importing libraries", progress):
        from pree_hf.hub.saving import require_fingerprint
        from pree_hf.verification.verifying import verify

    verdicts = [
        verify(release.folder, each, licensees=False, subfolder=".", progress=progress)
        for each in release.key_sets
    ]
    for verdict in verdicts:
        require_fingerprint(verdict, f"The model in {release.folder}")
    verdict = verdicts[0]
    if not (verdict.checkpoint or "").startswith("model.safetensors"):
        raise FingerprintError(
            f"In {release.folder}, {verdict.checkpoint} answers the keys in place of the signed weights."
        )
    return verdict.hits, verdict.total


@contextmanager
def _explained(repo_id: str) -> Iterator[None]:
    try:
        with explain_hub_errors(repo_id):
            yield
    except PreeError:
        raise
    except (ValueError, RuntimeError, OSError) as error:
        # The client's plain errors: a card that the Hub rejects, a reply that is not JSON, a failed upload.
        detail = " ".join(str(error).split())[:300]
        raise HubError(f"The push to {repo_id} failed: {detail}") from None


def _require_backup(public_key: str, dry_run: bool, offer: Callable[[str], object] | None) -> None:
    keyring = Keyring()
    if offer and not dry_run and not keyring.is_backed_up(public_key):
        offer(public_key)
    if keyring.is_backed_up(public_key):
        return
    fault = (
        "Your identity has no backup, and without it the published keys are lost with this computer. "
        "Run `pree-hf keys export FILE` and keep the file elsewhere."
    )
    if not dry_run:
        raise KeysError(fault)
    warnings.warn(f"A real push would stop here. {fault}", PreeWarning, stacklevel=5)


def _existing_repo(api: HfApi, repo_id: str) -> ModelInfo | None:
    """Raises if the token is bad or may not write there. Nothing is created."""
    user = ask_hub(repo_id, lambda: api.whoami(cache=True))["name"]
    name = repo_id if "/" in repo_id else f"{user}/{repo_id}"
    if info := ask_hub_if_allowed(name, lambda: api.model_info(name)):
        ask_hub(name, lambda: api.auth_check(info.id, write=True))
    return info


def _check_repo(
    api: HfApi, info: ModelInfo, release: Release, private: bool, allow_unfingerprinted: bool
) -> None:
    if private and not info.private:
        raise HubError(
            f"{info.id} exists and is public, so nothing was uploaded. Make it private in its settings, "
            "choose another name, or leave --private out."
        )
    if allow_unfingerprinted:
        return
    if found := unfingerprinted_weights(Repo(info.id, api, release.xet_hashes), info, release.manifest):
        raise HubError(
            f"{info.id} would still serve weights that may be unfingerprinted: {listing(found)}. Anyone can "
            f"download an earlier commit or another branch. Push to a new repo, or go on with {GO_ON}."
        )


def _commit(
    api: HfApi, info: ModelInfo, release: Release, plan: Publication, replace_card: bool
) -> Publication:
    assert info.sha
    repo = Repo(info.id, api)
    present = repo.files(info.sha)
    others = [name for name in sorted(present) if is_covered(name) and name not in release.files]
    stale = {name for name in others if file_kinds.affects_loading(name) or name == XET_HASHES_NAME}
    kept = _digests(repo, info.sha, present, [name for name in others if name not in stale])
    large = ((file.sha256, listed_xet_hash(present[name])) for name, file in kept.items() if is_large(file))
    written = _xet_file({sha256: xet_hash for sha256, xet_hash in large if xet_hash} | release.xet_hashes)
    stale -= written.keys()
    files = release.files | kept | {name: digest_bytes(content) for name, content in written.items()}
    manifest = _covering(release.manifest, files)

    card = release.card
    if CARD_NAME in present and not replace_card:
        published = decode_card(repo.read(info.sha, CARD_NAME), repo.id)
        card = prefer_published(published, card)
        if card == published and with_disclosure(card, manifest) != with_disclosure(release.card, manifest):
            message = f"{repo.id} keeps its own card. To publish the folder's instead, use --replace-card."
            warnings.warn(message, PreeWarning, stacklevel=3)

    additions = [
        CommitOperationAdd(name, release.folder / name) for name in (*release.files, *release.eval_results)
    ]
    written |= {MANIFEST_NAME: manifest.to_bytes(), CARD_NAME: with_disclosure(card, manifest).encode()}
    additions += [CommitOperationAdd(name, content) for name, content in written.items()]
    # With rules of our own, or the client would silently leave out whatever the repo's .gitignore names.
    repo.ask(
        lambda: api.preupload_lfs_files(
            repo.id, additions, free_memory=False, gitignore_content="# nothing\n"
        )
    )
    operations: list[CommitOperation] = [*additions, *map(CommitOperationDelete, sorted(stale))]
    title = "Publish the fingerprinted model"
    commit = repo.ask(
        lambda: api.create_commit(repo.id, operations, commit_message=title, parent_commit=info.sha)
    )
    return replace(
        plan,
        repo_id=repo.id,
        url=f"{api.endpoint}/{repo.id}",
        files=tuple(sorted(addition.path_in_repo for addition in additions)),
        commit=commit.oid,
        private=bool(info.private),
        changed=commit.oid != info.sha,
        removed=tuple(sorted(stale)),
        kept=tuple(kept),
    )


def _xet_file(hashes: dict[str, str]) -> dict[str, bytes]:
    return {XET_HASHES_NAME: format_xet_hashes(hashes)} if hashes else {}


def _digests(
    repo: Repo, commit: str, present: dict[str, RepoFile], names: list[str]
) -> dict[str, FileDigest]:
    """What the owner has signed before is not downloaded again to be hashed."""
    signed: dict[str, FileDigest] = {}
    if names and MANIFEST_NAME in present:
        with suppress(ManifestError):
            earlier = repo.manifest(commit, present[MANIFEST_NAME])
            if earlier.signature_valid and Keyring().find_identity(earlier.public_key):
                signed = earlier.files
                repo.trust(commit, earlier)
    return {
        name: signed[name]
        if name in signed and repo.holds(commit, present[name], signed[name])
        else repo.digest(commit, present[name])
        for name in names
    }


def _covering(manifest: Manifest, files: dict[str, FileDigest]) -> Manifest:
    """The manifest, signed anew if the repo will hold more files than it lists."""
    if files == manifest.files:
        return manifest
    if odd := [name for name in files if not is_plain_path(name)]:
        raise HubError(f"A manifest cannot list the repo's {listing(odd)}. Rename or delete it there.")
    if len(files) > MAX_FILES:
        raise HubError(
            f"The repo would hold {len(files):,} files, and a manifest lists {MAX_FILES:,} at most."
        )
    identity = Keyring().find_identity(manifest.public_key)
    assert identity
    return manifest.signed_anew(identity, files=dict(sorted(files.items())))
