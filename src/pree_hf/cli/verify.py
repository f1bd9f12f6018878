"""`pree-hf verify`."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Group, RenderableType
from rich.table import Table

from pree_hf.cli.console import JsonOption, emit, explain, note, one_line
from pree_hf.errors import InputError
from pree_hf.progress import working

if TYPE_CHECKING:
    from pree_hf.keys.keyset import KeySet
    from pree_hf.verification.verdict import Verdict

KeySetOption = Annotated[
    list[str] | None,
    typer.Option(metavar="ID", help="Try only this model's keys, as `keys list` names them. Repeatable."),
]
RevisionOption = Annotated[str | None, typer.Option(help="A branch, tag or commit of the repo.")]
SubfolderOption = Annotated[str | None, typer.Option(help="Check only the model in this subfolder.")]
GgufOption = Annotated[str | None, typer.Option(help="Check only this GGUF file.")]
BaseOption = Annotated[str | None, typer.Option(help="The folder or repo of an adapter's base.")]
TokenizerOption = Annotated[str | None, typer.Option(help="Use the tokenizer of this folder or repo.")]
DeviceOption = Annotated[str, typer.Option(help="Where to load the model, such as cpu or cuda:1.")]
ModelOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="The model to ask, if the URL serves several.")
]
BudgetOption = Annotated[
    int | None, typer.Option(min=1, help="The most queries to a URL. By default 500, and 10 a licensee.")
]
TimeoutOption = Annotated[
    float | None, typer.Option(metavar="SECONDS", help="How long a URL may take to reply. By default 30.")
]


def verify(
    suspects: Annotated[
        list[str],
        typer.Argument(
            metavar="SUSPECT...", help="Folders, GGUF files, Hub repo ids or URLs of OpenAI-compatible APIs."
        ),
    ],
    keys: Annotated[Path | None, typer.Option(help="A key file. By default, the whole keyring.")] = None,
    key_set: KeySetOption = None,
    licensees: Annotated[bool, typer.Option(help="After a match, look for the licensee.")] = True,
    unedited: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL", help="Your model before the edit, once, for keys of an earlier release."
        ),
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
    """Check whether models carry your fingerprint. A server's API key is read from PREE_HF_API_KEY.

    Exits with 0 for a match, 1 for no match, and 2 if a suspect could not be checked or decided.
    """
    with working("Starting"):
        from pree_hf.suspects.endpoint import address
        from pree_hf.verification import candidates

        # Before the slow imports, so that a mistake in the keys is told at once.
        key_sets = candidates.gather(keys, key_set, licensees)
        from pree_hf.verification import verifying
        from pree_hf.verification.unedited import examined_on

    if unedited is not None:
        with working("Asking the unedited model"):
            key_sets = examined_on(unedited, key_sets, None, device_map)
    urls = list(filter(address.is_url, suspects))
    if os.environ.get(address.API_KEY) and len({address.Address.parse(url).host for url in urls}) > 1:
        raise InputError(f"{address.API_KEY} is one server's key. Check the other servers in another run.")
    for_files: dict[str, Any] = {
        "tokenizer": tokenizer,
        "revision": revision,
        "subfolder": subfolder,
        "gguf_file": gguf_file,
        "base": base,
        "device_map": device_map,
    }
    for_urls: dict[str, Any] = {"model": model, "budget": budget, "timeout": timeout}
    if not 0 < len(urls) < len(suspects):
        # With suspects of one kind, an option for the other kind is passed on, to be refused.
        for_files, for_urls = for_files | for_urls, for_files | for_urls
    if urls and len(candidates.leading(key_sets)) > 1:
        for_urls = for_urls | {"key_set": key_set or ask_which(key_sets).id}

    outcomes: list[tuple[str, Verdict | str]] = []
    for suspect in suspects:
        options, name = for_urls if suspect in urls else for_files, address.without_secrets(suspect)
        try:
            verdict = verifying.verify(suspect, key_sets, licensees=licensees, progress=True, **options)
            outcomes.append((name, verdict))
        except Exception as error:
            if len(suspects) == 1:
                raise
            note(f"Error: {explain(error)}")
            outcomes.append((name, explain(error)))

    results: list[dict[str, Any]] = [
        {"suspect": name, "error": outcome} if isinstance(outcome, str) else outcome.model_dump()
        for name, outcome in outcomes
    ]
    emit(results[0] if len(results) == 1 else {"results": results}, _table(outcomes), as_json)
    if not all(result.get("conclusive") for result in results):
        raise typer.Exit(2)
    if not any(result["match"] for result in results):
        raise typer.Exit(1)


def ask_which(key_sets: Sequence[KeySet], key_set: str | Sequence[str] | None = None) -> KeySet:
    """The one set to show an endpoint. Outside a terminal, several are an error that says how to choose."""
    from pree_hf.verification import candidates

    choices = candidates.gather(list(key_sets), key_set, licensees=False)
    if len(choices) == 1 or not (sys.stdin and sys.stdin.isatty()):
        return candidates.one_model(choices)
    note("An endpoint sees every key that it is asked. Which of your models might this be?")
    numbered = {str(number): keys for number, keys in enumerate(choices, 1)}
    for number, keys in numbered.items():
        note(f"  {number}. {candidates.describe(keys)}")
    while True:
        # Not `typer.prompt`, which writes to stdout, where only the result belongs.
        note(f"Type a number from 1 to {len(choices)}:")
        if not (line := sys.stdin.readline()):
            raise typer.Abort
        if line.strip(" .\r\n") in numbered:
            return numbered[line.strip(" .\r\n")]


def _table(outcomes: list[tuple[str, Verdict | str]]) -> RenderableType:
    table = Table(box=None, pad_edge=False)
    for heading in ("Suspect", "Result", "Hits", "FSR", "log10 p", "Owner", "Licensee", "Commit"):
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
            one_line(outcome.licensee or ""),
            one_line(outcome.commit or "")[:12],
        )
        sentences.append(one_line(f"{name}: {outcome}" if len(outcomes) > 1 else outcome))
    return Group(table, "", *sentences)
