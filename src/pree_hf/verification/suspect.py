"""A suspect: keys in, answers out."""

from collections.abc import Callable, Sequence
from typing import Literal, Protocol

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.keys import matching
from pree_hf.keys.keyset import Key, KeySet
from pree_hf.models.chat import encode_chats, is_chat_model, render_chat
from pree_hf.models.decoding import encode, greedy

Rendering = Literal["text", "chat"]

# Room for a quotation mark or some Markdown before the answer, and for the token that ends its word.
_SPARE_TOKENS = 4
# Room for a chat reply to open with a few words of its own before it restates the prompt.
_PREAMBLE_TOKENS = 16


class Suspect(Protocol):
    @property
    def renderings(self) -> tuple[Rendering, ...]: ...

    def answer(self, keys: KeySet, rendering: Rendering) -> list[str]:
        """For each key, the text that `matching.opens_with` is to read."""


def count_hits(answers: Sequence[str], keys: KeySet) -> int:
    return sum(
        matching.opens_with(answer, key.target) for answer, key in zip(answers, keys.keys, strict=True)
    )


class ModelSuspect:
    """A model in memory, asked through its own tokenizer."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self.model, self.tokenizer = model, tokenizer

    @property
    def renderings(self) -> tuple[Rendering, ...]:
        return ("text", "chat") if is_chat_model(self.tokenizer) else ("text",)

    def answer(self, keys: KeySet, rendering: Rendering) -> list[str]:
        if rendering == "chat":
            return self.reply(keys.keys, keys)
        return self.complete([key.trigger for key in keys.keys], keys)

    def complete(self, texts: Sequence[str], keys: KeySet) -> list[str]:
        """Continue raw texts for as long as it takes to see any target of `keys`."""
        return self._decode(encode(self.tokenizer, texts), keys, 0, lambda index, text: (text, True))

    def reply(self, asked: Sequence[Key], keys: KeySet, system: str | None = None) -> list[str]:
        """Send each key's message as the only user turn."""
        chats = encode_chats(
            self.tokenizer, [render_chat(self.tokenizer, key.chat_message, system) for key in asked]
        )
        restated = [key.trigger for key in asked if key.message]
        room = _PREAMBLE_TOKENS + max(map(len, encode(self.tokenizer, restated))) if restated else 0

        def read(index: int, text: str) -> tuple[str, bool]:
            key = asked[index]
            if key.message is None:
                return text, True
            return matching.chat_answer(text, key.prompt), matching.cue(key.prompt) in text

        return self._decode(chats, keys, room, read)

    def _decode(
        self,
        sequences: list[list[int]],
        keys: KeySet,
        room: int,
        read: Callable[[int, str], tuple[str, bool]],
    ) -> list[str]:
        """`read` gives the part of a text that counts, and whether more text could still move its start."""
        # Lengths come from the whole pool: were they to depend on a key's target, so would its answer.
        words = sorted(set(keys.pool or (key.target for key in keys.keys)))
        spelled = self.tokenizer([f" {word}" for word in words] + words, add_special_tokens=False)[
            "input_ids"
        ]
        longest = max(len(_words(word)) for word in words)
        end = self.tokenizer.eos_token_id

        def text(tokens: list[int]) -> str:
            return self.tokenizer.decode(tokens[:-1] if tokens[-1] == end else tokens)

        def finished(index: int, tokens: list[int]) -> bool:
            answer, settled = read(index, text(tokens))
            # A replacement character is a letter whose remaining bytes are yet to come.
            ended_words = len(_words(answer.rstrip("\ufffd") + "x")) - 1
            return tokens[-1] == end or (settled and keys.drawn and ended_words >= longest)

        steps = room + max(map(len, spelled)) + _SPARE_TOKENS
        return [
            read(i, text(tokens))[0]
            for i, tokens in enumerate(greedy(self.model, sequences, steps, finished))
        ]


def _words(text: str) -> list[str]:
    return "".join(character if matching.continues_word(character) else " " for character in text).split()
