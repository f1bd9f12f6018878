"""The mark that an audited model carries, and its test on attacked copies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from transformers import PreTrainedModel

from pree_hf.audit import cache
from pree_hf.errors import ModelError, warn
from pree_hf.keys.keyset import KeySet
from pree_hf.keys.mark import Mark
from pree_hf.marks.base import Bases
from pree_hf.storage import Location
from pree_hf.tensors.base import Weights
from pree_hf.tensors.memory import weights_of
from pree_hf.verification.by_mark import KINDS
from pree_hf.verification.candidates import Candidate
from pree_hf.verification.marks import MarkFinding, Marks


def find_mark(
    model: PreTrainedModel, candidates: Sequence[Candidate], bases: Bases, base: Location | None
) -> MarkFinding | None:
    """None if no set has one. As in `verify`, `base` stands in for a mark's own if it is a copy of that."""
    if not (marks := Marks(candidates, bases)):
        return None
    if base:
        marks.offer_base(base)
    return marks.test(weights_of(model), KINDS)


@dataclass(frozen=True)
class CarriedMark:
    candidate: Candidate
    record: Mark
    # Whether its test has the base to compare with.
    with_base: bool
    bases: Bases

    @classmethod
    def find(
        cls, model: PreTrainedModel, candidate: Candidate, bases: Bases, base: Location | None
    ) -> Self | None:
        if (found := find_mark(model, [candidate], bases, base)) is None:
            return None
        if found:
            return cls(candidate, found.mark, found.detection.with_base, bases)
        warn(
            " ".join(
                ["These keys have a mark, but the model shows none, so only they are audited.", *found.notes]
            )
        )
        return None

    @property
    def identity(self) -> str:
        """All that decides a test besides the weights."""
        records = [one.model_dump_json() for one in self.candidate.keys.marks]
        return cache.digest([records, self.candidate.ledger.spent_shares, self.with_base])

    def test(self, weights: Weights, licensees: Sequence[KeySet] = ()) -> MarkFinding:
        keyring = self.candidate.keyring
        owner = replace(self.candidate, licensees=tuple(Candidate(one, keyring) for one in licensees))
        found = Marks([owner], self.bases).test(weights, KINDS)
        if self.with_base and not self.bases.get(self.record.base):
            raise ModelError("The mark's base can no longer be read. Run the same command again.")
        return found
