"""Weights that a repo would still serve, at any commit, though nothing shows that they are fingerprinted."""

from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.hf_api import RepoSibling

from pree_hf.errors import ManifestError
from pree_hf.hub import file_kinds
from pree_hf.keys.keyring import Keyring
from pree_hf.keys.manifest import MANIFEST_NAME, Manifest, check_manifest_size, read_manifest
from pree_hf.keys.published_files import FileDigest, digest_file


def unfingerprinted_weights(api: HfApi, repo_id: str, new: Manifest) -> list[str]:
    """Where they are, as `name@commit`. Weights that a manifest of the owner's vouches for are left out."""
    # Each version of a file counts once, at the first commit seen to hold it.
    versions: dict[tuple[str, str | None], tuple[str, RepoSibling]] = {}
    for commit in _commits(api, repo_id):
        for file in api.model_info(repo_id, revision=commit, files_metadata=True).siblings or ():
            versions.setdefault((file.rfilename, file.blob_id), (commit, file))

    owners = {identity.public_key for identity in Keyring().identities()}
    manifests = [new]
    for commit, file in versions.values():
        if file.rfilename == MANIFEST_NAME:
            try:
                check_manifest_size(file.size or 0, MANIFEST_NAME)
                manifests.append(read_manifest(download(api, repo_id, commit, MANIFEST_NAME)))
            except ManifestError:
                continue
    vouched = {
        digest
        for manifest in manifests
        if manifest.public_key in owners
        for name, digest in manifest.files.items()
        if file_kinds.is_saved_checkpoint(name)
    }
    return [
        f"{file.rfilename}@{commit[:7]}"
        for commit, file in versions.values()
        if file_kinds.may_hold_weights(file.rfilename, file.size or 0)
        and remote_digest(api, repo_id, commit, file) not in vouched
    ]


def remote_digest(api: HfApi, repo_id: str, commit: str, file: RepoSibling) -> FileDigest:
    """The Hub knows the SHA-256 of large files. Only small ones are downloaded."""
    # It masks the digest of a file that it withholds.
    if file.lfs and "*" not in file.lfs.sha256:
        return FileDigest(size=file.lfs.size, sha256=file.lfs.sha256)
    return digest_file(download(api, repo_id, commit, file.rfilename))


def download(api: HfApi, repo_id: str, commit: str, name: str) -> Path:
    return Path(api.hf_hub_download(repo_id, name, revision=commit))


def _commits(api: HfApi, repo_id: str) -> Iterator[str]:
    refs, seen = api.list_repo_refs(repo_id, include_pull_requests=True), set()
    for ref in (*refs.branches, *refs.tags, *refs.converts, *(refs.pull_requests or ())):
        if ref.target_commit not in seen:
            for commit in api.list_repo_commits(repo_id, revision=ref.ref):
                if commit.commit_id not in seen:
                    seen.add(commit.commit_id)
                    yield commit.commit_id
