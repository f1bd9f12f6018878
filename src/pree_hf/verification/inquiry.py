"""Asking an endpoint the keys of one set, one at a time, for no longer than it takes to decide."""

from collections import Counter, deque

from pree_hf.keys import draw, evidence, matching
from pree_hf.keys.keyring import Keyring
from pree_hf.keys.keyset import Key, KeySet
from pree_hf.verification.endpoint import Endpoint, Failure
from pree_hf.verification.judging import control
from pree_hf.verification.sequential import Trial
from pree_hf.verification.suspect import Rendering

# Of a larger set, the rest is never shown in one check.
MAX_KEYS = 200


def asking_order(keys: KeySet) -> list[int]:
    """Fixed by the secret before any target was drawn, and the same for every host, so few keys get out."""
    secret = bytes.fromhex(keys.secret or "")
    return sorted(range(len(keys)), key=lambda index: draw.derive(secret, "order", index))


class Inquiry:
    """Without a `rendering`, a key is asked in up to two ways, and either may hit."""

    def __init__(
        self, endpoint: Endpoint, keys: KeySet, tries: int = 1, rendering: Rendering | None = None
    ) -> None:
        self.keys, self._endpoint, self._rendering, self._keyring = keys, endpoint, rendering, Keyring()
        ledger = self._keyring.ledger(keys)
        self.spent = frozenset(ledger.spent)
        self._seen = ledger.seen_by(endpoint.address.host) - self.spent
        order = sorted(asking_order(keys), key=self._seen.__contains__)
        usable = [place for place, index in enumerate(order) if index not in self.spent][:MAX_KEYS]
        self._waiting = deque(order[: usable[-1] + 1] if usable else ())
        self._words = keys.possible_targets
        self._restates = any(key.chat_message != key.trigger for key in keys)
        self._hits_by_way: Counter[Rendering] = Counter()
        self._controls: list[bool] = []
        # Where a later check starts depends on where the last one stopped, so every start is paid for.
        tries *= len(keys) if self._seen else 1
        self.trial = Trial(len(usable), len(self._waiting), len(self.ways) * keys.chance, tries)
        self.seen_before = 0
        self.log10_p = 0.0

    @property
    def ways(self) -> list[Rendering]:
        """The one with the most hits first."""
        ways = (self._rendering,) if self._rendering else self._endpoint.ways(self._restates)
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
        while (index := self._waiting.popleft()) in self.spent:
            trial.passed_over += 1
        self._keyring.record_seen(self.keys, self._endpoint.address.host, [index])
        self.seen_before += index in self._seen

        # The first key goes every way, which shows what routes there are before anything hangs on a hit.
        first = not trial.asked
        outcomes: dict[Rendering, bool | None] = {}
        while (first or not any(outcomes.values())) and (left := [w for w in self.ways if w not in outcomes]):
            outcomes[left[0]] = self._ask(index, left[0])
        if first:
            trial.chance = len(self.ways) * self.keys.chance
        self._hits_by_way.update(way for way, hit in outcomes.items() if hit)

        if any(outcomes.values()):
            trial.hits += 1
        elif all(outcomes[way] is False for way in self.ways):
            trial.misses += 1
        else:
            trial.unsure += 1
            trial.unanswered += False not in outcomes.values()
        # A match stands, should more keys be asked after it.
        self.log10_p = min(trial.log10_p(self.chance), self.log10_p if self.match else 0.0)

    def _ask(self, index: int, way: Rendering) -> bool | None:
        hit = self._gives_target(self.keys.keys[index], way)
        if not hit or self.keys.drawn:
            return hit
        # A chosen target shows nothing if it is given without the secret part too.
        anyway = self._gives_target(control(self.keys.keys[index], index), way)
        if anyway is None:
            return None
        self._controls.append(anyway)
        return not anyway

    def _gives_target(self, key: Key, way: Rendering) -> bool | None:
        answer = self._endpoint.answer(key, self._words, way)
        return None if isinstance(answer, Failure) else matching.opens_with(answer, key.target)
