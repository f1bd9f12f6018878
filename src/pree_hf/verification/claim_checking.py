"""Holding a claim against a suspect's own answers. Takes no secret, and never touches the keyring."""

from functools import partial
from typing import Any

from pree_hf.errors import ModelError
from pree_hf.keys.claim import Claim, log10_p
from pree_hf.verification.claim_asking import try_each
from pree_hf.verification.claim_finding import ClaimFinding
from pree_hf.verification.suspect import Rendering
from pree_hf.verification.witness import Witness


def examine(claim: Claim) -> ClaimFinding:
    """What the file alone shows. It is never a valid claim."""
    return ClaimFinding(
        **claim.model_dump(include={"owner", "public_key", "created", "commitment"}),
        revealed=len(claim.keys),
        total=len(claim.leaves),
        pool_size=len(claim.pool),
        hits_needed=claim.hits_needed,
        fault=claim.fault(),
    )


def put_to_suspect(claim: Claim, finding: ClaimFinding, suspect: Any, **options: Any) -> ClaimFinding:
    """Ask the revealed keys. If the claim might have held but for a failure, that is an error."""
    assert finding.fault is None
    best = max(try_each(suspect, options, partial(_ask, claim, finding)), key=_hits)
    if not best and claim.suspect_commit and best.commit and best.commit != claim.suspect_commit:
        note = f"The claim names another commit, {claim.suspect_commit[:40]!r}. Ask that one with --revision."
        return best.model_copy(update={"notes": (note,)})
    return best


def _ask(claim: Claim, finding: ClaimFinding, witness: Witness) -> ClaimFinding:
    keys = [key.as_key() for key in claim.keys]
    tried: set[Rendering] = set()
    results: list[ClaimFinding] = []
    doubt = None
    # An endpoint's renderings change as it finds out which routes the server has.
    while untried := [one for one in witness.renderings if one not in tried]:
        rendering = min(untried, key=lambda one: one != claim.rendering)
        tried.add(rendering)
        try:
            outcomes = witness.hits(keys, claim.pool, rendering)
        except ModelError as error:
            doubt = doubt or error
            continue
        if rendering not in witness.renderings:
            continue
        hits, failed = outcomes.count(True), outcomes.count(None)
        if hits < finding.hits_needed <= hits + failed:
            doubt = doubt or ModelError(
                f"The claim could not be checked: {failed} of {len(keys)} queries to {witness.name} failed "
                "or were refused. That is no evidence for either side."
            )
        where = {"suspect": witness.name, "commit": witness.commit, "checkpoint": witness.checkpoint}
        score = {"hits": hits, "log10_p": log10_p(hits, finding.total, finding.pool_size)}
        results.append(
            finding.model_copy(update={**where, **score, "rendering": rendering, "host": witness.host})
        )
        if results[-1]:
            return results[-1]
    if doubt or not results:
        raise doubt or ModelError(f"{witness.name} took none of the queries.")
    return max(results, key=_hits)


def _hits(finding: ClaimFinding) -> int:
    return finding.hits
