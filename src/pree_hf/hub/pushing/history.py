"""Whether any commit of a repo serves weights that may be unfingerprinted."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, tee

from huggingface_hub import ModelInfo

from pree_hf.errors import HubError, listing
from pree_hf.hub import file_kinds
from pree_hf.hub.pushing.folder_checks import GO_ON
from pree_hf.hub.repo import Repo
from pree_hf.keyring.store import Keyring
from pree_hf.keys import draw
from pree_hf.keys.manifest import Manifest
from pree_hf.keys.published_files import FileDigest
from pree_hf.models import checkpoints
from pree_hf.models.hub_errors import ask_hub_if_allowed
from pree_hf.storage import cache_folder, write_private

# So many commits are simply read, with a call each.
_FEW_COMMITS = 20


def refuse_unfingerprinted(repo: Repo, info: ModelInfo, manifest: Manifest, keyring: Keyring) -> None:
    """Raise for weights that neither this manifest lists, nor one that the owner has published."""
    heads, new = _own_heads(repo), _weights_of(manifest.files)
    published: Iterator[FileDigest] = (
        weights
        for head in heads
        for commit, earlier in repo.manifests(head)
        for weights in _weights_of(repo.signed_files(keyring, commit.commit_id, earlier))
    )

    def signed(first: list[FileDigest]) -> Iterator[FileDigest]:
        """The history is read once, and only as far as needed."""
        nonlocal published
        published, again = tee(published)
        return chain(first, again)

    with _cleared_commits(repo) as cleared:
        history = (one.commit_id for head in heads for one in repo.commits(head))
        unread = [commit for commit in dict.fromkeys(history) if commit not in cleared]
        if len(unread) > _FEW_COMMITS and _stores_only(repo, info, signed(new)):
            unread = heads
        for commit in unread:
            unsigned = [
                file
                for file in repo.files(commit).values()
                if checkpoints.may_hold_weights(file.path, file.size)
                and not repo.holds(commit, file, signed(_weights_of(repo.signed_files(keyring, commit))))
            ]
            if not unsigned:
                cleared.add(commit)
            elif found := [
                f"{one.path}@{commit[:7]}" for one in unsigned if not repo.holds(commit, one, new)
            ]:
                raise HubError(
                    f"{info.id} would still serve weights that may be unfingerprinted: {listing(found)}. "
                    "Anyone can download an earlier commit or another branch. "
                    f"Push to a new repo, or go on with {GO_ON}."
                )


def _weights_of(files: dict[str, FileDigest]) -> list[FileDigest]:
    return [digest for name, digest in files.items() if file_kinds.is_saved_checkpoint(name)]


def _own_heads(repo: Repo) -> list[str]:
    """Anyone can open a pull request, and the owner cannot answer for a stranger's."""
    refs = repo.ask(repo.api.list_repo_refs, include_pull_requests=True)
    own = [*refs.branches, *refs.tags, *refs.converts]
    if refs.pull_requests:

        def own_requests() -> set[str | None]:
            user = repo.api.whoami(cache=True)["name"]
            requests = repo.api.get_repo_discussions(repo.id, author=user, discussion_type="pull_request")
            return {request.git_reference for request in requests}

        names = ask_hub_if_allowed(repo.id, own_requests) or set()
        own += [ref for ref in refs.pull_requests if ref.ref in names]
    return list(dict.fromkeys(ref.target_commit for ref in own))


def _stores_only(repo: Repo, info: ModelInfo, signed: Iterable[FileDigest]) -> bool:
    """One listing has the large files of all commits, but only by SHA-256, which a Xet V2 repo lacks."""
    # Older clients do not know the field, and keep it under the Hub's own name.
    if any((getattr(info, name, None) or 1) > 1 for name in ("storage_version", "storageVersion")):
        return False
    stored = ask_hub_if_allowed(repo.id, lambda: list(repo.api.list_lfs_files(repo.id)))
    if stored is None:
        return False
    weights = {file.file_oid for file in stored if checkpoints.may_hold_weights(file.filename, file.size)}
    return not weights or weights <= {digest.sha256 for digest in signed}


@contextmanager
def _cleared_commits(repo: Repo) -> Iterator[set[str]]:
    """Those that earlier pushes found in order. A commit never changes, so it need not be read again."""
    path = cache_folder() / "cleared-commits" / draw.digest("repo", repo.api.endpoint, repo.id).hex()
    cleared: set[str] = set()
    with suppress(OSError, UnicodeError):
        cleared.update(path.read_text().split())
    try:
        yield cleared
    finally:
        with suppress(OSError):
            write_private(path, "\n".join(sorted(cleared)).encode(), replace=True)
