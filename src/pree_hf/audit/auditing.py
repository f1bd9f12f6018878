"""`audit`: what did a fingerprint cost its model, and what will it survive?"""

import os
import time
from collections.abc import Sequence
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import torch

from pree_hf.audit import attack_rows, texts
from pree_hf.audit.bench import Bench, Step
from pree_hf.audit.discovery_rows import discovery_steps
from pree_hf.audit.examples import read_examples
from pree_hf.audit.harm_rows import harm_steps, mean_of_tasks
from pree_hf.audit.journal import Journal
from pree_hf.audit.page import check_output, write_page
from pree_hf.audit.results import GROUPS, Audit, Row
from pree_hf.audit.tasks import DEFAULT_TASKS
from pree_hf.audit.tuning import Pairs, Training
from pree_hf.audit.weights import relative_change
from pree_hf.errors import InputError, PreeError, listing
from pree_hf.keyring.store import Keyring
from pree_hf.keys.keyset import KeysLike
from pree_hf.models.batching import is_out_of_memory
from pree_hf.models.digest import weights_digest
from pree_hf.progress import progress_bar
from pree_hf.storage import Location
from pree_hf.verification.candidates import resolve_keys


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
    steps = (attack_rows.FULL_STEPS if full else attack_rows.QUICK_STEPS) if steps is None else steps
    if min(steps, task_limit) < 1:
        raise InputError("The number of steps and the limit on a task must be at least 1.")
    if output is not None:
        check_output(Path(output).expanduser(), [model, base, *filter(None, [sibling])])
    device = _device(device)
    examples = _examples(_several(data), steps * Training.batch)
    tasks = _several(tasks) or (DEFAULT_TASKS if full else ())

    def plan(relative: attack_rows.Sibling | None) -> list[Step]:
        planned = chain(
            harm_steps(tasks, task_limit),
            attack_rows.tuning_steps(examples, steps),
            attack_rows.weight_steps(relative),
            attack_rows.serving_steps(),
            discovery_steps(full),
        )
        return _chosen(list(planned), _several(only))

    plan(None)  # a mistyped name is refused before anything is loaded
    owners = resolve_keys(Keyring(), keys, licensees=False)
    with progress_bar("Checking the fingerprint", 1, progress):
        bench = Bench(model, base, owners, device)
    # An edit leaves the embeddings alone.
    base_is_source = not relative_change(
        *(one.get_input_embeddings().weight.data for one in (bench.model, bench.base))
    )
    relative = None
    if sibling is not None:
        relative = attack_rows.Sibling(str(sibling), weights_digest(bench.relative(sibling, "The sibling")))
    journal = Journal(_subject(bench))

    unattacked = _run(
        Step("weights", "none", "No attack", lambda _: bench.score_files(bench.model)), bench, journal
    )
    rows: list[Row] = []
    for group, some in (
        (name, list(steps)) for name, steps in groupby(plan(relative), lambda one: one.group)
    ):
        with progress_bar(group.capitalize(), len(some), progress) as advance:
            for step in some:
                rows.append(_run(step, bench, journal))
                advance(1)
        if group == "harm":
            rows.append(mean_of_tasks(rows))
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


def _run(step: Step, bench: Bench, journal: Journal) -> Row:
    if row := journal.find(step):
        return row
    started = time.perf_counter()
    try:
        row = step.run(bench)
    except PreeError as error:
        row = Row(skipped=str(error))
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        row = Row(skipped="Memory ran out.")
    labels = {"id": step.id, "group": step.group, "name": step.name, "needs_base": step.needs_base}
    row = row.model_copy(update={**labels, "seconds": round(time.perf_counter() - started, 1)})
    if step.resumable and not row.skipped:
        journal.record(step, row)
    return row


def _subject(bench: Bench) -> list[object]:
    """All that every row depends on."""
    models = [(weights_digest(one), one.config.to_diff_dict()) for one in (bench.model, bench.base)]
    spelled = [texts.request_tokens(bench.tokenizer, text) for text in texts.PROSE]
    return [models, spelled, bench.keys.commitment, len(bench.candidate.unspent())]


def _device(name: str | None) -> str:
    """Not a device map: what an attack writes to an offloaded weight would be lost."""
    try:
        return str(torch.device(name or torch.accelerator.current_accelerator(check_available=True) or "cpu"))
    except RuntimeError:
        raise InputError(f"{name!r} is not a device. Give one such as cpu or cuda:1.") from None


def _examples(sources: Sequence[Location], limit: int) -> dict[str, Pairs]:
    names = list(map(_short_name, sources))
    return {
        name if names.count(name) == 1 else f"{name} ({number})": read_examples(source, limit)
        for number, (name, source) in enumerate(zip(names, sources, strict=True), 1)
    } or {"": texts.EXAMPLES}


def _chosen(steps: list[Step], only: Sequence[str]) -> list[Step]:
    wanted = {name.strip().lower() for names in only for name in names.split(",")}
    names = [{step.group, step.id.lower(), step.id.partition(":")[0]} for step in steps]
    # The mean of the tasks is a row that no step makes.
    names = [own | {"tasks"} if "task" in own else own for own in names]
    if unknown := sorted(wanted.difference(*names)):
        raise InputError(
            f"No row is called {listing(unknown)}. Give a row's id, or one of {listing(GROUPS)}."
        )
    return [step for step, own in zip(steps, names, strict=True) if own & wanted or not wanted]


def _several(values: Sequence[Any]) -> Sequence[Any]:
    """One name is not a sequence of letters."""
    return [values] if isinstance(values, str | os.PathLike) else values


def _short_name(source: Location) -> str:
    """A repo id, or a file's or folder's own name. A report is shared, and a path may be private."""
    path = Path(source).expanduser()
    return path.resolve().name if path.exists() else str(source)
