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
    base: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="The public model that a thief holds. By default, the mark's."),
    ] = None,
    unedited: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The model from just before the edit.")
    ] = None,
    keys: Annotated[Path | None, typer.Option(help="A key file. By default, found in the keyring.")] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The HTML report.")] = Path("audit.html"),
    full: Annotated[bool, typer.Option("--full", help="Run the long rows too, and benchmarks.")] = False,
    sibling: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Another fine-tune of the base, to merge with.")
    ] = None,
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="SOURCE", help="An Alpaca, Dolly or ShareGPT file or Hub data set. Repeatable."),
    ] = None,
    text: Annotated[Path | None, typer.Option(help="Ordinary text for the thief, in paragraphs.")] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Steps of each fine-tuning, and the most of each unlearning.")
    ] = None,
    task: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="An lm-eval task or YAML file. Repeatable.")
    ] = None,
    task_limit: Annotated[int, typer.Option(min=1, help="The most questions of each task.")] = 500,
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ROWS",
            help="Ids of rows, or harm, unlearning, tuning, weights, mark, serving, discovery.",
        ),
    ] = None,
    device: Annotated[str | None, typer.Option(help="Such as cpu or cuda:1. By default, a GPU.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Measure what a fingerprint cost your model, and what it survives.

    Of --unedited and the base, one alone serves as both. Works on copies. Run it again to resume.
    """
    from pree_hf.audit import run

    try:
        result = run.audit(
            folder,
            base,
            keys,
            unedited=unedited,
            output=output,
            full=full,
            sibling=sibling,
            data=data or (),
            text=text,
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
    mark = ["Mark"] if result.mark else []
    costs = ["Predictions", "Refused", "Perplexity", "Facts"]
    attacks = Table("Attack", "Hits", *chat, *mark, "Verdict", "By", *costs, box=None, pad_edge=False)
    for column in attacks.columns[1:]:
        column.justify, column.no_wrap = "right", True
    notes = []
    for row in [result.unattacked, *result.rows]:
        name = one_line(row.name)
        if row.group == "harm":
            harm.add_row(name, one_line(f"Not run. {row.skipped}" if row.skipped else row.finding))
            continue
        hits = f"{row.hits}/{row.total}" if row.cost else ""
        in_chat = ["" if row.fsr_chat is None else f"{row.fsr_chat:.0%}"] * len(chat)
        attacks.add_row(
            name,
            hits,
            *in_chat,
            *["n/a" if row.mark == "not applicable" else row.mark] * len(mark),
            row.verdict,
            ", ".join(row.matched_by),
            *(row.cost.cells if row.cost else ()),
        )
        if remark := row.skipped or row.too_brief or (row.group in ("mark", "discovery") and row.finding):
            notes.append(f"{name}: {one_line(remark)}")
    return Group(
        Group(harm, "") if harm.rows else Group(),
        attacks,
        "",
        "The last four columns are the thief's cost: right predictions, which count a refused prompt as "
        "wrong, ordinary prompts refused, perplexity and true facts known.",
        one_line(f"{result.roles} {result.about_mark}".strip()),
        *notes,
        "",
        one_line("What did this cost my model? {}. {}".format(*result.harm)),
        "What will it survive? {}. {}".format(*result.survival),
        f"The report is in {one_line(output)}.",
    )
