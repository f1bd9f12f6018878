"""Claims against endpoints: showing a host no more keys than one takes, and resuming an interrupted one."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from pydantic import NonNegativeInt
from scipy.stats import betabinom

from pree_hf.errors import KeysError, ModelError
from pree_hf.keys import draw
from pree_hf.keys.claim import SPARES
from pree_hf.keys.documents import Document
from pree_hf.storage import write_private
from pree_hf.suspects.base import Rendering, Suspect
from pree_hf.verification.candidates import Candidate

# No more keys are shown once a claim has become less likely than this.
_HOPELESS = 0.01
_FAILURES_IN_A_ROW = 3


def ask_sparingly(
    suspect: Suspect, candidate: Candidate, indices: Sequence[int], rendering: Rendering, needed: int
) -> tuple[list[int], int]:
    """The hits, and how many keys were answered at all. Raises if failures left it short of `needed`."""
    assert suspect.host
    keys, seen = candidate.keys, candidate.ledger.seen_by(suspect.host)
    old, new = [i for i in indices if i in seen], [i for i in indices if i not in seen]
    outcomes: dict[int, bool | None] = {}
    broke_off = False

    def hits() -> list[int]:
        return [index for index, hit in outcomes.items() if hit]

    # Keys that the host has seen cost nothing more. It may block them, so they predict nothing of new ones.
    for group in (old, new):
        tally: Counter[bool | None] = Counter()
        failures = 0
        for place, index in enumerate(group):
            short = needed - len(hits())
            if short == -SPARES or (group is new and _is_hopeless(short, len(new) - place, tally)):
                break
            candidate.keyring.record_seen(keys, suspect.host, [index])
            try:
                [outcomes[index]] = suspect.hits(keys, rendering, [keys.keys[index]])
            except ModelError:
                if short > 0:
                    raise
                break
            tally[outcomes[index]] += 1
            failures = failures + 1 if outcomes[index] is None else 0
            if failures == _FAILURES_IN_A_ROW:
                broke_off = group is new
                break

    failed = list(outcomes.values()).count(None)
    if len(hits()) < needed and (broke_off or len(hits()) + failed >= needed):
        raise ModelError(
            f"It matches, but {failed} of {len(outcomes)} queries failed, which leaves too few answers for a "
            "claim. No key was spent. Try again."
        )
    return hits(), len(outcomes) - failed


def _is_hopeless(short: int, left: int, tally: Counter[bool | None]) -> bool:
    return bool(betabinom.sf(short - 1, left, tally[True] + 1, tally[False] + 1) < _HOPELESS)


class Note(Document):
    indices: list[NonNegativeInt]
    rendering: Rendering


class UnfinishedClaims:
    """Notes of one key set's claims whose keys may be spent though no file appeared. They hold no secret.

    The ledger knows a checkpoint again by its weights. An endpoint has none, and may learn a claim's keys
    once they are public, so its note lasts only until the file is there.
    """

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
