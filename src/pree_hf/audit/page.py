"""The report as one HTML file that loads nothing."""

import os
import tempfile
from collections.abc import Sequence
from datetime import date
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from pree_hf.audit import plots
from pree_hf.audit.extra import MissingExtra
from pree_hf.audit.results import GROUPS, Audit
from pree_hf.errors import InputError
from pree_hf.storage import write_private

_SIGN = b'<meta name="generator" content="pree-hf audit">'


def render_page(audit: Audit) -> str:
    numbers = {row.id: number for number, row in enumerate(audit.attacks, 1)}
    try:
        figures, no_plots = plots.draw(audit, numbers), None
    except MissingExtra as error:
        figures, no_plots = {}, str(error)
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string((files("pree_hf.audit") / "page.html").read_text(encoding="utf-8"))
    return template.render(
        audit=audit,
        groups={group: [row for row in audit.rows if row.group == group] for group in GROUPS},
        numbers=numbers,
        figures=figures,
        no_plots=no_plots,
        made=f"pree-hf {version('pree-hf')} on {date.today()}",
    )


def write_page(audit: Audit, path: Path) -> None:
    check_output(path)
    write_private(path, render_page(audit).encode(errors="replace"), replace=True)
    path.chmod(0o644)


def check_output(path: Path, models: Sequence[str | os.PathLike[str]] = ()) -> None:
    """Raise unless a report can be written here. It replaces nothing but an earlier report."""
    for model in models:
        folder = Path(model).expanduser()
        if folder.is_dir() and path.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"An audit never writes into {model}. Choose another place with -o.")
    try:
        if path.exists() and not (path.is_file() and _is_report(path)):
            raise InputError(f"{path} exists and is not an audit's report. Choose another name with -o.")
        tempfile.TemporaryFile(dir=next(one for one in path.absolute().parents if one.exists())).close()
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(1024)
    # An empty file is a name that someone reserved for the report.
    return not start or _SIGN in start
