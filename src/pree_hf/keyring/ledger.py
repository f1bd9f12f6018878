"""What has got out of one key set: the triggers that hosts have seen, and the keys that claims revealed."""

from collections.abc import Mapping
from typing import Self

from pydantic import NonNegativeInt

from pree_hf.keys.documents import Document, Hex32

Indices = list[NonNegativeInt]


class Ledger(Document):
    """Keys are named by their index in the set, so it holds no secret. It only ever grows."""

    spent: Indices
    seen: dict[str, Indices]
    # For the digest of a suspect's weights, the spent keys that it answered while they were still secret.
    claimed: dict[Hex32, Indices]

    @classmethod
    def of(
        cls,
        spent: Indices | None = None,
        seen: dict[str, Indices] | None = None,
        claimed: dict[str, Indices] | None = None,
    ) -> Self:
        return cls(format_version=1, spent=spent or [], seen=seen or {}, claimed=claimed or {})

    def __or__(self, other: Self) -> Self:
        spent = sorted({*self.spent, *other.spent})
        return self.of(spent, _united(self.seen, other.seen), _united(self.claimed, other.claimed))

    def unspent(self, count: int) -> list[int]:
        """The indices that may still count as evidence, in a set of `count` keys."""
        return sorted(set(range(count)).difference(self.spent))

    def seen_by(self, host: str) -> frozenset[int]:
        return frozenset(self.seen.get(host, ()))


def _united(first: Mapping[str, Indices], second: Mapping[str, Indices]) -> dict[str, Indices]:
    return {name: sorted({*first.get(name, ()), *second.get(name, ())}) for name in sorted({*first, *second})}
