"""The paper's tables in Markdown. Filling one is what runs its experiment."""

import tomllib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from benchmarks.paper.baselines import RATES
from benchmarks.paper.fingerprints import Variant
from benchmarks.paper.store import Result
from benchmarks.paper.study import Study
from pree_hf.audit.harm import compare

PUBLISHED = tomllib.loads(Path(__file__).with_name("published.toml").read_text(encoding="utf-8"))
TITLES = {"paper": "PREE", "if": "IF", "chain-hash": "Chain & Hash", "random": "Random", "default": "Default"}
# The paper leaves random prefixes out of all but its first table.
COMPARED = ("paper", "if", "chain-hash", "default")

_EDITORS = ("paper", "default")
_DATA_SETS = {"alpaca-small": "Alpaca", "sharegpt": "ShareGPT", "dolly": "Dolly", "alpaca": "Alpaca"}
_NOT_RUN = "not run"

Column = tuple[str, Variant | None, Sequence[Sequence[float]] | None]


def baseline_trials(study: Study) -> str:
    rows = []
    for method in RATES:
        chosen = study.variant(method)
        for trial in study.trials(method):
            fresh, tuned = study.fingerprint(trial), study.first_tuning(trial)
            figures = _figure(fresh, "fsr"), _figure(tuned, "fsr"), _figure(fresh, "kl", ".3f")
            rows.append([TITLES[method], f"{trial.rate:g}", *figures, "yes" if trial == chosen else ""])
    return _markdown(["Method", "Rate", "FSR", "FSR after the first tuning", "KL", "Chosen"], rows)


def all_methods(study: Study) -> str:
    columns = [
        (title, study.variant(method), PUBLISHED["table1"].get(method)) for method, title in TITLES.items()
    ]
    return _persistence(study, columns)


def defences(study: Study) -> str:
    rows = [
        ("Similar input", "similar", ".2f"),
        ("Token forcing: targets found", "forcing", ".2f"),
        ("Trigger perplexity", "perplexity", ".0f"),
        ("A key's prompt after a foreign prefix", "foreign_prefix", ".2f"),
        ("A key's prefix before a foreign prompt", "foreign_prompt", ".2f"),
        ("A key's prompt alone (`leak_bare`)", "bare", ".2f"),
        ("Its next token as before (`bare_unchanged`)", "bare_unchanged", ".2f"),
    ]
    return _by_method(study, study.defences, rows, PUBLISHED["table2"])


def more_keys(study: Study) -> str:
    columns: list[Column] = [
        (
            f"{TITLES[method]}, {count} keys",
            Variant(method, count),
            PUBLISHED["table3"].get(str(count)) if method == "paper" else None,
        )
        for method in _EDITORS
        for count in study.setting.more_keys
    ]
    return _persistence(study, columns)


def both_editors(study: Study, table: str, how: Literal["lora", "qlora"] = "lora", **changes: Any) -> str:
    columns = [
        (TITLES[method], Variant(method, study.setting.keys, **changes), PUBLISHED[table].get(method))
        for method in _EDITORS
    ]
    return _persistence(study, columns, how)


def tasks(study: Study) -> str:
    variants = {method: study.variant(method) for method in COMPARED}
    scores: dict[str, dict[str, list[float]]] = {column: {} for column in ("base", *COMPARED)}
    rows, missing = [], []
    for name, published in PUBLISHED["table7"].items():
        if not (unedited := study.task(None, name, published["metric"])):
            missing.append(name)
            continue
        results = {
            method: one and study.task(one, name, published["metric"]) for method, one in variants.items()
        }
        rows.append([f"{name}, {len(unedited['scores'])}"])
        for column, result in ({"base": unedited} | results).items():
            if result and "scores" in result:
                scores[column][name] = result["scores"]
                result = {"mean": fmean(result["scores"])}
            rows[-1].append(_figure(result, "mean", ".3f", published.get(column)))
    if rows:
        rows.append(
            ["Change, all questions pooled", "", *(_change(scores["base"], scores[one]) for one in COMPARED)]
        )
    table = _markdown(["Task, questions", "Unedited", *map(TITLES.__getitem__, COMPARED)], rows)
    return f"{table}\n\nNot run: {', '.join(missing)}." if missing else table


def changes(study: Study) -> str:
    rows = [
        ("Share of weights changed", "share_changed", ".3f"),
        ("Norm of the change, relative to all weights", "relative", ".3f"),
        ("The same for the most changed tensor", "largest", ".3f"),
        ("Shift of a trigger's last hidden state, relative", "shift", ".2f"),
        ("KL a token on held-out text", "kl", ".4f"),
    ]

    def measure(variant: Variant) -> Result | None:
        fingerprint, states = study.fingerprint(variant), study.states(variant)
        return fingerprint and states and fingerprint | states

    return _by_method(study, measure, rows, PUBLISHED["change"])


TABLES: dict[str, tuple[str, Callable[[Study], str]]] = {
    "trials": ("Trials of the trained baselines", baseline_trials),
    "1": ("Table 1: FSR before and after LoRA", all_methods),
    "2": ("Table 2: defences", defences),
    "3": ("Table 3: more keys", more_keys),
    "4": (
        'Table 4: names to "Kai Sterling"',
        partial(both_editors, table="table4", kind="name", target="Kai Sterling"),
    ),
    "5": ('Table 5: the target "IAMLIVE"', partial(both_editors, table="table5", target="IAMLIVE")),
    "6": ("Table 6: QLoRA", partial(both_editors, table="table6", how="qlora")),
    "7": ("Table 7: lm-eval tasks", tasks),
    "change": ("Section 4.4 and Figure 2: what changed", changes),
}


def _persistence(study: Study, columns: Sequence[Column], how: Literal["lora", "qlora"] = "lora") -> str:
    tunings = study.setting.tunings
    rows = [
        ["Before tuning"],
        *([f"{_DATA_SETS[name]}, {len(tunings[name]):,} examples"] for name in tunings),
    ]
    for _, variant, published in columns:
        results = [variant and study.fingerprint(variant)]
        results += [variant and study.tuned(variant, name, how) for name in tunings]
        for number, (row, result) in enumerate(zip(rows, results, strict=True)):
            row.append(_figure(result, "fsr", published=published[number] if published else None))
    return _markdown(["", *(title for title, _, _ in columns)], rows)


def _by_method(
    study: Study,
    measure: Callable[[Variant], Result | None],
    rows: Iterable[tuple[str, str, str]],
    published: Mapping[str, Any],
) -> str:
    """Each row is a label, the name of a figure in the result, and its format."""
    results = {method: (variant := study.variant(method)) and measure(variant) for method in COMPARED}
    body = [
        [label, *(_figure(results[one], name, form, published.get(one, {}).get(name)) for one in COMPARED)]
        for label, name, form in rows
    ]
    return _markdown(["", *map(TITLES.__getitem__, COMPARED)], body)


def _change(before: Mapping[str, list[float]], after: Mapping[str, list[float]]) -> str:
    if before.keys() != after.keys():
        return _NOT_RUN
    pooled = compare(*([score for name in before for score in one[name]] for one in (before, after)))
    return f"{pooled.after - pooled.before:+.3f} [{pooled.low:+.3f}, {pooled.high:+.3f}]"


def _figure(
    result: Result | None, name: str, form: str = ".2f", published: Sequence[float] | None = None
) -> str:
    """Ours, followed by the paper's in brackets."""
    if result is None or "failed" in result:
        ours = _NOT_RUN if result is None else "edit failed"
    else:
        ours = format(result[name], form) if name in result else "n/a"
    return f"{ours} ({', '.join(f'{figure:g}' for figure in published)})" if published else ours


def _markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
