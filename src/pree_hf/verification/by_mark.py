"""The first step of `verify`: reading a suspect's weights for a mark, and joining that to what keys show."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pree_hf.errors import ModelError, PreeError
from pree_hf.marks.base import Bases
from pree_hf.models.main_memory import free_main_memory
from pree_hf.progress import working
from pree_hf.storage import Location
from pree_hf.suspects.resolve import Unopened
from pree_hf.tensors.base import Weights
from pree_hf.verification.candidates import Candidate
from pree_hf.verification.marks import MarkFinding, Marks
from pree_hf.verification.verdict import Verdict

# The mark and the keys. Each pays for the other in its p-value.
KINDS = 2
_MOST_CHECKPOINTS = 8
# Downloading so small a model costs about what reading its slices did.
_SMALL_BYTES = 2**25


@dataclass(frozen=True)
class MarkSearch:
    """`verdict` is None if no mark could be tested, and `faults` says why a checkpoint's could not."""

    verdict: Verdict | None = None
    faults: tuple[str, ...] = ()
    # Of a match: whose mark it is, where it was found, and whether that model could be asked at little cost.
    candidate: Candidate | None = None
    place: Unopened | None = None
    at_hand: bool = False


def search_marks(
    suspect: Any,
    found: Sequence[Unopened],
    candidates: Sequence[Candidate],
    base: Location | None,
    progress: bool,
) -> MarkSearch:
    readable, faults = [one for one in found if one.weights][:_MOST_CHECKPOINTS], []
    nearest: list[Verdict] = []
    with Bases() as bases, working("Looking for the mark", progress):
        if not (readable and (marks := Marks(candidates, bases))):
            return MarkSearch()
        unused = base is not None and not marks.offer_base(base)
        for place in readable:
            assert place.weights
            try:
                with place.weights as weights:
                    if not weights.matrices:
                        raise ModelError(next(iter(weights.unreadable.values()), "It has no matrices."))
                    finding = marks.test(weights, tries := KINDS * len(readable))
            except PreeError as error:
                faults.append(str(error))
                continue
            verdict = _verdict(finding, suspect, place, weights, tries * len(marks))
            if verdict:
                return MarkSearch(verdict, (), finding.candidate, place, _is_at_hand(place, weights))
            notes = ["--base was not used for the mark: it is no copy of the mark's base."] * (
                unused and not weights.base
            )
            nearest.append(verdict.amend(*notes))
    return MarkSearch(min(nearest, key=lambda one: one.log10_p, default=None), tuple(faults))


def still_to_ask(search: MarkSearch) -> Candidate:
    """The keys whose mark matched, without the licensees that the marks have ruled out."""
    assert search.candidate and search.verdict
    named = {lead.key_set for lead in search.verdict.licensees}
    left = (
        one for one in search.candidate.licensees if one.keys.id in named or not (named and one.keys.marks)
    )
    return replace(search.candidate, licensees=tuple(left))


def joined(by_mark: Verdict, by_keys: Verdict) -> Verdict:
    """Both are on one suspect, and if the mark matches, on one key set."""
    evidence = (*by_mark.evidence, *by_keys.evidence)
    if not by_mark:
        return by_keys.amend(*(() if by_keys else by_mark.notes), evidence=evidence)
    leads = {lead.key_set: lead for lead in by_keys.licensees}
    for lead in by_mark.licensees:
        asked = leads.get(lead.key_set, lead)
        least = min(lead.log10_p, asked.log10_p)
        leads[lead.key_set] = asked.model_copy(update={"by_mark": True, "log10_p": least})
    return by_keys.amend(
        # Why the keys decide nothing no longer matters.
        notes=(*by_mark.notes, *(by_keys.notes if by_keys else ())),
        evidence=evidence,
        log10_p=min(by_mark.log10_p, by_keys.log10_p),
        conclusive=True,
        from_base=by_keys.from_base if by_keys else by_mark.from_base,
        licensees=tuple(sorted(leads.values(), key=lambda lead: lead.log10_p)),
        licensees_tried=max(by_mark.licensees_tried, by_keys.licensees_tried),
    )


def _verdict(finding: MarkFinding, suspect: Any, place: Unopened, weights: Weights, tries: int) -> Verdict:
    keys, checkpoint = finding.candidate.keys, place.checkpoint
    verdict = Verdict.on(
        keys,
        {"mark": finding.detection.log10_p},
        suspect=os.fspath(suspect) if checkpoint else "",
        hits=0,
        total=0,
        hits_needed=None,
        chance=keys.chance,
        tries=tries,
        conclusive=bool(finding),
        rendering=None,
        commit=checkpoint.source.commit if checkpoint else None,
        checkpoint=checkpoint.path if checkpoint else None,
        base=weights.base,
        base_commit=weights.base_commit,
        notes=finding.notes,
    )
    if finding.from_base is not None:
        place_of_mark = "its base" if finding.from_base else "the adapter"
        verdict = verdict.amend(f"The mark is in {place_of_mark}.", from_base=finding.from_base)
    if finding.licensees_tried:
        verdict = verdict.amend(licensees=finding.licensees, licensees_tried=finding.licensees_tried)
    return verdict


def _is_at_hand(place: Unopened, weights: Weights) -> bool:
    if not place.checkpoint:
        return True
    size = 2 * sum(one.rows * one.columns for one in weights.matrices.values())
    return size <= (_SMALL_BYTES if weights.remote else free_main_memory() * 2 // 3)
