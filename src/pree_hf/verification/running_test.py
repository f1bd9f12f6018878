"""The test of one key set at an endpoint. It is weighed after every key, so that few keys are shown."""

from collections import Counter, deque
from dataclasses import dataclass, field

from pree_hf.errors import warn
from pree_hf.keyring.store import UnwritableError
from pree_hf.keys import draw, evidence
from pree_hf.keys.claim_runs import used_up
from pree_hf.keys.controls import control
from pree_hf.keys.evidence import Kind
from pree_hf.keys.keyset import KeySet
from pree_hf.suspects.base import Rendering, Response
from pree_hf.suspects.endpoint.client import Endpoint
from pree_hf.verification.candidates import Candidate
from pree_hf.verification.running_ranks import RunningRanks
from pree_hf.verification.stopping_rule import MISSES_A_HIT, SequentialState
from pree_hf.verification.verdict import Verdict

# Of a larger set, the rest is never shown in one check.
MAX_KEYS = 200
# Of a false match's chance. It is small, so that answers match after as few keys as they would alone.
_RANKS_SHARE = 0.01


def asking_order(keys: KeySet) -> list[int]:
    """Fixed by the secret before any target was drawn, and the same for every host, so few keys get out."""
    secret = bytes.fromhex(keys.secret or "")
    return sorted(range(len(keys)), key=lambda index: draw.derive(secret, "order", index))


@dataclass
class Visit:
    """What all the tests of one check share."""

    endpoint: Endpoint
    keys_sent: int = 0
    # By key set, the keys that were sent though the keyring could not be written.
    unrecorded: dict[str, set[int]] = field(default_factory=dict)

    def record_seen(self, candidate: Candidate, index: int) -> None:
        host = self.endpoint.host
        try:
            candidate.keyring.record_seen(candidate.keys, host, [index])
        except UnwritableError as error:
            if not self.unrecorded:
                warn(f"The keys that {host} sees are not recorded. {error}")
            self.unrecorded.setdefault(candidate.keys.id, set()).add(index)


@dataclass
class _Asking:
    """One key on its way through the renderings."""

    index: int
    logits: bool
    # A check's first key goes to both routes, which shows what there are before anything hangs on a hit.
    explores: bool
    # None for a rendering that failed.
    outcomes: dict[Rendering, bool | None] = field(default_factory=dict)
    responses: dict[Rendering, Response] = field(default_factory=dict)
    # Naming no word, or the same word again, is no further guess.
    named: set[frozenset[str]] = field(default_factory=set)


class RunningTest:
    """Without a `rendering`, a key is asked in every rendering of the endpoint, and any of them may hit.

    The server may name two different words for a key at most, which the chance rate pays for.
    With `spent_only`, it is asked the keys that claims revealed, which are no evidence against it.
    """

    def __init__(
        self,
        visit: Visit,
        candidate: Candidate,
        tries: int = 1,
        rendering: Rendering | None = None,
        spent_only: bool = False,
        misses_a_hit: int = MISSES_A_HIT,
    ) -> None:
        keys, ledger = candidate.keys, candidate.ledger
        self.candidate, self.keys, self.rendering = candidate, keys, rendering
        self.visit, self.endpoint = visit, visit.endpoint
        self.spent = frozenset(ledger.spent)
        self._seen = ledger.seen_by(self.endpoint.host) - self.spent
        # A host that has seen a prefix can block every key that shares it.
        self._seen_prefixes = {key.prefix for index, key in enumerate(keys) if index in self._seen} - {""}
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
        self._paused: _Asking | None = None
        self.hits_by_rendering: Counter[Rendering] = Counter()
        self._controls: list[bool] = []
        # Where a later check starts depends on where the last one stopped, so every start is paid for.
        tries *= len(keys) if self._seen and not spent_only else 1
        self._tries, paid = tries, tries / (1 - _RANKS_SHARE) if keys.drawn else tries
        self.state = SequentialState(len(usable), len(self._waiting), 0, paid, misses_a_hit=misses_a_hit)
        self._settle_guesses()
        self.ranks = RunningRanks(keys)
        self.seen_before = 0
        self._log10_ps: dict[Kind, float] = {"answers": 0.0}

    @property
    def renderings(self) -> list[Rendering]:
        """The one with the most hits first."""
        renderings = (self.rendering,) if self.rendering else self.endpoint.renderings_for(self.keys)
        return sorted(renderings, key=lambda rendering: -self.hits_by_rendering[rendering])

    @property
    def best_rendering(self) -> Rendering:
        by_ranks = self._log10_ps.get("ranks", 0) < self._log10_ps["answers"]
        return self.ranks.rendering if self.match and by_ranks else self.renderings[0]

    @property
    def chance(self) -> float:
        return max(self.state.chance, sum(self._controls) / max(1, len(self._controls)))

    @property
    def match(self) -> bool:
        return min(self._log10_ps.values()) <= evidence.MATCH_LOG10_P

    @property
    def is_paused(self) -> bool:
        return self._paused is not None

    def is_open(self, patience: int) -> bool:
        """Whether it is worth another question."""
        state = self.state
        return not self.match and (
            self.is_paused
            or not state.is_over(patience)
            or (self.ranks.is_promising and state.asked < state.usable)
        )

    def pursue(self, patience: int) -> None:
        while self.is_open(patience):
            self.ask_next()

    def ask_next(self, pause: bool = False) -> None:
        """With `pause`, a key that misses in one rendering gets the next one from the next call."""
        asking, self._paused = self._paused or self._begin(), None
        while rendering := self._next_rendering(asking):
            self._ask(asking, rendering)
            missed = asking.outcomes[rendering] is False and not asking.responses[rendering].refused
            if pause and missed and not asking.explores and self._next_rendering(asking):
                self._paused = asking
                return

        self.hits_by_rendering.update(rendering for rendering, hit in asking.outcomes.items() if hit)
        self._count(asking.outcomes, asking.responses)
        found: dict[Kind, float] = {"answers": self.state.log10_p(self.chance)}
        if self.ranks.tried:
            found["ranks"] = self.ranks.log10_p(self._tries / _RANKS_SHARE)
        # A match stands, should more keys be asked after it.
        if not self.match or min(found.values()) < min(self._log10_ps.values()):
            self._log10_ps = found

    def verdict(self) -> Verdict:
        """So far, and undecided unless it is a match."""
        state = self.state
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
            rendering=self.best_rendering,
            model=self.endpoint.served,
            seen_before=self.seen_before,
        )

    def _begin(self) -> _Asking:
        state = self.state
        self.endpoint.check_usable(self.renderings)
        if not state.asked:
            self._settle_guesses()
        while (index := self._waiting.popleft()) in self._skipped:
            state.passed_over += 1
            self.ranks.pass_over()
        if index not in self.spent:
            self.visit.record_seen(self.candidate, index)
        self.seen_before += index in self._seen or self.keys.keys[index].prefix in self._seen_prefixes
        self.visit.keys_sent += 1
        # An intact copy needs no logprobs, and a server may refuse a request for them.
        return _Asking(index, self.keys.drawn and state.asked > state.hits, self.visit.keys_sent == 1)

    def _settle_guesses(self) -> None:
        self._guesses = 1 if self.rendering else self.endpoint.guesses(self.keys)
        self.state.chance = self._guesses * self.keys.chance

    def _next_rendering(self, asking: _Asking) -> Rendering | None:
        hit = any(asking.outcomes.values()) and (not asking.explores or len(asking.outcomes) > 1)
        if hit or len(asking.named) >= self._guesses:
            return None
        return next((rendering for rendering in self.renderings if rendering not in asking.outcomes), None)

    def _ask(self, asking: _Asking, rendering: Rendering) -> None:
        key = self.keys.keys[asking.index]
        words = self.keys.targets_of(key)
        [response] = self.endpoint.ask(self.keys.with_keys([key]), rendering, asking.logits)
        if asking.explores:
            self._settle_guesses()
        asking.responses[rendering] = response
        asking.outcomes[rendering] = response.gives(key.target) and self._needs_trigger(
            asking.index, rendering
        )
        if asking.logits and response.logits:
            ruled_out = [any(word in guess for guess in asking.named) for word in words]
            self.ranks.add(key, rendering, response.logits, ruled_out)
        if response.text:
            asking.named.add(frozenset(filter(response.gives, words)))

    def _needs_trigger(self, index: int, rendering: Rendering) -> bool | None:
        """A chosen target shows nothing if it is given without the secret part too."""
        if self.keys.drawn:
            return True
        [anyway] = self.endpoint.hits(self.keys, rendering, [control(self.keys.keys[index], index)])
        if anyway is None:
            return None
        self._controls.append(anyway)
        return not self._controls[-1]

    def _count(self, outcomes: dict[Rendering, bool | None], responses: dict[Rendering, Response]) -> None:
        state = self.state
        telling = [one for one in self.renderings if self.rendering or self.endpoint.is_telling(one)]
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
