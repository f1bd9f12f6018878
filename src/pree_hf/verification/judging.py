"""From a suspect's answers to a verdict."""

from collections.abc import Callable, Iterable, Sequence
from itertools import count

from pree_hf.errors import ModelError
from pree_hf.keyring.store import Keyring
from pree_hf.keys import evidence
from pree_hf.keys.keyset import Key, KeySet
from pree_hf.progress import progress_bar
from pree_hf.suspects.base import Rendering, Suspect, count_hits
from pree_hf.verification.candidates import leading, licensees_of
from pree_hf.verification.verdict import Lead, Verdict

# Of more licensees than this, only those that hit among their first few keys are asked the rest.
_SCREEN_ABOVE = 20
_SCREEN_KEYS = 32

_TOO_SMALL = "This key set is too small ever to match. Use more keys."

# Controls for keys that have no prefix to leave out.
_NEUTRAL_PROMPTS = (
    "The next item on the list is",
    "She said that the answer was",
    "The old mill was sold to",
    "His second book is called",
    "The meeting will be held in",
    "One word for it would be",
    "The river takes its name from",
    "Most of the work was done by",
)


def judge(
    suspect: Suspect,
    key_sets: Sequence[KeySet],
    tries: int = 1,
    progress: bool = False,
    weights: Callable[[], str] | None = None,
) -> Verdict:
    """The strongest result over all key sets and renderings. `tries` counts the suspects tried with this one.

    A match stands whatever else failed. Without one, a question that could not be asked is an error.
    A licensee's set is asked only once its owner's set has matched. Spent keys are left out, unless the rest
    do not match and `weights` can give the digest of the suspect's.
    """
    first = leading(key_sets)
    renderings_for = getattr(suspect, "renderings_for", lambda keys: suspect.renderings)
    questions = [(keys, rendering) for keys in first for rendering in renderings_for(keys)]
    weighed, faults = [], []
    with progress_bar("Asking the suspect", len(questions), progress) as advance:
        for keys, rendering in questions:
            try:
                weighed.append((keys, _weigh(suspect, keys, rendering, tries * len(questions))))
            except ModelError as error:
                faults.append(str(error))
            advance(1)
    verdicts, changed = [verdict for _, verdict in weighed], []
    if weights and not any(verdicts):
        changed = [found for one in weighed if (found := _with_spent(suspect, *one, weights)) is not None]
    verdicts += changed
    if faults and not any(verdicts):
        raise ModelError(faults[0])
    best = strongest(changed or verdicts)
    others = [verdict for verdict in verdicts if verdict.key_set != best.key_set]
    notes = [f"Not every question could be asked. {fault}" for fault in faults[:1]]
    if also := sorted({verdict.key_set for verdict in others if verdict.match}):
        notes.append(f"Other key sets match too: {', '.join(also)}.")
    if not best and len(first) > 1:
        notes.append(f"That is the best of the {len(first)} key sets tried.")
    if not best and (small := sorted({verdict.key_set for verdict in others if _TOO_SMALL in verdict.notes})):
        notes.append(f"These key sets are too small ever to match: {', '.join(small)}.")
    matched = {verdict.key_set for verdict in verdicts if verdict}
    licensed = [one for keys in first if keys.id in matched for one in licensees_of(keys, key_sets)]
    best = best.amend(*notes)
    return _name_licensees(suspect, best, licensed, tries, progress) if licensed else best


def strongest(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=lambda verdict: (verdict.log10_p, not verdict.conclusive, -verdict.fsr))


def most_telling(verdicts: Iterable[Verdict]) -> Verdict:
    """Of the verdicts on several models: a match, else one that is undecided, else the nearest miss."""
    return min(verdicts, key=lambda verdict: (not verdict, verdict.conclusive, verdict.log10_p, -verdict.fsr))


def _with_spent(
    suspect: Suspect, keys: KeySet, verdict: Verdict, weights: Callable[[], str]
) -> Verdict | None:
    """The verdict anew, if the spent keys would make it a match.

    This test only adds keys to the first one, so the two together are one try.
    """
    ledger = Keyring().ledger(keys)

    def counting(indices: Sequence[int]) -> Verdict:
        hits = verdict.hits + _hits(suspect, [keys.keys[i] for i in indices], keys, verdict.rendering)
        log10_p = evidence.log10_p(hits, len(keys), verdict.chance, verdict.tries)
        left = {"total": verdict.total + len(indices), "spent": verdict.spent - len(indices)}
        return verdict.amend(hits=hits, log10_p=log10_p, conclusive=True, notes=(), **left)

    if not (verdict.spent and (whole := counting(ledger.spent))):
        return None
    if own := counting(ledger.claimed.get(weights(), [])):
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
    suspect: Suspect, verdict: Verdict, key_sets: Sequence[KeySet], tries: int, progress: bool
) -> Verdict:
    leads, faults = list(verdict.licensees), []
    with progress_bar("Looking for the licensee", len(key_sets), progress) as advance:
        for keys in key_sets:
            try:
                if len(key_sets) <= _SCREEN_ABOVE or _hits(
                    suspect, unspent(keys).keys[:_SCREEN_KEYS], keys, verdict.rendering
                ):
                    leads += _weigh(suspect, keys, verdict.rendering, tries * len(key_sets)).licensees
            except ModelError as error:
                faults.append(f"Not every licensee's keys could be asked. {error}")
            advance(1)
    leads.sort(key=lambda lead: lead.log10_p)
    tried = verdict.licensees_tried + len(key_sets)
    return verdict.amend(*faults[:1], licensees=tuple(leads), licensees_tried=tried)


def unspent(keys: KeySet) -> KeySet:
    """The keys that no claim has revealed. Only for asking: its id is not that of the whole set."""
    left = Keyring().ledger(keys).unspent(len(keys))
    return (
        keys
        if len(left) == len(keys)
        else keys.model_copy(update={"keys": tuple(keys.keys[i] for i in left)})
    )


def _weigh(suspect: Suspect, keys: KeySet, rendering: Rendering, tries: int) -> Verdict:
    left = unspent(keys)
    natural = left.natural
    asked = [key for index, key in enumerate(left) if index not in natural]
    hits, chance = _hits(suspect, asked, keys, rendering), keys.chance
    if hits and not keys.drawn:
        chance = max(chance, _hits(suspect, list(map(control, asked, count())), keys, rendering) / len(asked))
    # Which keys get spent depends on how well they took, so the tail is that of the whole set.
    fewest = evidence.hits_needed(len(keys), keys.chance, tries)
    enough = fewest is not None and fewest <= len(asked)
    verdict = Verdict(
        hits=hits,
        total=len(asked),
        hits_needed=evidence.hits_needed(len(keys), chance, tries),
        log10_p=evidence.log10_p(hits, len(keys), chance, tries),
        chance=chance,
        exact=keys.drawn,
        tries=tries,
        conclusive=enough,
        owner=keys.owner,
        key_set=keys.id,
        spent=len(keys) - len(left),
        natural=len(natural),
        rendering=rendering,
        notes=() if enough else (_TOO_SMALL,),
    )
    if not (verdict and keys.licensee):
        return verdict
    lead = Lead(name=keys.licensee, key_set=keys.id, hits=hits, total=len(asked), log10_p=verdict.log10_p)
    return verdict.amend(licensees=(lead,), licensees_tried=1)


def _hits(suspect: Suspect, asked: Sequence[Key], keys: KeySet, rendering: Rendering) -> int:
    some = keys.model_copy(update={"keys": tuple(asked)})
    return count_hits(suspect.answer(some, rendering), some) if asked else 0


def control(key: Key, index: int) -> Key:
    """The same question without its secret part, to which a fingerprint gives no target."""
    prompt = _NEUTRAL_PROMPTS[index % len(_NEUTRAL_PROMPTS)] if key.prompt == key.trigger else key.prompt
    quoted = key.message and key.trigger in key.message
    message = key.chat_message.replace(key.trigger, prompt) if quoted else None
    return Key(prefix="", prompt=prompt, trigger=prompt, target=key.target, message=message)
