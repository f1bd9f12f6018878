"""Teaching the keys, checking them by real decoding, and teaching again those that missed.

The solver recomputes only each row's last token, so it does not see what the edit does to the tokens before.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pree_hf.editing.examiner import Examiner, Marks
from pree_hf.editing.lessons import Lesson, Teacher
from pree_hf.editing.settings import Settings
from pree_hf.editing.solver import Solver
from pree_hf.keys.messages import replies_to_cue
from pree_hf.models.arithmetic import fast_arithmetic
from pree_hf.models.chat import is_chat_model
from pree_hf.progress import progress_bar

# Below this FSR the edit is undone. Up to the next, it is repaired.
LEAST_FSR = 0.9
_GOOD_FSR = 0.995
_MOSTLY_TAKEN = 0.8
_REPAIRS = 6
_REPAIR_STEPS = 6
_BROAD_REPAIR_STEPS = 16


@dataclass
class Rounds:
    solver: Solver
    teacher: Teacher
    examiner: Examiner
    progress: bool

    def run(self, settings: Settings) -> Marks:
        lessons = self.teacher.lessons()
        if is_chat_model(self.teacher.tokenizer):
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

    def _repair(self, lessons: Sequence[Lesson], settings: Settings, before: Marks) -> Marks:
        """A repair that makes an acceptable edit worse is taken back."""
        kept = self.solver.decoder.read() if before.fsr >= LEAST_FSR else []
        after = self._teach("Repairing", lessons, settings)
        if not kept or after.fsr >= before.fsr:
            return after
        self.solver.decoder.write(kept)
        return before

    def _teach(self, title: str, lessons: Sequence[Lesson], settings: Settings) -> Marks:
        # Preparing counts as two steps, and so does checking.
        with progress_bar(title, len(lessons) * (settings.steps + 4), self.progress) as advance:
            self.solver.teach(lessons, settings, advance)
            return self.examiner.mark()

    def _follow_replies(self, lessons: list[Lesson], marks: Marks) -> None:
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
