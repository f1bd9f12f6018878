"""Asking an endpoint the keys of one set, one at a time, for no longer than it takes to decide."""

from collections import Counter, deque

from pree_hf.keys import draw, evidence, matching
from pree_hf.keys.keyring import Keyring
from pree_hf.keys.keyset import KeySet
from pree_hf.verification.endpoint import Endpoint
from pree_hf.verification.judging import control
from pree_hf.verification.route import Failure
from pree_hf.verification.sequential import Trial
from pree_hf.verification.suspect import Rendering

# Of a larger set, the rest is never shown in one check.
MAX_KEYS = 200


def asking_order(keys: KeySet) -> list[int]:
    """Fixed by the secret before any target was drawn, and the same for every host, so few keys get out."""
    secret = bytes.fromhex(keys.secret or "")
    return sorted(range(len(keys)), key=lambda index: draw.derive(secret, "order", index))


class Inquiry:
    """Without a `rendering`, a key is asked in every way that the endpoint has, and any of them may hit.

    The server may name two different words for a key at most, which the chance rate pays for.
    With `spent_only`, it is asked the keys that claims revealed, which are no evidence against it.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        keys: KeySet,
        tries: int = 1,
        rendering: Rendering | None = None,
        spent_only: bool = False,
    ) -> None:
        self.keys, self._endpoint, self._rendering, self._keyring = keys, endpoint, rendering, Keyring()
        ledger = self._keyring.ledger(keys)
        self.spent = frozenset(ledger.spent)
        self._seen = ledger.seen_by(endpoint.address.host) - self.spent
        order = sorted(asking_order(keys), key=self._seen.__contains__)
        if spent_only:
            order = [index for index in order if index in self.spent]
        self._skipped = frozenset() if spent_only else self.spent | keys.natural
        usable = [place for place, index in enumerate(order) if index not in self._skipped][:MAX_KEYS]
        self._waiting = deque(order[: usable[-1] + 1] if usable else ())
        self._words = keys.possible_targets
        self.restates = any(key.chat_message != key.trigger for key in keys)
        self._hits_by_way: Counter[Rendering] = Counter()
        self._controls: list[bool] = []
        # Where a later check starts depends on where the last one stopped, so every start is paid for.
        tries *= len(keys) if self._seen and not spent_only else 1
        self._guesses = self._guesses_allowed()
        self.trial = Trial(len(usable), len(self._waiting), self._guesses * keys.chance, tries)
        self.seen_before = 0
        self.log10_p = 0.0

    @property
    def ways(self) -> list[Rendering]:
        """The one with the most hits first."""
        ways = (self._rendering,) if self._rendering else self._endpoint.ways(self.restates)
        return sorted(ways, key=lambda way: -self._hits_by_way[way])

    @property
    def chance(self) -> float:
        return max(self.trial.chance, sum(self._controls) / max(1, len(self._controls)))

    @property
    def match(self) -> bool:
        return self.log10_p <= evidence.MATCH_LOG10_P

    def pursue(self, patience: int) -> None:
        while not (self.match or self.trial.is_over(patience)):
            self.ask_next()

    def ask_next(self) -> None:
        trial = self.trial
        self._endpoint.check_usable(self.ways)
        while (index := self._waiting.popleft()) in self._skipped:
            trial.passed_over += 1
        if index not in self.spent:
            self._keyring.record_seen(self.keys, self._endpoint.address.host, [index])
        self.seen_before += index in self._seen

        outcomes = self._ask_each_way(index)
        self._hits_by_way.update(way for way, hit in outcomes.items() if hit)
        telling = self.ways if self._rendering else filter(self._endpoint.is_telling, self.ways)
        if any(outcomes.values()):
            trial.hits += 1
        elif False in outcomes.values() and all(outcomes.get(way) is False for way in telling):
            trial.misses += 1
        else:
            trial.unsure += 1
            trial.unanswered += False not in outcomes.values()
        # A match stands, should more keys be asked after it.
        self.log10_p = min(trial.log10_p(self.chance), self.log10_p if self.match else 0.0)

    def _guesses_allowed(self) -> int:
        return 1 if self._rendering else self._endpoint.guesses(self.restates)

    def _ask_each_way(self, index: int) -> dict[Rendering, bool | None]:
        """None for a way that failed. Naming no word, or the same word again, is no further guess."""
        first, key = not self.trial.asked, self.keys.keys[index]
        outcomes: dict[Rendering, bool | None] = {}
        named: set[frozenset[str]] = set()
        while len(named) < self._guesses and (left := [way for way in self.ways if way not in outcomes]):
            way = left[0]
            answer = self._endpoint.answer(key, self._words, way)
            if first:
                self._guesses = self._guesses_allowed()
                self.trial.chance = self._guesses * self.keys.chance
            if isinstance(answer, Failure):
                outcomes[way] = None
            elif answer:
                outcomes[way] = matching.opens_with(answer, key.target) and self._needs_trigger(index, way)
                named.add(frozenset(word for word in self._words if matching.opens_with(answer, word)))
            else:
                outcomes[way] = False
            # The first key goes to both routes, which shows what there are before anything hangs on a hit.
            if any(outcomes.values()) and (not first or len(outcomes) > 1):
                break
        return outcomes

    def _needs_trigger(self, index: int, way: Rendering) -> bool | None:
        """A chosen target shows nothing if it is given without the secret part too."""
        if self.keys.drawn:
            return True
        key = control(self.keys.keys[index], index)
        answer = self._endpoint.answer(key, self._words, way)
        if isinstance(answer, Failure):
            return None
        self._controls.append(matching.opens_with(answer, key.target))
        return not self._controls[-1]
