"""The files beside the weights: the source's unless the tokenizer has outdated them, and no local paths."""

import json
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from transformers import PreTrainedTokenizerBase

from pree_hf.errors import ModelError
from pree_hf.models.chat import tekken_behind
from pree_hf.models.checkpoints import is_tokenizer_file
from pree_hf.models.loading import explain_loading, load_tokenizer
from pree_hf.storage import walk

_TEKKEN = "tekken.json"
# Saving a tokenizer writes what these hold anew, and the old ones would overrule it.
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tokenizer.json")

# What transformers notes about the place that it loaded from.
_LOADING_NOTES = ("_name_or_path", "name_or_path", "is_local", "local_files_only", "offload_folder")


def write_files(folder: Path, files: dict[str, bytes], tokenizer: PreTrainedTokenizerBase) -> None:
    """A tokenizer that is the source's keeps its files byte for byte. `folder` already has the config."""
    theirs = {name: content for name, content in files.items() if is_tokenizer_file(name)}
    ours = _saved(tokenizer)
    with tempfile.TemporaryDirectory() as scratch:
        _write(Path(scratch), theirs)
        shutil.copy(folder / "config.json", scratch)
        original = None
        # If they do not load, the tokenizer that is being saved did not come from these files.
        with suppress(ModelError), explain_loading(scratch):
            original = load_tokenizer(Path(scratch)) if theirs else None
        if original is None:
            tekken = tekken_behind(tokenizer)
            theirs = ours | ({_TEKKEN: tekken.read_bytes()} if tekken else {})
        elif _saved(original) != ours:
            theirs = {name: theirs[name] for name in _still_true(theirs, original, tokenizer)} | ours
    _write(folder, {name: content for name, content in files.items() if not is_tokenizer_file(name)} | theirs)


def _still_true(
    names: dict[str, bytes], original: PreTrainedTokenizerBase, changed: PreTrainedTokenizerBase
) -> list[str]:
    old, new = original.get_vocab(), changed.get_vocab()
    same_template = changed.chat_template in (None, original.chat_template)

    def holds(name: str) -> bool:
        if name == "chat_template.json":
            return same_template
        if name == _TEKKEN:
            # It is loaded in place of all the others, and has no room for a template or for added tokens.
            return same_template and old == new
        return name not in _SETTINGS and not name.endswith(".jinja") and old.items() <= new.items()

    return list(filter(holds, names))


def _saved(tokenizer: PreTrainedTokenizerBase) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        tokenizer.save_pretrained(folder)
        remove_local_paths(folder)
        return {name: (folder / name).read_bytes() for name in walk(folder)}


def _write(folder: Path, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def remove_local_paths(folder: Path) -> None:
    """Configs collect the paths of the machines they pass through, and with them user and project names."""
    for path in folder.glob("*config.json"):
        content = path.read_bytes()
        cleaned = json.loads(content, object_hook=_without_paths)
        if cleaned != json.loads(content):
            path.write_bytes(json.dumps(cleaned, indent=2, ensure_ascii=False).encode() + b"\n")


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    def is_local(name: str, value: Any) -> bool:
        is_path = name.endswith(("_file", "_path", "_dir", "_folder")) and isinstance(value, str)
        absolute = is_path and (PurePosixPath(value).is_absolute() or PureWindowsPath(value).is_absolute())
        return absolute or name in _LOADING_NOTES

    return {name: value for name, value in settings.items() if not is_local(name, value)}
