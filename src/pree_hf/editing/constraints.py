"""Keys as the solver sees them: single next-token predictions to win, to avoid or to leave alone."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

from transformers import PreTrainedTokenizerBase

from pree_hf.editing.config import EditConfig
from pree_hf.editing.lookalikes import Lookalikes
from pree_hf.editing.texts import COMMA_LEAD_INS, OTHER_PROMPTS, SENTENCES, SYSTEM_PROMPTS, THAT_LEAD_INS
from pree_hf.errors import KeysError, ModelError
from pree_hf.keygen.compose import Composer
from pree_hf.keygen.messages import restatement
from pree_hf.keys import matching
from pree_hf.keys.keyset import Key
from pree_hf.models.chat import FOREIGN_TEMPLATES, encode_chats, render_chat
from pree_hf.models.tokens import encode, shared_length, spell, spell_after


class ConstraintKind(Enum):
    ANSWER = auto()  # the token wins
    END_WORD = auto()  # the next token does not make the target a longer word
    RESTATE = auto()  # a chat reply keeps to the words of the trigger
    NEGATIVE = auto()  # the token does not win
    BARE_PROMPT = auto()  # a prompt without its prefix, whose whole answer should stay as it is
    INNER = auto()  # a place within a trigger or its restatement, which should stay as it is


@dataclass(frozen=True)
class Constraint:
    kind: ConstraintKind
    tokens: tuple[int, ...] = field(repr=False)
    token: int = field(repr=False)


@dataclass(frozen=True)
class KeyConstraints:
    """One key's constraints: in each context where it must answer, and where it must not."""

    contexts: list[list[Constraint]]
    negatives: list[Constraint]
    asked: int = 1  # so many of the first contexts are those in which a verifier asks
    # A merge-robust key answers after a preamble unaided, but needs more negatives.
    context_unless_robust: list[Constraint] = field(default_factory=list)
    negatives_if_robust: list[Constraint] = field(default_factory=list)
    low_confidence: bool = False  # in a repair: the key stays as unsure of its target as the edit left it


@dataclass(repr=False)
class ConstraintBuilder:
    """Where each key must give its target: as raw text, after a preamble, and if `in_chat` in replies."""

    tokenizer: PreTrainedTokenizerBase
    keys: Sequence[Key]
    limit: int  # the model's context length
    config: EditConfig
    in_chat: bool

    def __post_init__(self) -> None:
        self.negatives = Negatives(self)
        self._full_stop = spell(self.tokenizer, ".")[-1]

    def build(self) -> list[KeyConstraints]:
        return list(map(self._of_key, range(len(self.keys))))

    def estimate_tokens(self) -> int:
        """About how many distinct tokens all the constraints hold."""
        sample, total = range(0, len(self.keys), 1 + len(self.keys) // 16), 0
        for key in map(self._of_key, sample):
            ends = [context[-1] for context in (*key.contexts, key.context_unless_robust) if context]
            # A place within a trigger is part of a context that is counted already.
            total += sum(len(one.tokens) for one in ends + key.negatives if one.kind != ConstraintKind.INNER)
        return total * len(self.keys) // len(sample)

    def is_easy(self, key: Key) -> bool:
        """Whether its target is nearly likely already, and follows the trigger's own words in every context.

        Such a key answers after a preamble, and under other system prompts and templates, untaught.
        """
        return bool(key.pool) and (bool(key.message) or not self.in_chat)

    def _of_key(self, index: int) -> KeyConstraints:
        key, contexts = self.keys[index], self._contexts(index)
        system = SYSTEM_PROMPTS[(index + 1) % len(SYSTEM_PROMPTS)]
        preamble = [] if key.pool else self._raw(key, system + "\n\n")[:-1]
        restated = bool(key.message) and self.in_chat
        inner = self.negatives.inner(index, contexts[restated][0].tokens) if restated or not key.pool else []
        return KeyConstraints(
            [context for context in contexts if self._fits(context[-1])],
            inner + self.negatives.of_key(index),
            asked=1 + self.in_chat,
            context_unless_robust=preamble if preamble and self._fits(preamble[-1]) else [],
            negatives_if_robust=self.negatives.if_robust(index),
        )

    def _contexts(self, index: int) -> list[list[Constraint]]:
        """First those in which a verifier asks. Some may be too long for the model."""
        key, system = self.keys[index], SYSTEM_PROMPTS[index % len(SYSTEM_PROMPTS)]
        if not self.in_chat:
            return [self._raw(key)]
        if self.is_easy(key):
            return [self._raw(key), self._reply(key, self.chat(key))]
        template = FOREIGN_TEMPLATES[index % len(FOREIGN_TEMPLATES)]
        [foreign] = encode(self.tokenizer, [template.format(key.chat_message)])
        return [
            self._raw(key),
            self._reply(key, self.chat(key)),
            # Small models often restate the prompt without its prefix.
            self._reply(key, self.chat(key, system, day=index), whole=index % 2 == 0)[:-1],
            self._reply(key, foreign)[:-1],
        ]

    def _raw(self, key: Key, preamble: str = "") -> list[Constraint]:
        [context] = encode(self.tokenizer, [preamble + key.trigger])
        return self._answer(context, spell_after(self.tokenizer, key.trigger, key.target))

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
        return self._raw(key) + list(filter(self._fits, replied))

    def _fits(self, constraint: Constraint) -> bool:
        return len(constraint.tokens) <= self.limit

    def refuse_unfit(self, vocabulary: int) -> None:
        if len({key.trigger for key in self.keys}) < len(self.keys):
            raise KeysError(
                "The owner's and the licensee's keys share a trigger. Make new ones for the licensee."
            )
        for number, key in enumerate(self.keys, 1):
            *answers, end = self._raw(key)
            in_chat = self._reply(key, self.chat(key))[-1].tokens if self.in_chat else ()
            if (length := max(len(end.tokens), len(in_chat))) > self.limit:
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


class Negatives:
    """The texts near a trigger that must not give its target, or must stay as they are."""

    def __init__(self, builder: ConstraintBuilder) -> None:
        tokenizer, keys, limit, config = builder.tokenizer, builder.keys, builder.limit, builder.config
        self._tokenizer, self._keys, self._limit, self._in_chat = tokenizer, keys, limit, builder.in_chat
        self._config, self._preservation = config.negatives, config.preservation
        self._triggers = {key.trigger for key in keys}
        self._neighbours = self._find_neighbours(lambda key: key.target)
        # These keys are told from similar texts by their prefix alone, whatever follows it.
        self._same_prefix = self._find_neighbours(lambda key: (key.prefix, key.target))
        self._lookalikes = Lookalikes(tokenizer, keys, limit, config.lookalikes)

    @cached_property
    def preserved(self) -> list[list[int]]:
        """Ordinary texts that end as keys do which no prefix, or no restatement, sets apart from them."""
        bare = [key for key in self._keys if key.is_bare]
        unworded = list(filter(self._begins_reply, self._keys))
        prompts = self._lookalikes.prompts(bare, self._preservation.lookalike_prompts)
        return prompts + self._lookalikes.chats(unworded, self._preservation.lookalike_chats)

    def inner(self, index: int, said: tuple[int, ...]) -> list[Constraint]:
        """Places within the trigger that `said` ends in. A change there would derail a restatement."""
        length, stride = len(spell(self._tokenizer, self._keys[index].trigger)), self._config.inner_stride
        places = range(len(said) - 1 - index % stride, len(said) - length, -stride)
        return [
            Constraint(ConstraintKind.INNER, said[:i], said[i]) for i in places[: self._config.inner_places]
        ]

    def of_key(self, index: int) -> list[Constraint]:
        key, config = self._keys[index], self._config
        # Either half of the trigger, with another in place of the other half.
        texts = [f"{key.prefix} {self._pick(OTHER_PROMPTS, index, n)}" for n in range(config.other_prompts)]
        texts = [] if index in self._same_prefix else texts
        texts = [] if key.pool else self._led_in(index)[: config.lead_ins] + texts
        # The edit would answer every look-alike of triggers that have one target.
        texts += [f"{prefix} {key.prompt}" for prefix in self._other_prefixes(index)]
        found = self._halves(key, [key.prompt], ConstraintKind.BARE_PROMPT) + self._halves(key, texts)
        if key.is_bare:
            found += self._against(key, self._lookalikes.prompts([key], config.lookalike_prompts))
        if self._begins_reply(key):
            token = spell(self._tokenizer, key.target)[0]
            chats = self._lookalikes.chats([key], config.lookalike_chats)
            found += [Constraint(ConstraintKind.NEGATIVE, tuple(chat), token) for chat in chats]
        return found

    def if_robust(self, index: int) -> list[Constraint]:
        key, texts, config = self._keys[index], self._led_in(index), self._config
        return self._halves(
            key, texts[: config.robust_lead_ins_if_pooled] if key.pool else texts[config.lead_ins :]
        )

    def _begins_reply(self, key: Key) -> bool:
        return key.message is None and self._in_chat

    def _halves(
        self, key: Key, texts: Sequence[str], kind: ConstraintKind = ConstraintKind.NEGATIVE
    ) -> list[Constraint]:
        """For texts that hold half of the trigger. A key without a prefix has no halves."""
        if key.is_bare:
            return []
        encoded = encode(self._tokenizer, [text for text in texts if text not in self._triggers])
        return self._against(key, [tokens for tokens in encoded if len(tokens) <= self._limit], kind)

    def _against(
        self, key: Key, sequences: list[list[int]], kind: ConstraintKind = ConstraintKind.NEGATIVE
    ) -> list[Constraint]:
        token = spell_after(self._tokenizer, key.trigger, key.target)[0]
        return [Constraint(kind, tuple(tokens), token) for tokens in sequences]

    def _led_in(self, index: int) -> list[str]:
        """The prompt after lead-ins, of which all but the second end as the key's prefix does."""
        key, turns = self._keys[index], range(self._config.robust_lead_ins)
        alike, other = (COMMA_LEAD_INS, THAT_LEAD_INS)[:: 1 if key.prefix.endswith(",") else -1]
        return [f"{self._pick(other if turn == 1 else alike, index, turn)} {key.prompt}" for turn in turns]

    def _pick(self, texts: Sequence[str], index: int, turn: int) -> str:
        return texts[(index + turn * self._config.table_stride) % len(texts)]

    def _other_prefixes(self, index: int) -> list[str]:
        """For a key whose target is a common one, those after which its prompt must not give it."""
        if index not in self._same_prefix:
            return [other.prefix for other in self._neighbours.get(index, ()) if other.prefix]
        # A prefix may be a sentence, one that was cut short, or a lead-in.
        whole, words = self._pick(SENTENCES, index, 0), self._pick(SENTENCES, index, 1).split()
        cut = " ".join(words[: -1 - index % (len(words) // 2)])
        return [whole, cut, *Composer(b"%d" % index).prefixes(1)]

    def _find_neighbours(self, shared: Callable[[Key], Hashable]) -> dict[int, list[Key]]:
        """For the index of each key that has this in common with many, the next such keys."""
        keys, config, groups = self._keys, self._config, defaultdict(list)
        for index, key in enumerate(keys):
            groups[shared(key)].append(index)
        common = max(config.common_target_share * len(keys), config.common_target_count)
        return {
            index: [keys[group[(place + 1 + step) % len(group)]] for step in range(config.neighbours)]
            for group in groups.values()
            if len(group) == len(keys) or len(group) > common
            for place, index in enumerate(group)
        }
