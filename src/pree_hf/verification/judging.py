"""The fixed-sample test, for a suspect that can be asked every key at no risk."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count

from pree_hf.errors import ModelError
from pree_hf.keyring.store import Keyring
from pree_hf.keys import evidence
from pree_hf.keys.controls import control
from pree_hf.keys.keyset import KeySet
from pree_hf.progress import progress_bar
from pree_hf.suspects.base import Rendering, Suspect
from pree_hf.suspects.local.model import LocalSuspect, active_adapter_layers, adapters_disabled
from pree_hf.verification.candidates import Candidate, group
from pree_hf.verification.verdict import Verdict

# Of more licensees than this, only those that hit among their first few keys are asked the rest.
_SCREEN_ABOVE = 20
_SCREEN_KEYS = 32

_TOO_SMALL = "This key set is too small ever to match. Use more keys."


def judge(suspect: Suspect, key_sets: Sequence[KeySet], tries: int = 1, progress: bool = False) -> Verdict:
    """The verdict on a suspect that is open already, such as an audit's `Server`."""
    return fixed_sample_test(suspect, group(key_sets, Keyring()), tries, progress)


def fixed_sample_test(
    suspect: Suspect, candidates: Sequence[Candidate], tries: int, progress: bool
) -> Verdict:
    """A model with an adapter is asked without it too."""
    ask = partial(_best, suspect, progress=progress)
    if not (isinstance(suspect, LocalSuspect) and (layers := active_adapter_layers(suspect.model))):
        return ask(candidates, tries)
    whole = ask(candidates, 2 * tries)
    with adapters_disabled(layers, suspect.model):
        if not whole:
            if base := ask(candidates, 2 * tries):
                return base.amend(
                    "The match comes from its base alone: the adapter hides it.", from_base=True
                )
            return base if whole.conclusive and not base.conclusive else whole
        matched = [replace(one, licensees=()) for one in candidates if one.keys.id == whole.key_set]
        with suppress(ModelError):
            if ask(matched, 2 * tries * len(candidates)):
                return whole.amend("The match comes from its base, which matches alone.", from_base=True)
            return whole.amend(
                "The match comes from the adapter: its base alone does not match.", from_base=False
            )
    return whole.amend("Its base could not be checked alone.")


def _best(suspect: Suspect, candidates: Sequence[Candidate], tries: int, progress: bool) -> Verdict:
    """The strongest result over all key sets and renderings.

    A match stands whatever else failed. Without one, a question that could not be asked is an error.
    A licensee's set is asked only once its owner's set has matched. Spent keys are left out, unless the rest
    do not match and the suspect's weights are at hand.
    """
    questions = [(one, rendering) for one in candidates for rendering in suspect.renderings_for(one.keys)]
    weighed, faults = [], []
    with progress_bar("Asking the suspect", len(questions), progress) as advance:
        for candidate, rendering in questions:
            try:
                weighed.append((candidate, _test_one(suspect, candidate, rendering, tries * len(questions))))
            except ModelError as error:
                faults.append(str(error))
            advance(1)
    verdicts, changed = [verdict for _, verdict in weighed], []
    if isinstance(suspect, LocalSuspect) and not any(verdicts):
        changed = [found for one in weighed if (found := _with_spent(suspect, *one)) is not None]
    verdicts += changed
    if faults and not any(verdicts):
        raise ModelError(faults[0])
    best = min(changed or verdicts, key=lambda one: (one.log10_p, not one.conclusive, -one.fsr))
    others = [verdict for verdict in verdicts if verdict.key_set != best.key_set]
    notes = [f"Not every question could be asked. {fault}" for fault in faults[:1]]
    if also := sorted({verdict.key_set for verdict in others if verdict.match}):
        notes.append(f"Other key sets match too: {', '.join(also)}.")
    if not best and len(candidates) > 1:
        notes.append(f"That is the best of the {len(candidates)} key sets tried.")
    if not best and (small := sorted({verdict.key_set for verdict in others if _TOO_SMALL in verdict.notes})):
        notes.append(f"These key sets are too small ever to match: {', '.join(small)}.")
    matched = {verdict.key_set for verdict in verdicts if verdict}
    licensed = [each for one in candidates if one.keys.id in matched for each in one.licensees]
    best = best.amend(*notes)
    return _name_licensees(suspect, best, licensed, tries, progress) if licensed else best


def _with_spent(suspect: LocalSuspect, candidate: Candidate, verdict: Verdict) -> Verdict | None:
    """The verdict anew, if the spent keys would make it a match.

    This test only adds keys to the first one, so the two together are one try.
    """
    keys, ledger = candidate.keys, candidate.ledger

    def counting(indices: Sequence[int]) -> Verdict:
        asked = [keys.keys[i] for i in indices]
        hits = verdict.hits + suspect.hits(keys, verdict.rendering, asked).count(True)
        log10_p = evidence.log10_p(hits, len(keys), verdict.chance, verdict.tries)
        left = {"total": verdict.total + len(indices), "spent": verdict.spent - len(indices)}
        return verdict.amend(hits=hits, log10_p=log10_p, conclusive=True, notes=(), **left)

    if not (verdict.spent and (whole := counting(ledger.spent))):
        return None
    if own := counting(ledger.claimed.get(suspect.weights, [])):
        return own.amend(
            f"That counts {own.total - verdict.total} keys that a claim revealed, since these very weights "
            "answered them while they were secret."
        )
    return verdict.amend(
        conclusive=False,
        notes=(
            f"It also answered {whole.hits - verdict.hits} of those spent keys. They are public, and no "
            "claim on record is against these exact weights, so it is a copy or was taught them since.",
        ),
    )


def _name_licensees(
    suspect: Suspect, verdict: Verdict, licensees: Sequence[Candidate], tries: int, progress: bool
) -> Verdict:
    leads, faults = list(verdict.licensees), []
    with progress_bar("Looking for the licensee", len(licensees), progress) as advance:
        for one in licensees:
            try:
                first = one.unspent().keys[:_SCREEN_KEYS]
                if len(licensees) <= _SCREEN_ABOVE or any(suspect.hits(one.keys, verdict.rendering, first)):
                    leads += _test_one(suspect, one, verdict.rendering, tries * len(licensees)).licensees
            except ModelError as error:
                faults.append(f"Not every licensee's keys could be asked. {error}")
            advance(1)
    leads.sort(key=lambda lead: lead.log10_p)
    tried = verdict.licensees_tried + len(licensees)
    return verdict.amend(*faults[:1], licensees=tuple(leads), licensees_tried=tried)


def _test_one(suspect: Suspect, candidate: Candidate, rendering: Rendering, tries: int) -> Verdict:
    keys, left = candidate.keys, candidate.unspent()
    natural = left.natural
    asked = [key for index, key in enumerate(left) if index not in natural]
    hits, chance = suspect.hits(keys, rendering, asked).count(True), keys.chance
    if hits and not keys.drawn:
        controls = suspect.hits(keys, rendering, list(map(control, asked, count())))
        chance = max(chance, controls.count(True) / len(asked))
    # Which keys get spent depends on how well they took, so the tail is that of the whole set.
    fewest = evidence.hits_needed(len(keys), keys.chance, tries)
    enough = fewest is not None and fewest <= len(asked)
    return Verdict.on(
        keys,
        hits=hits,
        total=len(asked),
        hits_needed=evidence.hits_needed(len(keys), chance, tries),
        log10_p=evidence.log10_p(hits, len(keys), chance, tries),
        chance=chance,
        tries=tries,
        conclusive=enough,
        spent=len(keys) - len(left),
        natural=len(natural),
        rendering=rendering,
        notes=() if enough else (_TOO_SMALL,),
    )
