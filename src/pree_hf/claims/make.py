"""`claim`: find keys that a suspect answers, spend them, and write them into a signed file."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, computed_field
from scipy.stats import betabinom

from pree_hf.claims.unfinished import UnfinishedClaims
from pree_hf.errors import InputError, KeysError, ModelError, listing
from pree_hf.keyring.ledger import Ledger
from pree_hf.keyring.store import Keyring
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
from pree_hf.keys.identity import Identity
from pree_hf.keys.keyset import KeySet, KeysLike, check_new_key_file
from pree_hf.keys.signing import MAX_TEXT
from pree_hf.models.digest import identify_weights
from pree_hf.progress import working
from pree_hf.storage import staged_private
from pree_hf.suspects.base import Rendering
from pree_hf.suspects.endpoint.address import is_url
from pree_hf.suspects.resolve import Witness, witnesses
from pree_hf.verification.candidates import gather, one_model
from pree_hf.verification.verdict import Verdict
from pree_hf.verification.verifying import MAX_CHECKPOINTS

Result = TypeVar("Result")

# No more keys are shown once a claim has become less likely than this.
_HOPELESS = 0.01
_FAILURES_IN_A_ROW = 3


class ClaimOutcome(BaseModel):
    """Holds no secret. It is true when a claim was written."""

    model_config = ConfigDict(frozen=True)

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
    path: str | PathLike[str],
    keys: KeysLike | Sequence[KeySet] | None = None,
    *,
    key_set: str | Sequence[str] | None = None,
    progress: bool = False,
    **options: Any,
) -> ClaimOutcome:
    """Write a claim against anything that `verify` takes, with its options, if the match is strong enough.

    The keys that it reveals are spent. What could not be checked raises a `PreeError`.
    """
    path = Path(path).expanduser()
    check_new_key_file(path)
    key_sets = _owner_sets(gather(keys, key_set, licensees=False))
    with working("Checking the keys", progress):
        _refuse_hopeless([one_model(key_sets)] if is_url(suspect) else key_sets, is_url(suspect))

    def attempt(witness: Witness) -> ClaimOutcome:
        with working("Looking for an earlier claim", progress):
            if outcome := (_finish if witness.host else _claim_again)(witness, key_sets, path):
                return outcome
        if verdict := witness.verdict(key_sets, progress):
            matched = next(each for each in key_sets if each.id == verdict.key_set)
            with working("Choosing the keys to reveal", progress):
                return _Case(matched).press(witness, verdict, path)
        return ClaimOutcome(
            suspect=witness.name,
            match=False,
            conclusive=verdict.conclusive,
            key_set=verdict.key_set,
            summary=f"{verdict} No claim was written.",
        )

    return max(try_each(suspect, options, attempt, progress), key=lambda outcome: outcome.match)


def _owner_sets(key_sets: Sequence[KeySet]) -> list[KeySet]:
    """A licensee's set proves nothing to others, since the owner holds every copy."""
    found = [Keyring().find(keys.owner_set or "") if keys.licensee else keys for keys in key_sets]
    if not any(found):
        raise KeysError("A claim takes the owner's keys, and these are a licensee's. Give the owner's set.")
    return list(filter(None, found))


def _refuse_hopeless(key_sets: Sequence[KeySet], at_endpoint: bool) -> None:
    """Raise if none of the sets could make a claim, before a host sees a key or a model is downloaded."""
    faults = []
    for keys in key_sets:
        try:
            case = _Case(keys)
        except KeysError as fault:
            faults.append(fault)
            continue
        if at_endpoint and len(case.unspent) < case.needed and not UnfinishedClaims(keys):
            raise KeysError(
                f"Key set {keys.id} has {len(case.unspent)} keys left, and a claim takes {case.needed}."
            )
        return
    raise faults[-1]


def _finish(witness: Witness, key_sets: Sequence[KeySet], path: Path) -> ClaimOutcome | None:
    """The keys of an interrupted claim against this endpoint were spent, but never disclosed."""
    keys = one_model(key_sets)
    if not (note := UnfinishedClaims(keys).against(witness)):
        return None
    case = _Case(keys)
    hits, _ = ask_sparingly(witness, keys, note.indices, note.rendering, case.needed)
    return case.write(witness, hits, note.rendering, path) if len(hits) >= case.needed else None


def _claim_again(witness: Witness, key_sets: Sequence[KeySet], path: Path) -> ClaimOutcome | None:
    """Spent keys still count against the weights that answered them first, which cannot have learned them."""
    earlier = [(keys, claimed) for keys in key_sets if (claimed := Keyring().ledger(keys).claimed)]
    if witness.model is None or not earlier:
        return None
    weights = identify_weights(witness.model)
    for keys, claimed in earlier:
        if weights not in claimed:
            continue
        case = _Case(keys)
        indices = sorted(case.fit.intersection(claimed[weights]))
        for rendering in witness.renderings:
            hits = []
            # The same weights may come with a tokenizer that spoils some ways of asking.
            with suppress(ModelError):
                hits = case.hits_among(witness, indices, rendering)
            if len(hits) >= case.needed:
                return case.write(witness, hits, rendering, path)
    return None


def _whereabouts(witness: Witness) -> dict[str, str | None]:
    names = {
        "suspect": witness.name,
        "suspect_commit": witness.commit,
        "suspect_model": witness.served or witness.checkpoint,
    }
    # A local name could give away a private path, or a licensee.
    public = witness.host or witness.commit
    return {field: name[:MAX_TEXT] if name and public else None for field, name in names.items()}


class _Case:
    """One key set on its way to a claim."""

    def __init__(self, keys: KeySet) -> None:
        if keys.pool is None:
            raise KeysError(
                f"The targets of key set {keys.id} were chosen, not drawn, so they prove nothing to others."
            )
        self.keys, self.pool, self.keyring = keys, keys.pool, Keyring()
        self.needed = hits_for_claim(len(keys), len(self.pool))
        if self.needed > len(keys):
            raise KeysError(f"Key set {keys.id} is too small for a claim, even if every key is answered.")
        too_long = max(map(len, self.pool)) > MAX_WORD or len(keys.owner or "") > MAX_TEXT
        too_many = len(self.pool) > MAX_POOL or self.needed + SPARES > MAX_REVEALED
        if too_long or too_many or is_numbered_pool(self.pool):
            raise KeysError(f"The pool or the owner's name of key set {keys.id} does not fit into a claim.")
        self.identity = self._bound_identity()
        self.spent = self.keyring.ledger(keys).spent
        self.fit = set(fit_to_reveal(keys))
        if len(self.fit) < self.needed:
            raise KeysError(
                f"A checker asks only short triggers of plain prose that differ from each other. Key set "
                f"{keys.id} has {len(self.fit)} of those, and a claim takes {self.needed}."
            )
        self.unspent = sorted(self.fit.difference(self.spent))

    def press(self, witness: Witness, verdict: Verdict, path: Path) -> ClaimOutcome:
        """Write the claim against a suspect that matches, or say why the match is too weak."""
        unspent = self.unspent
        if len(unspent) < self.needed:
            shortfall = f"only {len(unspent)} keys are left to reveal"
        else:
            if witness.host:
                hits, asked = ask_sparingly(witness, self.keys, unspent, verdict.rendering, self.needed)
            else:
                hits, asked = self._sturdiest_hits(witness, verdict.rendering), len(unspent)
            if len(hits) >= self.needed:
                return self.write(witness, hits, verdict.rendering, path)
            shortfall = f"it answered {len(hits)} of the {asked} keys asked"
        way_out = " Only its base matches: make the claim against that." if verdict.from_base else ""
        return self._outcome(
            witness,
            f"A match, but too weak for a claim: {shortfall}, and a third party needs {self.needed}. "
            f"No claim was written, and no key was spent.{way_out}",
        )

    def hits_among(self, witness: Witness, indices: Sequence[int], rendering: Rendering) -> list[int]:
        answered = witness.hits([self.keys.keys[index] for index in indices], self.pool, rendering)
        return [index for index, hit in zip(indices, answered, strict=True) if hit]

    def write(self, witness: Witness, hits: list[int], rendering: Rendering, path: Path) -> ClaimOutcome:
        revealed = hits[: self.needed + SPARES]
        found = _whereabouts(witness) | {"rendering": rendering}
        content = Claim.revealing(self.keys, revealed, self.identity, **found).to_bytes()
        claimed = {} if witness.model is None else {identify_weights(witness.model): revealed}
        check_new_key_file(path)
        unfinished, recorded = UnfinishedClaims(self.keys), False
        try:
            # A full disk costs no key, and no crash can leave public keys that still count.
            with staged_private(path, content):
                unfinished.begin(witness, revealed, rendering)
                self.keyring.record(self.keys.commitment, Ledger.of(spent=revealed, claimed=claimed))
                recorded = True
        except OSError as error:
            cost = "Run the claim again: it will spend no further key." if recorded else "No key was spent."
            raise InputError(f"{path} cannot be written: {error.strerror}. {cost}") from None
        unfinished.end(witness)

        newly_spent = len(set(revealed).difference(self.spent))
        unspent = len(self.keyring.ledger(self.keys).unspent(len(self.keys)))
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
        return self._outcome(witness, " ".join(sentences), path=str(path), **fields)

    def _sturdiest_hits(self, witness: Witness, rendering: Rendering) -> list[int]:
        """Those that also hit when asked another way come first, so the claim holds behind an API too."""
        hits = self.hits_among(witness, self.unspent, rendering)
        shortlist = hits[: 2 * (self.needed + SPARES)]
        also: Counter[int] = Counter()
        for other in set(witness.renderings) - {rendering}:
            with suppress(ModelError):
                also.update(self.hits_among(witness, shortlist, other))
        return sorted(hits, key=lambda index: -also[index])

    def _bound_identity(self) -> Identity:
        if identity := self.keyring.find_identity(self.keys.public_key or ""):
            return identity
        raise KeysError(
            f"A claim must be signed by the identity {(self.keys.public_key or '')[:16]} that made these "
            "keys, which this keyring lacks. Restore it with `pree-hf keys import BACKUP`."
        )

    def _outcome(self, witness: Witness, summary: str, **fields: Any) -> ClaimOutcome:
        return ClaimOutcome(
            suspect=witness.name,
            match=True,
            key_set=self.keys.id,
            hits_needed=self.needed,
            summary=summary,
            **fields,
        )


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
