"""Which key sets a suspect is asked: those that stand for a model, and behind each its licensees'."""

import warnings
from collections.abc import Sequence
from typing import Any

from pree_hf.errors import KeysError, PreeWarning
from pree_hf.keyring.store import Keyring
from pree_hf.keys.keyset import KeySet, as_key_set
from pree_hf.verification.recording import as_recorded

_LISTED = 20


def key_sets_to_try(keys: Any) -> list[KeySet]:
    if keys is None:
        if key_sets := Keyring().key_sets():
            return key_sets
        raise KeysError("The keyring is empty. Give a key file with --keys, or run `pree-hf keys import`.")
    given = map(as_recorded, keys if _are_sets(keys) else [as_key_set(keys)])
    return list({one.commitment: one for one in given}.values())


def gather(keys: Any, key_set: str | Sequence[str] | None = None, licensees: bool = True) -> list[KeySet]:
    """One set given alone brings its licensees from the keyring. `key_set` has the starts of models' ids."""
    key_sets = key_sets_to_try(keys)
    if licensees and keys is not None and not _are_sets(keys):
        try:
            key_sets += Keyring().licensee_sets(key_sets[0])
        except KeysError as error:
            warnings.warn(f"No licensee can be named. {error}", PreeWarning, stacklevel=3)
    if starts := [key_set] if isinstance(key_set, str) else key_set:
        chosen = {one.id: one for one in (_named(start, leading(key_sets)) for start in starts)}
        key_sets = [each for one in chosen.values() for each in (one, *licensees_of(one, key_sets))]
    return key_sets if licensees else leading(key_sets)


def _named(start: str, key_sets: Sequence[KeySet]) -> KeySet:
    found = [keys for keys in key_sets if keys.id.startswith(start.strip().lower())]
    if len(found) != 1:
        raise KeysError(f"--key-set must be the id of one of these: {_listing(key_sets)}.")
    return found[0]


def leading(key_sets: Sequence[KeySet]) -> list[KeySet]:
    """The sets that are asked first: each owner's set, and a licensee's whose owner's set is not there."""
    present = {keys.commitment for keys in key_sets}
    return [keys for keys in key_sets if keys.owner_set not in present]


def licensees_of(owner_set: KeySet, key_sets: Sequence[KeySet]) -> list[KeySet]:
    return [keys for keys in key_sets if keys.owner_set == owner_set.commitment]


def one_model(key_sets: Sequence[KeySet]) -> KeySet:
    """The set that an endpoint gets first. It would learn the keys of any other model that was tried."""
    first, *others = leading(key_sets)
    if others:
        raise KeysError(
            "An endpoint sees every key that it is asked, so choose one model's keys with --key-set ID "
            f"(key_set= in Python), or with --keys. There are: {_listing([first, *others])}."
        )
    return (Keyring().find(first.owner_set) if first.owner_set else None) or first


def describe(keys: KeySet) -> str:
    names = [f"{name!r:.60}" for name in (keys.model, keys.owner, keys.licensee) if name]
    made = [f"made {keys.created:%Y-%m-%d %H:%M}"] if keys.created else []
    return f"{keys.id} ({', '.join([*names, f'{len(keys)} keys', *made])})"


def _listing(key_sets: Sequence[KeySet]) -> str:
    more = "; more in `pree-hf keys list`" if len(key_sets) > _LISTED else ""
    return "; ".join(map(describe, key_sets[:_LISTED])) + more


def _are_sets(keys: Any) -> bool:
    return isinstance(keys, list | tuple) and bool(keys) and all(isinstance(item, KeySet) for item in keys)
