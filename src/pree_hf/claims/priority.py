"""Holding a claim against the manifest that its signer published."""

from pathlib import Path

from huggingface_hub import GitCommitInfo

from pree_hf.claims.finding import PublishedManifest
from pree_hf.errors import ManifestError
from pree_hf.hub.repo import Repo
from pree_hf.keys.claim_file import ClaimFile
from pree_hf.keys.manifest import Manifest, read_manifest
from pree_hf.models.source import locate


def disagreement(claim: ClaimFile, manifest: Manifest) -> str | None:
    """The signers may differ: the commitment binds the claim's, and keys can be edited in elsewhere."""
    if not manifest.signature_valid:
        return "the manifest was changed after it was signed"
    if claim.owner and manifest.owner and claim.owner != manifest.owner:
        return f"the manifest names another owner, {manifest.owner[:100]!r}"
    return None


def find_manifest(claim: ClaimFile, place: str) -> tuple[Manifest, PublishedManifest]:
    source, _, revision = (place, "", "") if Path(place).expanduser().exists() else place.partition("@")
    commit, manifest = None, None
    if Path(source).expanduser().is_file() or not (named := locate(source, revision or None).commit):
        manifest = read_manifest(Path(source).expanduser(), check_signature=False)
    elif found := _earliest(claim, Repo(source), named):
        commit, manifest = found
    if not manifest or manifest.commitment != claim.commitment:
        raise ManifestError(
            f"No manifest with the claim's keys was found in {source}. That is no evidence against the "
            "claim. Ask the claimant which repo and commit published them, or check without --manifest."
        )
    return manifest, PublishedManifest(
        source=source,
        commit=commit.commit_id if commit else None,
        committed=f"{commit.created_at:%Y-%m-%d %H:%M} UTC" if commit else None,
        owner=manifest.owner,
        public_key=manifest.public_key,
    )


def _earliest(claim: ClaimFile, repo: Repo, named: str) -> tuple[GitCommitInfo, Manifest] | None:
    """Earliest by descent, since dates are their authors' to set. The history of `named` is tried first."""
    refs = repo.ask(repo.api.list_repo_refs)
    heads = [ref.target_commit for ref in (*refs.branches, *refs.tags)]
    # The Hub serves the commits of anyone's pull request under the repo's name.
    if named not in heads and not any(one.commit_id == named for head in heads for one in repo.commits(head)):
        raise ManifestError(
            f"Commit {named[:12]} is in no branch or tag of {repo.id}. It may be from a pull request, which "
            "anyone can open, so it does not show what that repo published. Give the repo without a revision."
        )
    disagreeing = None
    for head in dict.fromkeys([named, *heads]):
        versions = [version for version in repo.manifests(head) if version[1].commitment == claim.commitment]
        for commit, manifest in reversed(versions):
            if not disagreement(claim, manifest):
                return commit, manifest
            disagreeing = commit, manifest
    return disagreeing
