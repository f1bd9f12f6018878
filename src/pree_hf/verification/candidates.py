"""Which key sets a suspect is asked. An entry point resolves them once, and passes them down."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pree_hf.errors import KeysError, warn
from pree_hf.keyring.store import Keyring, Ledger
from pree_hf.keys.keyset import KeySet, as_key_set
from pree_hf.verification.recording import as_recorded

_LISTED = 20


@dataclass(frozen=True)
class Candidate:
    """The key set that stands for one model, and those of its licensed copies."""

    keys: KeySet
    keyring: Keyring
    licensees: tuple["Candidate", ...] = ()

    @property
    def ledger(self) -> Ledger:
        """Read anew each time, since asking an endpoint adds to it."""
        return self.keyring.ledger(self.keys)

    def unspent(self) -> KeySet:
        """The keys that no claim has revealed. Only for asking: its id is not that of the whole set."""
        return self.keys.with_keys([self.keys.keys[i] for i in self.ledger.unspent(len(self.keys))])

    def owner(self) -> "Candidate | None":
        """For a licensee's set, the owner's, if the keyring has it."""
        found = self.keyring.find(self.keys.owner_set) if self.keys.owner_set else None
        return Candidate(found, self.keyring) if found else None

    def __str__(self) -> str:
        keys = self.keys
        names = [f"{name!r:.60}" for name in (keys.model, keys.owner, keys.licensee) if name]
        made = [f"made {keys.created:%Y-%m-%d %H:%M}"] if keys.created else []
        return f"{keys.id} ({', '.join([*names, f'{len(keys)} keys', *made])})"


def resolve_keys(
    keyring: Keyring, keys: Any, key_set: str | Sequence[str] | None = None, licensees: bool = True
) -> list[Candidate]:
    """One set given alone brings its licensees from the keyring. `key_set` has the starts of models' ids."""
    if keys is None:
        if not (key_sets := keyring.key_sets()):
            raise KeysError(
                "The keyring is empty. Give a key file with --keys, or run `pree-hf keys import`."
            )
    elif isinstance(keys, list | tuple) and keys and all(isinstance(item, KeySet) for item in keys):
        key_sets = list({one.commitment: one for one in (as_recorded(one, keyring) for one in keys)}.values())
    else:
        key_sets = [as_recorded(as_key_set(keys), keyring)]
        try:
            key_sets += keyring.licensee_sets(key_sets[0]) if licensees else ()
        except KeysError as error:
            warn(f"No licensee can be named. {error}", stacklevel=3)
    found = group(key_sets, keyring)
    if starts := [key_set] if isinstance(key_set, str) else key_set:
        found = list({one.keys.id: one for one in (_named(start, found) for start in starts)}.values())
    return found if licensees else [replace(one, licensees=()) for one in found]


def group(key_sets: Iterable[KeySet], keyring: Keyring) -> list[Candidate]:
    """Each owner's set with its licensees'. A licensee's set stands alone if its owner's is not there."""
    by_commitment = {keys.commitment: keys for keys in key_sets}
    under: defaultdict[str | None, list[Candidate]] = defaultdict(list)
    for keys in by_commitment.values():
        under[keys.owner_set if keys.owner_set in by_commitment else None].append(Candidate(keys, keyring))
    return [replace(one, licensees=tuple(under[one.keys.commitment])) for one in under[None]]


def only(candidates: Sequence[Candidate]) -> Candidate:
    """An endpoint would learn the keys of any other model that was tried."""
    if len(candidates) > 1:
        raise KeysError(
            "An endpoint sees every key that it is asked, so choose one model's keys with --key-set ID "
            f"(key_set= in Python), or with --keys. There are: {_listing(candidates)}."
        )
    return candidates[0]


def _named(start: str, candidates: Sequence[Candidate]) -> Candidate:
    found = [one for one in candidates if one.keys.id.startswith(start.strip().lower())]
    if len(found) != 1:
        raise KeysError(f"--key-set must be the id of one of these: {_listing(candidates)}.")
    return found[0]


def _listing(candidates: Sequence[Candidate]) -> str:
    more = "; more in `pree-hf keys list`" if len(candidates) > _LISTED else ""
    return "; ".join(map(str, candidates[:_LISTED])) + more
