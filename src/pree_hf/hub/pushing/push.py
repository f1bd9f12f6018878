"""`push`: publish a saved folder in one commit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo

from pree_hf.errors import HubError, InputError, PreeError, listing, warn
from pree_hf.hub import file_kinds
from pree_hf.hub.card import CARD_NAME, decode_card, prefer_published, with_disclosure
from pree_hf.hub.pushing import folder_checks
from pree_hf.hub.pushing.folder_checks import Release
from pree_hf.hub.pushing.history import refuse_unfingerprinted
from pree_hf.hub.repo import Repo, listed_xet_hash
from pree_hf.hub.saving.signing import signed_here, signer_for
from pree_hf.keyring.store import Keyring
from pree_hf.keys.keyset import KeysLike
from pree_hf.keys.manifest import MANIFEST_NAME, MAX_FILES, Manifest
from pree_hf.keys.published_files import FileDigest, XetHashes, is_covered, is_plain_path
from pree_hf.models.hub_errors import ask_hub, ask_hub_if_allowed, explain_hub_errors
from pree_hf.models.source import is_repo_id
from pree_hf.progress import working
from pree_hf.storage import Location
from pree_hf.verification.recording import NOT_KNOWN_UNNATURAL, is_known_unnatural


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
    folder: Location,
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
    api, root, keyring = HfApi(token=token), Path(folder).expanduser(), Keyring()
    manifest, key_sets = folder_checks.read_saved(root, keys, keyring)
    signer = signer_for(key_sets[0], keyring, manifest)
    folder_checks.require_backup(signer.public_key, keyring, dry_run, offer_backup)
    sizes = folder_checks.refuse_secrets(root, key_sets, keyring, progress)
    release = folder_checks.check_files(root, manifest, sizes, allow_unfingerprinted, progress)

    def check_repo(info: ModelInfo) -> None:
        if private and not info.private:
            raise HubError(
                f"{info.id} exists and is public, so nothing was uploaded. Make it private in its settings, "
                "choose another name, or leave --private out."
            )
        if not allow_unfingerprinted:
            refuse_unfingerprinted(Repo(info.id, api, release.xet_hashes), info, release.manifest, keyring)

    checked = None
    if not dry_run:
        with _explained(repo_id), working("Checking the repo", progress):
            if checked := _existing_repo(api, repo_id):
                check_repo(checked)

    hits, total = folder_checks.ask_weights(root, key_sets, progress)
    manifest, key_sets = signed_here(manifest, key_sets, root, keyring, progress)
    release = replace(release, manifest=manifest)
    if not is_known_unnatural(key_sets[0]):
        warn(f"No copy can match yet. {NOT_KNOWN_UNNATURAL}")
    names = [*release.files, *release.eval_results, CARD_NAME, MANIFEST_NAME, *_xet_file(release.xet_hashes)]
    plan = Publication(repo_id, f"{api.endpoint}/{repo_id}", hits, total, tuple(sorted(names)), dry_run)
    if dry_run:
        return plan
    for each in key_sets:
        keyring.add(each)  # or `verify` would not try keys that came from a file
    with _explained(repo_id), working("Publishing", progress):
        made = ask_hub(repo_id, lambda: api.create_repo(repo_id, private=private or None, exist_ok=True))
        info = ask_hub(repo_id, lambda: api.model_info(made.repo_id))
        if not checked or (checked.id, checked.sha, checked.private) != (info.id, info.sha, info.private):
            check_repo(info)
        if manifest.licensee_set and not info.private:
            warn(
                f"{info.id} is public, and this is a licensee's copy. Unless the repo is gated, anyone "
                "can leak it, and the licensee will be named. Make the repo private."
            )
        return _commit(api, info, release, plan, keyring, replace_card)


def _existing_repo(api: HfApi, repo_id: str) -> ModelInfo | None:
    """Raises if the token is bad or may not write there. Nothing is created."""
    user = ask_hub(repo_id, lambda: api.whoami(cache=True))["name"]
    name = repo_id if "/" in repo_id else f"{user}/{repo_id}"
    if info := ask_hub_if_allowed(name, lambda: api.model_info(name)):
        ask_hub(name, lambda: api.auth_check(info.id, write=True))
    return info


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


def _commit(
    api: HfApi, info: ModelInfo, release: Release, plan: Publication, keyring: Keyring, replace_card: bool
) -> Publication:
    assert info.sha
    repo = Repo(info.id, api)
    present = repo.files(info.sha)
    others = [name for name in sorted(present) if is_covered(name) and name not in release.files]
    stale = {name for name in others if file_kinds.affects_loading(name) or name == XetHashes.NAME}
    kept = repo.digests(info.sha, [name for name in others if name not in stale], keyring)
    large = ((file.sha256, listed_xet_hash(present[name])) for name, file in kept.items() if file.is_large)
    written = _xet_file({sha256: xet_hash for sha256, xet_hash in large if xet_hash} | release.xet_hashes)
    stale -= written.keys()
    files = release.files | kept | {name: FileDigest.of(content) for name, content in written.items()}
    manifest = _covering(release.manifest, files, keyring)

    card = release.card
    if CARD_NAME in present and not replace_card:
        published = decode_card(repo.read(info.sha, CARD_NAME), repo.id)
        card = prefer_published(published, card)
        if card == published and with_disclosure(card, manifest) != with_disclosure(release.card, manifest):
            warn(
                f"{repo.id} keeps its own card. To publish the folder's instead, use --replace-card.",
                stacklevel=3,
            )

    on_disk = {name: release.folder / name for name in (*release.files, *release.eval_results)}
    written |= {MANIFEST_NAME: manifest.to_bytes(), CARD_NAME: with_disclosure(card, manifest).encode()}
    additions = [CommitOperationAdd(name, content) for name, content in (on_disk | written).items()]
    # With rules of our own, or the client would silently leave out whatever the repo's .gitignore names.
    repo.ask(api.preupload_lfs_files, additions, free_memory=False, gitignore_content="# nothing\n")
    operations = [*additions, *map(CommitOperationDelete, sorted(stale))]
    title = "Publish the fingerprinted model"
    commit = repo.ask(api.create_commit, operations, commit_message=title, parent_commit=info.sha)
    return replace(
        plan,
        repo_id=repo.id,
        url=f"{api.endpoint}/{repo.id}",
        files=tuple(sorted(on_disk | written)),
        commit=commit.oid,
        private=bool(info.private),
        changed=commit.oid != info.sha,
        removed=tuple(sorted(stale)),
        kept=tuple(kept),
    )


def _covering(manifest: Manifest, files: dict[str, FileDigest], keyring: Keyring) -> Manifest:
    """The manifest, signed anew if the repo will hold more files than it lists."""
    if files == manifest.files:
        return manifest
    if odd := [name for name in files if not is_plain_path(name)]:
        raise HubError(f"A manifest cannot list the repo's {listing(odd)}. Rename or delete it there.")
    if len(files) > MAX_FILES:
        raise HubError(
            f"The repo would hold {len(files):,} files, and a manifest lists {MAX_FILES:,} at most."
        )
    identity = keyring.signer_of(manifest)
    assert identity
    return manifest.signed_anew(identity, files=dict(sorted(files.items())))


def _xet_file(hashes: dict[str, str]) -> dict[str, bytes]:
    return {XetHashes.NAME: XetHashes.format(hashes)} if hashes else {}
