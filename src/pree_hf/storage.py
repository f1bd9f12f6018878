"""Where this package keeps things, and writes that are whole or absent."""

import os
import tempfile
from pathlib import Path

import platformdirs

Location = str | os.PathLike[str]


def keyring_folder() -> Path:
    home = os.environ.get("PREE_HF_HOME")
    return (Path(home).expanduser() if home else platformdirs.user_data_path("pree-hf")) / "keyring"


def cache_folder() -> Path:
    home = os.environ.get("PREE_HF_HOME")
    return Path(home).expanduser() / "cache" if home else platformdirs.user_cache_path("pree-hf")


def write_private(path: Path, content: bytes, *, replace: bool = False) -> None:
    """Write a file of mode 0600 in one step. Raises `FileExistsError` unless `replace` is set."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".", suffix=".partial")
    partial = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if not replace:
            # Claiming the name is atomic on every file system, unlike a hard link.
            path.touch(mode=0o600, exist_ok=False)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
