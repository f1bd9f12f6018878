"""Which of the keys that a suspect gave away a claim reveals, so that the rest last for the most claims."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from pree_hf.keys.claim_runs import CLAIM_LOG10_P, MAX_REVEALED, SPARES, Runs, within
from pree_hf.keys.evidence import Kind
from pree_hf.keys.keyset import KeySet
from pree_hf.keys.ranking import Logits, ranks_of
from pree_hf.suspects.base import Rendering

# With fewer, a claim is made only if no other choice of keys has as many.
FEWEST_SAFE_SPARES = 2
# Ranks have no spares. They are chosen to hold even if every target's logit falls by so many nats, which
# counts as so many spares. The first is about the noise of bfloat16, and the second far above float32's.
_MARGINS = {0.1: SPARES, 0.01: FEWEST_SAFE_SPARES, 0.0: 0}
# A large set has hundreds of runs. None is tried that is more than so many times as long as one that serves.
_WORTH_COMPARING = 2


@dataclass(frozen=True)
class Selection:
    """Keys that prove a claim. `spares` tells how much may go otherwise for a checker."""

    indices: Sequence[int]
    rendering: Rendering
    spares: int
    evidence: Kind = "answers"


def by_answers(
    runs: Runs, hits: Sequence[int], rendering: Rendering, sturdiness: Mapping[int, int] | None = None
) -> Iterator[Selection]:
    """One for each run with enough of these sorted hits, the shortest runs first."""
    for run in runs.usable:
        found, needed = within(hits, run), runs.hits_needed(run)
        if len(found) >= needed:
            chosen = sorted(found, key=lambda index: -(sturdiness or {}).get(index, 0))[: needed + SPARES]
            yield Selection(sorted(chosen), rendering, len(chosen) - runs.hits_needed(runs.around(chosen)))


def by_ranks(
    runs: Runs, keys: KeySet, indices: Sequence[int], logits: Logits, rendering: Rendering
) -> Iterator[Selection]:
    """For each margin and form, the fewest keys of the shortest runs. `keys` are those at `indices`."""
    for margin, spares in _MARGINS.items():
        for form in filter(None, ranks_of(keys, _lowered(keys, logits, margin))):
            for chosen in _best_ranked(runs, dict(zip(indices, form, strict=True))):
                yield Selection(chosen, rendering, spares, "ranks")


def _lowered(keys: KeySet, logits: Logits, margin: float) -> Logits:
    """With `margin` taken from each target."""
    return [
        row
        and [score - margin * (word == key.target) for word, score in zip(key.pool or (), row, strict=True)]
        for key, row in zip(keys, logits, strict=True)
    ]


def _best_ranked(runs: Runs, ranks: Mapping[int, int]) -> Iterator[list[int]]:
    indices, shortest = sorted(ranks), None
    for run in runs.usable:
        if shortest and len(run) > _WORTH_COMPARING * shortest:
            return
        best = sorted(within(indices, run), key=ranks.__getitem__)[:MAX_REVEALED]
        count = _fewest_ranks(runs, run, [ranks[index] for index in best])
        if count <= len(best) and runs.around(best[:count]) == run:
            shortest = shortest or len(run)
            yield sorted(best[:count])


def _fewest_ranks(runs: Runs, run: range, ranks: Sequence[int]) -> int:
    """How many of the first prove a claim. Above their number if all do not."""

    def proves(count: int) -> bool:
        return runs.ranks_log10_p(ranks[:count], run) <= CLAIM_LOG10_P

    return bisect_left(range(len(ranks) + 1), True, key=proves)


def cheapest(runs: Runs, selections: Iterable[Selection], unspent: Sequence[int]) -> Selection | None:
    """A safe one that leaves the most claims. Among equals, one that can be checked at an API too."""
    options = list(selections)
    safe = [one for one in options if one.spares >= FEWEST_SAFE_SPARES]
    if not safe:
        return max(options, key=lambda one: one.spares, default=None)
    shortest = min(len(runs.around(one.indices)) for one in safe)
    safe = [one for one in safe if len(runs.around(one.indices)) <= _WORTH_COMPARING * shortest]

    def cost(one: Selection) -> tuple[int, bool, bool, int, int]:
        left, run = sorted(set(unspent).difference(one.indices)), runs.around(one.indices)
        sides = [index for index in left if index < run.start], [index for index in left if index >= run.stop]
        # A damaged copy takes a long run, which a spent block in the middle would cut in two.
        splits = all(map(runs.claims_in, sides))
        return (
            -runs.claims_in(left),
            one.evidence != "answers",
            splits,
            -min(one.spares, SPARES),
            len(one.indices),
        )

    return min(safe, key=cost)
