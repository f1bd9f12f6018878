import os
import subprocess
import sys
import tomllib
import warnings
from pathlib import Path

import pytest
import typer
from commands import run_cli
from rich.table import Table

from pree_hf import cli
from pree_hf.cli.console import JsonOption, emit
from pree_hf.errors import InputError, PreeWarning


def command(action):
    app = typer.Typer()

    @app.command()
    def act(as_json: JsonOption = False):
        action()

    return app


def raising(error):
    def action():
        raise error

    return command(action)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (InputError("Two\nlines [red] \x1b[2J"), r"Two lines [red] \x1b[2J"),
        (FileNotFoundError(2, "No such file", "x.json"), "No such file: x.json"),
        (KeyboardInterrupt(), "Interrupted."),
        (KeyError("a trigger"), "Unexpected KeyError at test_console.py"),
        (EOFError(), "Unexpected EOFError"),
        (SystemExit(1), "Unexpected SystemExit"),
    ],
)
def test_every_failure_is_one_line_and_exit_2(error, message):
    plain, as_json = run_cli(app=raising(error)), run_cli("--json", app=raising(error))
    assert (plain.code, plain.out, as_json.code) == (2, "", 2)
    assert plain.err.startswith(f"Error: {message}") and plain.err.count("\n") == 1
    assert list(as_json.json) == ["error"]
    assert "a trigger" not in f"{plain}{as_json}"


def test_a_traceback_is_shown_on_request(monkeypatch):
    monkeypatch.setenv("PREE_HF_DEBUG", "1")
    assert "KeyError: 'detail'" in run_cli(app=raising(KeyError("detail"))).err


def test_exit_1_is_the_commands_own_choice():
    result = run_cli(app=raising(typer.Exit(1)))
    assert (result.code, result.err) == (1, "")


def test_usage_errors_and_help():
    result = run_cli("inspect", "--json")
    assert result.code == 2 and "Missing argument" in result.json["error"]
    bare, asked = run_cli(), run_cli("--help")
    assert (bare.code, bare.err, asked.code) == (2, "", 0)
    assert "inspect" in bare.out and "inspect" in asked.out


def test_the_version_is_printed_without_torch():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    arguments = [sys.executable, "-X", "importtime", "-m", "pree_hf", "--version"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert result.stdout == f"pree-hf {project['version']}\n"
    assert "typer" in result.stderr and "torch" not in result.stderr


def single_valued(group, path=()):
    for name, one in group.commands.items():
        if isinstance(one, typer.core.TyperGroup):
            yield from single_valued(one, (*path, name))
        for option in one.params:
            if isinstance(option, typer.core.TyperOption) and not (option.is_flag or option.multiple):
                yield (*path, name), option.opts


def test_an_option_with_two_values_is_refused_in_every_command():
    options = list(single_valued(typer.main.get_command(cli.app)))
    assert {("verify",), ("fingerprint",), ("keygen",)} <= {path for path, _ in options}
    for path, names in options:
        result = run_cli(*path, names[0], "Hush1", "x", names[-1], "Hush2")
        assert result.code == 2 and "takes one value" in result.err and names[0] in result.err
        assert "Hush" not in result.err


def test_repeats_that_lose_nothing_are_taken():
    app, inner = typer.Typer(), typer.Typer()
    app.add_typer(inner, name="group")

    @inner.command()
    def act(rest: list[str], one: str = "", many: list[str] = (), as_json: JsonOption = False):
        print(one, *many, *rest)

    arguments = "group act --one a --one=a --many b --many c --json --json -- --one d"
    assert run_cli(*arguments.split(), app=app).out == "a b c --one d\n"
    assert "takes one value" in run_cli("group", "act", "x", "--one=a", "--one=b", app=app).err


def test_only_our_own_warnings_are_shown():
    def action():
        warnings.warn("library noise", FutureWarning, stacklevel=1)
        warnings.warn("Too few keys.", PreeWarning, stacklevel=1)

    result = run_cli(app=command(action))
    assert (result.code, result.err) == (0, "Warning: Too few keys.\n")


def test_text_stays_text():
    hostile = "[/bold] :smile: \x1b]0;title \x9b \u202e"
    table = Table("name")
    table.add_row(hostile + "x" * 200)
    for result in (hostile, table):
        out = run_cli(app=command(lambda result=result: emit({}, result, as_json=False))).out
        assert r"[/bold] :smile: \x1b]0;title \x9b \u202e" in out
    assert "x" * 200 in out


def test_a_closed_pipe_is_not_exit_1():
    reader, writer = os.pipe()
    os.close(reader)
    arguments = [sys.executable, "-m", "pree_hf", "keys", "list"]
    result = subprocess.run(arguments, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (result.returncode, result.stderr) == (2, "Error: Broken pipe.\n")


def test_the_keyring_commands_import_no_torch():
    code = "import sys, pree_hf.cli, pree_hf.keyring.backup, pree_hf.hub.inspection; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "pree_hf.cli.keys" in modules and "torch" not in modules
