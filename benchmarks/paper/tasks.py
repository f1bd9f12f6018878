"""Table 7's tasks, as lm-eval takes them: by name, or from local files in the layout of llm-foundry."""

from pathlib import Path
from typing import Any

_CHOICE = {
    "output_type": "multiple_choice",
    "doc_to_text": "query",
    "doc_to_choice": "choices",
    "doc_to_target": "gold",
}
# Each task's file, and how its records are put in the words of lm-eval's own task.
_LOCAL: dict[str, tuple[str, dict[str, Any]]] = {
    "arc_easy": ("arc_easy.jsonl", _CHOICE | {"doc_to_text": "{{query}}\nAnswer:"}),
    "openbookqa": ("openbookqa.jsonl", _CHOICE),
    "copa": ("copa.jsonl", _CHOICE),
    # A number in place of the text tells lm-eval that the choices are contexts for one ending.
    "winogrande": (
        "winogrande.jsonl",
        _CHOICE
        | {"doc_to_text": "gold", "doc_to_choice": "context_options", "doc_to_target": "continuation"},
    ),
    "lambada_openai": (
        "lambada.jsonl",
        {"output_type": "loglikelihood", "doc_to_text": "context", "doc_to_target": "{{' ' + continuation}}"},
    ),
}


def task_file(name: str, folder: Path) -> Path | None:
    return folder / _LOCAL[name][0] if name in _LOCAL and (folder / _LOCAL[name][0]).is_file() else None


def local_task(name: str, metric: str, file: Path) -> dict[str, Any]:
    return _LOCAL[name][1] | {
        "task": f"{name}_local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(file)}},
        "test_split": "test",
        "metric_list": [{"metric": metric, "aggregation": "mean", "higher_is_better": True}],
    }
