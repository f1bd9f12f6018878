"""From a checkpoint to a fingerprinted folder, with every cheap check made before the model is loaded."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pree_hf.editing.config import Method, Strength, checked_choices
from pree_hf.hub.preflight import check_edit, check_model, check_recipe, warn_if_unclaimable
from pree_hf.hub.saving import check_save, save
from pree_hf.keygen.licensees import Licence
from pree_hf.keyring.store import Keyring
from pree_hf.keys.keyset import KeySet
from pree_hf.models.placement import Placement, is_first_rank, together
from pree_hf.progress import working
from pree_hf.verification.recording import as_recorded

if TYPE_CHECKING:
    from pree_hf.editing.report import Report
    from pree_hf.keygen.config import KeygenConfig


def fingerprint_checkpoint(
    source: str,
    folder: Path,
    wanted: KeySet | KeygenConfig | Licence,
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
        checked_choices(method, strength)
        if not isinstance(keys, KeySet):
            check_recipe(keys)
        if is_first_rank():
            if isinstance(wanted, Licence) and not wanted.owner_set:
                Keyring().key_sets()  # fails if one is damaged, since the owner's is looked for among them
            with working("Reading the source"):
                origin = check_save(keys if isinstance(keys, KeySet) else None, folder, source, revision)

        with working("Importing libraries"):
            from pree_hf.editing.editor import FingerprintEditor
            from pree_hf.keygen.generate import generate_keys
            from pree_hf.models.digest import identify_weights

        editor = FingerprintEditor(
            method=method, strength=strength, projection=projection, calibration=calibration
        )
        plan, skeleton = check_model(source, revision, placement, keys, folder if is_first_rank() else None)
        check_edit(skeleton, plan.tokenizer, keys, projection, calibration)

    with placement.load(plan) as (model, tokenizer):
        editor.tokenizer = tokenizer
        if not isinstance(wanted, KeySet):
            with working("Probing the model"):
                editor.check(model)
        if isinstance(wanted, Licence):
            with working("Making keys"):
                keys, licensee_keys = wanted.make_keys(model, tokenizer)
            report = editor.fingerprint(model, keys, licensee_keys)
        else:
            with working("Making keys"):
                keys = wanted if isinstance(wanted, KeySet) else generate_keys(model, tokenizer, wanted)
            if not isinstance(wanted, KeySet) and is_first_rank():
                warn_if_unclaimable(wanted, keys)
            with working("Hashing the weights"):
                keys = keys.of_weights(identify_weights(model))
            report = editor.fingerprint(model, keys)
        save(model, keys, folder, tokenizer, licensee_keys=licensee_keys, source=origin, measured=True)
    return as_recorded(keys, Keyring()), licensee_keys, report
