"""From a checkpoint to a fingerprinted folder, with every cheap check made before the model is loaded."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pree_hf.editing.choices import Method, Strength
from pree_hf.errors import KeysError
from pree_hf.hub.saving import check_save, save
from pree_hf.keys.keyset import KeySet
from pree_hf.keys.licensing import Licence
from pree_hf.models.launch import Placement, is_first_rank, together

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from pree_hf.editing.report import Report
    from pree_hf.keys.recipe import Recipe


def fingerprint_checkpoint(
    source: str,
    folder: Path,
    wanted: KeySet | Recipe | Licence,
    *,
    method: Method,
    strength: Strength,
    revision: str | None,
    placement: Placement,
    projection: str | None,
    calibration: Sequence[str] | None,
) -> tuple[KeySet, KeySet | None, Report]:
    """Returns the owner's set, the licensee's and the report. Under a launcher, every rank calls this."""
    origin, licensee_keys = None, None
    keys = (wanted.owner_set or wanted.recipe) if isinstance(wanted, Licence) else wanted
    with together():
        if is_first_rank():
            origin = check_save(keys if isinstance(keys, KeySet) else None, folder, source, revision)

        from pree_hf.editing.editor import FingerprintEditor
        from pree_hf.keys.generation import generate_keys
        from pree_hf.keys.weights import identify_weights
        from pree_hf.models.skeleton import load_skeleton

        editor = FingerprintEditor(
            method=method, strength=strength, projection=projection, calibration=calibration
        )
        placement.check()
        if skeleton := load_skeleton(source, revision):
            _refuse_unfit(*skeleton, keys, projection, calibration)

    with placement.load(source, revision) as (model, tokenizer):
        editor.tokenizer = tokenizer
        if not isinstance(wanted, KeySet):
            editor.check(model)
        if isinstance(wanted, Licence):
            keys, licensee_keys = wanted.make_keys(model, tokenizer)
            report = editor.fingerprint(model, keys, licensee_keys)
        else:
            keys = wanted if isinstance(wanted, KeySet) else generate_keys(model, tokenizer, wanted)
            keys = keys.of_weights(identify_weights(model))
            report = editor.fingerprint(model, keys)
        save(model, keys, folder, tokenizer, licensee_keys=licensee_keys, source=origin, measured=True)
    return keys, licensee_keys, report


def _refuse_unfit(
    skeleton: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    keys: KeySet | Recipe,
    projection: str | None,
    calibration: Sequence[str] | None,
) -> None:
    """The editor's refusals that need no weights, and so need not wait for their download."""
    from pree_hf.editing.calibration import plan_passages
    from pree_hf.editing.lessons import Teacher
    from pree_hf.models.decoding import context_length, encode
    from pree_hf.models.structure import find_decoder

    plan_passages(find_decoder(skeleton, projection), tokenizer, calibration)
    limit = context_length(skeleton)
    if isinstance(keys, KeySet):
        Teacher(tokenizer, keys.keys, limit).refuse_unteachable(len(skeleton.get_input_embeddings().weight))
        return
    for number, tokens in enumerate(encode(tokenizer, keys.prompts or ()), 1):
        if len(tokens) > limit:
            raise KeysError(
                f"A trigger is longer than the model's context: prompt {number} alone takes "
                f"{len(tokens):,} tokens, and {limit:,} fit. Use a shorter one."
            )
