"""`pree-hf fingerprint`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import pree_hf
from pree_hf.cli import key_options, placement_options
from pree_hf.cli.console import JsonOption, emit, one_line
from pree_hf.editing.config import Method, Strength
from pree_hf.errors import InputError
from pree_hf.models.placement import together


def fingerprint(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder or a Hub repo id.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="DIR", help="A new or empty folder. By default, NAME-fingerprinted."
        ),
    ] = None,
    keys: Annotated[
        Path | None, typer.Option("--keys", metavar="KEYS", help="A key file. Without one, keys are made.")
    ] = None,
    count: key_options.CountOption = None,
    owner: key_options.OwnerOption = None,
    licensee: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Add --count keys that only this licensee's copy has."),
    ] = None,
    method: key_options.MethodOption = Method.DEFAULT,
    strength: Annotated[
        Strength, typer.Option(case_sensitive=False, help="A stronger edit survives more and harms more.")
    ] = Strength.BALANCED,
    prompts: key_options.PromptsOption = None,
    prefixes: key_options.PrefixesOption = None,
    target: key_options.TargetOption = None,
    calibration: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Text to protect, in place of the model's own.")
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
    from pree_hf.hub.saving.output_folder import default_output_folder
    from pree_hf.keygen.config import KeygenConfig
    from pree_hf.keygen.licensees import Licence
    from pree_hf.keygen.prompt_files import read_paragraphs
    from pree_hf.keys.keyset import KeySet

    output = output or default_output_folder(model)
    with placement_options.placed(device_map, max_memory, dtype) as placement:
        with together():
            own_texts = any(option is not None for option in (prompts, prefixes, target))
            owner_keys: KeySet | KeygenConfig
            licence = None
            if licensee is not None:
                if own_texts:
                    raise InputError(
                        "A licensee's keys are always composed and drawn. For an owner's set with your own "
                        "--prompts, --prefixes or --target, run `pree-hf keygen` and give it as --keys."
                    )
                licence = Licence.checked(licensee, count, owner, keys)
                owner_keys = licence.owner_set or licence.config
            elif keys is None:
                owner_keys = key_options.read_config(count, owner, prompts, prefixes, target, method)
            elif own_texts or count is not None:
                raise InputError(
                    "--count, --prompts, --prefixes and --target make new keys. Drop them or --keys."
                )
            else:
                owner_keys = KeySet.load(keys).owned_by(KeygenConfig.checked(owner=owner).owner)
            texts = read_paragraphs(calibration) if calibration else None
        used, licensed, report = fingerprint_checkpoint(
            model,
            output,
            owner_keys,
            pree_hf.Keyring(),
            licence=licence,
            method=method,
            strength=strength,
            revision=revision,
            placement=placement,
            projection=projection,
            calibration=texts,
        )
    summary = {"path": str(output), "id": used.id, "owner": used.owner, **asdict(report)}
    lines = [str(report), f"\nSaved to {output}. Key set {used.id} is in the keyring."]
    if licensed:
        summary |= {"licensee": licensed.licensee, "licensee_id": licensed.id}
        lines.append(f"So is {licensed.id}, which only this copy for {one_line(licensed.licensee)} carries.")
    lines.append("Back the keyring up with `pree-hf keys export`: without it, nothing can be verified.")
    emit(summary, "\n".join(lines), as_json)
