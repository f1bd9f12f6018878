"""What one key set got from a suspect in one rendering, and the verdict that this comes to."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import count

from pree_hf.errors import ModelError
from pree_hf.keys import evidence
from pree_hf.keys.claim_runs import used_up
from pree_hf.keys.controls import control
from pree_hf.keys.evidence import Kind
from pree_hf.keys.keyset import KeySet
from pree_hf.keys.ranking import fitted_ranks
from pree_hf.suspects.base import Rendering, Response, Suspect
from pree_hf.suspects.local.model import LocalSuspect
from pree_hf.suspects.local.scoring_runner import decodes_precisely
from pree_hf.verification.verdict import Verdict, may_be_filtered

TOO_SMALL = "This key set is too small ever to match. Use more keys."


class Tally:
    """Asks the keys that may count at once, and runs them again for their logits only if it must.

    Which keys get `spent` depends on how well they took, so they count as misses and as last ranks.
    """

    def __init__(
        self, suspect: Suspect, keys: KeySet, spent: Sequence[int], rendering: Rendering, tries: int
    ) -> None:
        self.suspect, self.keys, self.spent, self.rendering, self.tries = (
            suspect,
            keys,
            spent,
            rendering,
            tries,
        )
        self._natural = keys.natural.difference(spent)
        self._asked = sorted(set(range(len(keys))).difference(spent, self._natural))
        self._responses: dict[int, Response] = {}
        # A model at hand has ranks as raw text alone. Any other gives its logits with its answers.
        self._at_hand = isinstance(suspect, LocalSuspect)
        if self._scores_come_free():
            # Its tokenizer may fail on the pools alone, and the answers still count then.
            with suppress(ModelError):
                self._responses = dict(enumerate(suspect.ask(keys, rendering, True)))
        responses = self._ask(self._asked)
        self._chance = keys.chance
        self._unreached = sum(one.refused or one.text is None for one in responses)
        self.has_ranks = keys.drawn and (
            not rendering.endswith("chat") if self._at_hand else any(one.logits for one in responses)
        )
        self._wordless: set[int] = set()
        if keys.drawn:
            # Whether an answer is some word of its pool does not depend on which of them was drawn.
            self._wordless = {
                index
                for index, response in zip(self._asked, responses, strict=True)
                if not any(map(response.gives, keys.targets_of(keys.keys[index])))
            }
        elif self._hits_among(self._asked):
            controls = list(map(control, (keys.keys[index] for index in self._asked), count()))
            self._chance = max(
                self._chance, suspect.hits(keys, rendering, controls).count(True) / len(controls)
            )

    @property
    def reached(self) -> bool:
        """Whether at least half of the questions came to where an answer is due."""
        return 2 * self._unreached <= len(self._asked)

    def verdict(self, ranks: bool = False, counting: Sequence[int] = ()) -> Verdict:
        """`counting` are spent keys that count after all. They only add evidence, which is no further try."""
        left_out, choices = used_up(self.keys, self.spent)
        if not left_out:
            return self._verdict(ranks, self.tries, counting)
        # Counted as misses, the blocks that claims have used up may drown the rest.
        whole = self._verdict(ranks, 2 * self.tries, counting)
        if whole or counting:
            return whole
        return self._verdict(ranks, 2 * self.tries * choices, left_out=left_out) or whole

    def _verdict(
        self, ranks: bool, tries: int, counting: Sequence[int] = (), left_out: frozenset[int] = frozenset()
    ) -> Verdict:
        keys, size = self.keys, len(self.keys) - len(left_out)
        counted = [index for index in (*self._asked, *counting) if index not in left_out]
        hits, trials = self._hits_among(counted), size - len(self._wordless - left_out)
        share = evidence.ranks_share(size, keys.chance, tries) if self.has_ranks else 0.0
        found: dict[Kind, float] = {
            "answers": evidence.log10_p(hits, trials, self._chance, tries / (1 - share))
        }
        if ranks and self.has_ranks and keys.pool_size:
            paid = tries * len(self._ranks) / share
            found["ranks"] = min(
                evidence.ranks_log10_p([form[index] for index in counted], keys.pool_size, size, paid)
                for form in self._ranks
            )
        verdict = Verdict.on(
            keys,
            found,
            hits=hits,
            total=len(counted),
            hits_needed=evidence.hits_needed(size, self._chance, tries),
            chance=self._chance,
            tries=tries,
            conclusive=True,
            spent=len(self.spent) - len(counting),
            natural=len(self._natural),
            rendering=self.rendering,
        )
        doubt = None if verdict else self._doubt(len(counted))
        return verdict.amend(doubt, conclusive=False) if doubt else verdict

    def _scores_come_free(self) -> bool:
        """Whether one pass gives both. With spent keys left out, its rounding would depend on the targets."""
        whole = self.keys.drawn and not self.spent and not self.rendering.endswith("chat")
        return whole and isinstance(self.suspect, LocalSuspect) and decodes_precisely(self.suspect.model)

    def _doubt(self, counted: int) -> str | None:
        fewest = evidence.hits_needed(len(self.keys), self.keys.chance, self.tries)
        if fewest is None or fewest > counted:
            return TOO_SMALL
        if not self.reached:
            return may_be_filtered(self._unreached, len(self._asked))
        return None

    def _ask(self, indices: Sequence[int]) -> list[Response]:
        if new := [index for index in indices if index not in self._responses]:
            some = self.keys.with_keys(self.keys.keys[index] for index in new)
            with_logits = self.keys.drawn and not self._at_hand
            self._responses.update(zip(new, self.suspect.ask(some, self.rendering, with_logits), strict=True))
        return [self._responses[index] for index in indices]

    def _hits_among(self, indices: Sequence[int]) -> int:
        targets = (self.keys.keys[index].target for index in indices)
        return list(map(Response.gives, self._ask(indices), targets)).count(True)

    @cached_property
    def _ranks(self) -> list[list[int]]:
        """Fitted on the spent keys too, or the fit would depend on the targets."""
        if self._at_hand and not any(one.logits for one in self._responses.values()):
            return fitted_ranks(self.keys, self.suspect.logits(self.keys, self.rendering))
        return fitted_ranks(self.keys, [one.logits for one in self._ask(range(len(self.keys)))])
