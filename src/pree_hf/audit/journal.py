"""Finished rows on disk, so that a second run goes on where the first stopped."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from pydantic import ValidationError

from pree_hf.audit.bench import Step
from pree_hf.audit.results import Row
from pree_hf.storage import cache_folder, write_private

# Raised whenever the same inputs come to give another row.
_RECIPE = 2


class Journal:
    """One file a row, named by all that decides it. Rows hold no secret."""

    def __init__(self, subject: Sequence[object]) -> None:
        self._folder = cache_folder() / "audits" / _digest([_RECIPE, version("pree-hf"), subject])

    def find(self, step: Step) -> Row | None:
        """None if the file is absent or damaged."""
        try:
            return Row.model_validate_json(self._path(step).read_bytes())
        except (OSError, ValidationError):
            return None

    def record(self, step: Step, row: Row) -> None:
        """A cache that cannot be written only costs time."""
        with suppress(OSError):
            write_private(self._path(step), row.model_dump_json().encode(), replace=True)

    def _path(self, step: Step) -> Path:
        return self._folder / f"{_digest([step.id, step.name, step.inputs])}.json"


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]
