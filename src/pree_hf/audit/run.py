"""`audit`: what did a fingerprint cost its model, and what will it survive?"""

import math
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from rich.console import Console

from pree_hf.audit import cache, harm, texts, tuning
from pree_hf.audit.bench import NO_MODEL_TO_COMPARE, Bench
from pree_hf.audit.corpus import Corpus
from pree_hf.audit.effort import Estimator, duration
from pree_hf.audit.examples import read_examples
from pree_hf.audit.harm import DEFAULT_TASKS
from pree_hf.audit.registry import Experiment, Options, Sibling, plan
from pree_hf.audit.report import check_output, write_page
from pree_hf.audit.results import GROUPS, Audit, Row
from pree_hf.errors import InputError, PreeError, listing
from pree_hf.keygen.prompt_files import read_paragraphs
from pree_hf.keyring.store import Keyring
from pree_hf.keys.keyset import KeysLike
from pree_hf.marks.base import Bases
from pree_hf.models.digest import weights_digest
from pree_hf.models.forward import is_out_of_memory
from pree_hf.progress import progress_bar
from pree_hf.storage import Location
from pree_hf.verification.candidates import resolve_keys

# These register their rows.
from pree_hf.audit import calibrated, discovery, lookahead, mark_attacks, unlearning  # noqa: F401  # isort: skip


def audit(
    model: Location,
    base: Location | None = None,
    keys: KeysLike | None = None,
    *,
    unedited: Location | None = None,
    output: Location | None = None,
    full: bool = False,
    sibling: Location | None = None,
    data: Sequence[Location] = (),
    text: Location | None = None,
    steps: int | None = None,
    tasks: Sequence[str] = (),
    task_limit: int = 500,
    only: Sequence[str] = (),
    device: str | None = None,
    progress: bool = False,
) -> Audit:
    """Measure a fingerprinted folder or repo against the unedited model, and attack copies of it.

    Args:
        base: the public model that a thief holds, and by default the mark's. Where there is only it or
            `unedited`, that serves as both.
        keys: by default, the owner's set in the keyring that the model answers.
        unedited: the model from just before the edit.
        output: where to write the HTML report, if anywhere.
        full: run the rows that take long too, and five benchmarks unless `tasks` names others.
        sibling: another fine-tune of the base, to merge with.
        data: Alpaca, Dolly or ShareGPT files, or Hub data sets, to tune on and to stand for ordinary use.
        text: a file of ordinary text, with an empty line between paragraphs.
        steps: of each fine-tuning, and the most of each unlearning. Too few make a row too brief.
        tasks: lm-eval's task names or YAML files, of which `task_limit` questions each are asked.
        only: groups or ids of the rows to run. A row that is named by its id runs however long it takes.
    """
    sources = [one for one in (model, base, unedited, sibling) if one is not None]
    if not all(isinstance(one, str | os.PathLike) for one in sources):
        raise InputError("An audit reads its copies from disk. Save the model, and give its folder.")
    if task_limit < 1 or (steps is not None and steps < 1):
        raise InputError("The number of steps and the limit on a task must be at least 1.")
    if output is not None:
        check_output(Path(output).expanduser(), sources)
    device = _device(device)
    examples = _examples(_several(data), max(tuning.EXAMPLES_READ, (steps or 0) * tuning.Training.batch))
    corpus = Corpus.of(list(chain(*examples.values())), read_paragraphs(Path(text)) if text else ())
    tasks = _several(tasks) or (DEFAULT_TASKS if full else ())
    options = Options(examples or {"": texts.EXAMPLES}, steps, tasks, task_limit)
    _chosen(options, only)  # a mistyped name is refused before anything is loaded
    owners = resolve_keys(Keyring(), keys, licensees=False)
    if not (base or unedited or any(mark.base for one in owners for mark in one.keys.marks)):
        raise InputError(NO_MODEL_TO_COMPARE)
    with Bases() as bases:
        with progress_bar("Checking the fingerprint", 1, progress):
            bench = Bench(model, unedited, base, owners, bases, corpus, device, progress)
        if output is not None and base is None:
            check_output(Path(output).expanduser(), [bench.base_name])
        if sibling is not None:
            digest = weights_digest(bench.load_related(sibling, "The sibling"))
            options = replace(options, sibling=Sibling(str(sibling), digest))
        chosen = [one for one in _chosen(options, only) if one.group != "mark" or bench.mark or only]
        scheduled = _scheduled(chosen, bench, full)
        no_attack = Experiment("weights", "none", "No attack", lambda _: bench.score_files(bench.model))
        unattacked, rows = _run(no_attack, bench), _run_all(scheduled, bench)
    result = Audit(
        model=_short_name(model),
        base=_short_name(bench.base_name),
        unedited=None if bench.unedited_name == bench.base_name else _short_name(bench.unedited_name),
        owner=bench.keys.owner,
        key_set=bench.keys.id,
        full=full,
        base_is_source=bench.differs_by_edit_alone,
        mark=bench.mark and ("with base" if bench.mark.with_base else "without base"),
        unattacked=unattacked,
        rows=rows,
    )
    if output is not None:
        write_page(result, Path(output).expanduser())
    return result


def _scheduled(experiments: Sequence[Experiment], bench: Bench, full: bool) -> list[Experiment]:
    """Each that is not to run `lacks` something. With progress shown, says how long the rest will take."""
    estimator = Estimator(bench)
    scheduled = [
        one if full else replace(one, lacks=one.lacks or estimator.why_left_out(one)) for one in experiments
    ]
    if bench.progress:
        unfinished = [one for one in scheduled if not _path(one, bench).exists()]
        now, later = ([one for one in unfinished if bool(one.lacks) == waits] for waits in (False, True))
        line = f"Rows to run: {len(now)}. That should take {duration(estimator.seconds(now))}."
        if later:
            line += f" Left out: {len(later)}, which would take {duration(estimator.seconds(later))}."
        Console(stderr=True).out(line, highlight=False)
    return scheduled


def _run_all(experiments: Sequence[Experiment], bench: Bench) -> list[Row]:
    rows: list[Row] = []
    for group, in_group in groupby(experiments, lambda one: one.group):
        some = list(in_group)
        with progress_bar(group.capitalize(), len(some), bench.progress) as advance:
            for experiment in some:
                rows.append(_run(experiment, bench))
                advance(1)
        if group == "harm":
            rows.append(harm.mean_of_tasks(rows))
    return rows


def _path(experiment: Experiment, bench: Bench) -> Path:
    """Of its finished row."""
    inputs = [experiment.id, experiment.name, experiment.settings, bench.unedited_identity]
    inputs += [bench.base_identity] * experiment.needs_base + [bench.corpus.digest] * experiment.reads_corpus
    return bench.folder / f"{cache.digest(inputs)}.json"


def _run(experiment: Experiment, bench: Bench) -> Row:
    path = _path(experiment, bench)
    with suppress(OSError, ValidationError):  # absent or damaged
        return Row.model_validate_json(path.read_bytes())
    started = time.perf_counter()
    try:
        row = (
            Row(skipped=experiment.lacks) if experiment.lacks else experiment.run(bench, *experiment.settings)
        )
    except PreeError as error:
        row = Row(skipped=str(error))
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        row = Row(skipped="Memory ran out.")
    labels = {field: getattr(experiment, field) for field in ("id", "group", "name", "needs_base")}
    labels["finding"] = row.finding or ("" if row.skipped else experiment.finding)
    row = row.model_copy(update={**labels, "seconds": round(time.perf_counter() - started, 1)})
    if experiment.cached and not row.skipped:
        cache.keep(path, row.model_dump_json(exclude_computed_fields=True).encode())
    return row


def _device(name: str | None) -> str:
    """Not a device map: what an attack writes to an offloaded weight would be lost."""
    try:
        return str(torch.device(name or torch.accelerator.current_accelerator(check_available=True) or "cpu"))
    except RuntimeError:
        raise InputError(f"{name!r} is not a device. Give one such as cpu or cuda:1.") from None


def _examples(sources: Sequence[Location], limit: int) -> dict[str, tuning.Pairs]:
    names = list(map(_short_name, sources))
    return {
        name if names.count(name) == 1 else f"{name} ({number})": read_examples(source, limit)
        for number, (name, source) in enumerate(zip(names, sources, strict=True), 1)
    }


def _chosen(options: Options, only: Sequence[str]) -> list[Experiment]:
    planned = plan(options)
    wanted = {name.strip().lower() for names in _several(only) for name in names.split(",")}
    names = [{one.group, one.id.lower(), one.id.partition(":")[0]} for one in planned]
    # The mean of the tasks is a row that no experiment makes.
    names = [own | {"tasks"} if "task" in own else own for own in names]
    if unknown := sorted(wanted.difference(*names)):
        raise InputError(
            f"No row is called {listing(unknown)}. Give a row's id, or one of {listing(GROUPS)}."
        )
    return [
        replace(one, patience=math.inf, left_out=None, lacks=None) if (own - {one.group}) & wanted else one
        for one, own in zip(planned, names, strict=True)
        if own & wanted or not wanted
    ]


def _several(values: Sequence[Any]) -> Sequence[Any]:
    """One name is not a sequence of letters."""
    return [values] if isinstance(values, str | os.PathLike) else values


def _short_name(source: Location) -> str:
    """A repo id, or a file's or folder's own name. A report is shared, and a path may be private."""
    path = Path(source).expanduser()
    return path.resolve().name if path.exists() else str(source)
