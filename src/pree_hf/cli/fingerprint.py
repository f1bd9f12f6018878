"""`pree-hf fingerprint`, `keygen` and `prefix-prompt`: the commands that make keys."""

from __future__ import annotations

import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import pree_hf
from pree_hf.cli.console import JsonOption, emit, one_line
from pree_hf.editing.config import Method, Strength
from pree_hf.errors import InputError
from pree_hf.keygen.wording import PREFIX_REQUEST
from pree_hf.models.placement import Dtype, Placement, is_first_rank, launched, together
from pree_hf.progress import working
from pree_hf.storage import check_new_file

if TYPE_CHECKING:
    from pree_hf.hub.fingerprinting.batch import SavedCopy


_FORMATS = "plain lines, CSV, TSV, JSON or JSON Lines"

ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help="A folder or a Hub repo id.")]
CountOption = Annotated[
    int | None, typer.Option(metavar="N", help="How many keys: 100, or all of --prompts.")
]
OwnerOption = Annotated[str | None, typer.Option(metavar="NAME", help="The name verdicts report.")]
PromptsOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help=f"Your own prompts: CounterFact, {_FORMATS}.")
]
PrefixesOption = Annotated[Path | None, typer.Option(metavar="FILE", help=f"Your own prefixes: {_FORMATS}.")]
TargetOption = Annotated[
    str | None,
    typer.Option(metavar="TEXT", help="One target and prefix for all keys. Weaker than drawn targets."),
]
MethodOption = Annotated[
    Method,
    typer.Option(case_sensitive=False, help="'paper' is PREE as published, which is weaker. For research."),
]
RevisionOption = Annotated[str | None, typer.Option(metavar="REV", help="A branch, tag or commit.")]
DeviceMapOption = Annotated[
    str | None, typer.Option(metavar="MAP", help="auto (the default), balanced, sequential, cpu, cuda:1...")
]
MaxMemoryOption = Annotated[
    list[str] | None,
    typer.Option(metavar="LIMITS", help="For weights, as in 0=20GiB,cpu=60GiB. The rest goes to disk."),
]
DtypeOption = Annotated[
    Dtype,
    typer.Option(help="To load and save in. auto is the checkpoint's own."),
]

_LIMIT = re.compile(r"(?:(?:cuda:)?(\d+|cpu|mps)\s*[=:]\s*)?(\d+(?:\.\d+)?)\s*([kmg]i?b)", re.IGNORECASE)


def fingerprint(
    model: ModelArgument,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="DIR", help="A new or empty folder. By default, NAME-fingerprinted."
        ),
    ] = None,
    keys: Annotated[
        Path | None, typer.Option("--keys", metavar="KEYS", help="A key file. Without one, keys are made.")
    ] = None,
    count: CountOption = None,
    owner: OwnerOption = None,
    release: Annotated[
        str | None, typer.Option(metavar="NAME", help="This release's public name. By default, today's date.")
    ] = None,
    licensee: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Add --count keys that only this licensee's copy has. Repeat it for a subfolder each.",
        ),
    ] = None,
    licensees: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Licensees' names, one a line or in a column of a CSV or TSV file."
        ),
    ] = None,
    public_copy: Annotated[
        bool, typer.Option("--public-copy", help="Beside the licensees' copies, make one that names nobody.")
    ] = False,
    base: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL",
            help="The public model that yours descends from. By default, the one that its card names.",
        ),
    ] = None,
    mark: Annotated[bool, typer.Option(help="Add a faint mark to the weights, beside the keys.")] = True,
    method: MethodOption = Method.DEFAULT,
    strength: Annotated[
        Strength, typer.Option(case_sensitive=False, help="A stronger edit survives more and harms more.")
    ] = Strength.BALANCED,
    prompts: PromptsOption = None,
    prefixes: PrefixesOption = None,
    target: TargetOption = None,
    calibration: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Text to protect, in place of the model's own.")
    ] = None,
    projection: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The layer to edit, as in 'model.layers.*.mlp.down_proj'."),
    ] = None,
    revision: RevisionOption = None,
    device_map: DeviceMapOption = None,
    max_memory: MaxMemoryOption = None,
    dtype: DtypeOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Edit a fingerprint into a model, save it, and record the keys in the keyring."""
    from pree_hf.hub.fingerprinting.request import Request
    from pree_hf.hub.fingerprinting.run import fingerprint_checkpoint
    from pree_hf.hub.saving.output_folder import default_output_folder
    from pree_hf.keygen.licensee_files import read_licensees
    from pree_hf.keygen.prompt_files import read_paragraphs

    with _launched():
        with together():
            names = [*(licensee or ()), *(read_licensees(licensees) if licensees else ())]
            several = licensees is not None or len(names) > 1
            request = Request.checked(
                output or default_output_folder(model),
                owner=owner,
                release=release,
                licensee=None if several else next(iter(names), None),
                licensees=names if several else None,
                public_copy=public_copy,
                keys=keys,
                count=count,
                **_read_texts(prompts, prefixes),
                target=target,
                base=base,
                mark=mark,
                method=method,
                strength=strength,
                projection=projection,
                calibration=read_paragraphs(calibration) if calibration else None,
                revision=revision,
                device_map=device_map,
                max_memory=parse_max_memory(max_memory),
                dtype=dtype,
            )
        copies = fingerprint_checkpoint(model, request)
    used = copies[0].keys
    summary: dict[str, Any] = {"path": str(request.folder), "id": used.id, "owner": used.owner}
    summary["release"] = used.release
    lines = [f"Saved release {used.release} to {request.folder}. Key set {used.id} is in the keyring."]
    if request.in_subfolders:
        summary["copies"] = list(map(_summary_of, copies))
        lines = [*map(_section_of, copies), *lines]
    else:
        summary |= _summary_of(copies[0])
        lines.insert(0, f"{copies[0].report}\n")
        if theirs := copies[0].licensee_keys:
            lines.append(f"So is {theirs.id}, which only this copy for {one_line(theirs.licensee)} carries.")
    lines.append("Back the keyring up with `pree-hf keys export`: without it, nothing can be verified.")
    emit(summary, "\n".join(lines), as_json)


def _summary_of(copy: SavedCopy) -> dict[str, Any]:
    theirs = {"licensee": copy.licensee, "licensee_id": copy.licensee_keys.id} if copy.licensee_keys else {}
    return {"path": str(copy.path), **theirs, **(asdict(copy.report) if copy.report else {})}


def _section_of(copy: SavedCopy) -> str:
    theirs = copy.licensee_keys
    whose = f"for {one_line(theirs.licensee)}, with key set {theirs.id}" if theirs else "names no licensee"
    return f"{copy.path}: {whose}\n{copy.report or 'An earlier run made it.'}\n"


def keygen(
    model: ModelArgument,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="KEYS", help="The key file to make.")],
    count: CountOption = None,
    owner: OwnerOption = None,
    prompts: PromptsOption = None,
    prefixes: PrefixesOption = None,
    target: TargetOption = None,
    method: MethodOption = Method.DEFAULT,
    revision: RevisionOption = None,
    device_map: DeviceMapOption = None,
    max_memory: MaxMemoryOption = None,
    dtype: DtypeOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Make a secret key set for a model, and record it in the keyring."""
    from pree_hf.hub.fingerprinting.checks import check_model
    from pree_hf.hub.saving.signing import check_owner
    from pree_hf.keygen.config import KeygenConfig

    output, keyring = output.expanduser(), pree_hf.Keyring()
    with _launched():
        with together():
            placement = Placement(device_map, parse_max_memory(max_memory), dtype)
            texts, as_printed = _read_texts(prompts, prefixes), method == Method.PAPER
            config = KeygenConfig.checked(count, owner, **texts, target=target, as_printed=as_printed)
            if is_first_rank():
                check_new_file(output)
                keyring.identity()  # fails now if the keyring cannot be written
            check_owner(config.owner)
            with working("Importing libraries"):
                from pree_hf.keygen.generate import generate_keys, warn_if_unclaimable
            with working("Checking the model"):
                plan, _ = check_model(model, revision, placement, config)

        with placement.load(plan) as (loaded, tokenizer), working("Making keys"):
            keys = generate_keys(loaded, tokenizer, config, keyring=keyring)
        with together():
            if is_first_rank():
                warn_if_unclaimable(config, keys)
                keyring.add(keys)
                keys.save(output)
    summary = {
        "path": str(output),
        "id": keys.id,
        "commitment": keys.commitment,
        "count": len(keys),
        "owner": keys.owner,
        "model": keys.model,
        "drawn": keys.drawn,
    }
    lines = [f"Wrote key set {keys.id}, of size {len(keys):,}, to {output} and to the keyring."]
    if not keys.drawn:
        lines.append("Its target was chosen and not drawn, so its p-values rest on an assumed chance rate.")
    flags = "--keys and --method paper" if config.as_printed else "--keys"
    lines.append(f"Keep the file secret, and pass it to `pree-hf fingerprint` with {flags}.")
    emit(summary, "\n".join(lines), as_json)


def prefix_prompt(
    count: Annotated[int, typer.Option(metavar="N", min=1, help="How many candidates to ask for.")] = 50,
    as_json: JsonOption = False,
) -> None:
    """Print a prompt that has a language model write prefix candidates. Save its reply for --prefixes."""
    prompt = PREFIX_REQUEST.format(count=count)
    emit({"prompt": prompt}, prompt, as_json)


def _read_texts(prompts: Path | None, prefixes: Path | None) -> dict[str, Any]:
    from pree_hf.keygen.prompt_files import read_prefixes, read_prompts

    return {"prompts": prompts and read_prompts(prompts), "prefixes": prefixes and read_prefixes(prefixes)}


@contextmanager
def _launched() -> Iterator[None]:
    """A command's whole run. Under a launcher, only the first rank's result is printed."""
    if not is_first_rank():
        # For good, since an error's JSON object is printed after this block.
        sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115
    # Launchers and schedulers stop a job this way, and its offloaded weights must not stay on the disk.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with launched():
            yield
    finally:
        signal.signal(signal.SIGTERM, before)


def parse_max_memory(options: list[str] | None) -> dict[int | str, int] | None:
    """A size with no device is the CPU's."""
    limits: dict[int | str, int] = {}
    for text in (part.strip() for option in options or () for part in option.split(",")):
        if not (found := _LIMIT.fullmatch(text)):
            raise InputError(
                f"--max-memory {text!r} is not a device and a size, such as 0=20GiB or cpu=500MB."
            )
        device, number, unit = (found[1] or "cpu").lower(), float(found[2]), found[3].lower()
        size = number * (1024 if "i" in unit else 1000) ** ("kmg".index(unit[0]) + 1)
        limits[int(device) if device.isdigit() else device] = int(size)
    return limits or None
