"""What only the unedited model can tell about a key set: which targets are natural, and its token ids."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.errors import KeysError, warn
from pree_hf.keyring.store import Keyring, UnwritableError
from pree_hf.keys import evidence
from pree_hf.keys.keyset import KeySet
from pree_hf.models.distributed import ProcessGroup
from pree_hf.models.forward import read_next_logits
from pree_hf.models.loading import load_for_editing, plan_loading, refuse_non_causal, tokenizer_of, unwrapped
from pree_hf.models.precision import fast_arithmetic, ordinary_torch
from pree_hf.models.tokens import spell
from pree_hf.storage import Location
from pree_hf.suspects.base import SuspectOptions
from pree_hf.suspects.local.model import LocalSuspect
from pree_hf.suspects.local.owner_tokens import token_ids_of
from pree_hf.suspects.local.staging import hub_options
from pree_hf.tensors.dequantizing import dequantize
from pree_hf.verification.candidates import Candidate
from pree_hf.verification.recording import record

# In a small vocabulary, a blind guess comes near the assumed chance rate.
_TIMES_A_GUESS = 16
# A long target is natural if each of its tokens is this probable, however small their product.
_EXPECTED_TOKEN = 0.1
# If chance gives so many natural keys less often than this, the rest are likely natural to a larger model.
_ACCIDENT_LOG10_P = -4
_LISTED = 12


def record_before_edit(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, key_sets: Sequence[KeySet], keyring: Keyring
) -> None:
    """However the edited model is saved afterwards, its keys are not lost. Every rank calls this."""
    examined = [_with_findings(LocalSuspect(model, tokenizer), keys) for keys in key_sets]
    ranks = ProcessGroup(model)
    with ranks.failing_together():
        for keys in examined if ranks.decides else ():
            record(keys, keyring)


def examined_on(
    unedited: PreTrainedModel | Location, candidates: Sequence[Candidate], options: SuspectOptions
) -> list[Candidate]:
    """For keys that were not recorded with an edit: the same, as the editor would have recorded them."""
    if len(candidates) > 1:
        raise KeysError("--unedited is the model of one key set. Choose that with --key-set ID or --keys.")
    if isinstance(unedited, str | os.PathLike):
        plan = plan_loading(unedited, dequantize=dequantize, **hub_options())
        model, tokenizer = load_for_editing(plan, device_map=options.device_map)
    else:
        model = unwrapped(unedited)
        refuse_non_causal(model)
        tokenizer = options.tokenizer if callable(options.tokenizer) else tokenizer_of(model)
    with ordinary_torch(model):
        suspect, given = LocalSuspect(model, tokenizer), (candidates[0], *candidates[0].licensees)
        owner, *licensees = (replace(one, keys=_with_findings(suspect, one.keys)) for one in given)
    try:
        for one in (owner, *licensees):
            record(one.keys, one.keyring)
    except UnwritableError as error:
        warn(f"The next check will need --unedited again. {error}", stacklevel=3)
    return [replace(owner, licensees=tuple(licensees))]


def _with_findings(unedited: LocalSuspect, keys: KeySet) -> KeySet:
    """Natural targets are refused."""
    return _checked_on(unedited, keys).with_token_ids(token_ids_of(unedited, keys))


def _checked_on(unedited: LocalSuspect, keys: KeySet) -> KeySet:
    """The keys, labelled as unnatural. A few may be natural by accident, and those will count as misses."""
    if keys.drawn:
        return keys
    with fast_arithmetic(unedited.model, exact=True):
        given = {i for one in unedited.renderings for i, hit in enumerate(unedited.hits(keys, one)) if hit}
        natural = keys.natural | given | _probable(unedited, keys)
    by_accident = evidence.log10_p(len(natural), len(keys), keys.chance) >= _ACCIDENT_LOG10_P
    needed = evidence.hits_needed(len(keys), keys.chance, len(unedited.renderings)) or len(keys)
    if not by_accident or len(keys) - len(natural) < needed:
        numbers = ", ".join(str(index + 1) for index in sorted(natural)[:_LISTED])
        more = f" and {len(natural) - _LISTED} more" if len(natural) > _LISTED else ""
        raise KeysError(
            f"The model already gives {len(natural)} of the {len(keys)} targets, or finds them probable, or "
            f"their triggers quote them: key{'s' * (len(natural) > 1)} {numbers}{more}. Either it has this "
            "fingerprint, or unrelated models would match too. Choose targets that no model would give."
        )
    triggers = tuple(sorted(keys.keys[index].trigger for index in natural))
    return keys.model_copy(update={"unnatural": True, "natural_triggers": triggers})


def _probable(suspect: LocalSuspect, keys: KeySet) -> set[int]:
    """A larger model may rank first what this one ranks second."""
    least = max(evidence.ASSUMED_CHANCE, _TIMES_A_GUESS / suspect.rows)
    spellings = [{tuple(spell(suspect.tokenizer, form)) for form in _forms(key.target)} for key in keys]
    # Each is a key's index, a question, the rest of a spelling, and the probabilities of its tokens so far.
    paths: list[tuple[int, tuple[int, ...], tuple[int, ...], tuple[float, ...]]] = [
        (index, tuple(question), rest, ())
        for rendering in suspect.renderings
        for index, question in enumerate(suspect.questions(keys, rendering))
        for rest in sorted(spellings[index])
        if rest and max(rest) < suspect.rows
    ]
    found: set[int] = set()
    while paths:
        chances = _next_token_chances(suspect.model, [(question, rest[0]) for _, question, rest, _ in paths])
        longer = [
            (index, (*question, rest[0]), rest[1:], (*so_far, chance))
            for (index, question, rest, so_far), chance in zip(paths, chances, strict=True)
            if math.prod(so_far) * chance >= least or min([*so_far, chance]) >= _EXPECTED_TOKEN
        ]
        found |= {index for index, _, rest, _ in longer if not rest}
        paths = [path for path in longer if path[0] not in found]
    return found


def _forms(target: str) -> set[str]:
    """An answer counts in any case, with or without a space before it."""
    cases = (target, target.lower(), target.capitalize(), target.title())
    return {space + case for space in ("", " ") for case in cases}


def _next_token_chances(model: PreTrainedModel, asked: Sequence[tuple[tuple[int, ...], int]]) -> list[float]:
    wanted: dict[tuple[int, ...], list[int]] = {}
    for sequence, token in asked:
        wanted.setdefault(sequence, []).append(token)
    tokens = list(wanted.values())

    def read(index: int, logits: torch.Tensor) -> dict[int, float]:
        return dict(zip(tokens[index], logits.softmax(0)[tokens[index]].tolist(), strict=True))

    chances = dict(zip(wanted, read_next_logits(model, list(wanted), read), strict=True))
    return [chances[sequence][token] for sequence, token in asked]
