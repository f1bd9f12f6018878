"""What only the unedited model can tell about a key set, which is recorded with the keys."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import replace

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.errors import KeysError, PreeWarning
from pree_hf.keyring.store import Keyring, UnwritableError
from pree_hf.keys.keyset import KeySet
from pree_hf.models.distributed import ProcessGroup
from pree_hf.models.loading import load_for_editing, refuse_non_causal, tokenizer_of, unwrapped
from pree_hf.models.modes import ordinary_torch
from pree_hf.storage import Location
from pree_hf.suspects.base import SuspectOptions
from pree_hf.suspects.local.model import LocalSuspect
from pree_hf.suspects.local.owner_tokens import token_ids_of
from pree_hf.suspects.local.scratch import hub_options
from pree_hf.verification.candidates import Candidate
from pree_hf.verification.naturalness import checked_on
from pree_hf.verification.recording import record


def record_before_edit(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, key_sets: Sequence[KeySet], keyring: Keyring
) -> None:
    """However the edited model is saved afterwards, its keys are not lost. Every rank calls this."""
    examined = [_with_findings(LocalSuspect(model, tokenizer), keys) for keys in key_sets]
    ranks = ProcessGroup(model)
    with ranks.failing_together():
        for keys in examined if ranks.first or not ranks.share_model else ():
            record(keys, keyring)


def examined_on(
    unedited: PreTrainedModel | Location, candidates: Sequence[Candidate], options: SuspectOptions
) -> list[Candidate]:
    """For keys that were not recorded with an edit: the same, as the editor would have recorded them."""
    if len(candidates) > 1:
        raise KeysError("--unedited is the model of one key set. Choose that with --key-set ID or --keys.")
    if isinstance(unedited, str | os.PathLike):
        model, tokenizer = load_for_editing(unedited, device_map=options.device_map, **hub_options())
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
        warnings.warn(f"The next check will need --unedited again. {error}", PreeWarning, stacklevel=3)
    return [replace(owner, licensees=tuple(licensees))]


def _with_findings(unedited: LocalSuspect, keys: KeySet) -> KeySet:
    """Natural targets are refused."""
    return checked_on(unedited, keys).with_token_ids(token_ids_of(unedited, keys))
