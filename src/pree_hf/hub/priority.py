"""`check_claim`: a claim against the manifest that was published for it, and then against a suspect."""

import os
from os import PathLike
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi

from pree_hf.hub.inspection import open_published
from pree_hf.keys.claim import Claim
from pree_hf.keys.manifest import Manifest, read_manifest
from pree_hf.models.hub_errors import explain_hub_errors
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

    `manifest` is REPO@REV, a repo, a folder or a file. What could not be checked raises a `PreeError`.
    """
    claim = Claim.load(path)
    finding = examine(claim)
    if manifest is not None and not finding.fault:
        signed, published = _read(os.fspath(manifest))
        finding = finding.model_copy(update={"manifest": published, "fault": _disagreement(claim, signed)})
    return finding if finding.fault else put_to_suspect(claim, finding, suspect, progress, **options)


def _disagreement(claim: Claim, manifest: Manifest) -> str | None:
    """The signers may differ: the commitment binds the claim's, and keys can be edited in elsewhere."""
    if not manifest.signature_valid:
        return "the manifest was changed after it was signed"
    if manifest.commitment != claim.commitment:
        return "the manifest commits to other keys"
    if claim.owner and manifest.owner and claim.owner != manifest.owner:
        return f"the manifest names another owner, {manifest.owner[:100]!r}"
    return None


def _read(place: str) -> tuple[Manifest, PublishedManifest]:
    local, commit, committed = Path(place).expanduser(), None, None
    if local.exists():
        source, manifest = place, read_manifest(local, check_signature=False)
    else:
        source, _, revision = place.partition("@")
        published = open_published(source, revision or None)
        manifest, commit = published.manifest(), published.commit
    if commit:
        with explain_hub_errors(source):
            committed = (
                f"{HfApi().list_repo_commits(source, revision=commit)[0].created_at:%Y-%m-%d %H:%M} UTC"
            )
    return manifest, PublishedManifest(
        source=source,
        commit=commit,
        committed=committed,
        owner=manifest.owner,
        public_key=manifest.public_key,
    )
