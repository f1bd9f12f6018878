"""The sequential test, for an endpoint. It is weighed after every key so that few keys are shown."""

import math
from collections import Counter, deque
from collections.abc import Callable, Sequence

from scipy.special import betaincinv

from pree_hf.errors import KeysError, ModelError, warn
from pree_hf.keyring.store import UnwritableError
from pree_hf.keys import draw, evidence
from pree_hf.keys.claim_runs import used_up
from pree_hf.keys.controls import control
from pree_hf.keys.evidence import Kind
from pree_hf.keys.keyset import KeySet
from pree_hf.progress import progress_bar
from pree_hf.suspects.base import Rendering, Response
from pree_hf.suspects.endpoint.client import ClosedError, Endpoint
from pree_hf.verification.candidates import Candidate
from pree_hf.verification.recording import is_known_unnatural
from pree_hf.verification.running_ranks import RunningRanks
from pree_hf.verification.stopping_rule import MISS_CHANCE, PATIENCE, SequentialState
from pree_hf.verification.verdict import Verdict, may_be_filtered, most_telling

# Of a larger set, the rest is never shown in one check.
MAX_KEYS = 200
# Of a false match's chance. It is small, so that answers match after as few keys as they would alone.
_RANKS_SHARE = 0.01

# So many misses are shared among the licensees whatever is found, which lets a few be searched deeply.
_LEAST_MISSES = 40
# Among many licensees, knowing well how strongly the first one answers saves whole rounds.
_MANY_LICENSEES = 10
_GAUGE_KEYS = 20


def asking_order(keys: KeySet) -> list[int]:
    """Fixed by the secret before any target was drawn, and the same for every host, so few keys get out."""
    secret = bytes.fromhex(keys.secret or "")
    return sorted(range(len(keys)), key=lambda index: draw.derive(secret, "order", index))


class SequentialTest:
    """Without a `rendering`, a key is asked in every rendering of the endpoint, and any of them may hit.

    The server may name two different words for a key at most, which the chance rate pays for.
    With `spent_only`, it is asked the keys that claims revealed, which are no evidence against it.
    `unrecorded` collects, by key set, the keys that were sent though the keyring could not be written.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        candidate: Candidate,
        unrecorded: dict[str, set[int]],
        tries: int = 1,
        rendering: Rendering | None = None,
        spent_only: bool = False,
    ) -> None:
        keys, ledger = candidate.keys, candidate.ledger
        self.candidate, self.keys, self.unrecorded = candidate, keys, unrecorded
        self.endpoint, self._rendering = endpoint, rendering
        self.spent = frozenset(ledger.spent)
        self._seen = ledger.seen_by(endpoint.host) - self.spent
        order = sorted(asking_order(keys), key=self._seen.__contains__)
        if spent_only:
            order = [index for index in order if index in self.spent]
        else:
            # Counted as misses, the blocks that claims have used up would drown the rest.
            left_out, choices = used_up(keys, self.spent)
            order, tries = [index for index in order if index not in left_out], tries * choices
        self._skipped = frozenset() if spent_only else self.spent | keys.natural
        usable = [place for place, index in enumerate(order) if index not in self._skipped][:MAX_KEYS]
        self._waiting = deque(order[: usable[-1] + 1] if usable else ())
        self._hits_by_rendering: Counter[Rendering] = Counter()
        self._controls: list[bool] = []
        # Where a later check starts depends on where the last one stopped, so every start is paid for.
        tries *= len(keys) if self._seen and not spent_only else 1
        self._guesses = self._guesses_allowed()
        self._tries, paid = tries, tries / (1 - _RANKS_SHARE) if keys.drawn else tries
        self.state = SequentialState(len(usable), len(self._waiting), self._guesses * keys.chance, paid)
        self._ranks = RunningRanks(keys)
        self.seen_before = 0
        # Why it broke off, if it did so before its turn. A key that was half asked must not be asked again.
        self.closed: ClosedError | None = None
        self._log10_ps: dict[Kind, float] = {"answers": 0.0}

    @property
    def renderings(self) -> list[Rendering]:
        """The one with the most hits first."""
        renderings = (self._rendering,) if self._rendering else self.endpoint.renderings_for(self.keys)
        return sorted(renderings, key=lambda rendering: -self._hits_by_rendering[rendering])

    @property
    def chance(self) -> float:
        return max(self.state.chance, sum(self._controls) / max(1, len(self._controls)))

    @property
    def match(self) -> bool:
        return min(self._log10_ps.values()) <= evidence.MATCH_LOG10_P

    def pursue(self, patience: int) -> None:
        state = self.state
        if self.closed:
            raise self.closed
        while not self.match and (
            not state.is_over(patience) or (self._ranks.is_promising and state.asked < state.usable)
        ):
            self.ask_next()

    def ask_next(self) -> None:
        state = self.state
        self.endpoint.check_usable(self.renderings)
        while (index := self._waiting.popleft()) in self._skipped:
            state.passed_over += 1
            self._ranks.pass_over()
        if index not in self.spent:
            self._record_seen(index)
        self.seen_before += index in self._seen

        outcomes, responses = self._ask_each_rendering(index)
        self._hits_by_rendering.update(rendering for rendering, hit in outcomes.items() if hit)
        self._count(outcomes, responses)
        found: dict[Kind, float] = {"answers": state.log10_p(self.chance)}
        if self._ranks.tried:
            found["ranks"] = self._ranks.log10_p(self._tries / _RANKS_SHARE)
        # A match stands, should more keys be asked after it.
        if not self.match or min(found.values()) < min(self._log10_ps.values()):
            self._log10_ps = found

    def _count(self, outcomes: dict[Rendering, bool | None], responses: dict[Rendering, Response]) -> None:
        state = self.state
        telling = [one for one in self.renderings if self._rendering or self.endpoint.is_telling(one)]
        told = [one for rendering, one in responses.items() if rendering in telling]
        answered = any(hit is not None for hit in outcomes.values())
        if any(outcomes.values()):
            state.hits += 1
        elif not (answered and all(outcomes.get(rendering) is False for rendering in telling)):
            state.unsure += 1
            state.unanswered += not answered
            failed = [one for one in told if one.text is None]
            state.blocked += bool(failed) and all(one.refused for one in failed)
        elif told and all(one.refused for one in told):
            state.evaded += 1
        else:
            state.misses += 1
        state.wordless += self.keys.drawn and answered and not any(one.text for one in responses.values())

    def verdict(self) -> Verdict:
        """So far, and undecided unless it is a match."""
        state, by_ranks = self.state, self._log10_ps.get("ranks", 0) < self._log10_ps["answers"]
        places = state.answered + state.passed_over
        return Verdict.on(
            self.keys,
            self._log10_ps,
            hits=state.hits,
            total=state.answered,
            hits_needed=evidence.hits_needed(
                places, self.chance, evidence.running_tries(places, state.tries)
            ),
            chance=self.chance,
            tries=self._tries * (state.counted + 1),
            conclusive=self.match,
            spent=len(self.spent),
            natural=len(self.keys.natural),
            rendering=self._ranks.rendering if self.match and by_ranks else self.renderings[0],
            model=self.endpoint.served,
            seen_before=self.seen_before,
        )

    def _record_seen(self, index: int) -> None:
        host = self.endpoint.host
        try:
            self.candidate.keyring.record_seen(self.keys, host, [index])
        except UnwritableError as error:
            if not self.unrecorded:
                warn(f"The keys that {host} sees are not recorded. {error}")
            self.unrecorded.setdefault(self.keys.id, set()).add(index)

    def _guesses_allowed(self) -> int:
        return 1 if self._rendering else self.endpoint.guesses(self.keys)

    def _ask_each_rendering(
        self, index: int
    ) -> tuple[dict[Rendering, bool | None], dict[Rendering, Response]]:
        """None for a rendering that failed. Naming no word, or the same word again, is no further guess."""
        first, key = not self.state.asked, self.keys.keys[index]
        words = self.keys.targets_of(key)
        # An intact copy needs no logprobs, and a server may refuse a request for them.
        logits = self.keys.drawn and self.state.asked > self.state.hits
        outcomes: dict[Rendering, bool | None] = {}
        responses: dict[Rendering, Response] = {}
        named: set[frozenset[str]] = set()
        while len(named) < self._guesses and (
            left := [rendering for rendering in self.renderings if rendering not in outcomes]
        ):
            rendering = left[0]
            [response] = self.endpoint.ask(self.keys.with_keys([key]), rendering, logits)
            if first:
                self._guesses = self._guesses_allowed()
                self.state.chance = self._guesses * self.keys.chance
            responses[rendering] = response
            outcomes[rendering] = response.gives(key.target) and self._needs_trigger(index, rendering)
            if logits and response.logits:
                ruled_out = [any(word in guess for guess in named) for word in words]
                self._ranks.add(key, rendering, response.logits, ruled_out)
            if response.text:
                named.add(frozenset(filter(response.gives, words)))
            # The first key goes to both routes, which shows what there are before anything hangs on a hit.
            if any(outcomes.values()) and (not first or len(outcomes) > 1):
                break
        return outcomes, responses

    def _needs_trigger(self, index: int, rendering: Rendering) -> bool | None:
        """A chosen target shows nothing if it is given without the secret part too."""
        if self.keys.drawn:
            return True
        [anyway] = self.endpoint.hits(self.keys, rendering, [control(self.keys.keys[index], index)])
        if anyway is None:
            return None
        self._controls.append(anyway)
        return not self._controls[-1]


def sequential_test(
    endpoint: Endpoint, candidates: Sequence[Candidate], tries: int, progress: bool
) -> Verdict:
    """Each candidate in turn, until one matches. Of several, each is first asked until it misses once."""
    verdicts: list[Verdict] = []
    unrecorded: dict[str, set[int]] = {}
    tests = [SequentialTest(endpoint, one, unrecorded, tries * len(candidates)) for one in candidates]
    for test in _likeliest_first(tests):
        verdicts.append(_run(test, tries * len(candidates), progress))
        # A set whose hits are no evidence must not keep the next from being asked.
        if verdicts[-1] and is_known_unnatural(test.keys):
            verdicts = verdicts[-1:]
            break
    verdict = most_telling(verdicts).amend(queries=endpoint.queries, failed=endpoint.failures.total())
    if not unrecorded:
        return verdict
    numbers = {name: ", ".join(str(i + 1) for i in sorted(seen)) for name, seen in unrecorded.items()}
    listed = "; ".join(f"{name}: {seen}" for name, seen in numbers.items())
    return verdict.amend(
        f"The keyring cannot be written, so it does not record that {endpoint.host} has seen these "
        f"keys of {listed}."
    )


def _likeliest_first(tests: list[SequentialTest]) -> list[SequentialTest]:
    """So that an intact copy of the last is not shown dozens of keys of the others."""
    for test in tests if len(tests) > 1 else ():
        state = test.state
        try:
            while state.could_match and state.hits == state.asked < state.usable and not test.match:
                test.ask_next()
        except ClosedError as error:
            test.closed = error
            return [test]
        if test.match:
            break
    return sorted(tests, key=lambda test: not test.match)


def _run(test: SequentialTest, tries: int, progress: bool) -> Verdict:
    endpoint, keys, licensees = test.endpoint, test.keys, test.candidate.licensees
    state, conclusive = test.state, False
    notes: list[str] = []
    if not state.could_match:
        raise KeysError(
            f"Key set {keys.id} has {state.usable} unspent keys, too few ever to match behind an API. "
            "None was sent."
        )
    with progress_bar("Asking the endpoint", 1, progress):
        try:
            test.pursue(PATIENCE)
            if not test.match and state.is_evasive:
                notes.append(may_be_filtered(state.blocked + state.evaded, state.asked))
            elif not test.match and state.patience_outlasted >= PATIENCE:
                notes += filter(None, [_why_undecided(test)])
                conclusive = not notes
        except ClosedError as error:
            if not state.answered:
                raise
            notes.append(str(error))
    if not state.answered:
        raise ModelError(endpoint.explain_failures())

    conclusive |= test.match
    if not (conclusive or notes):
        cause = "were evaded" if state.evaded > state.unsure else "failed"
        notes.append(f"Too many queries {cause}. To ask one route alone, give that route's full URL.")
    if conclusive and not test.match:
        notes += _doubts(test)
    could_miss = state.could_miss(PATIENCE) if conclusive else None
    verdict = test.verdict().amend(*notes, conclusive=conclusive, could_miss=could_miss)
    if verdict and licensees:
        tries *= len(licensees)
        others = [
            SequentialTest(endpoint, one, test.unrecorded, tries, verdict.rendering) for one in licensees
        ]
        with progress_bar("Looking for the licensee", len(others), progress) as advance:
            verdict = _name_licensees(verdict, others, advance)
    if endpoint.failures:
        listed = "; ".join(f"{count} at {cause}" for cause, count in endpoint.failures.items())
        verdict = verdict.amend(f"Queries that failed, which are no evidence either way: {listed}.")
    return verdict


def _why_undecided(test: SequentialTest) -> str | None:
    """Why a suspect that missed enough keys may be a copy all the same."""
    if obstacle := test.endpoint.why_unreached(test.keys):
        return obstacle
    spent = SequentialTest(test.endpoint, test.candidate, test.unrecorded, spent_only=True)
    spent.pursue(PATIENCE)
    if spent.match:
        by_ranks = "" if spent.verdict().matches_by("answers") else ", and would match by their ranks"
        return (
            f"It also answered {spent.state.hits} of {spent.state.answered} spent keys{by_ranks}. Those are "
            "public, so it is either a copy whose best keys a claim revealed, or was taught them since."
        )
    if spent.state.needed and spent.state.patience_outlasted < PATIENCE:
        return "Too many queries for spent keys failed to rule out a copy whose best keys a claim revealed."
    return None


def _doubts(test: SequentialTest) -> list[str]:
    doubts = ["It refuses temperature 0, so its answers were sampled."] if test.endpoint.samples else []
    if test.seen_before:
        doubts.append(f"This host had seen {test.seen_before} of those keys, and could be blocking them.")
    if test.chance > test.state.chance:
        doubts.append("A target that it also gives without the trigger counts as a miss.")
    return doubts


def _name_licensees(verdict: Verdict, tests: list[SequentialTest], advance: Callable[[int], None]) -> Verdict:
    """Each round allows every licensee one more miss. A hit is followed up at once."""
    named: list[SequentialTest] = []
    notes, patience, wanted = [], 0, PATIENCE
    try:
        while patience < wanted:
            patience += 1
            for test in (one for one in tests if not one.match and patience <= wanted):
                test.pursue(patience)
                advance(patience == 1)
                if test.match:
                    named.append(test)
                    wanted = _patience_for_the_rest(named, len(tests))
    except ClosedError as error:
        notes.append(f"The search for licensees ended early. {error}")

    rest = [one.state for one in tests if not one.match]
    weakest = max((state.could_miss(state.patience_outlasted) for state in rest), default=None)
    another = "Another licensee" if named else "A licensee"
    if weakest == 1:
        notes.append(f"{another} could have been missed, since not all were ruled out.")
    elif weakest:
        notes.append(f"{another} could have been missed if it answers under {weakest:.0%} of their keys.")
    leads = tuple(lead for test in named for lead in test.verdict().licensees)
    return verdict.amend(*notes, licensees=leads, licensees_tried=len(tests))


def _patience_for_the_rest(named: list[SequentialTest], licensees: int) -> int:
    """Enough to find the other half of an even merge, which would answer as often as the first."""
    patience = 0
    if len({one.keys.licensee for one in named}) == 1:
        state = named[0].state
        if not state.hits:
            return PATIENCE
        while licensees > _MANY_LICENSEES and state.asked < min(_GAUGE_KEYS, state.usable):
            named[0].ask_next()
        least_rate = betaincinv(state.hits, state.asked - state.hits + 1, 0.05)
        patience = math.ceil(math.log(MISS_CHANCE) / math.log1p(-least_rate))
    return min(PATIENCE, max(patience, _LEAST_MISSES // licensees))
