"""The list of attacks and measures. Each is registered beside its function, in the file of its group."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from pree_hf.audit.results import GROUPS, Group, Row


class Sibling(NamedTuple):
    source: str
    digest: str


@dataclass(frozen=True)
class Options:
    """What the user chose. `data` holds examples by their source's name, which is empty for built-in ones."""

    full: bool
    data: Mapping[str, Sequence[tuple[str, str]]]
    steps: int
    tasks: Sequence[str]
    task_limit: int
    sibling: Sibling | None = None


@dataclass(frozen=True)
class Experiment:
    """An attack or a measure of harm. `run(bench, *settings)` makes its row.

    A row is cached under the `repr` of its settings, so they must hold all that decides it besides the two
    models and the keys. Where they cannot, it is not `cached`.
    """

    group: Group
    id: str
    name: str
    run: Callable[..., Row]
    settings: tuple[object, ...] = ()
    needs_base: bool = False
    cached: bool = True


Expand = Callable[[Experiment, Options], Iterable[Experiment]]

_REGISTERED: dict[str, tuple[Experiment, Expand]] = {}


def register(
    group: Group,
    id: str,
    name: str,
    run: Callable[..., Row],
    *settings: object,
    needs_base: bool = False,
    expand: Expand | None = None,
) -> None:
    """Add a row to its group's end. `expand` fits it to the user's options, as any number of rows."""
    if id in _REGISTERED:
        raise ValueError(f"A row called {id!r} is registered already.")
    _REGISTERED[id] = Experiment(group, id, name, run, settings, needs_base), expand or (lambda one, _: [one])


def pass_option(name: str) -> Expand:
    """Make one of the `Options` the last setting."""
    return lambda one, options: [replace(one, settings=(*one.settings, getattr(options, name)))]


def plan(options: Options) -> list[Experiment]:
    """By group. Within one, all the rows of a first data source come before those of a second."""
    placed = [
        ((GROUPS.index(one.group), number), one)
        for registered, expand in _REGISTERED.values()
        for number, one in enumerate(expand(registered, options))
    ]
    return [one for _, one in sorted(placed, key=lambda pair: pair[0])]
