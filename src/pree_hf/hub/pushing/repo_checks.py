"""Whether a repo is fit to push to: above all, that no commit of it serves unfingerprinted weights."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain

from huggingface_hub import HfApi, ModelInfo, RepoFile

from pree_hf.errors import HubError, listing
from pree_hf.hub import file_kinds
from pree_hf.hub.pushing.folder_checks import GO_ON, Release
from pree_hf.hub.repo import Repo
from pree_hf.keyring.store import Keyring
from pree_hf.keys import draw
from pree_hf.keys.published_files import FileDigest
from pree_hf.models import checkpoints
from pree_hf.models.hub_errors import ask_hub, ask_hub_if_allowed
from pree_hf.storage import cache_folder, write_private

# So many commits are simply read, with a call each.
_FEW_COMMITS = 20


def existing_repo(api: HfApi, repo_id: str) -> ModelInfo | None:
    """Raises if the token is bad or may not write there. Nothing is created."""
    user = ask_hub(repo_id, lambda: api.whoami(cache=True))["name"]
    name = repo_id if "/" in repo_id else f"{user}/{repo_id}"
    if info := ask_hub_if_allowed(name, lambda: api.model_info(name)):
        ask_hub(name, lambda: api.auth_check(info.id, write=True))
    return info


def check_repo(
    api: HfApi,
    info: ModelInfo,
    release: Release,
    keyring: Keyring,
    private: bool,
    allow_unfingerprinted: bool,
) -> None:
    if private and not info.private:
        raise HubError(
            f"{info.id} exists and is public, so nothing was uploaded. Make it private in its settings, "
            "choose another name, or leave --private out."
        )
    if allow_unfingerprinted:
        return
    repo = Repo(info.id, api, release.xet_hashes)
    if found := _unfingerprinted_weights(repo, info, _weights_of(release.manifest.files), keyring):
        raise HubError(
            f"{info.id} would still serve weights that may be unfingerprinted: {listing(found)}. Anyone can "
            f"download an earlier commit or another branch. Push to a new repo, or go on with {GO_ON}."
        )


def _unfingerprinted_weights(
    repo: Repo, info: ModelInfo, new: list[FileDigest], keyring: Keyring
) -> list[str]:
    """Those that no manifest of the owner's lists, as `name@commit`, from the first commit that has any."""
    heads = _own_heads(repo)
    signed = _SignedWeights(repo, heads, keyring)
    with _cleared_commits(repo) as cleared:
        history = (one.commit_id for head in heads for one in repo.commits(head))
        unread = [commit for commit in dict.fromkeys(history) if commit not in cleared]
        if len(unread) > _FEW_COMMITS and _stores_only_signed_weights(repo, info, signed, new):
            unread = heads
        for commit in unread:
            unsigned = [
                file
                for file in repo.files(commit).values()
                if checkpoints.may_hold_weights(file.path, file.size)
                and not _is_among(repo, commit, file, signed.starting_at(commit))
            ]
            if not unsigned:
                cleared.add(commit)
            elif found := [file for file in unsigned if not _is_among(repo, commit, file, new)]:
                return [f"{file.path}@{commit[:7]}" for file in found]
    return []


class _SignedWeights:
    """The weights that the owner's published manifests list. The history is read only as far as needed."""

    def __init__(self, repo: Repo, heads: list[str], keyring: Keyring) -> None:
        self._signed_files = partial(repo.signed_files, keyring)
        self._unread = (version for head in heads for version in repo.manifests(head))
        self._known: list[FileDigest] = []

    def __iter__(self) -> Iterator[FileDigest]:
        yield from self._known
        for commit, manifest in self._unread:
            self._known += (weights := _weights_of(self._signed_files(commit.commit_id, manifest)))
            yield from weights

    def starting_at(self, commit: str) -> Iterator[FileDigest]:
        return chain(_weights_of(self._signed_files(commit)), self)


def _weights_of(files: dict[str, FileDigest]) -> list[FileDigest]:
    return [digest for name, digest in files.items() if file_kinds.is_saved_checkpoint(name)]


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


def _stores_only_signed_weights(
    repo: Repo, info: ModelInfo, signed: _SignedWeights, new: list[FileDigest]
) -> bool:
    """One listing has the large files of all commits, but only by SHA-256, which a Xet V2 repo lacks."""
    if (getattr(info, "storage_version", None) or 1) > 1:
        return False
    stored = ask_hub_if_allowed(repo.id, lambda: list(repo.api.list_lfs_files(repo.id)))
    if stored is None:
        return False
    weights = {file.file_oid for file in stored if checkpoints.may_hold_weights(file.filename, file.size)}
    return not weights or weights <= {digest.sha256 for digest in chain(new, signed)}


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
