"""`check_claim`: a claim against the manifest that was published for it, and then against a suspect."""

import os
from os import PathLike
from pathlib import Path
from typing import Any

from huggingface_hub import GitCommitInfo

from pree_hf.errors import ManifestError
from pree_hf.hub.repo import Repo
from pree_hf.keys.claim import Claim
from pree_hf.keys.manifest import Manifest, read_manifest
from pree_hf.models.download import locate
from pree_hf.progress import working
from pree_hf.verification.claim_checking import examine, put_to_suspect
from pree_hf.verification.claim_finding import ClaimFinding, PublishedManifest


def check_claim(
    path: str | PathLike[str],
    suspect: Any,
    manifest: str | PathLike[str] | None = None,
    *,
    progress: bool = False,
    **options: Any,
) -> ClaimFinding:
    """Check a stranger's claim against anything that `verify` takes, with its options. Needs no keyring.

    `manifest` is a repo, REPO@REV, a folder or a file. What could not be checked raises a `PreeError`.
    """
    claim = Claim.load(path)
    finding = examine(claim)
    if manifest is not None and not finding.fault:
        with working("Looking for the manifest", progress):
            signed, published = _find(claim, os.fspath(manifest))
        finding = finding.model_copy(update={"manifest": published, "fault": _disagreement(claim, signed)})
    return finding if finding.fault else put_to_suspect(claim, finding, suspect, progress, **options)


def _disagreement(claim: Claim, manifest: Manifest) -> str | None:
    """The signers may differ: the commitment binds the claim's, and keys can be edited in elsewhere."""
    if not manifest.signature_valid:
        return "the manifest was changed after it was signed"
    if claim.owner and manifest.owner and claim.owner != manifest.owner:
        return f"the manifest names another owner, {manifest.owner[:100]!r}"
    return None


def _find(claim: Claim, place: str) -> tuple[Manifest, PublishedManifest]:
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


def _earliest(claim: Claim, repo: Repo, named: str) -> tuple[GitCommitInfo, Manifest] | None:
    """Earliest by descent, since dates are their authors' to set. The history of `named` is tried first."""
    refs = repo.ask(lambda: repo.api.list_repo_refs(repo.id))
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
            if not _disagreement(claim, manifest):
                return commit, manifest
            disagreeing = commit, manifest
    return disagreeing
