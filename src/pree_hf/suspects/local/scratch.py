"""Where a suspect's files go, also for a user whose home cannot be written."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

from huggingface_hub import constants, is_offline_mode

from pree_hf.models.source import Source, locate
from pree_hf.storage import Location, cache_folder


def scratch_folder() -> TemporaryDirectory[str]:
    """In the cache if possible: offloaded weights go here, and the system's own folder is often in memory."""
    return TemporaryDirectory(prefix="suspect-", dir=cache_folder() if _is_writable(cache_folder()) else None)


def locate_anywhere(name: Location, revision: str | None = None) -> Source:
    return locate(name, revision, **({} if Path(name).expanduser().is_dir() else hub_options()))


def hub_options() -> dict[str, Any]:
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
