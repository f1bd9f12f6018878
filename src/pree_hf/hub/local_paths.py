"""Taking the paths of local machines out of a model's configs before they are published."""

import json
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

# What transformers notes about the place that it loaded from.
_LOADING_NOTES = ("_name_or_path", "name_or_path", "is_local", "local_files_only", "offload_folder")


def remove_local_paths(folder: Path) -> None:
    """Configs collect the paths of the machines they pass through, and with them user and project names."""
    for path in folder.glob("*config.json"):
        content = path.read_bytes()
        cleaned = json.loads(content, object_hook=_without_paths)
        if cleaned != json.loads(content):
            path.write_bytes(json.dumps(cleaned, indent=2, ensure_ascii=False).encode() + b"\n")


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    def is_path(name: str, value: Any) -> bool:
        return (
            name.endswith(("_file", "_path", "_dir", "_folder"))
            and isinstance(value, str)
            and (PurePosixPath(value).is_absolute() or PureWindowsPath(value).is_absolute())
        )

    return {
        name: value
        for name, value in settings.items()
        if name not in _LOADING_NOTES and not is_path(name, value)
    }
