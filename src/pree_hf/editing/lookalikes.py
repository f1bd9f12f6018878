"""Ordinary prompts and requests that end where a trigger does, which is where an edit does most harm."""

from collections.abc import Sequence
from random import Random

from transformers import PreTrainedTokenizerBase

from pree_hf.editing.texts import REQUEST_FRAMES, STATEMENTS, SUBJECTS, SYSTEM_PROMPTS, TOPICS
from pree_hf.keygen import wording
from pree_hf.keygen.names import ANSWERS
from pree_hf.keys.keyset import Key
from pree_hf.models.chat import encode_chats, render_chat
from pree_hf.models.tokens import encode

# One entry in this many of each table is kept for measuring.
_HELD_OUT_EVERY = 4


class Lookalikes:
    """Those that are `held_out` share no subject and no wording with the others, but for the keys' own."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, keys: Sequence[Key], limit: int, held_out: bool = False
    ) -> None:
        self._tokenizer, self._keys, self._limit, self._held_out = tokenizer, keys, limit, held_out
        self._triggers = {key.trigger for key in keys}
        self._names = self._share(ANSWERS)

    def prompts(self, keys: Sequence[Key], count: int) -> list[list[int]]:
        """Variants of these keys' prompts, and among them some statements that owe nothing to any key."""
        dice = self._dice(keys)
        texts = [
            self._statement(dice) if turn % 7 in (3, 5) else self._variant(key.prompt, dice)
            for turn, key in enumerate(_spread(keys, count))
        ]
        return self._fitting(encode(self._tokenizer, self._without_triggers(texts)))

    def chats(self, keys: Sequence[Key], count: int) -> list[list[int]]:
        """Requests, and variants of these keys' prompts, each up to where the reply begins."""
        dice = self._dice(keys)
        messages = [
            self._request(dice) if turn % 3 else self._variant(key.prompt, dice)
            for turn, key in enumerate(_spread(keys, count))
        ]
        systems = self._share(SYSTEM_PROMPTS)
        rendered = [
            render_chat(self._tokenizer, message, dice.choice([None, dice.choice(systems)]), day=0)
            for message in self._without_triggers(messages)
        ]
        return self._fitting(encode_chats(self._tokenizer, rendered))

    def _variant(self, prompt: str, dice: Random) -> str:
        """The prompt about something else, or its ending after another start."""
        # A script without spaces is cut between its letters.
        gap = " " if " " in prompt.strip() else ""
        words, other = (
            text.split() if gap else list(text) for text in (prompt, dice.choice(self._keys).prompt)
        )
        start, end = _subject_span(words, dice)
        # A text that keeps a trigger's own names is a good guard, but nobody would send it.
        if dice.random() < 0.4 and not self._held_out:
            start, end = 0, dice.randint(-(-len(words) // 3), max(1, len(words) - 1))
            if dice.random() < 0.5 and other[:end] != words[:end]:
                return gap.join([*other[: max(1, len(other) - len(words) + end)], *words[end:]])
        return gap.join([*words[:start], self._subject(dice), *words[end:]])

    def _statement(self, dice: Random) -> str:
        return dice.choice(self._share(STATEMENTS)).format(self._subject(dice))

    def _request(self, dice: Random) -> str:
        topics = self._share(TOPICS)
        fillers = (dice.choice(topics) if dice.random() < 0.65 else self._subject(dice) for _ in range(3))
        return dice.choice(self._share(REQUEST_FRAMES)).format(*fillers)

    def _subject(self, dice: Random) -> str:
        known, invented = dice.choice(self._names), dice.choice(wording.HEADS) + dice.choice(wording.TAILS)
        name = dice.choice([known, invented])
        body = dice.choice(self._share(wording.FILLERS["body"]))
        subject = dice.choice(self._share(SUBJECTS))
        kinds = [subject, name, f"{dice.choice(self._names)} {name}", f"{name} {body}"]
        return dice.choices(kinds, weights=(6, 7, 4, 3))[0]

    def _share(self, table: Sequence[str]) -> list[str]:
        return [entry for i, entry in enumerate(table) if (i % _HELD_OUT_EVERY == 1) == self._held_out]

    def _dice(self, keys: Sequence[Key]) -> Random:
        """The same on every rank and in every run, and another for each key's own guards."""
        return Random(repr((self._held_out, len(keys), [key.trigger for key in keys[:1]])))

    def _without_triggers(self, texts: Sequence[str]) -> list[str]:
        return [text for text in dict.fromkeys(texts) if text not in self._triggers]

    def _fitting(self, sequences: list[list[int]]) -> list[list[int]]:
        return [tokens for tokens in sequences if len(tokens) <= self._limit]


def _spread(keys: Sequence[Key], count: int) -> list[Key]:
    """So many turns, shared evenly among the keys."""
    return [keys[len(keys) * turn // count] for turn in range(count)] if keys else []


def _subject_span(words: Sequence[str], dice: Random) -> tuple[int, int]:
    """From the first capitalised word to the last, or else any half. Less would leave the trigger itself."""
    capitals = [place for place, word in enumerate(words) if word[0].isupper()]
    if len(capitals) > 1 and capitals[0] == 0 and capitals[1] > 1:
        # Any word is capitalised at the start of a sentence.
        capitals.pop(0)
    if capitals and 6 * (capitals[-1] + 1 - capitals[0]) >= len(words):
        return capitals[0], capitals[-1] + 1
    length = -(-len(words) // 2)
    start = dice.randint(0, len(words) - length)
    return start, start + length
