"""`pree-hf keygen` and `pree-hf prefix-prompt`."""

from pathlib import Path
from typing import Annotated

import typer

import pree_hf
from pree_hf.cli import key_options, placement_options
from pree_hf.cli.console import JsonOption, emit
from pree_hf.editing.config import Method
from pree_hf.keygen.wording import PREFIX_REQUEST
from pree_hf.models.placement import is_first_rank, together
from pree_hf.progress import working


def keygen(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder or a Hub repo id.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="KEYS", help="The key file to make.")],
    count: key_options.CountOption = None,
    owner: key_options.OwnerOption = None,
    prompts: key_options.PromptsOption = None,
    prefixes: key_options.PrefixesOption = None,
    target: key_options.TargetOption = None,
    method: key_options.MethodOption = Method.DEFAULT,
    revision: placement_options.RevisionOption = None,
    device_map: placement_options.DeviceMapOption = None,
    max_memory: placement_options.MaxMemoryOption = None,
    dtype: placement_options.DtypeOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Make a secret key set for a model, and record it in the keyring."""
    from pree_hf.hub.preflight import check_model
    from pree_hf.hub.signing import check_owner
    from pree_hf.storage import check_new_file

    output, keyring = output.expanduser(), pree_hf.Keyring()
    with placement_options.placed(device_map, max_memory, dtype) as placement:
        with together():
            config = key_options.read_config(count, owner, prompts, prefixes, target, method)
            if is_first_rank():
                check_new_file(output)
                keyring.identity()  # fails now if the keyring cannot be written
            check_owner(config.owner)
            with working("Importing libraries"):
                from pree_hf.keygen.checks import warn_if_unclaimable
                from pree_hf.keygen.generate import generate_keys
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
