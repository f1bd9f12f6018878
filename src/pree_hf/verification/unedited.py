"""Learning from the unedited model later, for keys that were not recorded with an edit."""

import os
import warnings
from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedModel

from pree_hf.errors import KeysError, PreeWarning
from pree_hf.keyring.store import UnwritableError
from pree_hf.keys.keyset import KeySet
from pree_hf.models.loading import inner_model, load_for_editing, refuse_non_causal, tokenizer_of
from pree_hf.models.modes import ordinary_torch
from pree_hf.storage import Location
from pree_hf.suspects.local.scratch import hub_options
from pree_hf.verification.candidates import leading
from pree_hf.verification.recording import record, with_findings


def examined_on(
    unedited: PreTrainedModel | Location, key_sets: Sequence[KeySet], tokenizer: Any, device_map: Any
) -> list[KeySet]:
    """The sets as the editor would have recorded them. `tokenizer` is for a model in memory that has none."""
    if len(leading(key_sets)) > 1:
        raise KeysError("--unedited is the model of one key set. Choose that with --key-set ID or --keys.")
    if isinstance(unedited, str | os.PathLike):
        model, tokenizer = load_for_editing(unedited, device_map=device_map, **hub_options())
    else:
        model = inner_model(unedited)
        refuse_non_causal(model)
        tokenizer = tokenizer if callable(tokenizer) else tokenizer_of(model)
    with ordinary_torch(model):
        examined = [with_findings(model, tokenizer, keys) for keys in key_sets]
    try:
        for keys in examined:
            record(keys)
    except UnwritableError as error:
        warnings.warn(f"The next check will need --unedited again. {error}", PreeWarning, stacklevel=3)
    return examined
