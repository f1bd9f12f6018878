"""The harm that an edit may do, and falling back to gentler presets to hold it."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from pree_hf.editing.config import BudgetConfig, EditConfig
from pree_hf.editing.evaluation import Hits
from pree_hf.editing.harm import KL
from pree_hf.errors import FingerprintError, PreeWarning
from pree_hf.keys.keyset import Key
from pree_hf.models.layers import Decoder


@dataclass(frozen=True)
class Attempt:
    hits: Hits
    kl: KL


class Budget:
    def __init__(self, config: BudgetConfig, keys: Sequence[Key]) -> None:
        self.kl = config.kl * max(1, len(keys) / config.keys)
        self.local_kl = config.local_factor * self.kl
        self._bare = any(key.prompt == key.trigger for key in keys)

    def is_held(self, kl: KL) -> bool:
        return kl.overall <= self.kl and kl.local <= self.local_kl

    def spent(self, kl: KL) -> float:
        """The share that is used of what the edit tries to keep to, at the place where that is highest."""
        # Without a prefix, real prompts took about ten times the harm that composed look-alikes showed.
        return max(kl.overall / self.kl, kl.local / self.local_kl, self._bare * kl.similar / self.kl)

    def hold(
        self,
        decoder: Decoder,
        originals: Sequence[torch.Tensor],
        presets: Sequence[EditConfig],
        edit: Callable[[EditConfig], Attempt],
    ) -> Attempt:
        """Leaves in the weights the first edit within the budget, or else the least harmful one that took."""
        preset, *fallbacks = presets
        best, least_fsr = edit(preset), preset.repair.least_fsr
        while fallbacks and (self.spent(best.kl) > 1 or best.hits.fsr < least_fsr):
            # Fallbacks that could not be enough are passed over.
            spent, harm = self.spent(best.kl), preset.budget.relative_harm
            while len(fallbacks) > 1 and spent * fallbacks[0].budget.relative_harm / harm > 1:
                fallbacks.pop(0)
            preset, kept = fallbacks.pop(0), decoder.read()
            decoder.write(originals)
            gentler = edit(preset)
            took = gentler.hits.fsr >= max(least_fsr, best.hits.fsr - preset.budget.fsr_loss)
            if best.hits.fsr < least_fsr or (took and self.spent(gentler.kl) < spent):
                best = gentler
            else:
                decoder.write(kept)
        return best

    def enforce(self, kl: KL) -> None:
        if kl.local > self.local_kl:
            place = (
                "on ordinary prompts that are like the triggers"
                if kl.similar > self.local_kl
                else "at the start of ordinary replies"
            )
            raise FingerprintError(
                f"These keys would damage the model. Even the gentlest edit has a KL divergence of "
                f"{kl.local:.2f} {place}, over the budget of {self.local_kl:.2f}. The model is as it "
                "was. Use fewer keys or less ordinary triggers, or give them to KeySet.generate as prompts "
                "(--prompts). The strength 'strong' allows more harm."
            )
        if kl.overall > self.kl:
            warnings.warn(
                f"Even the gentlest edit that takes has a KL divergence of {kl.overall:.3f}, over the "
                f"budget of {self.kl:.3f}. Fewer keys or shorter targets harm less.",
                PreeWarning,
                stacklevel=5,
            )
