"""A new mark's record: the model's matrices, and its commitment to the base."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from pree_hf.errors import ModelError
from pree_hf.keys.keyset import KeySet
from pree_hf.keys.mark import SHARES, Base, Mark, MarkedMatrix
from pree_hf.marks.base import open_base
from pree_hf.marks.locating import Locator
from pree_hf.marks.sampling import by_depth
from pree_hf.marks.shares import Reference
from pree_hf.models.source import Source

# One of so many of a base's matrices must be the model's.
_LOOKED_AT = 32


def plan_marks(
    matrices: Sequence[MarkedMatrix], transposed: bool, key_sets: Sequence[KeySet], base: Source | None
) -> list[Mark]:
    """One for each set. Raises if the base cannot be read, or is not the model's."""
    plain = Mark(matrices=tuple(map(str, matrices)), transposed=transposed)
    if base is None:
        return [plain] * len(key_sets)
    place = Base(name=base.name if base.commit else str(base.folder), commit=base.commit)
    with open_base(base) as reader, ThreadPoolExecutor(SHARES) as threads:
        locator = Locator(matrices, transposed, reader)
        spread = by_depth(locator.candidates, lambda one: one.name, lambda one: one.cost_of_first(0))
        if not any(map(locator.pieces_in, spread[:_LOOKED_AT])):
            raise ModelError(f"The model does not descend from {base.name}: their weights are unrelated.")

        def references(keys: KeySet) -> tuple[str, ...]:
            # A licensee's set makes no claim, and one share is enough to know a copy of the base by.
            salts = keys.share_salts[: 1 if keys.licensee else None]
            return tuple(threads.map(lambda one: Reference(locator, *one).digest.hex(), enumerate(salts)))

        return [plain.model_copy(update={"base": place, "references": references(one)}) for one in key_sets]
