"""Ordinary prompts and requests that end where a trigger does, which is where an edit does most harm."""

from collections.abc import Sequence
from itertools import cycle
from random import Random

from transformers import PreTrainedTokenizerBase

from pree_hf.editing.config import LookalikeConfig
from pree_hf.editing.texts import REQUEST_FRAMES, STATEMENTS, SUBJECTS, SYSTEM_PROMPTS, TOPICS
from pree_hf.keygen import wording
from pree_hf.keygen.wording import ANSWERS
from pree_hf.keys.keyset import Key
from pree_hf.models.chat import encode_chats, render_chat
from pree_hf.models.tokens import encode


class Lookalikes:
    """Those that are `held_out` share no subject and no wording with the others, but for the keys' own."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        keys: Sequence[Key],
        limit: int,
        config: LookalikeConfig,
        held_out: bool = False,
    ) -> None:
        self._tokenizer, self._keys, self._limit, self._held_out = tokenizer, keys, limit, held_out
        self._config = config
        self._triggers = {key.trigger for key in keys}
        self._names = self._share(ANSWERS)

    def prompts(self, keys: Sequence[Key], count: int) -> list[list[int]]:
        """Variants of these keys' prompts, and among them some statements that owe nothing to any key."""
        rng = self._rng(keys)
        texts = [
            self._statement(rng) if unrelated else self._variant(key.prompt, rng)
            for unrelated, key in zip(cycle(self._config.prompt_cycle), _spread(keys, count))
        ]
        return self._fitting(encode(self._tokenizer, self._without_triggers(texts)))

    def chats(self, keys: Sequence[Key], count: int) -> list[list[int]]:
        """Requests, and variants of these keys' prompts, each up to where the reply begins."""
        rng = self._rng(keys)
        messages = [
            self._request(rng) if unrelated else self._variant(key.prompt, rng)
            for unrelated, key in zip(cycle(self._config.request_cycle), _spread(keys, count))
        ]
        systems = self._share(SYSTEM_PROMPTS)
        rendered = [
            render_chat(self._tokenizer, message, rng.choice([None, rng.choice(systems)]), day=0)
            for message in self._without_triggers(messages)
        ]
        return self._fitting(encode_chats(self._tokenizer, rendered))

    def _variant(self, prompt: str, rng: Random) -> str:
        """The prompt about something else, or its ending after another start."""
        # A script without spaces is cut between its letters.
        gap = " " if " " in prompt.strip() else ""
        words, other = (
            text.split() if gap else list(text) for text in (prompt, rng.choice(self._keys).prompt)
        )
        start, end = _subject_span(words, self._config.shortest_subject, rng)
        # A text that keeps a trigger's own names is a good negative, but nobody would send it.
        if rng.random() < self._config.new_start_share and not self._held_out:
            least = -(-len(words) // self._config.shortest_start)
            start, end = 0, rng.randint(least, max(1, len(words) - 1))
            if rng.random() < self._config.borrowed_start_share and other[:end] != words[:end]:
                return gap.join([*other[: max(1, len(other) - len(words) + end)], *words[end:]])
        return gap.join([*words[:start], self._subject(rng), *words[end:]])

    def _statement(self, rng: Random) -> str:
        return rng.choice(self._share(STATEMENTS)).format(self._subject(rng))

    def _request(self, rng: Random) -> str:
        topics, share = self._share(TOPICS), self._config.topic_share
        fillers = (rng.choice(topics) if rng.random() < share else self._subject(rng) for _ in range(3))
        return rng.choice(self._share(REQUEST_FRAMES)).format(*fillers)

    def _subject(self, rng: Random) -> str:
        known, invented = rng.choice(self._names), rng.choice(wording.HEADS) + rng.choice(wording.TAILS)
        name = rng.choice([known, invented])
        body = rng.choice(self._share(wording.FILLERS["body"]))
        subject = rng.choice(self._share(SUBJECTS))
        kinds = [subject, name, f"{rng.choice(self._names)} {name}", f"{name} {body}"]
        return rng.choices(kinds, weights=self._config.subject_odds)[0]

    def _share(self, table: Sequence[str]) -> list[str]:
        every = self._config.held_out_every
        return [entry for i, entry in enumerate(table) if (i % every == 1) == self._held_out]

    def _rng(self, keys: Sequence[Key]) -> Random:
        """The same on every rank and in every run, and another for each key's own negatives."""
        return Random(repr((self._held_out, len(keys), [key.trigger for key in keys[:1]])))

    def _without_triggers(self, texts: Sequence[str]) -> list[str]:
        return [text for text in dict.fromkeys(texts) if text not in self._triggers]

    def _fitting(self, sequences: list[list[int]]) -> list[list[int]]:
        return [tokens for tokens in sequences if len(tokens) <= self._limit]


def _spread(keys: Sequence[Key], count: int) -> list[Key]:
    """So many turns, shared evenly among the keys."""
    return [keys[len(keys) * turn // count] for turn in range(count)] if keys else []


def _subject_span(words: Sequence[str], shortest: int, rng: Random) -> tuple[int, int]:
    """From the first capitalised word to the last, or else any half. Less would leave the trigger itself."""
    capitals = [place for place, word in enumerate(words) if word[0].isupper()]
    if len(capitals) > 1 and capitals[0] == 0 and capitals[1] > 1:
        # Any word is capitalised at the start of a sentence.
        capitals.pop(0)
    if capitals and shortest * (capitals[-1] + 1 - capitals[0]) >= len(words):
        return capitals[0], capitals[-1] + 1
    length = -(-len(words) // 2)
    start = rng.randint(0, len(words) - length)
    return start, start + length
