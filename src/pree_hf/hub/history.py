"""Weights that a repo would still serve, at any commit, though nothing shows that they are fingerprinted."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain

from huggingface_hub import ModelInfo, RepoFile

from pree_hf.errors import ManifestError
from pree_hf.hub import file_kinds
from pree_hf.hub.repo import Repo
from pree_hf.keyring.store import Keyring
from pree_hf.keys import draw
from pree_hf.keys.manifest import MANIFEST_NAME, Manifest
from pree_hf.keys.published_files import FileDigest
from pree_hf.models import checkpoints
from pree_hf.models.hub_errors import ask_hub_if_allowed
from pree_hf.storage import cache_folder, write_private

# So many commits are simply read, with a call each.
_FEW_COMMITS = 20


def unfingerprinted_weights(repo: Repo, info: ModelInfo, new: Manifest) -> list[str]:
    """Those that no manifest of the owner's lists, as `name@commit`, from the first commit that has any."""
    heads = _own_heads(repo)
    vouchers = _Vouchers(repo, heads)
    with _cleared_commits(repo) as cleared:
        history = (one.commit_id for head in heads for one in repo.commits(head))
        unread = [commit for commit in dict.fromkeys(history) if commit not in cleared]
        if len(unread) > _FEW_COMMITS and _stores_only_vouched_weights(repo, info, vouchers, new):
            unread = heads
        for commit in unread:
            files = repo.files(commit)
            unvouched = [
                file
                for file in files.values()
                if checkpoints.may_hold_weights(file.path, file.size)
                and not _is_among(repo, commit, file, vouchers.starting_at(commit, files))
            ]
            if not unvouched:
                cleared.add(commit)
            elif found := [file for file in unvouched if not _is_among(repo, commit, file, _weights_of(new))]:
                return [f"{file.path}@{commit[:7]}" for file in found]
    return []


class _Vouchers:
    """The weights that the owner's published manifests list. The history is read only as far as needed."""

    def __init__(self, repo: Repo, heads: list[str]) -> None:
        self._repo, self._owners = repo, {identity.public_key for identity in Keyring().identities()}
        self._unread = (version for head in heads for version in repo.manifests(head))
        self._known: list[FileDigest] = []

    def __iter__(self) -> Iterator[FileDigest]:
        yield from self._known
        for commit, manifest in self._unread:
            self._known += (weights := self._vouched_by(commit.commit_id, manifest))
            yield from weights

    def starting_at(self, commit: str, files: dict[str, RepoFile]) -> Iterator[FileDigest]:
        own: list[FileDigest] = []
        if MANIFEST_NAME in files:
            with suppress(ManifestError):
                own = self._vouched_by(commit, self._repo.manifest(commit, files[MANIFEST_NAME]))
        return chain(own, self)

    def _vouched_by(self, commit: str, manifest: Manifest) -> list[FileDigest]:
        if not (manifest.public_key in self._owners and manifest.signature_valid):
            return []
        self._repo.trust(commit, manifest)
        return _weights_of(manifest)


def _weights_of(manifest: Manifest) -> list[FileDigest]:
    return [digest for name, digest in manifest.files.items() if file_kinds.is_saved_checkpoint(name)]


def _is_among(repo: Repo, commit: str, file: RepoFile, digests: Iterable[FileDigest]) -> bool:
    return any(repo.holds(commit, file, digest) for digest in digests)


def _own_heads(repo: Repo) -> list[str]:
    """Anyone can open a pull request, and the owner cannot answer for a stranger's."""
    refs = repo.ask(lambda: repo.api.list_repo_refs(repo.id, include_pull_requests=True))
    own = [*refs.branches, *refs.tags, *refs.converts]
    if refs.pull_requests:

        def own_requests() -> set[str | None]:
            user = repo.api.whoami(cache=True)["name"]
            requests = repo.api.get_repo_discussions(repo.id, author=user, discussion_type="pull_request")
            return {request.git_reference for request in requests}

        names = ask_hub_if_allowed(repo.id, own_requests) or set()
        own += [ref for ref in refs.pull_requests if ref.ref in names]
    return list(dict.fromkeys(ref.target_commit for ref in own))


def _stores_only_vouched_weights(repo: Repo, info: ModelInfo, vouchers: _Vouchers, new: Manifest) -> bool:
    """One listing has the large files of all commits, but only by SHA-256, which a Xet V2 repo lacks."""
    if (getattr(info, "storage_version", None) or 1) > 1:
        return False
    stored = ask_hub_if_allowed(repo.id, lambda: list(repo.api.list_lfs_files(repo.id)))
    if stored is None:
        return False
    weights = {file.file_oid for file in stored if checkpoints.may_hold_weights(file.filename, file.size)}
    return not weights or weights <= {digest.sha256 for digest in chain(_weights_of(new), vouchers)}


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
