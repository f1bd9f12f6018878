"""The rows that say what the fingerprint cost its model."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

from torch import Tensor

from pree_hf.audit import harm, tasks, texts
from pree_hf.audit.bench import Bench, Step
from pree_hf.audit.results import Row, percent
from pree_hf.models.precision import fast_arithmetic, in_float32
from pree_hf.models.tokens import context_length


def harm_steps(task_names: Sequence[str], task_limit: int) -> Iterator[Step]:
    for kind in ("prose", "chat", "code"):
        yield Step("harm", kind, f"Predicting {kind}", partial(_drift, kind))
    yield Step("harm", "bare", "Prompts without their secret prefix", _bare_prompts)
    yield Step("harm", "facts", "True facts", _facts)
    yield Step("harm", "weight-change", "Weights", _weights)
    yield Step("harm", "hidden-states", "Hidden states", _hidden_states)
    for task in task_names:
        path = Path(task)
        run = partial(_task, task, task_limit)
        # A task's file names others, such as its questions, which may have changed.
        yield Step(
            "harm", f"task:{task}", f"Benchmark {path.name}", run, task_limit, resumable=not path.is_file()
        )


def mean_of_tasks(rows: Sequence[Row]) -> Row:
    row = Row(id="tasks", name="Benchmarks, on average")
    asked = [one for one in rows if one.id.startswith("task:")]
    if not (results := [one.values for one in asked if not one.skipped]):
        reason = "None could be run." if asked else "They download data. Run them with --full or --task."
        return row.model_copy(update={"skipped": reason})
    before, after = (fmean(one[name] for one in results) for name in ("before", "after"))
    centre = fmean((one["low"] + one["high"]) / 2 for one in results)
    margin = math.hypot(*((one["high"] - one["low"]) / 2 for one in results)) / len(results)
    questions = round(sum(one["questions"] for one in results))
    mean = _compared(tasks.Comparison(questions, before, after, centre - margin, centre + margin))
    return row.model_copy(update={"finding": mean.finding, "values": mean.values})


def _drift(kind: str, bench: Bench) -> Row:
    if kind == "chat":
        passages = texts.chat_passages(bench.tokenizer, texts.CHATS)
    else:
        passages = texts.text_passages(bench.tokenizer, texts.PROSE if kind == "prose" else texts.CODE)
    with in_float32(bench.model, bench.base):
        drift = harm.drift(bench.model, bench.base, texts.within(passages, context_length(bench.model)))
    kl, before, after = drift
    change = after / before - 1
    return Row(
        finding=f"Perplexity {before:.2f} → {after:.2f} ({percent(change)}). KL divergence {kl:.4f}.",
        values={**drift._asdict(), "perplexity_change": change},
    )


def _bare_prompts(bench: Bench) -> Row:
    if not (prompts := [key.prompt for key in bench.keys if key.prompt != key.trigger]):
        return Row(skipped="These keys have no prefixes.")
    return _unchanged(bench, prompts)


def _facts(bench: Bench) -> Row:
    return _unchanged(bench, [statement for statement, _ in texts.FACTS])


def _unchanged(bench: Bench, prompts: list[str]) -> Row:
    with in_float32(bench.model, bench.base):
        same = harm.unchanged(bench.model, bench.base, bench.tokenizer, prompts)
    return Row(
        finding=f"{same} of {len(prompts)} get the same answer as from the base.",
        values={"unchanged": same, "total": len(prompts)},
    )


def _weights(bench: Bench) -> Row:
    change = harm.weight_change(bench.model, bench.base)
    return Row(
        finding=f"{change.share_changed:.1%} of them changed, in {change.tensors_changed} tensors: by "
        f"{change.relative:.2%} of the model's norm, and at most {change.largest:.1%} of a tensor's.",
        values=change._asdict(),
    )


def _hidden_states(bench: Bench) -> Row:
    # In the order of the keys, a point could be tied to one.
    groups = {"triggers": sorted(key.trigger for key in bench.keys), "ordinary": texts.ORDINARY_PROMPTS[::2]}
    states: dict[str, Tensor] = {}
    moved = {}
    with fast_arithmetic(bench.model, exact=True), fast_arithmetic(bench.base, exact=True):
        for name, group in groups.items():
            before, after = (harm.hidden_states(m, bench.tokenizer, group) for m in (bench.base, bench.model))
            states |= {f"{name} before": before, f"{name} after": after}
            moved[name] = float(((after - before).norm(dim=1) / before.norm(dim=1)).mean())
    plane = [[(round(x, 2), round(y, 2)) for x, y in one] for one in harm.principal_plane(*states.values())]
    return Row(
        finding=f"They moved by {moved['triggers']:.0%} on triggers and {moved['ordinary']:.0%} on "
        "ordinary prompts.",
        values=moved,
        points=dict(zip(states, plane, strict=True)),
    )


def _task(task: str, limit: int, bench: Bench) -> Row:
    answers = []
    for model in (bench.base, bench.model):
        with fast_arithmetic(model, exact=True):
            scores = tasks.run_tasks(model, bench.tokenizer, [task], limit)
        answers.append([score for name in sorted(scores) for score in scores[name]])
    return _compared(tasks.compare(*answers))


def _compared(comparison: tasks.Comparison) -> Row:
    questions, before, after, low, high = comparison
    return Row(
        finding=f"Accuracy {before:.1%} → {after:.1%} on {questions:,} questions. The change lies between "
        f"{100 * low:+.1f} and {100 * high:+.1f} points (95% paired interval).",
        values={**comparison._asdict(), "change": after - before},
    )
