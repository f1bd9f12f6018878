"""Progress on standard error: bars in a terminal, and a line every few seconds in a pipe or a log."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.progress import BarColumn, Progress, Task, TaskProgressColumn, TextColumn, TimeElapsedColumn

# A step that ends sooner than the first of these leaves no line in a pipe, unless it has a bar.
_FIRST_LINE_SECONDS = 1.0
_LINE_SECONDS = 4.0

# Steps nest, and only the innermost one speaks.
_running: list[Task] = []


@contextmanager
def progress_bar(description: str, total: int, show: bool = True) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the bar. Of several ranks, only the first draws one."""
    with _step(description, total, show) as progress:
        [task] = progress.task_ids
        yield lambda amount: progress.advance(task, amount)
        progress.update(task, completed=total)


@contextmanager
def working(description: str, show: bool = True) -> Iterator[None]:
    """Show that a step of unknown length is running."""
    with _step(description, None, show):
        yield


@contextmanager
def _step(description: str, total: int | None, show: bool) -> Iterator[Progress]:
    console, show = Console(stderr=True), show and os.environ.get("RANK", "0") == "0"
    animated = console.is_interactive
    progress = Progress(
        TextColumn("{task.description:<28}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=console,
        disable=not show or (total is None and not animated),
        transient=total is None,
        redirect_stdout=False,
    )
    progress.add_task(description, total=total)
    if not show:
        yield progress
    elif animated or console.is_jupyter:
        with progress:
            yield progress
    else:
        with _lines(progress.tasks[0], console):
            yield progress
        if total is not None:
            console.print(progress.get_renderable())


@contextmanager
def _lines(task: Task, console: Console) -> Iterator[None]:
    done = threading.Event()

    def report() -> None:
        seconds = _FIRST_LINE_SECONDS
        while not done.wait(seconds):
            seconds = _LINE_SECONDS
            if _running[-1] is task:
                share = f"{task.percentage:.0f}%, " if task.total else ""
                with suppress(OSError, ValueError):  # a closed stderr is no reason to stop the work
                    print(f"{task.description}... {share}{task.elapsed:.0f} s", file=console.file, flush=True)

    reporter = threading.Thread(target=report, daemon=True)
    _running.append(task)
    reporter.start()
    try:
        yield
    finally:
        done.set()
        reporter.join()
        _running[:] = [other for other in _running if other is not task]
