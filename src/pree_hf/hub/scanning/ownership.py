"""Which matches the user published. A thief can copy a signed manifest, but not the account that it is in."""

from collections.abc import Collection
from contextlib import suppress
from functools import cached_property

from huggingface_hub import HfApi, get_token

from pree_hf.errors import PreeError
from pree_hf.hub.repo import Repo
from pree_hf.hub.scanning.results import RepoResult
from pree_hf.keyring.store import Keyring
from pree_hf.models.hub_errors import ask_hub


class Ownership:
    """`mine` has the repos and accounts that the user vouches for. In any doubt, a repo is not theirs."""

    def __init__(self, keyring: Keyring, mine: Collection[str]) -> None:
        self._keyring, self._mine = keyring, {name.strip().strip("/").lower() for name in mine}

    def is_own(self, match: RepoResult) -> bool:
        if match.from_base and match.base:
            base = RepoResult(outcome="match", repo=match.base, commit=match.base_commit)
            if self.is_own(base):
                return True
        account = match.repo.partition("/")[0].lower()
        if self._mine & {account, match.repo.lower()}:
            return True
        # A licensee's copy in public has leaked, whoever put it there.
        if match.named or (match.licensees and not match.private) or account not in self._accounts:
            return False
        with suppress(PreeError):
            return bool(self._keyring.signer_of(Repo(match.repo).manifest(match.commit or "")))
        return False

    @cached_property
    def _accounts(self) -> set[str]:
        """Not every organisation of the user's: anyone can join some, and publish there."""
        with suppress(PreeError):
            if get_token():
                user = ask_hub("your account", HfApi().whoami)
                led = [one for one in user.get("orgs", ()) if one.get("roleInOrg") == "admin"]
                return {str(one.get("name")).lower() for one in (user, *led)}
        return set()
