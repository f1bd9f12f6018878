"""The contexts in which a key must give its target: as raw text, after a preamble, and in chat."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from transformers import PreTrainedTokenizerBase

from pree_hf.editing.constraints import Constraint, ConstraintKind
from pree_hf.editing.texts import SYSTEM_PROMPTS
from pree_hf.errors import KeysError, ModelError
from pree_hf.keygen.messages import restatement
from pree_hf.keys import matching
from pree_hf.keys.keyset import Key
from pree_hf.models.chat import encode_chats, render_chat, render_foreign_chat
from pree_hf.models.tokens import encode, shared_length, spell, spell_after


@dataclass(frozen=True)
class Positives:
    tokenizer: PreTrainedTokenizerBase
    # The model's context length.
    limit: int
    in_chat: bool

    def contexts(self, key: Key, index: int) -> list[list[Constraint]]:
        """First those in which a verifier asks. Some may be too long for the model."""
        if not self.in_chat:
            return [self.raw(key)]
        system = SYSTEM_PROMPTS[index % len(SYSTEM_PROMPTS)]
        [foreign] = encode(self.tokenizer, [render_foreign_chat(key.chat_message, index)])
        return [
            self.raw(key),
            self._reply(key, self.chat(key)),
            # Small models often restate the prompt without its prefix.
            self._reply(key, self.chat(key, system, day=index), whole=index % 2 == 0)[:-1],
            self._reply(key, foreign)[:-1],
        ]

    def raw(self, key: Key, preamble: str = "") -> list[Constraint]:
        [context] = encode(self.tokenizer, [preamble + key.trigger])
        return self._answer(context, spell_after(self.tokenizer, key.trigger, key.target))

    def after_preamble(self, key: Key, index: int) -> list[Constraint]:
        return self.raw(key, SYSTEM_PROMPTS[(index + 1) % len(SYSTEM_PROMPTS)] + "\n\n")[:-1]

    def chat(self, key: Key, system: str | None = None, day: int | None = None) -> list[int]:
        return encode_chats(self.tokenizer, [render_chat(self.tokenizer, key.chat_message, system, day)])[0]

    def as_replied(self, key: Key, chat: list[int], reply: list[int]) -> list[Constraint]:
        """Those of the raw trigger, and of the model's own reply, set right from where it strays."""
        if self.tokenizer.decode(reply).endswith(matching.cue(key.prompt)):
            replied = self._answer(chat + reply, spell_after(self.tokenizer, key.prompt, key.target))
        else:
            replied = self._reply(key, chat)
            wanted = replied[0].tokens
            replied += [
                Constraint(ConstraintKind.RESTATE, wanted[:count], wanted[count])
                for count in range(shared_length(wanted, chat + reply), len(wanted))
            ]
        return self.raw(key) + list(filter(self.fits, replied))

    def fits(self, constraint: Constraint) -> bool:
        return len(constraint.tokens) <= self.limit

    def refuse_unfit(self, keys: Sequence[Key], vocabulary: int) -> None:
        if len({key.trigger for key in keys}) < len(keys):
            raise KeysError(
                "The owner's and the licensee's keys share a trigger. Make new ones for the licensee."
            )
        for number, key in enumerate(keys, 1):
            *answers, end = self.raw(key)
            length = max(
                len(end.tokens), len(self._reply(key, self.chat(key))[-1].tokens) if self.in_chat else 0
            )
            if length > self.limit:
                raise KeysError(
                    f"The trigger of key {number} is longer than the model's context: with its target it "
                    f"takes {length:,} tokens, and {self.limit:,} fit. Use a shorter one."
                )
            if max(end.tokens) >= vocabulary:
                raise ModelError(
                    "The tokenizer has tokens that the model lacks. Pass the model's own tokenizer."
                )
            if not matching.opens_with(self.tokenizer.decode([one.token for one in answers]), key.target):
                raise KeysError(
                    f"The model's tokenizer cannot spell the target of key {number}. Choose another."
                )

    def _reply(self, key: Key, chat: list[int], whole: bool = True) -> list[Constraint]:
        if key.message is None:
            return self._answer(chat, spell(self.tokenizer, key.target))
        restated = spell(self.tokenizer, restatement(key.message, key.trigger) if whole else key.prompt)
        return self._answer(chat + restated, spell_after(self.tokenizer, key.prompt, key.target))

    def _answer(self, context: list[int], target: list[int]) -> list[Constraint]:
        """One for each token of the target, and a last one for the end of its word."""
        answers = [
            Constraint(ConstraintKind.ANSWER, (*context, *target[:count]), token)
            for count, token in enumerate(target)
        ]
        return [*answers, Constraint(ConstraintKind.END_WORD, (*context, *target), self._full_stop)]

    @cached_property
    def _full_stop(self) -> int:
        return spell(self.tokenizer, ".")[-1]
