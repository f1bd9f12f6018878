"""Notes of claims against endpoints whose keys may be spent though no file appeared.

The ledger knows a checkpoint again by its weights. An endpoint has none, and may learn a claim's keys once
they are public, so its note lasts only until the file is there. A note holds no secret.
"""

from pathlib import Path

from pydantic import NonNegativeInt

from pree_hf.errors import KeysError
from pree_hf.keys import draw
from pree_hf.keys.documents import Document
from pree_hf.storage import write_private
from pree_hf.suspects.base import Rendering, Suspect
from pree_hf.verification.candidates import Candidate


class Note(Document):
    indices: list[NonNegativeInt]
    rendering: Rendering


class UnfinishedClaims:
    """Those of one key set."""

    def __init__(self, candidate: Candidate) -> None:
        self._folder, self._name = candidate.keyring.folder / "unfinished-claims", candidate.keys.commitment

    def __bool__(self) -> bool:
        return bool(self._paths())

    def against(self, suspect: Suspect) -> Note | None:
        path = self._path(suspect)
        return _read(path) if path.exists() else None

    def begin(self, suspect: Suspect, indices: list[int], rendering: Rendering) -> None:
        """Call this before the keys are spent. A note on another suspect lapses if it has any of them."""
        for path in self._paths():
            if path != self._path(suspect) and not set(indices).isdisjoint(_read(path).indices):
                path.unlink(missing_ok=True)
        if suspect.host:
            note = Note(format_version=1, indices=indices, rendering=rendering)
            try:
                write_private(self._path(suspect), note.to_bytes(), replace=True)
            except OSError as error:
                raise KeysError(f"Cannot write to {self._folder}: {error.strerror}.") from None

    def end(self, suspect: Suspect) -> None:
        self._path(suspect).unlink(missing_ok=True)

    def _paths(self) -> list[Path]:
        return list(self._folder.glob(f"{self._name}-*.json"))

    def _path(self, suspect: Suspect) -> Path:
        name = draw.digest("suspect", ascii((suspect.name, suspect.served))).hex()[:16]
        return self._folder / f"{self._name}-{name}.json"


def _read(path: Path) -> Note:
    return Note.from_bytes(path.read_bytes(), f"The note {path}, which can be deleted,")
