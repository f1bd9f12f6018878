"""The kinds of evidence, and the verdict that all of them give on one open suspect."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pree_hf.errors import ModelError
from pree_hf.suspects.base import Suspect
from pree_hf.verification.candidates import Candidate
from pree_hf.verification.recording import NOT_KNOWN_UNNATURAL, is_known_unnatural
from pree_hf.verification.verdict import Verdict, most_telling


class Evidence(NamedTuple):
    applies_to: Callable[[Suspect], bool]
    # Takes the suspect, the candidates, the number of tries that its p-value must pay for, and `progress`.
    test: Callable[[Any, Sequence[Candidate], int, bool], Verdict]


# One of these two imports torch and the other httpx2, and a check needs at most one.
def _fixed_sample_test(*arguments: Any) -> Verdict:
    from pree_hf.verification.judging import fixed_sample_test

    return fixed_sample_test(*arguments)


def _sequential_test(*arguments: Any) -> Verdict:
    from pree_hf.verification.sequential import sequential_test

    return sequential_test(*arguments)


# Those that apply are tried in this order, until one matches.
EVIDENCE = [
    Evidence(lambda suspect: not suspect.host, _fixed_sample_test),
    Evidence(lambda suspect: bool(suspect.host), _sequential_test),
]


def weigh(
    suspect: Suspect, candidates: Sequence[Candidate], tries: int = 1, progress: bool = False
) -> Verdict:
    """`tries` counts the suspects that are tried with this one."""
    verdict = _test(suspect, candidates, tries, progress)
    doubtful = [one.keys.id for one in candidates if verdict and not is_known_unnatural(one.keys)]
    if verdict.key_set not in doubtful:
        return verdict
    # Natural answers must not hide a true match with other keys. An endpoint was asked those already.
    others = [one for one in candidates if one.keys.id not in doubtful]
    if others and not suspect.host and (second := _test(suspect, others, tries, progress)):
        return second
    unnamed = {"licensees": (), "licensees_tried": 0}
    void = tuple(one.model_copy(update={"log10_p": 0.0}) for one in verdict.evidence)
    return verdict.amend(
        log10_p=0.0, evidence=void, conclusive=False, notes=(NOT_KNOWN_UNNATURAL,), **unnamed
    )


def _test(suspect: Suspect, candidates: Sequence[Candidate], tries: int, progress: bool) -> Verdict:
    tests, verdicts = [kind.test for kind in EVIDENCE if kind.applies_to(suspect)], []
    for test in tests:
        verdicts.append(test(suspect, candidates, tries * len(tests), progress))
        if verdicts[-1]:
            break
    # The test of an endpoint gives its own reasons, in a verdict that is undecided.
    for candidate in () if verdicts[-1] or suspect.host else candidates:
        if obstacle := suspect.why_unreached(candidate.keys):
            raise ModelError(obstacle)
    source = {name: getattr(suspect, name) for name in ("commit", "checkpoint", "base", "base_commit")}
    tried = tuple(finding for verdict in verdicts for finding in verdict.evidence)
    return most_telling(verdicts).amend(*suspect.notes, evidence=tried, suspect=suspect.name, **source)
