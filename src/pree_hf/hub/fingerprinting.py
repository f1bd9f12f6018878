"""From a checkpoint to a fingerprinted folder, with every cheap check made before the model is loaded."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pree_hf.editing.config import Method, Strength, checked_choices
from pree_hf.hub.preflight import check_edit, check_model
from pree_hf.hub.saving.save import check_save, save
from pree_hf.hub.signing import check_owner
from pree_hf.keygen.config import KeygenConfig
from pree_hf.keygen.licensees import Licence
from pree_hf.keyring.store import Keyring
from pree_hf.keys.keyset import KeySet
from pree_hf.models.placement import Placement, is_first_rank, together
from pree_hf.progress import working
from pree_hf.verification.recording import as_recorded

if TYPE_CHECKING:
    from pree_hf.editing.evaluation import Report


def fingerprint_checkpoint(
    source: str,
    folder: Path,
    keys: KeySet | KeygenConfig,
    keyring: Keyring,
    *,
    licence: Licence | None,
    method: Method,
    strength: Strength,
    revision: str | None,
    placement: Placement,
    projection: str | None,
    calibration: Sequence[str] | None,
) -> tuple[KeySet, KeySet | None, Report]:
    """Returns the owner's set, the licensee's and the report. Under a launcher, every rank calls this."""
    origin, licensee_keys = None, None
    given = [keys] if isinstance(keys, KeySet) else []
    with together():
        checked_choices(method, strength)
        check_owner(keys.owner)
        if is_first_rank():
            if licence and not given:
                keyring.key_sets()  # fails if one is damaged, since the owner's is looked for among them
            with working("Reading the source"):
                origin = check_save(given, folder, source, keyring, revision)

        with working("Importing libraries"):
            from pree_hf.editing.editor import FingerprintEditor
            from pree_hf.keygen.checks import warn_if_unclaimable
            from pree_hf.keygen.generate import generate_keys
            from pree_hf.models.digest import identify_weights

        editor = FingerprintEditor(
            method=method, strength=strength, projection=projection, calibration=calibration
        )
        plan, skeleton = check_model(source, revision, placement, keys, folder if is_first_rank() else None)
        check_edit(skeleton, plan.tokenizer, keys, projection, calibration)

    with placement.load(plan) as (model, tokenizer):
        editor.tokenizer = tokenizer
        if licence or not given:
            with working("Probing the model"):
                editor.check(model)
        with working("Making keys"):
            if licence:
                keys, licensee_keys = licence.make_keys(model, tokenizer, keyring)
            elif isinstance(keys, KeygenConfig):
                config, keys = keys, generate_keys(model, tokenizer, keys, keyring=keyring)
                if is_first_rank():
                    warn_if_unclaimable(config, keys)
        if not licence:
            with working("Hashing the weights"):
                keys = keys.of_weights(identify_weights(model))
        report = editor.fingerprint(model, keys, licensee_keys)
        save(model, keys, folder, tokenizer, licensee_keys=licensee_keys, source=origin, measured=True)
    return as_recorded(keys, keyring), licensee_keys, report
