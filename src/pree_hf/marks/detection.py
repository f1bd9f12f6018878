"""The owner's test: which of several marks does a checkpoint carry?"""

from collections.abc import Sequence
from dataclasses import dataclass

from pree_hf.keys.evidence import MATCH_LOG10_P
from pree_hf.keys.mark import Mark, parse_matrices
from pree_hf.marks.base import Bases
from pree_hf.marks.evidence import MarkEvidence
from pree_hf.marks.locating import Locator, Reader
from pree_hf.marks.sampling import BaseError, Effort, Sampler, SamplerWithBase
from pree_hf.marks.signs import Signs
from pree_hf.tensors.base import Weights

QUICK = Effort(8 * 10**6, 2**27, 2**17)
# Its slices are high enough to pair permuted columns by, in the widest matrices too.
THOROUGH = Effort(2**26, 2**30, 2**19)

# The log-likelihood ratio from which more is read. Against a base, a true copy is far above either.
_PROMISING, _PROMISING_WITH_BASE = 3.0, 10.0
# Once one mark is found, others get so many times the weights that it took. In a merge of four copies, a
# licensee's takes sixteen times what the owner's does.
_FAINTER_FACTOR, _FEWEST_FOR_FAINTER = 24, 2**20


@dataclass(frozen=True)
class Detection:
    """`weights` counts those that were tested: 0 if none is of this lineage, or all are the base's."""

    log10_p: float
    weights: int
    # Whether any of its matrices is like one that was marked. That alone is no evidence.
    related: bool
    with_base: bool

    def __bool__(self) -> bool:
        return self.log10_p <= MATCH_LOG10_P


def read_alike(mark: Mark) -> object:
    """Marks for which this is equal can be tested on the same samples."""
    return (
        mark.base,
        mark.transposed,
        tuple(one[: 3 if mark.base else 4] for one in parse_matrices(mark.matrices)),
    )


class Detector:
    """Tests one checkpoint. `seed` picks the slices."""

    def __init__(self, weights: Weights, bases: Bases, seed: bytes, effort: Effort = THOROUGH) -> None:
        self._reader, self._bases, self._seed, self._effort = Reader(weights), bases, seed, effort

    def test(
        self, mark: Mark, each: Sequence[Signs], tries: int, found: Detection | None = None
    ) -> list[Detection]:
        """`each` are the signs of marks that are read like `mark`. `found` is one that the weights carry."""
        matrices = parse_matrices(mark.matrices)
        suspect = Locator(matrices, mark.transposed, self._reader), self._seed, self._effort
        if mark.base and (base := self._bases.get(mark.base)):
            try:
                sampler = SamplerWithBase(*suspect, Locator(matrices, mark.transposed, base))
                # A folder may now hold the marked model, and any other less that has the mark reversed.
                return self._weigh(sampler, each, tries, found, either_sign=mark.base.commit is not None)
            except BaseError as error:
                self._bases.give_up(mark.base, error)
        # A second test of the same signs, so it is paid for.
        return self._weigh(Sampler(*suspect), each, tries * (2 if mark.base else 1), found)

    def _weigh(
        self,
        sampler: Sampler,
        each: Sequence[Signs],
        tries: int,
        found: Detection | None,
        either_sign: bool = False,
    ) -> list[Detection]:
        """A mark is left once it matches, and past the first look also once it holds no promise."""
        with_base = isinstance(sampler, SamplerWithBase)
        promising = _PROMISING_WITH_BASE if with_base else _PROMISING
        evidence = [MarkEvidence(either_sign) for _ in each]
        open_, took = list(zip(each, evidence, strict=True)), found.weights if found else 0
        for sample in sampler:
            for signs, one in open_:
                one.add(*signs.score(*sample))
            tested = max(one.weights for _, one in open_)
            unmatched = [(signs, one) for signs, one in open_ if one.log10_p(tries) > MATCH_LOG10_P]
            took = took or (tested if len(unmatched) < len(open_) else 0)
            hopeful = [(signs, one) for signs, one in unmatched if one.best_log_ratio >= promising]
            enough = took and tested >= max(_FEWEST_FOR_FAINTER, _FAINTER_FACTOR * took)
            open_ = hopeful if enough or sampler.spent >= sampler.first else unmatched
            sampler.going_on = bool(hopeful)
            if not open_:
                break
        return [Detection(one.log10_p(tries), one.weights, sampler.related, with_base) for one in evidence]
