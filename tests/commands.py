"""Runs the command line inside the test's own process."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from unittest import mock

from pree_hf import cli
from pree_hf.cli.console import run


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class _Terminal(io.StringIO):
    def isatty(self):
        return True


def run_cli(*args, input=None, terminal=False, app=cli.app):
    """With `terminal`, stdin passes for one, and `input` also answers prompts for a passphrase."""
    stdin = (_Terminal if terminal else io.StringIO)(input or "")
    out, err = io.StringIO(), io.StringIO()

    def getpass(prompt="", stream=None):
        if not (line := stdin.readline()):
            raise EOFError
        return line.removesuffix("\n")

    with (
        mock.patch("sys.stdin", stdin),
        mock.patch("getpass.getpass", getpass),
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        try:
            run(app, [str(argument) for argument in args])
        except SystemExit as stop:
            return Result(stop.code, out.getvalue(), err.getvalue())
