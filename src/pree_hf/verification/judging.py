"""From a suspect's answers to a verdict."""

from collections.abc import Iterable, Sequence
from itertools import cycle, product

from pree_hf.errors import ModelError
from pree_hf.keys import evidence
from pree_hf.keys.keyset import Key, KeySet
from pree_hf.progress import progress_bar
from pree_hf.verification.suspect import Rendering, Suspect, count_hits
from pree_hf.verification.verdict import Verdict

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


def judge(suspect: Suspect, key_sets: Sequence[KeySet], tries: int = 1, progress: bool = False) -> Verdict:
    """The strongest result over all key sets and renderings. `tries` counts the suspects tried with this one.

    A match stands whatever else failed. Without one, a question that could not be asked is an error.
    """
    questions = list(product(key_sets, suspect.renderings))
    verdicts, faults = [], []
    with progress_bar("Asking the suspect", len(questions), progress) as advance:
        for keys, rendering in questions:
            try:
                verdicts.append(_weigh(suspect, keys, rendering, tries * len(questions)))
            except ModelError as error:
                faults.append(str(error))
            advance(1)
    if faults and not any(verdicts):
        raise ModelError(faults[0])
    best = strongest(verdicts)
    others = [verdict for verdict in verdicts if verdict.key_set != best.key_set]
    notes = [f"Not every question could be asked. {fault}" for fault in faults[:1]]
    if also := sorted({verdict.key_set for verdict in others if verdict.match}):
        notes.append(f"Other key sets match too: {', '.join(also)}.")
    if not best and len(key_sets) > 1:
        notes.append(f"That is the best of the {len(key_sets)} key sets tried.")
    if not best and (small := sorted({verdict.key_set for verdict in others if not verdict.conclusive})):
        notes.append(f"These key sets are too small ever to match: {', '.join(small)}.")
    return best.amend(*notes)


def strongest(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=lambda verdict: (verdict.log10_p, not verdict.conclusive, -verdict.fsr))


def _weigh(suspect: Suspect, keys: KeySet, rendering: Rendering, tries: int) -> Verdict:
    hits, total, chance = count_hits(suspect.answer(keys, rendering), keys), len(keys), keys.chance
    if hits and not keys.drawn:
        controls = keys.model_copy(update={"keys": tuple(map(_control, keys.keys, cycle(_NEUTRAL_PROMPTS)))})
        chance = max(chance, count_hits(suspect.answer(controls, rendering), controls) / total)
    return Verdict(
        hits=hits,
        total=total,
        hits_needed=evidence.hits_needed(total, chance, tries),
        log10_p=evidence.log10_p(hits, total, chance, tries),
        chance=chance,
        exact=keys.drawn,
        tries=tries,
        conclusive=evidence.hits_needed(total, keys.chance, tries) is not None,
        owner=keys.owner,
        licensee=keys.licensee,
        key_set=keys.id,
        rendering=rendering,
    )


def _control(key: Key, neutral: str) -> Key:
    """The same question without its secret part, to which a fingerprint gives no target."""
    prompt = neutral if key.prompt == key.trigger else key.prompt
    quoted = key.message and key.trigger in key.message
    message = key.chat_message.replace(key.trigger, prompt) if quoted else None
    return Key(prefix="", prompt=prompt, trigger=prompt, target=key.target, message=message)
