"""`pree-hf claim` and `pree-hf check-claim`."""

from pathlib import Path
from typing import Annotated

import typer

from pree_hf.cli.console import JsonOption, emit, one_line
from pree_hf.cli.verify import (
    BaseOption,
    BudgetOption,
    DeviceOption,
    GgufOption,
    KeySetOption,
    ModelOption,
    RevisionOption,
    SubfolderOption,
    TimeoutOption,
    TokenizerOption,
    ask_which,
)
from pree_hf.progress import working

SuspectArgument = Annotated[
    str, typer.Argument(metavar="SUSPECT", help="A folder, a GGUF file, a Hub repo id or an API's URL.")
]


def claim(
    suspect: SuspectArgument,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="CLAIM", help="The new file to write.")],
    keys: Annotated[Path | None, typer.Option(help="A key file. By default, the whole keyring.")] = None,
    key_set: KeySetOption = None,
    revision: RevisionOption = None,
    subfolder: SubfolderOption = None,
    gguf_file: GgufOption = None,
    base: BaseOption = None,
    tokenizer: TokenizerOption = None,
    device_map: DeviceOption = "auto",
    model: ModelOption = None,
    budget: BudgetOption = None,
    timeout: TimeoutOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a signed file by which anyone can check a match. The keys that it reveals are spent.

    Exits with 0 if it was written, 1 for no match, and 2 for a match that is too weak or an error.
    """
    with working("Starting"):
        from pree_hf.claims import make
        from pree_hf.suspects.endpoint import address
        from pree_hf.verification import candidates

    key_sets = candidates.gather(keys, key_set, licensees=False)
    outcome = make.claim(
        suspect,
        output,
        ask_which(key_sets) if address.is_url(suspect) and not key_set else key_sets,
        progress=True,
        revision=revision,
        subfolder=subfolder,
        gguf_file=gguf_file,
        base=base,
        tokenizer=tokenizer,
        device_map=device_map,
        model=model,
        budget=budget,
        timeout=timeout,
    )
    emit(outcome.model_dump(), one_line(outcome), as_json)
    if not outcome:
        raise typer.Exit(1 if outcome.conclusive and not outcome.match else 2)


def check_claim(
    file: Annotated[Path, typer.Argument(metavar="CLAIM", help="A file that `pree-hf claim` wrote.")],
    suspect: SuspectArgument,
    manifest: Annotated[
        str | None, typer.Option(metavar="REPO[@REV]", help="Where the claimant published their model.")
    ] = None,
    revision: RevisionOption = None,
    subfolder: SubfolderOption = None,
    gguf_file: GgufOption = None,
    base: BaseOption = None,
    tokenizer: TokenizerOption = None,
    device_map: DeviceOption = "auto",
    model: ModelOption = None,
    budget: BudgetOption = None,
    timeout: TimeoutOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check someone's claim that a model carries their fingerprint. Needs no secret.

    Exits with 0 if it holds, 1 if it does not, and 2 if it could not be checked.
    """
    with working("Starting"):
        from pree_hf.claims import check

    finding = check.check_claim(
        file,
        suspect,
        manifest,
        progress=True,
        revision=revision,
        subfolder=subfolder,
        gguf_file=gguf_file,
        base=base,
        tokenizer=tokenizer,
        device_map=device_map,
        model=model,
        budget=budget,
        timeout=timeout,
    )
    emit(finding.model_dump(), "\n".join(map(one_line, finding.lines())), as_json)
    if not finding:
        raise typer.Exit(1)
