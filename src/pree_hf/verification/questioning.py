"""From an endpoint's answers to a verdict: the owner's keys first, and after a match the licensees'."""

import math
from collections.abc import Callable, Sequence

from scipy.stats import beta

from pree_hf.errors import KeysError, ModelError
from pree_hf.keys import evidence
from pree_hf.keys.keyset import KeySet
from pree_hf.progress import progress_bar
from pree_hf.verification.endpoint import ClosedError, Endpoint
from pree_hf.verification.inquiry import Inquiry
from pree_hf.verification.sequential import MISS_CHANCE, PATIENCE
from pree_hf.verification.verdict import Lead, Verdict

# So many misses are shared among the licensees whatever is found, which lets a few be searched deeply.
_LEAST_MISSES = 40
# Among many licensees, knowing well how strongly the first one answers saves whole rounds.
_MANY_LICENSEES = 10
_GAUGE_KEYS = 20


def default_budget(licensees: int) -> int:
    return 500 + 10 * licensees


def question(
    endpoint: Endpoint, keys: KeySet, licensee_sets: Sequence[KeySet], progress: bool, tries: int = 1
) -> Verdict:
    """`tries` counts the owners' sets that are asked."""
    inquiry = Inquiry(endpoint, keys, tries)
    trial, conclusive = inquiry.trial, False
    notes: list[str] = []
    if trial.needed is None or trial.usable < trial.needed:
        raise KeysError(
            f"Key set {keys.id} has {trial.usable} unspent keys, too few ever to match behind an API. "
            "None was sent."
        )
    with progress_bar("Asking the endpoint", 1, progress):
        try:
            inquiry.pursue(PATIENCE)
            if not inquiry.match and trial.patience_outlasted >= PATIENCE:
                notes += filter(None, [_why_undecided(endpoint, inquiry)])
                conclusive = not notes
        except ClosedError as error:
            if not trial.answered:
                raise
            notes.append(str(error))
    if not trial.answered:
        raise ModelError(endpoint.explain_failures())

    conclusive |= inquiry.match
    if not (conclusive or notes):
        notes.append("Too many queries failed. To ask one route alone, give that route's full URL.")
    if conclusive and not inquiry.match:
        notes += _doubts(endpoint, inquiry)
    verdict = Verdict(
        hits=trial.hits,
        total=trial.answered,
        hits_needed=evidence.hits_needed(trial.counted, inquiry.chance, trial.running_tries),
        log10_p=inquiry.log10_p,
        chance=inquiry.chance,
        exact=keys.drawn,
        tries=trial.running_tries,
        conclusive=conclusive,
        owner=keys.owner,
        key_set=keys.id,
        spent=len(inquiry.spent),
        natural=len(keys.natural),
        rendering=inquiry.ways[0],
        model=endpoint.model,
        could_miss=trial.could_miss(PATIENCE) if conclusive else None,
        seen_before=inquiry.seen_before,
        notes=tuple(notes),
    )
    if verdict and keys.licensee:
        verdict = verdict.amend(licensees=(_lead(inquiry),), licensees_tried=1)
    if verdict and licensee_sets:
        others = [
            Inquiry(endpoint, one, tries * len(licensee_sets), verdict.rendering) for one in licensee_sets
        ]
        with progress_bar("Looking for the licensee", len(others), progress) as advance:
            verdict = _name_licensees(verdict, others, advance)
    if endpoint.failures:
        listed = "; ".join(f"{count} at {cause}" for cause, count in endpoint.failures.items())
        verdict = verdict.amend(f"Queries that failed, which are no evidence either way: {listed}.")
    return verdict.amend(queries=endpoint.queries, failed=endpoint.failures.total())


def _why_undecided(endpoint: Endpoint, inquiry: Inquiry) -> str | None:
    """Why a suspect that missed enough keys may be a copy all the same."""
    if obstacle := endpoint.why_not_raw(inquiry.restates):
        return obstacle
    spent = Inquiry(endpoint, inquiry.keys, spent_only=True)
    spent.pursue(PATIENCE)
    if spent.match:
        return (
            f"It also answered {spent.trial.hits} of {spent.trial.answered} spent keys. Those are public, so "
            "it is either a copy whose best keys a claim revealed, or was taught them since."
        )
    if spent.trial.needed and spent.trial.patience_outlasted < PATIENCE:
        return "Too many queries for spent keys failed to rule out a copy whose best keys a claim revealed."
    return None


def _doubts(endpoint: Endpoint, inquiry: Inquiry) -> list[str]:
    doubts = ["It refuses temperature 0, so its answers were sampled."] if endpoint.samples else []
    if inquiry.seen_before:
        doubts.append(f"This host had seen {inquiry.seen_before} of those keys, and could be blocking them.")
    if inquiry.chance > inquiry.trial.chance:
        doubts.append("A target that it also gives without the trigger counts as a miss.")
    return doubts


def _name_licensees(verdict: Verdict, inquiries: list[Inquiry], advance: Callable[[int], None]) -> Verdict:
    """Each round allows every licensee one more miss. A hit is followed up at once."""
    named: list[Inquiry] = []
    notes, patience, wanted = [], 0, PATIENCE
    try:
        while patience < wanted:
            patience += 1
            for inquiry in (one for one in inquiries if not one.match and patience <= wanted):
                inquiry.pursue(patience)
                advance(patience == 1)
                if inquiry.match:
                    named.append(inquiry)
                    wanted = _patience_for_the_rest(named, len(inquiries))
    except ClosedError as error:
        notes.append(f"The search for licensees ended early. {error}")

    rest = [one.trial for one in inquiries if not one.match]
    weakest = max((trial.could_miss(trial.patience_outlasted) for trial in rest), default=None)
    another = "Another licensee" if named else "A licensee"
    if weakest == 1:
        notes.append(f"{another} could have been missed, since not all were ruled out.")
    elif weakest:
        notes.append(f"{another} could have been missed if it answers under {weakest:.0%} of their keys.")
    return verdict.amend(*notes, licensees=tuple(map(_lead, named)), licensees_tried=len(inquiries))


def _patience_for_the_rest(named: list[Inquiry], licensees: int) -> int:
    """Enough to find the other half of an even merge, which would answer as often as the first."""
    patience = 0
    if len({one.keys.licensee for one in named}) == 1:
        trial = named[0].trial
        while licensees > _MANY_LICENSEES and trial.asked < min(_GAUGE_KEYS, trial.usable):
            named[0].ask_next()
        least_rate = beta.ppf(0.05, trial.hits, trial.asked - trial.hits + 1)
        patience = math.ceil(math.log(MISS_CHANCE) / math.log1p(-least_rate))
    return min(PATIENCE, max(patience, _LEAST_MISSES // licensees))


def _lead(inquiry: Inquiry) -> Lead:
    keys, trial = inquiry.keys, inquiry.trial
    return Lead(
        name=keys.licensee or "",
        key_set=keys.id,
        hits=trial.hits,
        total=trial.answered,
        log10_p=inquiry.log10_p,
    )
