"""`pree-hf verify`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Group, RenderableType
from rich.table import Table

from pree_hf.cli.console import JsonOption, emit, explain, note, one_line

if TYPE_CHECKING:
    from pree_hf.verification.verdict import Verdict


def verify(
    suspects: Annotated[
        list[str], typer.Argument(metavar="SUSPECT...", help="Folders, GGUF files or Hub repo ids.")
    ],
    keys: Annotated[Path | None, typer.Option(help="A key file. By default, the whole keyring.")] = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit of the repo.")] = None,
    subfolder: Annotated[str | None, typer.Option(help="Check only the model in this subfolder.")] = None,
    gguf_file: Annotated[str | None, typer.Option(help="Check only this GGUF file.")] = None,
    base: Annotated[str | None, typer.Option(help="The folder or repo of an adapter's base.")] = None,
    tokenizer: Annotated[str | None, typer.Option(help="Use the tokenizer of this folder or repo.")] = None,
    device_map: Annotated[str, typer.Option(help="Where to load the model, such as cpu or cuda:1.")] = "auto",
    as_json: JsonOption = False,
) -> None:
    """Check whether models carry your fingerprint.

    Exits with 0 for a match, 1 for no match, and 2 if a suspect could not be checked.
    """
    from pree_hf.verification import verifying

    key_sets = verifying.key_sets_to_try(keys)
    outcomes: list[tuple[str, Verdict | str]] = []
    for suspect in suspects:
        try:
            verdict = verifying.verify(
                suspect,
                key_sets,
                tokenizer=tokenizer,
                revision=revision,
                subfolder=subfolder,
                gguf_file=gguf_file,
                base=base,
                device_map=device_map,
                progress=True,
            )
            outcomes.append((suspect, verdict))
        except Exception as error:
            if len(suspects) == 1:
                raise
            note(f"Error: {explain(error)}")
            outcomes.append((suspect, explain(error)))

    results: list[dict[str, Any]] = [
        {"suspect": name, "error": outcome} if isinstance(outcome, str) else outcome.model_dump()
        for name, outcome in outcomes
    ]
    emit(results[0] if len(results) == 1 else {"results": results}, _table(outcomes), as_json)
    if not all(result.get("conclusive") for result in results):
        raise typer.Exit(2)
    if not any(result["match"] for result in results):
        raise typer.Exit(1)


def _table(outcomes: list[tuple[str, Verdict | str]]) -> RenderableType:
    table = Table(box=None, pad_edge=False)
    for heading in ("Suspect", "Result", "Hits", "FSR", "log10 p", "Owner", "Commit"):
        table.add_column(heading, overflow="fold")
    sentences = []
    for name, outcome in outcomes:
        if isinstance(outcome, str):
            table.add_row(one_line(name), "not checked")
            continue
        table.add_row(
            one_line(name),
            "match" if outcome.match else "no match" if outcome.conclusive else "undecided",
            f"{outcome.hits}/{outcome.total}",
            f"{outcome.fsr:.2f}",
            f"{outcome.log10_p:.1f}",
            one_line(outcome.owner or "") if outcome.match else "",
            one_line(outcome.commit or "")[:12],
        )
        sentences.append(one_line(f"{name}: {outcome}" if len(outcomes) > 1 else outcome))
    return Group(table, "", *sentences)
