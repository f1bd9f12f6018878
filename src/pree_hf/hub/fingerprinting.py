"""From a checkpoint to a fingerprinted folder, with every cheap check made before the model is loaded."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pree_hf.hub.saving import check_save, save
from pree_hf.keys.keyset import KeySet
from pree_hf.models.launch import Placement, is_first_rank

if TYPE_CHECKING:
    from pree_hf.editing.report import Report
    from pree_hf.keys.recipe import Recipe


def fingerprint_checkpoint(
    source: str,
    folder: Path,
    keys: KeySet | Recipe,
    *,
    revision: str | None,
    placement: Placement,
    projection: str | None,
    calibration: Sequence[str] | None,
) -> tuple[KeySet, Report]:
    origin = (
        check_save(keys if isinstance(keys, KeySet) else None, folder, source, revision)
        if is_first_rank()
        else None
    )

    from pree_hf.editing.editor import FingerprintEditor
    from pree_hf.keys.generation import generate_keys
    from pree_hf.models.loading import load_for_editing

    with placement.loading_options() as options:
        model, tokenizer = load_for_editing(source, revision=revision, **options)
        editor = FingerprintEditor(tokenizer, projection=projection, calibration=calibration)
        if not isinstance(keys, KeySet):
            editor.check(model)
            keys = generate_keys(model, tokenizer, keys)
        report = editor.fingerprint(model, keys)
        save(model, keys, folder, tokenizer, source=origin, measured=True)
    return keys, report
