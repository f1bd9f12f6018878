"""Asking an endpoint for the keys of a claim, and showing it no more of them than that takes."""

from collections import Counter
from collections.abc import Sequence

from scipy.stats import betabinom

from pree_hf.errors import ModelError
from pree_hf.keys.claim import (
    SPARES,
)
from pree_hf.suspects.base import Rendering, Suspect
from pree_hf.verification.candidates import Candidate

# No more keys are shown once a claim has become less likely than this.
_HOPELESS = 0.01
_FAILURES_IN_A_ROW = 3


def ask_sparingly(
    suspect: Suspect, candidate: Candidate, indices: Sequence[int], rendering: Rendering, needed: int
) -> tuple[list[int], int]:
    """The hits, and how many keys were answered at all. Raises if failures left it short of `needed`."""
    assert suspect.host
    keys, seen = candidate.keys, candidate.ledger.seen_by(suspect.host)
    old, new = [i for i in indices if i in seen], [i for i in indices if i not in seen]
    outcomes: dict[int, bool | None] = {}
    broke_off = False

    def hits() -> list[int]:
        return [index for index, hit in outcomes.items() if hit]

    # Keys that the host has seen cost nothing more. It may block them, so they predict nothing of new ones.
    for group in (old, new):
        tally: Counter[bool | None] = Counter()
        failures = 0
        for place, index in enumerate(group):
            short = needed - len(hits())
            if short == -SPARES or (group is new and _is_hopeless(short, len(new) - place, tally)):
                break
            candidate.keyring.record_seen(keys, suspect.host, [index])
            try:
                [outcomes[index]] = suspect.hits(keys, rendering, [keys.keys[index]])
            except ModelError:
                if short > 0:
                    raise
                break
            tally[outcomes[index]] += 1
            failures = failures + 1 if outcomes[index] is None else 0
            if failures == _FAILURES_IN_A_ROW:
                broke_off = group is new
                break

    failed = list(outcomes.values()).count(None)
    if len(hits()) < needed and (broke_off or len(hits()) + failed >= needed):
        raise ModelError(
            f"It matches, but {failed} of {len(outcomes)} queries failed, which leaves too few answers for a "
            "claim. No key was spent. Try again."
        )
    return hits(), len(outcomes) - failed


def _is_hopeless(short: int, left: int, tally: Counter[bool | None]) -> bool:
    return bool(betabinom.sf(short - 1, left, tally[True] + 1, tally[False] + 1) < _HOPELESS)
