"""Holding a harm budget: edit, measure, and edit again more gently while the harm is too great."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from pree_hf.editing.examiner import Drift, Examiner, Marks
from pree_hf.editing.settings import Rung, Settings
from pree_hf.errors import PreeWarning
from pree_hf.models.structure import Decoder

# Hardy keys are what costs, and a match needs only a few, so past this many keys their number stays.
_MOST_KEYS_FOR_HARDY = 200
# A gentler edit may lose this much FSR.
_SLIP = 0.011


@dataclass(frozen=True)
class Attempt:
    marks: Marks
    drift: Drift


@dataclass(frozen=True)
class Budget:
    decoder: Decoder
    examiner: Examiner
    originals: Sequence[torch.Tensor]
    kl: float

    def hold(self, ladder: Sequence[Rung], edit: Callable[[Settings], Marks], least_fsr: float) -> Attempt:
        """Leaves in the weights the first edit within the budget, or else the least harmful one that took."""
        keys = sum(map(len, self.examiner.key_sets))

        def attempt(rung: Rung) -> Attempt:
            hardy = rung.settings.hardy * min(1, _MOST_KEYS_FOR_HARDY / keys)
            return Attempt(edit(replace(rung.settings, hardy=hardy)), self.examiner.drift())

        rung, *lower = ladder
        best = attempt(rung)
        while lower and (best.drift.harm > self.kl or best.marks.fsr < least_fsr):
            # Rungs that could not be enough are passed over.
            while len(lower) > 1 and best.drift.harm * lower[0].harm / rung.harm > self.kl:
                lower.pop(0)
            rung, kept = lower.pop(0), self.decoder.read()
            self.decoder.write(self.originals)
            gentler = attempt(rung)
            took = gentler.marks.fsr >= max(least_fsr, best.marks.fsr - _SLIP)
            if best.marks.fsr < least_fsr or (took and gentler.drift.harm < best.drift.harm):
                best = gentler
            else:
                self.decoder.write(kept)
        if best.drift.harm > self.kl and best.marks.fsr >= least_fsr:
            warnings.warn(
                f"Even the gentlest edit that takes has a KL divergence of {best.drift.harm:.3f}, over the "
                f"budget of {self.kl:.3f}. Fewer keys or shorter targets harm less.",
                PreeWarning,
                stacklevel=4,
            )
        return best
