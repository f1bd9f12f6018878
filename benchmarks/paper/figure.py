"""Figure 2: the triggers' hidden states before and after each method."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.paper.study import Study
from benchmarks.paper.tables import COMPARED, TITLES


def draw_states(study: Study, path: Path) -> None:
    """One panel for each method that has been measured. With none, nothing is written."""
    results = {method: (variant := study.variant(method)) and study.states(variant) for method in COMPARED}
    planes = {method: result["plane"] for method, result in results.items() if result and "plane" in result}
    if not planes:
        return
    figure = Figure(figsize=(2.8 * len(planes), 3), layout="constrained")
    for place, (method, groups) in enumerate(planes.items(), 1):
        axes = figure.add_subplot(1, len(planes), place, title=TITLES[method], xlabel="first component")
        for points, label, marker in zip(groups, ("before", "after"), "ox", strict=True):
            axes.scatter(*zip(*points, strict=True), s=14, alpha=0.7, label=label, marker=marker)
    figure.axes[0].set_ylabel("second component")
    figure.axes[0].legend()
    figure.savefig(path, dpi=100)
