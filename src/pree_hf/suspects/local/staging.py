"""A scratch folder that holds only those of a suspect's files and settings that are safe to load.

The libraries act on whatever they find beside the weights, and on settings that name code, kernels or paths.
"""

import json
import re
import shutil
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

from huggingface_hub import constants, is_offline_mode

from pree_hf.errors import ModelError
from pree_hf.models.checkpoints import ADAPTER_CONFIG, TOKENIZER_FILES, Checkpoint
from pree_hf.models.source import Source, locate
from pree_hf.storage import Location, cache_folder, file_within

MAX_COUNT = 4096
_MAX_TOKENIZER_BYTES = 256 * 2**20

_NAMES_CODE_OR_PATHS = re.compile(
    r"auto_map(ping)?|trust_remote_code|transformers_weights|init_inputs|vocab|merges|.*_files?"
    r"|_?(attn|experts)_implementation.*|(kernel|fusion|distributed)_config|megatron_.*"
)
_TOKENIZER_CLASS = re.compile(r"(?!Auto|Rag)\w*(Tokenizer|TokenizerFast|Backend)")
# The libraries build one Python object for each of these before they read any weight.
_COUNTS = re.compile(
    r".*(n_|num_)\w*(layers?|experts|labels|blocks)|(de|en)coder_layers|depth|layer_replication"
)


def clean(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings without those that name code or paths. Refuses counts that no real model has."""
    kept = {}
    for name, value in settings.items():
        if _NAMES_CODE_OR_PATHS.fullmatch(str(name)):
            continue
        if name == "tokenizer_class" and not _TOKENIZER_CLASS.fullmatch(str(value)):
            continue
        if _COUNTS.fullmatch(str(name)) and _total(value) > MAX_COUNT:
            raise ModelError(f"Its config declares a huge model: {name:.60} is over {MAX_COUNT:,}.")
        kept[name] = clean(value) if isinstance(value, dict) else value
    return kept


def stage_files(checkpoint: Checkpoint, names: list[str], stage: Path) -> None:
    folder = checkpoint.fetch(*names)
    stage.mkdir(exist_ok=True)
    for name in names:
        original = _contained(folder / name, checkpoint)
        try:
            (stage / name).symlink_to(original)
        except OSError:
            # Windows lets only administrators make links.
            shutil.copyfile(original, stage / name)


def stage_settings(checkpoint: Checkpoint, name: str, stage: Path) -> dict[str, Any]:
    """Stage a cleaned JSON file, and return it as it was."""
    _contained(checkpoint.fetch(name) / name, checkpoint)
    settings = checkpoint.read_json(name)
    stage.mkdir(exist_ok=True)
    (stage / name).write_text(json.dumps(clean(settings)))
    return settings


def stage_tokenizer(checkpoint: Checkpoint, stage: Path) -> None:
    for name in filter(checkpoint.has, TOKENIZER_FILES):
        if name in ("tokenizer_config.json", "special_tokens_map.json"):
            stage_settings(checkpoint, name, stage)
            continue
        stage_files(checkpoint, [name], stage)
        if (stage / name).stat().st_size > _MAX_TOKENIZER_BYTES:
            raise ModelError(f"Its {name} is larger than {_MAX_TOKENIZER_BYTES >> 20} MB.")


def stage_adapter_settings(checkpoint: Checkpoint, stage: Path) -> None:
    settings = stage_settings(checkpoint, ADAPTER_CONFIG, stage)
    # Some other kinds load further repos, or change the prompt instead of the weights.
    if (kind := settings.get("peft_type")) not in ("LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "VERA"):
        raise ModelError(f"It is an adapter of the kind {kind!r:.40}, which is not loaded. Verify its base.")


def _contained(path: Path, checkpoint: Checkpoint) -> Path:
    root = checkpoint.source.folder
    if target := (file_within(root, path.relative_to(root).as_posix()) if root else path.resolve()):
        return target
    raise ModelError(f"Its {path.name} is a link that leaves its folder. Put its own file in its place.")


def _total(value: Any) -> float:
    if isinstance(value, list):
        return sum(map(_total, value))
    return abs(value) if isinstance(value, int | float) else 0


def scratch_folder() -> TemporaryDirectory[str]:
    """In the cache if possible: offloaded weights go here, and the system's own folder is often in memory."""
    return TemporaryDirectory(prefix="suspect-", dir=cache_folder() if _is_writable(cache_folder()) else None)


def locate_anywhere(name: Location, revision: str | None = None) -> Source:
    return locate(name, revision, **({} if Path(name).expanduser().is_dir() else hub_options()))


def hub_options() -> dict[str, Any]:
    """Downloads go to a temporary folder for a user whose home cannot be written."""
    if is_offline_mode() or _is_writable(Path(constants.HF_HUB_CACHE)):
        return {}
    return {"cache_dir": _downloads().name}


@cache
def _downloads() -> TemporaryDirectory[str]:
    """Removed when the program ends."""
    return TemporaryDirectory(prefix="pree-hf-downloads-")


def _is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True
