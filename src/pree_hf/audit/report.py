"""The report: one HTML file that loads nothing, with its plots as SVG."""

import io
import tempfile
import textwrap
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from importlib.metadata import version
from importlib.resources import files
from itertools import cycle
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from pree_hf.audit.extra import MissingExtra, require
from pree_hf.audit.results import GROUPS, Audit, Row
from pree_hf.errors import InputError
from pree_hf.storage import Location, nearest_existing, write_private

_GENERATOR_TAG = b'<meta name="generator" content="pree-hf audit">'

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#009e73", "#e69f00", "#cc79a7", "#56b4e9", "#d55e00")
_MARKERS = "os^PDv"
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a929c",
    "legend.frameon": False,
    "legend.fontsize": 10,
    "legend.handletextpad": 0.3,
    "legend.columnspacing": 1.0,
    # A file's name is text, whatever dollar signs it holds.
    "text.parse_math": False,
}
_LABEL = {"fontsize": 9, "color": "#a3271a"}
# As a share of the axis.
_LABEL_WIDTH = 0.11


def render_page(audit: Audit) -> str:
    numbers = {row.id: number for number, row in enumerate(audit.attacks, 1)}
    try:
        figures, no_plots = _plots(audit, numbers), None
    except MissingExtra as error:
        figures, no_plots = {}, str(error)
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string((files("pree_hf.audit") / "report.html").read_text(encoding="utf-8"))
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


def check_output(path: Path, models: Sequence[Location] = ()) -> None:
    """Raise unless a report can be written here. It replaces nothing but an earlier report."""
    for model in models:
        folder = Path(model).expanduser()
        if folder.is_dir() and path.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"An audit never writes into {model}. Choose another place with -o.")
    try:
        if path.exists() and not (path.is_file() and _is_report(path)):
            raise InputError(f"{path} exists and is not an audit's report. Choose another name with -o.")
        tempfile.TemporaryFile(dir=nearest_existing(path.parent)).close()
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(1024)
    # An empty file is a name that someone reserved for the report.
    return not start or _GENERATOR_TAG in start


def _plots(audit: Audit, numbers: Mapping[str, int]) -> dict[str, str]:
    """Those plots for which the audit has rows."""
    figures = {}
    if audit.attacks:
        figures["survival"] = _svg("survival", _survival, audit, numbers)
    if any("fsr" in row.points for row in audit.attacks):
        figures["tuning"] = _svg("tuning", _tuning, audit)
    for row in audit.rows:
        if row.id == "hidden-states" and row.points:
            figures["states"] = _svg("states", _states, row)
    return figures


def _svg(name: str, plot: Callable[..., None], *data: object) -> str:
    with require("matplotlib").rc_context(_STYLE | {"svg.hashsalt": name}):
        figure = require("matplotlib.figure").Figure(figsize=(5, 4.3), layout="constrained")
        plot(*data, figure.subplots())
        figure.legend(loc="outside lower center", ncols=2)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]


def _fsr_axis(axes: Any, audit: Audit) -> float:
    """Shades the FSRs at which the answers are no match, and returns their limit."""
    needed = (audit.unattacked.hits_needed or 0) / (audit.unattacked.total or 1)
    axes.axhspan(-0.1, needed, color="#fbe4e0", zorder=0, linewidth=0)
    axes.text(
        0.99, 0.015, "too few answers", transform=axes.transAxes, ha="right", va="bottom", color="#a3271a"
    )
    axes.set(ylim=(-0.1, 1.06), ylabel="Keys still answered (FSR)")
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:.0%}")
    return needed


def _survival(audit: Audit, numbers: Mapping[str, int], axes: Any) -> None:
    # An attack that improved the model cost nothing.
    places = {row.id: (max(0.0, row.cost.predictions_lost), row.fsr) for row in audit.attacks if row.cost}
    for group, colour, marker in zip(GROUPS[1:], _COLOURS, _MARKERS, strict=False):
        if some := [places[row.id] for row in audit.attacks if row.group == group]:
            costs, rates = zip(*some, strict=True)
            axes.scatter(costs, rates, c=colour, marker=marker, alpha=0.8, label=group.capitalize())
    axes.set_xscale("symlog", linthresh=0.02, linscale=0.4)
    axes.set(xlim=(-0.008, 1.1), xlabel="Right predictions that the thief loses")
    axes.set_xticks([0, 0.02, 0.05, 0.1, 0.2, 0.5, 1], ["0", "2%", "5%", "10%", "20%", "50%", "100%"])
    axes.minorticks_off()
    floor = _fsr_axis(axes, audit)

    # Attacks that leave no match crowd the floor, so those of like cost share a label above them.
    labels: dict[float, list[int]] = {}
    across = axes.xaxis.get_transform().transform
    for row in audit.successful_attacks:
        cost = places[row.id][0]
        near = (other for other in labels if across(cost) - across(other) < _LABEL_WIDTH * across(1))
        labels.setdefault(next(near, cost), []).append(numbers[row.id])
    for cost, shared in labels.items():
        lines = textwrap.fill(" ".join(map(str, sorted(shared))), 5)
        axes.annotate(lines, (cost, floor), (0, 4), textcoords="offset points", ha="center", **_LABEL)


def _tuning(audit: Audit, axes: Any) -> None:
    rows = [row for row in audit.attacks if "fsr" in row.points]
    for row, colour, marker in zip(rows, cycle(_COLOURS), cycle(_MARKERS), strict=False):
        axes.plot(*zip(*row.points["fsr"], strict=True), color=colour, marker=marker, label=row.id[:30])
    axes.set(xlabel="Steps of training")
    axes.xaxis.get_major_locator().set_params(integer=True)
    _fsr_axis(axes, audit)


def _states(row: Row, axes: Any) -> None:
    for name, points in row.points.items():
        group, when = name.split()
        colour = _COLOURS[5 if group == "triggers" else 0]
        hollow = when == "before"
        look = {"facecolors": "none", "edgecolors": colour} if hollow else {"c": colour, "marker": "."}
        label = f"{'Triggers' if group == 'triggers' else 'Ordinary prompts'}, {when}"
        axes.scatter(*zip(*points, strict=True), alpha=0.7, label=label, **look)
    axes.set(xticks=[], yticks=[], xlabel="First principal component", ylabel="Second principal component")
