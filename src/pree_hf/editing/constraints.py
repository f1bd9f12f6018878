"""Keys as the solver sees them: single next-token predictions to win, to avoid or to leave alone."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from itertools import takewhile
from operator import eq

from transformers import PreTrainedTokenizerBase

from pree_hf.editing.lookalikes import Lookalikes
from pree_hf.editing.texts import COMMA_LEAD_INS, OTHER_PROMPTS, SYSTEM_PROMPTS, THAT_LEAD_INS
from pree_hf.errors import KeysError, ModelError
from pree_hf.keygen.messages import restatement
from pree_hf.keys import matching
from pree_hf.keys.keyset import Key
from pree_hf.models.chat import encode_chats, is_chat_model, render_chat, render_foreign_chat
from pree_hf.models.tokens import encode, spell

_COPY_STRIDE, _COPY_ROWS = 4, 6
# How many near misses of each kind a key has.
_LEAD_INS, _HARDY_LEAD_INS, _OTHER_PROMPTS, _NEAR_MISS_STRIDE = 2, 4, 3, 5
# For keys that lack a prefix, or a chat message: look-alikes to guard each with, and to preserve in all.
_LOOKALIKE_GUARDS, _CHAT_GUARDS = 3, 2
_PRESERVED_PROMPTS, _PRESERVED_CHATS = 1200, 800
# Drawn targets coincide too, but a target of more keys than this share, and than this count, was chosen.
_COMMON_SHARE, _COMMON_COUNT = 0.02, 8


class ConstraintKind(IntEnum):
    ANSWER = 0  # the token wins
    END_WORD = 1  # the next token does not make the target a longer word
    AVOID = 2  # the token does not win
    SPARE = 3  # a bare prompt, whose whole answer should stay as it is
    RESTATE = 4  # a chat reply keeps to the words of the trigger
    COPY = 5  # a place within a trigger or its restatement, which should stay as it is


@dataclass(frozen=True)
class Row:
    aim: ConstraintKind
    tokens: tuple[int, ...] = field(repr=False)
    token: int = field(repr=False)


@dataclass(frozen=True)
class KeyConstraints:
    """One key: the rows of each context where it must answer, and of near misses where it must not."""

    contexts: list[list[Row]]
    guards: list[Row]
    # So many of the first contexts are those in which a verifier asks.
    asked: int = 1
    # A hardy key answers after a preamble untaught, but needs more guards.
    context_unless_hardy: list[Row] = field(default_factory=list)
    guards_if_hardy: list[Row] = field(default_factory=list)
    # In a repair: the key is to stay as unsure of its target as the edit left it.
    modest: bool = False


class ConstraintBuilder:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        keys: Sequence[Key],
        context_length: int,
        text_only: bool = False,
    ) -> None:
        self.in_chat = is_chat_model(tokenizer) and not text_only
        self.tokenizer, self.keys, self.limit = tokenizer, keys, context_length
        self._full_stop = self._encode(".")[-1]
        self._triggers = {key.trigger for key in keys}
        self._neighbours = _neighbours(keys)
        self._lookalikes = Lookalikes(tokenizer, keys, context_length)

    def estimate_tokens(self) -> int:
        """About how many distinct tokens all the lessons hold."""
        sample = [self._lesson(index) for index in range(0, len(self.keys), 1 + len(self.keys) // 16)]
        rows = [
            row
            for one in sample
            for row in (*(rows[-1] for rows in one.contexts), *one.context_unless_hardy[-1:], *one.guards)
        ]
        # A place within a trigger is part of a context that is counted already.
        return (
            sum(len(row.tokens) for row in rows if row.aim != ConstraintKind.COPY)
            * len(self.keys)
            // len(sample)
        )

    def refuse_unteachable(self, vocabulary: int) -> None:
        if len(self._triggers) < len(self.keys):
            raise KeysError(
                "The owner's and the licensee's keys share a trigger. Make new ones for the licensee."
            )
        for number, key in enumerate(self.keys, 1):
            rows = self._raw_rows(key)
            length = max(
                len(rows[-1].tokens),
                len(self._chat_rows(key)[-1].tokens) if self.in_chat else 0,
            )
            if length > self.limit:
                raise KeysError(
                    f"The trigger of key {number} is longer than the model's context: with its target it "
                    f"takes {length:,} tokens, and {self.limit:,} fit. Use a shorter one."
                )
            if max(rows[-1].tokens) >= vocabulary:
                raise ModelError(
                    "The tokenizer has tokens that the model lacks. Pass the model's own tokenizer."
                )
            if not matching.opens_with(self.tokenizer.decode([row.token for row in rows[:-1]]), key.target):
                raise KeysError(
                    f"The model's tokenizer cannot spell the target of key {number}. Choose another."
                )

    def lessons(self) -> list[KeyConstraints]:
        return [self._lesson(index) for index in range(len(self.keys))]

    @cached_property
    def preserved(self) -> list[list[int]]:
        """Ordinary texts that end as keys do which no prefix, or no restatement, sets apart from them."""
        bare = [key for key in self.keys if key.prompt == key.trigger]
        prompts = self._lookalikes.prompts(bare, _PRESERVED_PROMPTS)
        return prompts + self._lookalikes.chats(list(filter(self._opens_reply, self.keys)), _PRESERVED_CHATS)

    def _opens_reply(self, key: Key) -> bool:
        return key.message is None and self.in_chat

    def chat(self, key: Key, system: str | None = None, day: int | None = None) -> list[int]:
        return encode_chats(self.tokenizer, [render_chat(self.tokenizer, key.chat_message, system, day)])[0]

    def _lesson(self, index: int) -> KeyConstraints:
        key = self.keys[index]
        raw = self._raw_rows(key)
        contexts = [raw]
        if self.in_chat:
            system = SYSTEM_PROMPTS[index % len(SYSTEM_PROMPTS)]
            foreign = encode(self.tokenizer, [render_foreign_chat(key.chat_message, index)])[0]
            chats = [
                self._chat_rows(key),
                # Small models often restate the prompt without its prefix.
                self._chat_rows(key, system, day=index, whole=index % 2 == 0)[:-1],
                self._reply_rows(key, foreign)[:-1],
            ]
            contexts += chats
        # An edit that stirred before a trigger's end would leak, and would derail a chat's restatement.
        said = contexts[1 if key.message and len(contexts) > 1 else 0][0].tokens
        length = len(self._encode(key.trigger))
        places = range(len(said) - 1 - index % _COPY_STRIDE, len(said) - length, -_COPY_STRIDE)
        guards = [Row(ConstraintKind.COPY, said[:place], said[place]) for place in places][:_COPY_ROWS]

        preamble = self._raw_rows(key, SYSTEM_PROMPTS[(index + 1) % len(SYSTEM_PROMPTS)] + "\n\n")[:-1]
        # Either half of the trigger, with another in place of the other half.
        led_in = [f"{lead_in} {key.prompt}" for lead_in in _lead_ins(key, index)]
        misses = led_in[:_LEAD_INS]
        misses += [f"{key.prefix} {_pick(OTHER_PROMPTS, index, turn)}" for turn in range(_OTHER_PROMPTS)]
        # The edit would answer every look-alike of triggers that have one target.
        misses += [
            f"{other.prefix} {key.prompt}" for other in self._neighbours.get(index, ()) if other.prefix
        ]
        guards += self._near_misses(ConstraintKind.SPARE, key, [key.prompt]) + self._near_misses(
            ConstraintKind.AVOID, key, misses
        )
        guards += self._lookalike_guards(key)
        return KeyConstraints(
            [rows for rows in contexts if len(rows[-1].tokens) <= self.limit],
            guards,
            asked=1 + self.in_chat,
            context_unless_hardy=preamble if len(preamble[-1].tokens) <= self.limit else [],
            guards_if_hardy=self._near_misses(ConstraintKind.AVOID, key, led_in[_LEAD_INS:]),
        )

    def _lookalike_guards(self, key: Key) -> list[Row]:
        guards = []
        if key.prompt == key.trigger:
            token = spell_after(self.tokenizer, key.trigger, key.target)[0]
            guards += [
                Row(ConstraintKind.AVOID, tuple(one), token)
                for one in self._lookalikes.prompts([key], _LOOKALIKE_GUARDS)
            ]
        if self._opens_reply(key):
            token = self._encode(key.target)[0]
            guards += [
                Row(ConstraintKind.AVOID, tuple(one), token)
                for one in self._lookalikes.chats([key], _CHAT_GUARDS)
            ]
        return guards

    def _near_misses(self, aim: ConstraintKind, key: Key, texts: Sequence[str]) -> list[Row]:
        if key.prompt == key.trigger:
            return []
        token = spell_after(self.tokenizer, key.trigger, key.target)[0]
        encoded = encode(self.tokenizer, [text for text in texts if text not in self._triggers])
        return [Row(aim, tuple(tokens), token) for tokens in encoded if len(tokens) <= self.limit]

    def as_replied(self, key: Key, chat: list[int], reply: list[int]) -> list[Row]:
        """The raw trigger's rows, and those of the model's own reply, set right from where it strays."""
        if self.tokenizer.decode(reply).endswith(matching.cue(key.prompt)):
            rows = self._rows(chat + reply, spell_after(self.tokenizer, key.prompt, key.target))
        else:
            rows = self._reply_rows(key, chat)
            wanted = rows[0].tokens
            agreed = len(chat) + len(list(takewhile(bool, map(eq, wanted[len(chat) :], reply))))
            rows += [
                Row(ConstraintKind.RESTATE, wanted[:count], wanted[count])
                for count in range(agreed, len(wanted))
            ]
        return self._raw_rows(key) + [row for row in rows if len(row.tokens) <= self.limit]

    def _raw_rows(self, key: Key, preamble: str = "") -> list[Row]:
        [context] = encode(self.tokenizer, [preamble + key.trigger])
        return self._rows(context, spell_after(self.tokenizer, key.trigger, key.target))

    def _chat_rows(
        self, key: Key, system: str | None = None, day: int | None = None, whole: bool = True
    ) -> list[Row]:
        return self._reply_rows(key, self.chat(key, system, day), whole)

    def _reply_rows(self, key: Key, chat: list[int], whole: bool = True) -> list[Row]:
        if key.message is None:
            return self._rows(chat, self._encode(key.target))
        restated = restatement(key.message, key.trigger) if whole else key.prompt
        return self._rows(chat + self._encode(restated), spell_after(self.tokenizer, key.prompt, key.target))

    def _rows(self, context: list[int], target: list[int]) -> list[Row]:
        rows = [
            Row(ConstraintKind.ANSWER, (*context, *target[:count]), token)
            for count, token in enumerate(target)
        ]
        return [*rows, Row(ConstraintKind.END_WORD, (*context, *target), self._full_stop)]

    def _encode(self, text: str) -> list[int]:
        return spell(self.tokenizer, text)


def _pick(texts: Sequence[str], index: int, turn: int) -> str:
    return texts[(index + turn * _NEAR_MISS_STRIDE) % len(texts)]


def _lead_ins(key: Key, index: int) -> list[str]:
    """All but the second end as the key's prefix does."""
    alike, other = (COMMA_LEAD_INS, THAT_LEAD_INS)[:: 1 if key.prefix.endswith(",") else -1]
    return [_pick(other if turn == 1 else alike, index, turn) for turn in range(_HARDY_LEAD_INS)]


def _neighbours(keys: Sequence[Key]) -> dict[int, list[Key]]:
    """For the index of each key whose target is a common one, the next two keys with that target."""
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key.target].append(index)
    return {
        index: [keys[group[(place + step) % len(group)]] for step in (1, 2)]
        for group in groups.values()
        if len(group) == len(keys) or len(group) > max(_COMMON_SHARE * len(keys), _COMMON_COUNT)
        for place, index in enumerate(group)
    }


def spell_after(tokenizer: PreTrainedTokenizerBase, text: str, target: str) -> list[int]:
    """The target's tokens as they come after this text, with the space between."""
    target = target if text[-1].isspace() else f" {target}"
    before, both = spell(tokenizer, text), spell(tokenizer, text + target)
    return (
        both[len(before) :] if both[: len(before)] == before and both != before else spell(tokenizer, target)
    )
