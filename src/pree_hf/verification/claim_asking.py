"""Asking a suspect for the sake of a claim: each of its models in turn, and an endpoint sparingly."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

from scipy.stats import betabinom

from pree_hf.errors import ModelError, listing
from pree_hf.keys.claim import SPARES
from pree_hf.keys.keyring import Keyring
from pree_hf.keys.keyset import KeySet
from pree_hf.progress import working
from pree_hf.verification.suspect import Rendering
from pree_hf.verification.verifying import MAX_CHECKPOINTS
from pree_hf.verification.witness import Witness, witnesses

Result = TypeVar("Result")

# No more keys are shown once a claim has become less likely than this.
_HOPELESS = 0.01
_FAILURES_IN_A_ROW = 3


def try_each(
    suspect: Any, options: dict[str, Any], attempt: Callable[[Witness], Result], progress: bool
) -> list[Result]:
    """The first result that is true, alone, or else all. Without one, a model left unchecked is an error."""
    with working("Finding the suspect", progress):
        found = witnesses(suspect, **options)
    tried = found if len(found) <= MAX_CHECKPOINTS else found[:1]
    results, faults = [], []
    for unopened in tried:
        try:
            with ExitStack() as stack:
                with working("Opening the suspect", progress):
                    witness = stack.enter_context(unopened)
                results.append(attempt(witness))
        except ModelError as error:
            faults.append(str(error))
            continue
        if results[-1]:
            return results[-1:]
    if len(tried) < len(found):
        faults.append(
            f"It holds {len(found)} models, and only the first was tried, in vain. Choose with --subfolder "
            f"or --gguf-file among {listing([one.path for one in found.checkpoints])}."
        )
    if faults:
        raise ModelError(faults[0])
    return results


def ask_sparingly(
    witness: Witness, keys: KeySet, indices: Sequence[int], rendering: Rendering, needed: int
) -> tuple[list[int], int]:
    """The hits, and how many keys were answered at all. Raises if failures left it short of `needed`."""
    assert witness.host and keys.pool
    keyring = Keyring()
    seen = keyring.ledger(keys).seen_by(witness.host)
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
            keyring.record_seen(keys, witness.host, [index])
            try:
                [outcomes[index]] = witness.hits([keys.keys[index]], keys.pool, rendering)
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
