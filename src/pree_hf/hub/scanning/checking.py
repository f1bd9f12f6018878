"""Testing one commit of a repo for the marks."""

from typing import NamedTuple

from pree_hf.errors import HubError, ModelError, PreeError, listing
from pree_hf.hub.scanning.choosing import ranked_checkpoints, unread_files
from pree_hf.hub.scanning.releases import Releases
from pree_hf.hub.scanning.results import Cause, Check
from pree_hf.marks.detection import QUICK
from pree_hf.models.checkpoints import Checkpoint
from pree_hf.models.forms import model_of
from pree_hf.models.hub_errors import refusal_of
from pree_hf.models.source import Source
from pree_hf.tensors.base import Traffic
from pree_hf.tensors.libraries import MissingLibraryError
from pree_hf.tensors.opening import open_weights
from pree_hf.verification.marks import MarkFinding
from pree_hf.verification.verdict import Lead

MOST_CHECKPOINTS = 3
NO_WEIGHTS = "It holds no file of weights."
_LISTED = 20
_LONGEST_TEXT = 400


class _Tested(NamedTuple):
    checkpoint: Checkpoint
    finding: MarkFinding
    base: str | None
    base_commit: str | None


def check_source(source: Source, releases: Releases) -> Check:
    if not (ranked := ranked_checkpoints(source)):
        if others := unread_files(source, ()):
            return not_checked(source.commit, "unreadable", f"A scan cannot read {listing(others)}.")
        return not_checked(source.commit, "no weights", NO_WEIGHTS)
    tries, models = min(len(ranked), MOST_CHECKPOINTS), min(len(set(map(model_of, ranked))), MOST_CHECKPOINTS)
    tested: list[_Tested] = []
    faults: list[PreeError] = []
    spent = Traffic()
    for checkpoint in ranked:
        if len(tested) + len(faults) == tries or any(one.finding for one in tested):
            break
        if model_of(checkpoint) not in [model_of(one.checkpoint) for one in tested]:
            try:
                tested.append(_test(checkpoint, releases, tries, models, spent))
            except PreeError as error:
                faults.append(error)
    return _outcome(source, tested, faults).model_copy(update={"bytes_read": spent.bytes})


def not_checked(commit: str | None, cause: Cause, reason: str) -> Check:
    return Check(outcome="not checked", commit=commit, cause=cause, reason=reason[:_LONGEST_TEXT])


def failure(commit: str | None, error: Exception) -> Check:
    if not isinstance(error, PreeError):
        # The message of an exception that nobody planned for may quote a key.
        return not_checked(commit, "failed", f"Unexpected {type(error).__name__}. Try `pree-hf verify`.")
    if not _may_pass(error):
        return not_checked(commit, "unreadable", str(error))
    refusal = refusal_of(error)
    return not_checked(commit, refusal if refusal in ("gated", "missing") else "failed", str(error))


def _may_pass(error: PreeError) -> bool:
    """Whether the fault lies with the Hub or with a library that is not installed, and not with the files."""
    return isinstance(error, HubError | MissingLibraryError)


def _test(checkpoint: Checkpoint, releases: Releases, tries: int, models: int, spent: Traffic) -> _Tested:
    with open_weights(checkpoint) as weights:
        try:
            # A repo's models share one first look.
            finding = releases.marks.test(weights, tries, QUICK._replace(first=QUICK.first // models))
        finally:
            spent.add(weights.traffic.bytes)
    if not finding.detection.weights and (weights.unreadable or not weights.matrices):
        reason = next(iter(weights.unreadable.values()), "It holds no matrix.")
        raise ModelError(f"The weights of {checkpoint} cannot be read. {reason}")
    return _Tested(checkpoint, finding, weights.base, weights.base_commit)


def _outcome(source: Source, tested: list[_Tested], faults: list[PreeError]) -> Check:
    # The checkpoint that failed may be the copy.
    passing = [error for error in faults if _may_pass(error)]
    if not any(one.finding for one in tested) and (passing or not tested):
        return failure(source.commit, (passing or faults)[0])
    checkpoint, finding, base, base_commit = min(tested, key=lambda one: one.finding.detection.log10_p)
    keys, log10_p, leads = finding.candidate.keys, finding.detection.log10_p, finding.licensees
    unread = unread_files(source, [one.checkpoint for one in tested])
    if finding and keys.licensee:
        leads = (Lead.of_mark(keys, log10_p),)
    return Check(
        outcome="match" if finding else "no mark found",
        commit=source.commit,
        log10_p=log10_p,
        related=any(one.finding.detection.related for one in tested),
        key_set=keys.id if finding else None,
        # Anyone can name a licensee's private copy as the base of an adapter.
        licensees=() if finding.from_base else leads,
        checkpoint=checkpoint.path[:_LONGEST_TEXT],
        base=base,
        base_commit=base_commit,
        from_base=finding.from_base,
        unread=tuple(name[:_LONGEST_TEXT] for name in unread[:_LISTED]),
        unread_count=len(unread),
    )
