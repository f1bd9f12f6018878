"""What every command shares: one result on stdout, one line for an error, and grep's exit statuses."""

import io
import json
import os
import re
import sys
import traceback
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from rich.console import Console, RenderableType
from rich.segment import Segment, Segments
from typer.core import TyperGroup, TyperOption

from pree_hf.errors import InputError, PreeError, PreeWarning

JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]

# Read when the libraries are imported, which no command does before it runs.
_QUIET = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_VERBOSITY": "error"}

# Terminal controls, the marks that reorder text, and what cannot be encoded.
_UNSAFE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with anything that a terminal would act on spelled out. Line breaks stay."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: object) -> str:
    """For a stranger's text within a line of ours, where a line break could forge the next."""
    return printable(str(text)).replace("\n", r"\n")


def emit(data: dict[str, Any], text: RenderableType, as_json: bool) -> None:
    """Print a command's result. No string in it is read as markup."""
    if as_json:
        print(json.dumps(data, default=str, allow_nan=False), flush=True)
    elif isinstance(text, str):
        print(printable(text), flush=True)
    else:
        console = Console(markup=False, emoji=False, highlight=False)
        if not console.is_terminal:
            console.width = 1000  # a pipe has no edge at which to cut a name
        parts = [Segment(printable(part.text), part.style) for part in console.render(text)]
        with console.capture() as captured:  # Rich itself would exit with 1 on a closed pipe
            console.print(Segments(parts), crop=False)
        print(captured.get(), end="", flush=True)


def note(text: str) -> None:
    """Print one line on stderr."""
    print(printable(" ".join(text.split("\n"))), file=sys.stderr, flush=True)


def run(app: typer.Typer, arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command and exit: with 1 only if it raises `typer.Exit(1)`, and with 2 on any failure."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the console cannot show is no failure
    try:
        _invoke(app, arguments)
    except typer.Exit as stop:
        sys.exit(stop.exit_code)
    except BaseException as error:
        if os.environ.get("PREE_HF_DEBUG") == "1":
            traceback.print_exc()
        with suppress(OSError):
            if message := explain(error):
                note(f"Error: {message}")
                if "--json" in arguments:
                    emit({"error": message}, "", as_json=True)
        if isinstance(error, BrokenPipeError):
            sys.stdout = None  # or Python fails again on flushing it, and exits with 120
        sys.exit(2)
    sys.exit(0)


def _invoke(app: typer.Typer, arguments: list[str]) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("default", PreeWarning)
        warnings.showwarning = _show_warning
        _refuse_repeated_options(typer.main.get_command(app), arguments.copy())
        # Not `app()`, which exits with 1 on a closed pipe or a closed stdin.
        command = typer.main.get_command(app)
        with command.make_context("pree-hf", arguments.copy()) as context:
            command.invoke(context)


def _refuse_repeated_options(command: Any, arguments: list[str]) -> None:
    """The parser would keep the last value. This has it collect them all, which uses up `command`."""
    options = [one for one in command.params if isinstance(one, TyperOption)]
    single = [one for one in options if not (one.multiple or one.is_flag or one.count)]
    for option in single:
        option.multiple = True
    context = typer.Context(command, resilient_parsing=True)
    values, rest, _ = command.make_parser(context).parse_args(arguments)
    for option in single:
        if len(set(values.get(option.name, ()))) > 1:
            # Not the values themselves: that of --target is a secret.
            raise InputError(f"{' / '.join(option.opts)} takes one value, and was given several. Keep one.")
    if isinstance(command, TyperGroup) and rest and rest[0] in command.commands:
        _refuse_repeated_options(command.commands[rest[0]], rest[1:])


def _show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    if issubclass(category, PreeWarning):
        note(f"Warning: {message}")


def explain(error: BaseException) -> str:
    if isinstance(error, PreeError):
        return str(error)
    if isinstance(error, KeyboardInterrupt | typer.Abort):
        return "Interrupted."
    if isinstance(error, typer.TyperException):
        # Empty when a bare `pree-hf` has just printed its help.
        return error.format_message().strip()
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else f"{error.strerror}."
    # The message of an exception that nobody planned for may quote a key.
    place = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"Unexpected {type(error).__name__} at {Path(place.filename).name}:{place.lineno}. "
        "Set PREE_HF_DEBUG=1 for the details, which may show keys."
    )
