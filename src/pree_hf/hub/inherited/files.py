"""Writing the source's files beside a saved model, but for those that its tokenizer has outdated."""

import shutil
import tempfile
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from pree_hf.errors import ModelError
from pree_hf.hub.local_paths import remove_local_paths
from pree_hf.models.chat import tekken_behind
from pree_hf.models.checkpoints import is_tokenizer_file
from pree_hf.models.loading import explain_loading, load_tokenizer

_TEKKEN = "tekken.json"
# Saving a tokenizer writes what these hold anew, and the old ones would overrule it.
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tokenizer.json")


def write_files(folder: Path, files: dict[str, bytes], tokenizer: PreTrainedTokenizerBase) -> None:
    """A tokenizer that is the source's keeps its files byte for byte. `folder` already has the config."""
    theirs = {name: content for name, content in files.items() if is_tokenizer_file(name)}
    ours = _saved(tokenizer)
    with tempfile.TemporaryDirectory() as scratch:
        _write(Path(scratch), theirs)
        shutil.copy(folder / "config.json", scratch)
        original = _load(Path(scratch)) if theirs else None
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


def _load(folder: Path) -> PreTrainedTokenizerBase | None:
    try:
        with explain_loading(folder):
            return load_tokenizer(folder)
    except ModelError:
        # Then the tokenizer that is being saved did not come from these files.
        return None


def _saved(tokenizer: PreTrainedTokenizerBase) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        tokenizer.save_pretrained(folder)
        remove_local_paths(folder)
        paths = filter(Path.is_file, folder.rglob("*"))
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _write(folder: Path, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
