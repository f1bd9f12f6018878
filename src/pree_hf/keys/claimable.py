"""Whether a key set can make a claim, and how many."""

from collections.abc import Collection, Iterable
from functools import cached_property

from pree_hf.keys.claim import MAX_POOL, fit_to_reveal, objection_to_pool
from pree_hf.keys.claim_questions import objections
from pree_hf.keys.claim_runs import Runs, within
from pree_hf.keys.crypto import MAX_TEXT
from pree_hf.keys.keyset import KeySet
from pree_hf.keys.mark import SHARES


def why_no_claim(keys: KeySet, spent: Collection[int] = ()) -> str | None:
    """Why this set's keys can make no claim even against an intact copy, as a clause about the set."""
    return Claimable(keys).obstacle(spent)


def claims_left(keys: KeySet, spent: Collection[int] = ()) -> int:
    """How many more claims the set's keys last for, against intact copies."""
    claimable = Claimable(keys)
    return 0 if claimable.obstacle() else claimable.runs.claims_in(claimable.unspent(spent))


def why_no_mark_claim(keys: KeySet) -> str | None:
    """The same as `why_no_claim`, for a claim from the set's mark."""
    if not keys.marks:
        return "it has no mark"
    return _obstacle_to_signing(keys) if keys.public_key else "it is bound to no identity"


def shares_left(keys: KeySet, spent: Collection[int] = ()) -> int:
    """How many more claims the set's mark lasts for."""
    return 0 if why_no_mark_claim(keys) else len(set(range(SHARES)).difference(spent))


def _obstacle_to_signing(keys: KeySet) -> str | None:
    if keys.licensee:
        return "it is a licensee's, and the owner holds every licensee's copy too"
    return "its owner's name does not fit into a claim" if len(keys.owner or "") > MAX_TEXT else None


class Claimable:
    """The keys of a set that a checker would ask, and the runs that they lie in."""

    def __init__(self, keys: KeySet) -> None:
        self.keys = keys

    @cached_property
    def runs(self) -> Runs:
        assert self.keys.pool_size
        return Runs(self.keys.format_version, len(self.keys), self.keys.pool_size)

    @cached_property
    def fit(self) -> list[int]:
        return fit_to_reveal(self.keys)

    def unspent(self, spent: Iterable[int]) -> list[int]:
        return sorted(set(self.fit).difference(spent))

    def obstacle(self, spent: Collection[int] = ()) -> str | None:
        keys = self.keys
        if not keys.pool_size:
            return "its targets were chosen, not drawn, so they prove nothing to others"
        if obstacle := _obstacle_to_signing(keys):
            return obstacle
        if not self.runs.usable:
            return f"it is too small, even if all its {len(keys)} keys are answered. Use more keys"
        if keys.pool_size > MAX_POOL or (keys.pool and objection_to_pool(keys.pool)):
            return "its pool does not fit into a claim"
        if shortfall := self._shortfall(self.fit, "that a checker would ask"):
            reasons = filter(None, objections(keys.keys, keys.format_version))
            example = next(reasons, "repeats another, spells out its target, or has an unfit pool")
            return (
                f"{shortfall}. One trigger {example}. Use short prompts and prefixes of plain prose that "
                "differ from each other"
            )
        return self._shortfall(self.unspent(spent), "left")

    def _shortfall(self, indices: list[int], which: str) -> str | None:
        run = self.runs.nearest(indices)
        found, needed = len(within(indices, run)), self.runs.hits_needed(run)
        where = "" if len(run) == len(self.keys) else f" among its best {len(run)} in a row"
        return None if found >= needed else f"it has {found} keys {which}{where}, and a claim takes {needed}"
