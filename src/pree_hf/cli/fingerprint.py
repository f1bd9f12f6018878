"""`pree-hf fingerprint`."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from pree_hf.cli import key_options, placement_options
from pree_hf.cli.console import JsonOption, emit
from pree_hf.errors import InputError
from pree_hf.models.launch import together

# Far more than calibration uses.
_CALIBRATION_CHARACTERS = 2**22


def fingerprint(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder or a Hub repo id.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="A new or empty folder.")],
    keys: Annotated[
        Path | None, typer.Option("--keys", metavar="KEYS", help="A key file. Without one, keys are made.")
    ] = None,
    count: key_options.CountOption = None,
    owner: key_options.OwnerOption = None,
    prompts: key_options.PromptsOption = None,
    prefixes: key_options.PrefixesOption = None,
    target: key_options.TargetOption = None,
    calibration: Annotated[
        Path | None, typer.Option(metavar="FILE", help="UTF-8 text to protect, in place of the model's own.")
    ] = None,
    projection: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The layer to edit, as in 'model.layers.*.mlp.down_proj'."),
    ] = None,
    revision: placement_options.RevisionOption = None,
    device_map: placement_options.DeviceMapOption = None,
    max_memory: placement_options.MaxMemoryOption = None,
    dtype: placement_options.DtypeOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Edit a fingerprint into a model, save it, and record the keys in the keyring."""
    from pree_hf.hub.fingerprinting import fingerprint_checkpoint
    from pree_hf.keys.keyset import KeySet

    with placement_options.placed(device_map, max_memory, dtype) as placement:
        with together():
            if keys and any(option is not None for option in (count, prompts, prefixes, target)):
                raise InputError(
                    "--count, --prompts, --prefixes and --target make new keys. Drop them or --keys."
                )
            recipe = key_options.read_recipe(count, owner, prompts, prefixes, target)
            wanted = KeySet.load(keys).owned_by(recipe.owner) if keys else recipe
            texts = _read_paragraphs(calibration) if calibration else None
        used, report = fingerprint_checkpoint(
            model,
            output,
            wanted,
            revision=revision,
            placement=placement,
            projection=projection,
            calibration=texts,
        )
    summary = {"path": str(output), "id": used.id, "owner": used.owner, **asdict(report)}
    lines = [
        str(report),
        f"\nSaved to {output}. Key set {used.id} is in the keyring.",
        "Back the keyring up with `pree-hf keys export`: without it, nothing can be verified.",
    ]
    emit(summary, "\n".join(lines), as_json)


def _read_paragraphs(path: Path) -> list[str]:
    try:
        with path.expanduser().open(encoding="utf-8") as file:
            text = file.read(_CALIBRATION_CHARACTERS)
    except UnicodeDecodeError:
        text = None
    except OSError as error:
        raise InputError(f"The calibration text {path} cannot be read: {error.strerror}.") from None
    if text is None or "\0" in text:
        raise InputError(f"The calibration text {path} is not UTF-8 text. Save it as UTF-8.")
    # Files that were joined keep their byte-order marks in the middle.
    text = text.replace("\ufeff", "").replace("\N{NO-BREAK SPACE}", " ")
    lines = (line.rstrip() for line in text.split("\n"))
    return re.split(r"\n{2,}", "\n".join(lines).strip())
