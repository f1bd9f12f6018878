"""The one commit that makes a checked folder the content of a repo."""

from dataclasses import dataclass, replace

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo

from pree_hf.errors import HubError, listing, warn
from pree_hf.hub import file_kinds
from pree_hf.hub.card import CARD_NAME, decode_card, prefer_published, with_disclosure
from pree_hf.hub.pushing.folder_checks import Release
from pree_hf.hub.repo import Repo, listed_xet_hash
from pree_hf.keyring.store import Keyring
from pree_hf.keys.manifest import MANIFEST_NAME, MAX_FILES, Manifest
from pree_hf.keys.published_files import FileDigest, digest_bytes, is_covered, is_plain_path
from pree_hf.keys.xet_hashes import XET_HASHES_NAME, format_xet_hashes, is_large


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


def plan_commit(api: HfApi, repo_id: str, release: Release, hits: int, total: int) -> Publication:
    """What a dry run reports."""
    names = [*release.files, *release.eval_results, CARD_NAME, MANIFEST_NAME, *_xet_file(release.xet_hashes)]
    return Publication(repo_id, f"{api.endpoint}/{repo_id}", hits, total, tuple(sorted(names)), dry_run=True)


def commit_release(
    api: HfApi, info: ModelInfo, release: Release, plan: Publication, keyring: Keyring, replace_card: bool
) -> Publication:
    assert info.sha
    repo = Repo(info.id, api)
    present = repo.files(info.sha)
    others = [name for name in sorted(present) if is_covered(name) and name not in release.files]
    stale = {name for name in others if file_kinds.affects_loading(name) or name == XET_HASHES_NAME}
    kept = _digests(repo, info.sha, [name for name in others if name not in stale], keyring)
    large = ((file.sha256, listed_xet_hash(present[name])) for name, file in kept.items() if is_large(file))
    written = _xet_file({sha256: xet_hash for sha256, xet_hash in large if xet_hash} | release.xet_hashes)
    stale -= written.keys()
    files = release.files | kept | {name: digest_bytes(content) for name, content in written.items()}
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
        dry_run=False,
        commit=commit.oid,
        private=bool(info.private),
        changed=commit.oid != info.sha,
        removed=tuple(sorted(stale)),
        kept=tuple(kept),
    )


def _xet_file(hashes: dict[str, str]) -> dict[str, bytes]:
    return {XET_HASHES_NAME: format_xet_hashes(hashes)} if hashes else {}


def _digests(repo: Repo, commit: str, names: list[str], keyring: Keyring) -> dict[str, FileDigest]:
    """What the owner has signed before is not downloaded again to be hashed."""
    present, signed = repo.files(commit), repo.signed_files(keyring, commit) if names else {}
    return {
        name: signed[name]
        if name in signed and repo.holds(commit, present[name], signed[name])
        else repo.digest(commit, present[name])
        for name in names
    }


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
