"""`claim`: find keys that a suspect answers, spend them, and write them into a signed file."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, computed_field

from pree_hf.claims.endpoints import UnfinishedClaims, ask_sparingly
from pree_hf.errors import InputError, KeysError, ModelError
from pree_hf.keyring.store import Keyring, Ledger
from pree_hf.keys.claim import (
    MAX_POOL,
    MAX_REVEALED,
    MAX_WORD,
    SPARES,
    Claim,
    fit_to_reveal,
    hits_for_claim,
    is_numbered_pool,
)
from pree_hf.keys.crypto import MAX_TEXT
from pree_hf.keys.keyset import KeySet, KeysLike
from pree_hf.progress import working
from pree_hf.storage import Location, check_new_file, staged_private
from pree_hf.suspects.base import Rendering, Suspect, SuspectOptions
from pree_hf.suspects.endpoint.connection import is_url
from pree_hf.suspects.resolve import try_each
from pree_hf.verification.candidates import Candidate, only, resolve_keys
from pree_hf.verification.verdict import Verdict
from pree_hf.verification.weighing import weigh


class ClaimOutcome(BaseModel, frozen=True):
    """Holds no secret. It is true when a claim was written."""

    suspect: str
    match: bool
    conclusive: bool = True
    key_set: str
    path: str | None = None
    revealed: int = 0
    newly_spent: int = 0
    hits_needed: int | None = None
    unspent: int | None = None
    summary: str

    @computed_field  # type: ignore[prop-decorator]
    @property
    def written(self) -> bool:
        return self.path is not None

    def __bool__(self) -> bool:
        return self.written

    def __str__(self) -> str:
        return self.summary


def claim(
    suspect: Any,
    path: Location,
    keys: KeysLike | Sequence[KeySet] | None = None,
    *,
    key_set: str | Sequence[str] | None = None,
    progress: bool = False,
    **options: Any,
) -> ClaimOutcome:
    """Write a claim against anything that `verify` takes, with its options, if the match is strong enough.

    The keys that it reveals are spent. What could not be checked raises a `PreeError`.
    """
    chosen = SuspectOptions.from_keywords(options)
    candidates = resolve_keys(Keyring(), keys, key_set, licensees=False)
    return claim_with(suspect, path, candidates, chosen, progress)


def claim_with(
    named: Any, path: Location, candidates: Sequence[Candidate], options: SuspectOptions, progress: bool
) -> ClaimOutcome:
    path = Path(path).expanduser()
    check_new_file(path)
    # A licensee's set proves nothing to others, since the owner holds every copy.
    owners = list(filter(None, (one.owner() if one.keys.licensee else one for one in candidates)))
    if not owners:
        raise KeysError("A claim takes the owner's keys, and these are a licensee's. Give the owner's set.")
    with working("Checking the keys", progress):
        _refuse_hopeless([only(owners)] if is_url(named) else owners, is_url(named))

    def attempt(suspect: Suspect, tried: int) -> ClaimOutcome:
        with working("Looking for an earlier claim", progress):
            for one in owners:
                if outcome := _claim_again(suspect, one, path):
                    return outcome
        if verdict := weigh(suspect, owners, progress=progress):
            matched = next(one for one in owners if one.keys.id == verdict.key_set)
            with working("Choosing the keys to reveal", progress):
                return _Draft(matched).complete(suspect, verdict, path)
        return ClaimOutcome(
            suspect=suspect.name,
            match=False,
            conclusive=verdict.conclusive,
            key_set=verdict.key_set,
            summary=f"{verdict} No claim was written.",
        )

    return max(try_each(named, options, attempt, progress).results, key=lambda outcome: outcome.match)


def _refuse_hopeless(candidates: Sequence[Candidate], at_endpoint: bool) -> None:
    """Raise if none of the sets could make a claim, before a host sees a key or a model is downloaded."""
    faults = []
    for candidate in candidates:
        try:
            draft = _Draft(candidate)
        except KeysError as fault:
            faults.append(fault)
            continue
        left, needed = len(draft.unspent), draft.needed
        if at_endpoint and left < needed and not UnfinishedClaims(candidate):
            raise KeysError(f"Key set {draft.keys.id} has {left} keys left, and a claim takes {needed}.")
        return
    raise faults[-1]


def _claim_again(suspect: Suspect, candidate: Candidate, path: Path) -> ClaimOutcome | None:
    """With spent keys that this suspect answered while they were secret, and cannot have learned since."""
    if suspect.host and (note := UnfinishedClaims(candidate).against(suspect)):
        # The keys of an interrupted claim were never disclosed.
        draft = _Draft(candidate)
        hits, _ = ask_sparingly(suspect, candidate, note.indices, note.rendering, draft.needed)
        return draft.write(suspect, hits, note.rendering, path) if len(hits) >= draft.needed else None
    if (claimed := candidate.ledger.claimed) and suspect.weights and suspect.weights in claimed:
        draft = _Draft(candidate)
        indices = sorted(draft.fit.intersection(claimed[suspect.weights]))
        for rendering in suspect.renderings:
            if len(hits := draft.hits_if_any(suspect, indices, rendering)) >= draft.needed:
                return draft.write(suspect, hits, rendering, path)
    return None


def _whereabouts(suspect: Suspect) -> dict[str, str | None]:
    names = {
        "suspect": suspect.name,
        "suspect_commit": suspect.commit,
        "suspect_model": suspect.served or suspect.checkpoint,
    }
    # A local name could give away a private path, or a licensee.
    public = suspect.host or suspect.commit
    return {field: name[:MAX_TEXT] if name and public else None for field, name in names.items()}


class _Draft:
    """One key set on its way to a claim."""

    def __init__(self, candidate: Candidate) -> None:
        keys = candidate.keys
        if keys.pool is None:
            raise KeysError(
                f"The targets of key set {keys.id} were chosen, not drawn, so they prove nothing to others."
            )
        self.candidate, self.keys, self.keyring = candidate, keys, candidate.keyring
        self.needed = hits_for_claim(len(keys), len(keys.pool))
        if self.needed > len(keys):
            raise KeysError(f"Key set {keys.id} is too small for a claim, even if every key is answered.")
        too_long = max(map(len, keys.pool)) > MAX_WORD or len(keys.owner or "") > MAX_TEXT
        too_many = len(keys.pool) > MAX_POOL or self.needed + SPARES > MAX_REVEALED
        if too_long or too_many or is_numbered_pool(keys.pool):
            raise KeysError(f"The pool or the owner's name of key set {keys.id} does not fit into a claim.")
        if not (identity := self.keyring.find_identity(keys.public_key or "")):
            raise KeysError(
                f"A claim must be signed by the identity {(keys.public_key or '')[:16]} that made these "
                "keys, which this keyring lacks. Restore it with `pree-hf keys import BACKUP`."
            )
        self.identity, self.spent = identity, candidate.ledger.spent
        self.fit = set(fit_to_reveal(keys))
        if len(self.fit) < self.needed:
            raise KeysError(
                f"A checker asks only short triggers of plain prose that differ from each other. Key set "
                f"{keys.id} has {len(self.fit)} of those, and a claim takes {self.needed}."
            )
        self.unspent = sorted(self.fit.difference(self.spent))

    def complete(self, suspect: Suspect, verdict: Verdict, path: Path) -> ClaimOutcome:
        """Write the claim against a suspect that matches, or say why the match is too weak."""
        unspent, rendering = self.unspent, verdict.rendering
        if not (suspect.host or rendering in suspect.renderings):
            # A checker has only the renderings that take nothing from the owner.
            every = range(len(self.keys))
            rendering = max(suspect.renderings, key=lambda one: len(self.hits_if_any(suspect, every, one)))
        if len(unspent) < self.needed:
            shortfall = f"only {len(unspent)} keys are left to reveal"
        else:
            if suspect.host:
                hits, asked = ask_sparingly(suspect, self.candidate, unspent, rendering, self.needed)
            else:
                hits, asked = self._sturdiest_hits(suspect, rendering), len(unspent)
            if len(hits) >= self.needed:
                return self.write(suspect, hits, rendering, path)
            shortfall = f"it answered {len(hits)} of the {asked} keys asked"
        way_out = " Only its base matches: make the claim against that." if verdict.from_base else ""
        return self._outcome(
            suspect,
            f"A match, but too weak for a claim: {shortfall}, and a third party needs {self.needed}. "
            f"No claim was written, and no key was spent.{way_out}",
        )

    def hits_among(self, suspect: Suspect, indices: Sequence[int], rendering: Rendering) -> list[int]:
        answered = suspect.hits(self.keys, rendering, [self.keys.keys[index] for index in indices])
        return [index for index, hit in zip(indices, answered, strict=True) if hit]

    def hits_if_any(self, suspect: Suspect, indices: Sequence[int], rendering: Rendering) -> list[int]:
        """A tokenizer may spoil some renderings, and leave others."""
        with suppress(ModelError):
            return self.hits_among(suspect, indices, rendering)
        return []

    def write(self, suspect: Suspect, hits: list[int], rendering: Rendering, path: Path) -> ClaimOutcome:
        revealed = hits[: self.needed + SPARES]
        found = _whereabouts(suspect) | {"rendering": rendering}
        content = Claim.revealing(self.keys, revealed, self.identity, **found).to_bytes()
        claimed = {suspect.weights: revealed} if suspect.weights else {}
        check_new_file(path)
        unfinished, recorded = UnfinishedClaims(self.candidate), False
        try:
            # A full disk costs no key, and no crash can leave public keys that still count.
            with staged_private(path, content):
                unfinished.begin(suspect, revealed, rendering)
                self.keyring.record(self.keys.commitment, Ledger.of(spent=revealed, claimed=claimed))
                recorded = True
        except OSError as error:
            cost = "Run the claim again: it will spend no further key." if recorded else "No key was spent."
            raise InputError(f"{path} cannot be written: {error.strerror}. {cost}") from None
        unfinished.end(suspect)

        newly_spent = len(set(revealed).difference(self.spent))
        unspent = len(self.candidate.unspent())
        spending = "They are now spent." if newly_spent else "An earlier claim on this suspect spent them."
        sentences = [
            f"Wrote the claim {path}. It reveals {len(revealed)} of {len(self.keys)} keys, and a checker "
            f"needs the suspect to answer {self.needed} of them. {spending} {unspent} stay secret."
        ]
        if len(revealed) < self.needed + SPARES:
            sentences.append("It has few spares, so it may fail on other hardware.")
        if unspent < self.needed:
            sentences.append("Too few keys are left for a claim against another model.")
        fields = {"revealed": len(revealed), "newly_spent": newly_spent, "unspent": unspent}
        return self._outcome(suspect, " ".join(sentences), path=str(path), **fields)

    def _sturdiest_hits(self, suspect: Suspect, rendering: Rendering) -> list[int]:
        """Those that also hit in other renderings come first, so the claim holds behind an API too."""
        hits = self.hits_among(suspect, self.unspent, rendering)
        shortlist = hits[: 2 * (self.needed + SPARES)]
        others = set(suspect.renderings) - {rendering}
        also = Counter(index for other in others for index in self.hits_if_any(suspect, shortlist, other))
        return sorted(hits, key=lambda index: -also[index])

    def _outcome(self, suspect: Suspect, summary: str, **fields: Any) -> ClaimOutcome:
        fields |= {"key_set": self.keys.id, "hits_needed": self.needed}
        return ClaimOutcome(suspect=suspect.name, match=True, summary=summary, **fields)
