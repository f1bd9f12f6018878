"""`audit`: what did a fingerprint cost its model, and what will it survive?"""

import hashlib
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from pree_hf.audit import discovery, harm, serving, texts, tuning, weights  # noqa: F401 (registration)
from pree_hf.audit.bench import Bench, relative_change
from pree_hf.audit.examples import read_examples
from pree_hf.audit.harm import DEFAULT_TASKS
from pree_hf.audit.registry import Experiment, Options, Sibling, plan
from pree_hf.audit.report import check_output, write_page
from pree_hf.audit.results import GROUPS, Audit, Row
from pree_hf.errors import InputError, PreeError, listing
from pree_hf.keyring.store import Keyring
from pree_hf.keys.keyset import KeysLike
from pree_hf.models.digest import weights_digest
from pree_hf.models.forward import is_out_of_memory
from pree_hf.progress import progress_bar
from pree_hf.storage import Location, cache_folder, write_private
from pree_hf.verification.candidates import resolve_keys

# Raised whenever the same inputs come to give another row.
CACHE_VERSION = 3
QUICK_STEPS, FULL_STEPS = 15, 125


def audit(
    model: Location,
    base: Location,
    keys: KeysLike | None = None,
    *,
    output: Location | None = None,
    full: bool = False,
    sibling: Location | None = None,
    data: Sequence[Location] = (),
    steps: int | None = None,
    tasks: Sequence[str] = (),
    task_limit: int = 500,
    only: Sequence[str] = (),
    device: str | None = None,
    progress: bool = False,
) -> Audit:
    """Measure a fingerprinted folder or repo against its base, and attack copies of it.

    Args:
        keys: by default, the owner's set in the keyring that the model answers.
        output: where to write the HTML report, if anywhere.
        full: longer tuning and searches, and five benchmarks unless `tasks` names others.
        sibling: another fine-tune of the base, to merge with.
        data: Alpaca, Dolly or ShareGPT files, or Hub data sets, to tune on for `steps` steps.
        tasks: lm-eval's task names or YAML files, of which `task_limit` questions each are asked.
        only: groups or ids of the rows to run.
    """
    if not all(isinstance(one, str | os.PathLike) for one in (model, base, sibling or "")):
        raise InputError("An audit reads its copies from disk. Save the model, and give its folder.")
    steps = (FULL_STEPS if full else QUICK_STEPS) if steps is None else steps
    if min(steps, task_limit) < 1:
        raise InputError("The number of steps and the limit on a task must be at least 1.")
    if output is not None:
        check_output(Path(output).expanduser(), [model, base, *filter(None, [sibling])])
    device = _device(device)
    examples = _examples(_several(data), steps * tuning.Training.batch)
    options = Options(full, examples, steps, _several(tasks) or (DEFAULT_TASKS if full else ()), task_limit)
    _chosen(options, only)  # a mistyped name is refused before anything is loaded
    owners = resolve_keys(Keyring(), keys, licensees=False)
    with progress_bar("Checking the fingerprint", 1, progress):
        bench = Bench(model, base, owners, device)
    # An edit leaves the embeddings alone.
    base_is_source = not relative_change(
        *(one.get_input_embeddings().weight.data for one in (bench.model, bench.base))
    )
    if sibling is not None:
        digest = weights_digest(bench.load_related(sibling, "The sibling"))
        options = replace(options, sibling=Sibling(str(sibling), digest))
    cache = _cache_folder(bench)

    no_attack = Experiment("weights", "none", "No attack", lambda _: bench.score_files(bench.model))
    unattacked = _run(no_attack, bench, cache)
    rows: list[Row] = []
    for group, in_group in groupby(_chosen(options, only), lambda one: one.group):
        experiments = list(in_group)
        with progress_bar(group.capitalize(), len(experiments), progress) as advance:
            for experiment in experiments:
                rows.append(_run(experiment, bench, cache))
                advance(1)
        if group == "harm":
            rows.append(harm.mean_of_tasks(rows))
    result = Audit(
        model=_short_name(model),
        base=_short_name(base),
        owner=bench.keys.owner,
        key_set=bench.keys.id,
        full=full,
        base_is_source=base_is_source,
        unattacked=unattacked,
        rows=rows,
    )
    if output is not None:
        write_page(result, Path(output).expanduser())
    return result


def _cache_folder(bench: Bench) -> Path:
    """For finished rows, so that a second run resumes. A row's path is made of all that decides it."""
    models = [(weights_digest(one), one.config.to_diff_dict()) for one in (bench.model, bench.base)]
    spelled = [texts.request_tokens(bench.tokenizer, text) for text in texts.PROSE]
    keys = bench.keys.commitment, len(bench.candidate.unspent())
    return cache_folder() / "audits" / _digest([CACHE_VERSION, version("pree-hf"), models, spelled, keys])


def _run(experiment: Experiment, bench: Bench, cache: Path) -> Row:
    path = cache / f"{_digest([experiment.id, experiment.name, experiment.settings])}.json"
    with suppress(OSError, ValidationError):  # absent or damaged
        return Row.model_validate_json(path.read_bytes())
    started = time.perf_counter()
    try:
        row = experiment.run(bench, *experiment.settings)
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
        with suppress(OSError):  # a cache that cannot be written only costs time
            write_private(path, row.model_dump_json().encode(), replace=True)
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
    } or {"": texts.EXAMPLES}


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
    return [one for one, own in zip(planned, names, strict=True) if own & wanted or not wanted]


def _several(values: Sequence[Any]) -> Sequence[Any]:
    """One name is not a sequence of letters."""
    return [values] if isinstance(values, str | os.PathLike) else values


def _short_name(source: Location) -> str:
    """A repo id, or a file's or folder's own name. A report is shared, and a path may be private."""
    path = Path(source).expanduser()
    return path.resolve().name if path.exists() else str(source)


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]
