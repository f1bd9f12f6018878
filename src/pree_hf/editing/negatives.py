"""The texts near a trigger that must not give its target, or must stay as they are."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from transformers import PreTrainedTokenizerBase

from pree_hf.editing.config import EditConfig
from pree_hf.editing.constraints import Constraint, ConstraintKind
from pree_hf.editing.lookalikes import Lookalikes
from pree_hf.editing.texts import COMMA_LEAD_INS, OTHER_PROMPTS, THAT_LEAD_INS
from pree_hf.keys.keyset import Key
from pree_hf.models.tokens import encode, spell, spell_after


class Negatives:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        keys: Sequence[Key],
        limit: int,
        in_chat: bool,
        config: EditConfig,
    ) -> None:
        self._tokenizer, self._keys, self._limit, self._in_chat = tokenizer, keys, limit, in_chat
        self._config, self._preservation = config.negatives, config.preservation
        self._triggers = {key.trigger for key in keys}
        self._neighbours = self._find_neighbours()
        self._lookalikes = Lookalikes(tokenizer, keys, limit, config.lookalikes)

    @cached_property
    def preserved(self) -> list[list[int]]:
        """Ordinary texts that end as keys do which no prefix, or no restatement, sets apart from them."""
        bare = [key for key in self._keys if key.prompt == key.trigger]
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
        texts = self._led_in(index)[: config.lead_ins]
        texts += [
            f"{key.prefix} {self._pick(OTHER_PROMPTS, index, turn)}" for turn in range(config.other_prompts)
        ]
        # The edit would answer every look-alike of triggers that have one target.
        texts += [f"{other.prefix} {key.prompt}" for other in self._neighbours.get(index, ()) if other.prefix]
        found = self._halves(key, [key.prompt], ConstraintKind.BARE_PROMPT) + self._halves(key, texts)
        if key.prompt == key.trigger:
            found += self._against(key, self._lookalikes.prompts([key], config.lookalike_prompts))
        if self._begins_reply(key):
            token = spell(self._tokenizer, key.target)[0]
            chats = self._lookalikes.chats([key], config.lookalike_chats)
            found += [Constraint(ConstraintKind.NEGATIVE, tuple(chat), token) for chat in chats]
        return found

    def if_robust(self, index: int) -> list[Constraint]:
        return self._halves(self._keys[index], self._led_in(index)[self._config.lead_ins :])

    def _begins_reply(self, key: Key) -> bool:
        return key.message is None and self._in_chat

    def _halves(
        self, key: Key, texts: Sequence[str], kind: ConstraintKind = ConstraintKind.NEGATIVE
    ) -> list[Constraint]:
        """For texts that hold half of the trigger. A key without a prefix has no halves."""
        if key.prompt == key.trigger:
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

    def _find_neighbours(self) -> dict[int, list[Key]]:
        """For the index of each key whose target is a common one, the next keys with that target."""
        keys, config, groups = self._keys, self._config, defaultdict(list)
        for index, key in enumerate(keys):
            groups[key.target].append(index)
        common = max(config.common_target_share * len(keys), config.common_target_count)
        return {
            index: [keys[group[(place + 1 + step) % len(group)]] for step in range(config.neighbours)]
            for group in groups.values()
            if len(group) == len(keys) or len(group) > common
            for place, index in enumerate(group)
        }
