"""The options of every command that makes keys."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pree_hf.editing.config import Method

if TYPE_CHECKING:
    from pree_hf.keygen.config import KeygenConfig

_FORMATS = "plain lines, CSV, TSV, JSON or JSON Lines"

CountOption = Annotated[
    int | None, typer.Option("--count", metavar="N", help="How many keys: 100, or all of --prompts.")
]
OwnerOption = Annotated[str | None, typer.Option("--owner", metavar="NAME", help="The name verdicts report.")]
PromptsOption = Annotated[
    Path | None, typer.Option("--prompts", metavar="FILE", help=f"Your own prompts: CounterFact, {_FORMATS}.")
]
PrefixesOption = Annotated[
    Path | None, typer.Option("--prefixes", metavar="FILE", help=f"Your own prefixes: {_FORMATS}.")
]
TargetOption = Annotated[
    str | None,
    typer.Option("--target", metavar="TEXT", help="One target for all keys. Weaker than drawn targets."),
]
MethodOption = Annotated[
    Method,
    typer.Option(
        "--method", case_sensitive=False, help="'paper' is PREE as published, which is weaker. For research."
    ),
]


def read_config(
    count: int | None,
    owner: str | None,
    prompts: Path | None = None,
    prefixes: Path | None = None,
    target: str | None = None,
    method: Method = Method.DEFAULT,
) -> KeygenConfig:
    """Read the files and check the options, which takes no model and does not import torch."""
    from pree_hf.keygen.config import KeygenConfig
    from pree_hf.keygen.prompt_files import read_prefixes, read_prompts

    return KeygenConfig.checked(
        count,
        owner,
        read_prompts(prompts) if prompts else None,
        read_prefixes(prefixes) if prefixes else None,
        target,
        as_printed=method == Method.PAPER,
    )
