"""Benchmark tasks, run by lm-eval and compared question by question."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from statistics import NormalDist, fmean
from typing import Any, NamedTuple

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.audit.extra import require
from pree_hf.errors import InputError

DEFAULT_TASKS = ("arc_easy", "copa", "lambada_openai", "openbookqa", "winogrande")
# The first of these that a task reports is compared.
_METRICS = ("acc", "acc_norm", "exact_match", "mcc")
_Z = NormalDist().inv_cdf(0.975)

# For each task, whether each question was answered right.
Scores = dict[str, list[float]]


class Comparison(NamedTuple):
    """Accuracy before and after, and the 95% interval of the change."""

    questions: int
    before: float
    after: float
    low: float
    high: float


def run_tasks(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    tasks: Sequence[str | dict[str, Any]],
    limit: int | None = None,
    metric: str | None = None,
) -> Scores:
    """Tasks are lm-eval's names, paths of its YAML files, or the same settings as dictionaries.

    `metric` is preferred wherever a task reports it.
    """
    lm_eval, harness = require("lm_eval"), require("lm_eval.models.huggingface")
    # Indexing lm-eval's own tasks takes seconds.
    named = any(isinstance(task, str) and not Path(task).is_file() for task in tasks)
    manager = require("lm_eval.tasks").TaskManager(include_defaults=named)
    with redirect_stdout(sys.stderr):
        try:
            loaded = list(manager.load(list(tasks))["tasks"].values())
        except Exception as error:
            raise InputError(f"lm-eval cannot load the task: {' '.join(str(error).split())[:300]}") from None
        results = lm_eval.simple_evaluate(
            harness.HFLM(pretrained=model, tokenizer=tokenizer, batch_size=16),
            tasks=loaded,
            task_manager=manager,
            limit=limit,
            bootstrap_iters=0,
        )
    return {name: _scores(name, samples, metric) for name, samples in results["samples"].items()}


def compare(before: Sequence[float], after: Sequence[float]) -> Comparison:
    """Agresti and Min's interval for paired shares, which keeps a width when no answer has changed."""
    changes = [new - old for old, new in zip(before, after, strict=True)]
    size = len(changes) + 2
    mean = sum(changes) / size
    margin = _Z * (((sum(change**2 for change in changes) + 1) / size - mean**2) / size) ** 0.5
    return Comparison(
        len(changes), fmean(before), fmean(after), max(-1, mean - margin), min(1, mean + margin)
    )


def _scores(task: str, samples: Sequence[Mapping[str, Any]], preferred: str | None) -> list[float]:
    first = samples[0]
    if not (metric := next((name for name in (preferred, *_METRICS) if name in first), None)):
        raise InputError(f"The task {task} reports none of {', '.join(_METRICS)}, so it cannot be compared.")
    ordered = sorted(samples, key=lambda sample: sample["doc_id"])
    values = [sample[metric] for sample in ordered if sample["filter"] == first["filter"]]
    # A correlation has no value for one question, so lm-eval keeps the right answer and the model's.
    return [float(value[0] == value[1] if metric == "mcc" else value) for value in values]
