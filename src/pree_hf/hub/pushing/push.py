"""`push`: publish a saved folder in one commit."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from huggingface_hub import HfApi

from pree_hf.errors import HubError, InputError, PreeError, warn
from pree_hf.hub.pushing.commit import Publication, commit_release, plan_commit
from pree_hf.hub.pushing.folder_checks import ask_weights, check_files, read_saved, require_backup
from pree_hf.hub.pushing.repo_checks import check_repo, existing_repo
from pree_hf.hub.signing import signed_here, signer_for
from pree_hf.keyring.store import Keyring
from pree_hf.keys.keyset import KeysLike
from pree_hf.models.hub_errors import ask_hub, explain_hub_errors
from pree_hf.models.source import is_repo_id
from pree_hf.progress import working
from pree_hf.verification.recording import NOT_KNOWN_UNNATURAL, is_known_unnatural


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
    api, root, keyring = HfApi(token=token), Path(folder).expanduser(), Keyring()
    manifest, key_sets = read_saved(root, keys, keyring)
    require_backup(signer_for(key_sets[0], keyring, manifest).public_key, keyring, dry_run, offer_backup)
    release = check_files(root, manifest, key_sets, keyring, allow_unfingerprinted, progress)
    checked = None
    if not dry_run:
        with _explained(repo_id), working("Checking the repo", progress):
            if checked := existing_repo(api, repo_id):
                check_repo(api, checked, release, keyring, private, allow_unfingerprinted)

    hits, total = ask_weights(root, key_sets, progress)
    manifest, key_sets = signed_here(manifest, key_sets, root, keyring, progress)
    release = replace(release, manifest=manifest)
    if not is_known_unnatural(key_sets[0]):
        warn(f"No copy can match yet. {NOT_KNOWN_UNNATURAL}")
    plan = plan_commit(api, repo_id, release, hits, total)
    if dry_run:
        return plan
    for each in key_sets:
        keyring.add(each)  # or `verify` would not try keys that came from a file
    with _explained(repo_id), working("Publishing", progress):
        made = ask_hub(repo_id, lambda: api.create_repo(repo_id, private=private or None, exist_ok=True))
        info = ask_hub(repo_id, lambda: api.model_info(made.repo_id))
        if not checked or (checked.id, checked.sha, checked.private) != (info.id, info.sha, info.private):
            check_repo(api, info, release, keyring, private, allow_unfingerprinted)
        if manifest.licensee_set and not info.private:
            warn(
                f"{info.id} is public, and this is a licensee's copy. Unless the repo is gated, anyone "
                "can leak it, and the licensee will be named. Make the repo private."
            )
        return commit_release(api, info, release, plan, keyring, replace_card)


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
