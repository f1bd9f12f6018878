"""Solving, checking by real decoding, and solving again for the keys that missed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pree_hf.editing.config import EditConfig
from pree_hf.editing.constraint_builder import ConstraintBuilder
from pree_hf.editing.constraints import KeyConstraints
from pree_hf.editing.evaluation import Evaluator, Hits
from pree_hf.editing.solver import Solver
from pree_hf.keygen.messages import replies_to_cue
from pree_hf.models.precision import fast_arithmetic
from pree_hf.progress import progress_bar


@dataclass(frozen=True)
class RepairLoop:
    solver: Solver
    builder: ConstraintBuilder
    evaluator: Evaluator
    progress: bool

    def run(self, config: EditConfig) -> Hits:
        keys, repair = self.builder.build(), config.repair
        hits = self._solve("Editing", keys, self._scaled(config))
        config = config.changed(solver={"steps": repair.steps, "decay": 0.0, "others_from": 0})
        stalled = 0
        for _ in range(repair.rounds):
            if hits.fsr > repair.good_fsr or stalled == repair.stalls:
                break
            self._follow_replies(keys, hits)
            broad = hits.fsr < repair.broad_below_fsr or stalled
            before, missed = hits, set(hits.missed)
            again = [
                key if index in missed else replace(key, low_confidence=self.solver.low_confidence[index])
                for index, key in enumerate(keys)
                if index in missed or broad
            ]
            hits = self._repair(again, config, before)
            stalled += hits.fsr <= before.fsr
            if hits.fsr < repair.least_fsr:
                config = config.changed(solver={"steps": repair.long_steps})
        return hits

    def _scaled(self, config: EditConfig) -> EditConfig:
        """For this many keys, and their contexts."""
        margins, solver = config.margins, config.solver
        share = margins.robust_share * min(1, margins.robust_keys_up_to / len(self.builder.keys))
        extra = solver.steps // solver.extra_chat_step_every if self.builder.in_chat else 0
        return config.changed(margins={"robust_share": share}, solver={"steps": solver.steps + extra})

    def _repair(self, keys: Sequence[KeyConstraints], config: EditConfig, before: Hits) -> Hits:
        """A repair that makes an acceptable edit worse is taken back."""
        kept = self.solver.decoder.read() if before.fsr >= config.repair.least_fsr else []
        after = self._solve("Repairing", keys, config)
        if not kept or after.fsr >= before.fsr:
            return after
        self.solver.decoder.write(kept)
        return before

    def _solve(self, title: str, keys: Sequence[KeyConstraints], config: EditConfig) -> Hits:
        # Preparing counts as two steps, and so does checking.
        with progress_bar(title, len(keys) * (config.solver.steps + 4), self.progress) as advance:
            self.solver.solve(keys, config, advance)
            return self.evaluator.hits(self.builder.in_chat)

    def _follow_replies(self, constraints: list[KeyConstraints], hits: Hits) -> None:
        """A chat key may have missed because the model words its reply in its own way. Use that reply."""
        keys, positives, model = self.builder.keys, self.builder.positives, self.solver.decoder.model
        missed = [index for index, hit in enumerate(hits.chat or ()) if not hit and keys[index].message]
        if not missed:
            return
        chats = [positives.chat(keys[index]) for index in missed]
        with fast_arithmetic(model, exact=True):
            replies = replies_to_cue(model, positives.tokenizer, chats, [keys[index] for index in missed])
        for index, chat, reply in zip(missed, chats, replies, strict=True):
            contexts = [positives.as_replied(keys[index], chat, reply)]
            constraints[index] = replace(constraints[index], contexts=contexts)
