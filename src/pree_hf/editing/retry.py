"""Editing again: to repair keys that missed, or more gently to hold the harm budget."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from pree_hf.editing.config import Preset, Settings
from pree_hf.editing.constraints import ConstraintBuilder, KeyConstraints
from pree_hf.editing.evaluation import Drift, Evaluator, Hits
from pree_hf.editing.solver import Solver
from pree_hf.errors import FingerprintError, PreeWarning
from pree_hf.keygen.messages import replies_to_cue
from pree_hf.models.layers import Decoder
from pree_hf.models.precision import fast_arithmetic
from pree_hf.progress import progress_bar

# Below this FSR the edit is undone. Up to the next, it is repaired.
LEAST_FSR = 0.9
_GOOD_FSR = 0.995
_MOSTLY_TAKEN = 0.8
_REPAIRS = 6
_REPAIR_STEPS = 6
_BROAD_REPAIR_STEPS = 16

# Hardy keys are what costs, and a match needs only a few, so past this many keys their number stays.
_MOST_KEYS_FOR_HARDY = 200
# A gentler edit may lose this much FSR.
_SLIP = 0.011
# The few places that look like a trigger's end take most of the harm, and may take this many times the mean.
_LOCAL_FACTOR = 10


@dataclass
class Rounds:
    solver: Solver
    teacher: ConstraintBuilder
    examiner: Evaluator
    progress: bool

    def run(self, settings: Settings) -> Hits:
        lessons = self.teacher.lessons()
        if self.teacher.in_chat:
            # More contexts take turns.
            settings = replace(settings, steps=settings.steps * 4 // 3)
        marks = self._teach("Editing", lessons, settings)
        repair = replace(settings, steps=_REPAIR_STEPS, decay=0.0, others_from=0)
        stalled = 0
        for _ in range(_REPAIRS):
            if marks.fsr > _GOOD_FSR or stalled == 2:
                break
            self._follow_replies(lessons, marks)
            # Mending many keys at once would disturb the others, unless those take part.
            few = marks.fsr >= _MOSTLY_TAKEN and not stalled
            before, missed = marks, set(marks.missed)
            again = [
                lesson if index in missed else replace(lesson, modest=self.solver.modest[index])
                for index, lesson in enumerate(lessons)
                if index in missed or not few
            ]
            marks = self._repair(again, repair, before)
            stalled += marks.fsr <= before.fsr
            if marks.fsr < LEAST_FSR:
                repair = replace(repair, steps=_BROAD_REPAIR_STEPS)
        return marks

    def _repair(self, lessons: Sequence[KeyConstraints], settings: Settings, before: Hits) -> Hits:
        """A repair that makes an acceptable edit worse is taken back."""
        kept = self.solver.decoder.read() if before.fsr >= LEAST_FSR else []
        after = self._teach("Repairing", lessons, settings)
        if not kept or after.fsr >= before.fsr:
            return after
        self.solver.decoder.write(kept)
        return before

    def _teach(self, title: str, lessons: Sequence[KeyConstraints], settings: Settings) -> Hits:
        # Preparing counts as two steps, and so does checking.
        with progress_bar(title, len(lessons) * (settings.steps + 4), self.progress) as advance:
            self.solver.teach(lessons, settings, advance)
            return self.examiner.mark()

    def _follow_replies(self, lessons: list[KeyConstraints], marks: Hits) -> None:
        """A chat key may have missed because the model words its reply in its own way. Teach that reply."""
        keys, model = self.teacher.keys, self.solver.decoder.model
        missed = [index for index, hit in enumerate(marks.chat or ()) if not hit and keys[index].message]
        if not missed:
            return
        chats = [self.teacher.chat(keys[index]) for index in missed]
        with fast_arithmetic(model, exact=True):
            replies = replies_to_cue(model, self.teacher.tokenizer, chats, [keys[index] for index in missed])
        for index, chat, reply in zip(missed, chats, replies, strict=True):
            contexts = [self.teacher.as_replied(keys[index], chat, reply)]
            lessons[index] = replace(lessons[index], contexts=contexts)


@dataclass(frozen=True)
class Attempt:
    marks: Hits
    drift: Drift


@dataclass(frozen=True)
class Budget:
    decoder: Decoder
    examiner: Evaluator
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

    def hold(self, ladder: Sequence[Preset], edit: Callable[[Settings], Hits], least_fsr: float) -> Attempt:
        """Leaves in the weights the first edit within the budget, or else the least harmful one that took."""
        keys = sum(map(len, self.examiner.key_sets))

        def attempt(rung: Preset) -> Attempt:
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
        return best

    def enforce(self, drift: Drift) -> None:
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
                stacklevel=5,
            )
