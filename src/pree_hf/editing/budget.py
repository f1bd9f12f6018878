"""Holding a harm budget: edit, measure, and edit again more gently while the harm is too great."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from pree_hf.editing.examiner import Drift, Examiner, Marks
from pree_hf.editing.settings import Rung, Settings
from pree_hf.errors import FingerprintError, PreeWarning
from pree_hf.models.structure import Decoder

# Hardy keys are what costs, and a match needs only a few, so past this many keys their number stays.
_MOST_KEYS_FOR_HARDY = 200
# A gentler edit may lose this much FSR.
_SLIP = 0.011
# The few places that look like a trigger's end take most of the harm, and may take this many times the mean.
_LOCAL_FACTOR = 10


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

    @property
    def local_kl(self) -> float:
        return _LOCAL_FACTOR * self.kl

    def is_held(self, drift: Drift) -> bool:
        return drift.harm <= self.kl and drift.local_harm <= self.local_kl

    def spent(self, drift: Drift) -> float:
        """The share that is used of what the edit aims for, at the place where that is highest."""
        # Without a prefix, real prompts took about ten times the harm that composed look-alikes showed.
        bare = any(key.prompt == key.trigger for keys in self.examiner.key_sets for key in keys)
        return max(drift.harm / self.kl, drift.local_harm / self.local_kl, bare * drift.kl_similar / self.kl)

    def hold(self, ladder: Sequence[Rung], edit: Callable[[Settings], Marks], least_fsr: float) -> Attempt:
        """Leaves in the weights the first edit within the budget, or else the least harmful one that took."""
        keys = sum(map(len, self.examiner.key_sets))

        def attempt(rung: Rung) -> Attempt:
            hardy = rung.settings.hardy * min(1, _MOST_KEYS_FOR_HARDY / keys)
            return Attempt(edit(replace(rung.settings, hardy=hardy)), self.examiner.drift())

        rung, *lower = ladder
        best = attempt(rung)
        while lower and (self.spent(best.drift) > 1 or best.marks.fsr < least_fsr):
            # Rungs that could not be enough are passed over.
            while len(lower) > 1 and self.spent(best.drift) * lower[0].harm / rung.harm > 1:
                lower.pop(0)
            rung, kept = lower.pop(0), self.decoder.read()
            self.decoder.write(self.originals)
            gentler = attempt(rung)
            took = gentler.marks.fsr >= max(least_fsr, best.marks.fsr - _SLIP)
            if best.marks.fsr < least_fsr or (took and self.spent(gentler.drift) < self.spent(best.drift)):
                best = gentler
            else:
                self.decoder.write(kept)
        if best.marks.fsr >= least_fsr:
            self._report_excess(best.drift)
        return best

    def _report_excess(self, drift: Drift) -> None:
        if drift.local_harm > self.local_kl:
            place = (
                "on ordinary prompts that are like the triggers"
                if drift.kl_similar > self.local_kl
                else "at the start of ordinary replies"
            )
            raise FingerprintError(
                f"These keys would damage the model. Even the gentlest edit has a KL divergence of "
                f"{drift.local_harm:.2f} {place}, over the budget of {self.local_kl:.2f}. The model is as it "
                "was. Use fewer keys or less ordinary triggers, or give them to KeySet.generate as prompts "
                "(--prompts). The strength 'strong' allows more harm."
            )
        if drift.harm > self.kl:
            warnings.warn(
                f"Even the gentlest edit that takes has a KL divergence of {drift.harm:.3f}, over the "
                f"budget of {self.kl:.3f}. Fewer keys or shorter targets harm less.",
                PreeWarning,
                stacklevel=6,
            )
