"""Claims against endpoints: showing a host no more keys than one takes, and resuming an interrupted one."""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydantic import NonNegativeInt

from pree_hf.claims.selection import FEWEST_SAFE_SPARES, by_answers, cheapest
from pree_hf.errors import KeysError, ModelError
from pree_hf.keys import draw
from pree_hf.keys.claim_runs import SPARES, Runs, within
from pree_hf.keys.documents import Document
from pree_hf.storage import write_private
from pree_hf.suspects.base import Rendering, Suspect
from pree_hf.verification.candidates import Candidate

# No more keys are shown once a claim has become less likely than this.
_HOPELESS = 0.01
_FAILURES_IN_A_ROW = 3
# So many hits among the first keys are worth asking more without a verdict.
PROMISING_HITS = 2


class SparingQuestions:
    """Puts `indices` to one endpoint, each at most once in a rendering, and records them before they go."""

    def __init__(self, candidate: Candidate, runs: Runs, indices: Sequence[int]) -> None:
        self._candidate, self._runs, self._indices = candidate, runs, sorted(indices)
        # The keys that the host first saw here.
        self._shown: set[int] = set()
        self._outcomes: defaultdict[Rendering, dict[int, bool | None]] = defaultdict(dict)

    def score(self, rendering: Rendering) -> tuple[list[int], int]:
        """The hits so far, and how many keys were answered at all."""
        outcomes = self._outcomes[rendering]
        return _having(outcomes, True), len(outcomes) - len(_having(outcomes, None))

    def best_rendering(self, suspect: Suspect) -> Rendering:
        """The one in which it hits most of the first few keys."""
        first, hits = self._order(suspect)[: SPARES + PROMISING_HITS], Counter[Rendering]()
        # An endpoint's renderings change as it finds out which routes the server has.
        while untried := [one for one in suspect.renderings_for(self._candidate.keys) if one not in hits]:
            # Raw text loses the fewest keys.
            rendering = min(untried, key=lambda one: one != "text")
            hits[rendering] = 0
            for index in first:
                if (outcome := self._ask(suspect, index, rendering)) is None:
                    break
                hits[rendering] += outcome
            if hits[rendering] == len(first):
                break
        return max(hits, key=hits.__getitem__, default="text")

    def hits(self, suspect: Suspect, rendering: Rendering) -> list[int]:
        """Asks until a run proves a claim, or none is likely to. Raises if failures left all runs short."""
        seen, outcomes = self._seen_before(suspect), self._outcomes[rendering]
        waiting = deque(index for index in self._order(suspect) if outcomes.get(index) is None)
        failures, broke_off = 0, False
        while waiting:
            hits, unasked = _having(outcomes, True), sorted(waiting)
            # The host may block keys that it has seen, so those predict nothing of new ones.
            tally = Counter(outcome for index, outcome in outcomes.items() if index not in seen)
            if proved := self._proved(hits):
                if self._is_enough(proved, hits, unasked):
                    break
            elif waiting[0] not in seen and self._is_hopeless(hits, unasked, tally):
                break
            index = waiting.popleft()
            try:
                failures = failures + 1 if self._ask(suspect, index, rendering) is None else 0
            except ModelError:
                if not proved:
                    raise
                break
            if failures == _FAILURES_IN_A_ROW:
                if broke_off := index not in seen:
                    break
                waiting, failures = deque(index for index in waiting if index not in seen), 0

        hits, failed = _having(outcomes, True), _having(outcomes, None)
        if not self._proved(hits) and (broke_off or self._proved(sorted(hits + failed))):
            raise ModelError(
                f"{len(failed)} of {len(outcomes)} queries failed, which leaves too few answers for a claim. "
                "No key was spent. Try again."
            )
        return hits

    def _seen_before(self, suspect: Suspect) -> frozenset[int]:
        assert suspect.host
        return self._candidate.ledger.seen_by(suspect.host) - self._shown

    def _order(self, suspect: Suspect) -> list[int]:
        """Block by block, from where an intact copy's claim would lie. Keys that the host has seen lead."""
        runs, seen = self._runs, self._seen_before(suspect)
        best = cheapest(runs, by_answers(runs, self._indices, "text"), self._indices)
        first = runs.block_of(best.indices[0]) if best else 0

        def place(index: int) -> tuple[bool, int, bool]:
            distance = runs.block_of(index) - first
            return distance < 0, abs(distance), index not in seen

        return sorted(self._indices, key=place)

    def _ask(self, suspect: Suspect, index: int, rendering: Rendering) -> bool | None:
        assert suspect.host
        keys = self._candidate.keys
        if index not in self._candidate.ledger.seen_by(suspect.host):
            self._candidate.keyring.record_seen(keys, suspect.host, [index])
            self._shown.add(index)
        [self._outcomes[rendering][index]] = suspect.hits(keys, rendering, [keys.keys[index]])
        return self._outcomes[rendering][index]

    def _proved(self, hits: Sequence[int], spares: int = 0) -> range | None:
        """The shortest run that these hits prove a claim in."""
        return next((run for run in self._runs.usable if self._runs.spares(hits, run) >= spares), None)

    def _is_enough(self, proved: range, hits: Sequence[int], unasked: Sequence[int]) -> bool:
        if within(unasked, proved):
            return self._runs.spares(hits, proved) >= SPARES
        # For one block, more spares would cost the block of a later claim.
        return self._runs.is_one_block(proved) or bool(self._proved(hits, FEWEST_SAFE_SPARES))

    def _is_hopeless(self, hits: Sequence[int], unasked: Sequence[int], tally: Counter[bool | None]) -> bool:
        runs = self._runs.usable
        short = np.array([-self._runs.spares(hits, run) for run in runs])
        left = np.array([len(within(unasked, run)) for run in runs])
        # An intact copy may miss its few keys right at the start.
        if tally[False] <= SPARES:
            return bool((short > left).all())
        from scipy.stats import betabinom  # slow to import, and seldom needed

        return bool((betabinom.sf(short - 1, left, tally[True] + 1, tally[False] + 1) < _HOPELESS).all())


def _having(outcomes: dict[int, bool | None], wanted: bool | None) -> list[int]:
    return sorted(index for index, outcome in outcomes.items() if outcome is wanted)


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
