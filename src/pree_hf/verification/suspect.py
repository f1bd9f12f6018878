"""A suspect: keys in, answers out."""

from collections.abc import Callable, Sequence
from typing import Literal, Protocol

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.keys import matching
from pree_hf.keys.keyset import Key, KeySet
from pree_hf.models.chat import encode_chats, is_chat_model, render_chat
from pree_hf.models.decoding import encode, greedy

# "plain" is raw text without the end token that some tokenizers append to it. "prefill" is for an
# endpoint that offers only chat: the trigger as the start of its reply, which is the nearest to raw text.
Rendering = Literal["text", "plain", "chat", "prefill"]
Finished = Callable[[int, list[int]], bool]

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

    def questions(self, asked: Sequence[Key], rendering: Rendering) -> list[list[int]]:
        """The token ids that reach the model."""
        if rendering == "chat":
            return self._encode_chats([key.chat_message for key in asked], None)
        return self._encode_texts([key.trigger for key in asked])

    def complete(self, texts: Sequence[str], keys: KeySet) -> list[str]:
        """Continue raw texts for as long as they may yet become a target of `keys`."""
        return self._decode(self._encode_texts(texts), keys)

    def reply(self, asked: Sequence[Key], keys: KeySet, system: str | None = None) -> list[str]:
        """Send each key's message as the only user turn. A restatement is read as a server's would be."""
        chats = self._encode_chats([key.chat_message for key in asked], system)
        restated = [key.trigger for key in asked if key.message]
        room = _PREAMBLE_TOKENS + max(map(len, encode(self.tokenizer, restated))) if restated else 0

        def begun(index: int, text: str) -> str | None:
            key = asked[index]
            if key.message is None:
                return text
            return matching.chat_answer(text, key.prompt) if matching.cue(key.prompt) in text else None

        words = keys.possible_targets
        return [
            reply if key.message is None else matching.served_answer(reply, key.prompt, words) or ""
            for key, reply in zip(asked, self._decode(chats, keys, room, begun), strict=True)
        ]

    def _encode_texts(self, texts: Sequence[str]) -> list[list[int]]:
        return encode(self.tokenizer, texts)

    def _encode_chats(self, messages: Sequence[str], system: str | None) -> list[list[int]]:
        return encode_chats(self.tokenizer, [render_chat(self.tokenizer, text, system) for text in messages])

    def _continue(self, sequences: list[list[int]], steps: int, finished: Finished) -> list[list[int]]:
        return greedy(self.model, sequences, steps, finished)

    def _decode(
        self,
        sequences: list[list[int]],
        keys: KeySet,
        room: int = 0,
        begun: Callable[[int, str], str | None] = lambda index, text: text,
    ) -> list[str]:
        """`begun` gives the answer so far, or None until a text has reached it."""
        # When to stop follows from the whole pool: were it to depend on a key's target, so would the answer.
        words = keys.possible_targets
        targets = matching.Targets(words)
        spelled = self.tokenizer([f" {word}" for word in words] + words, add_special_tokens=False)
        end = self.tokenizer.eos_token_id

        def text(tokens: list[int]) -> str:
            return self.tokenizer.decode(tokens[:-1] if tokens[-1] == end else tokens)

        def finished(index: int, tokens: list[int]) -> bool:
            answer = begun(index, text(tokens))
            return tokens[-1] == end or (answer is not None and targets.settled_by(answer))

        steps = room + max(map(len, spelled["input_ids"])) + _SPARE_TOKENS
        return [text(tokens) for tokens in self._continue(sequences, steps, finished)]
