"""`pree-hf audit`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Group, RenderableType
from rich.table import Table

from pree_hf.cli.console import JsonOption, emit, note, one_line

if TYPE_CHECKING:
    from pree_hf.audit.results import Audit


def audit(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="The fingerprinted model.")],
    base: Annotated[str, typer.Option(metavar="MODEL", help="The folder or repo that it was made from.")],
    keys: Annotated[Path | None, typer.Option(help="A key file. By default, found in the keyring.")] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The HTML report.")] = Path("audit.html"),
    full: Annotated[bool, typer.Option("--full", help="Tune and search longer, and run benchmarks.")] = False,
    sibling: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Another fine-tune of the base, to merge with.")
    ] = None,
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="SOURCE", help="An Alpaca, Dolly or ShareGPT file or Hub data set. Repeatable."),
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Steps of each tuning attack.")] = None,
    task: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="An lm-eval task or YAML file. Repeatable.")
    ] = None,
    task_limit: Annotated[int, typer.Option(min=1, help="The most questions of each task.")] = 500,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="ROWS", help="harm, tuning, weights, serving, discovery, or the ids of rows."),
    ] = None,
    device: Annotated[str | None, typer.Option(help="Such as cpu or cuda:1. By default, a GPU.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Measure what a fingerprint cost your model, and what it survives.

    Works on copies. Run it again to resume.
    """
    from pree_hf.audit import run

    try:
        result = run.audit(
            folder,
            base,
            keys,
            output=output,
            full=full,
            sibling=sibling,
            data=data or (),
            steps=steps,
            tasks=task or (),
            task_limit=task_limit,
            only=only or (),
            device=device,
            progress=True,
        )
    except KeyboardInterrupt:
        note("The finished rows are kept. Run the same command again to go on.")
        raise
    emit({**result.model_dump(), "report": str(output)}, _tables(result, output), as_json)


def _tables(result: Audit, output: Path) -> RenderableType:
    harm = Table("Harm", "", box=None, pad_edge=False)
    chat = ["In chat"] if result.unattacked.fsr_chat is not None else []
    attacks = Table(
        "Attack", "FSR", *chat, "Verdict", "Predictions", "Perplexity", "Facts", box=None, pad_edge=False
    )
    for column in attacks.columns[1:]:
        column.justify, column.no_wrap = "right", True
    notes = []
    for row in [result.unattacked, *result.rows]:
        name = one_line(row.name)
        if row.group == "harm":
            harm.add_row(name, one_line(f"Skipped. {row.skipped}" if row.skipped else row.finding))
        elif row.cost:
            rates = [f"{rate:.2f}" for rate in (row.fsr, row.fsr_chat) if rate is not None]
            attacks.add_row(name, *rates, *[""] * (1 + len(chat) - len(rates)), row.verdict, *row.cost.cells)
            notes += [f"{name}: {row.finding}"] * (row.group == "discovery")
        else:
            attacks.add_row(name, "", *[""] * len(chat), row.verdict)
            notes.append(f"{name}: {one_line(row.skipped)}")
    return Group(
        Group(harm, "") if harm.rows else Group(),
        attacks,
        "",
        "The last three columns are the thief's cost: right predictions, perplexity and true facts known.",
        *notes,
        "",
        one_line("What did this cost my model? {}. {}".format(*result.harm)),
        "What will it survive? {}. {}".format(*result.survival),
        f"The report is in {one_line(output)}.",
    )
