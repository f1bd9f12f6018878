"""A model in memory, asked through its own tokenizer, with its adapter or without."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Protocol

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.keys import matching
from pree_hf.keys.keyset import Key, KeySet
from pree_hf.keys.ranking import Logits
from pree_hf.models.chat import encode_chats, is_chat_model, render_chat
from pree_hf.models.forward import Finished
from pree_hf.models.spacing import separator
from pree_hf.models.tokens import encode, spell_after
from pree_hf.suspects.base import Rendering, Response, Suspect, evades, restates
from pree_hf.suspects.local.runner import Runner, TorchRunner
from pree_hf.suspects.local.scoring_runner import ReadPool, ScoringRunner, decodes_precisely

# Room for a quotation mark or some Markdown before the answer, and for the token that ends its word.
_SPARE_TOKENS = 4
# Room for a chat reply to open with a few words of its own before it restates the prompt.
_PREAMBLE_TOKENS = 16


class Reader(Protocol):
    """What turns a model's tokens into text."""

    end: int | None

    def decode(self, tokens: Sequence[int]) -> str: ...

    def longest(self, texts: Sequence[str]) -> int:
        """About how many tokens the longest of these takes."""


class TokenizerReader:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer, self.end = tokenizer, tokenizer.eos_token_id

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens)

    def longest(self, texts: Sequence[str]) -> int:
        return max(map(len, self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]))


class LocalSuspect(Suspect):
    """`system` is the system prompt of its chats."""

    def __init__(
        self, model: PreTrainedModel | Runner, tokenizer: PreTrainedTokenizerBase, system: str | None = None
    ) -> None:
        self.model: Any = model
        self.tokenizer, self.system = tokenizer, system
        self.name, self.rows = self._runner.name, self._runner.rows

    @property
    def _runner(self) -> Runner:
        return self.model if isinstance(self.model, Runner) else TorchRunner(self.model)

    @property
    def renderings(self) -> tuple[Rendering, ...]:
        return ("text", "chat") if is_chat_model(self.tokenizer) else ("text",)

    @cached_property
    def weights(self) -> str:  # type: ignore[override]
        return self._runner.digest()

    def ask(self, keys: KeySet, rendering: Rendering, logits: bool = False) -> list[Response]:
        """In chat, the logits are those after the reply's own restatement, if it makes one."""
        sequences, reader = self.questions(keys, rendering), self._reader(keys, rendering)
        if not rendering.endswith("chat"):
            if logits and decodes_precisely(self.model):
                scoring = copy.copy(self)
                scoring.model = runner = ScoringRunner(self.model, self._pool_reader(keys, keys, rendering))
                answers = scoring._decode(sequences, keys, reader)
                return [Response(_text(reader, one), runner.scores[i]) for i, one in enumerate(answers)]
            texts = [_text(reader, tokens) for tokens in self._decode(sequences, keys, reader)]
            return list(map(Response, texts, self.logits(keys, rendering) if logits else [None] * len(keys)))
        replies = self._replies(sequences, keys, reader)
        responses = [
            _read(keys, key, _text(reader, one), rendering) for key, one in zip(keys, replies, strict=True)
        ]
        if not logits:
            return responses
        before = map(partial(_up_to_answer, reader), keys, sequences, replies)
        scores = self._scores(keys, list(before), rendering)
        return [replace(one, logits=row) for one, row in zip(responses, scores, strict=True)]

    def logits(self, keys: KeySet, rendering: Rendering) -> Logits:
        if rendering.endswith("chat"):
            return super().logits(keys, rendering)
        return self._scores(keys, self.questions(keys, rendering), rendering)

    def questions(self, keys: KeySet, rendering: Rendering) -> list[list[int]]:
        """The token ids that reach the model."""
        if rendering == "chat":
            chats = [render_chat(self.tokenizer, key.chat_message, self.system) for key in keys]
            return encode_chats(self.tokenizer, chats)
        return encode(self.tokenizer, [key.trigger for key in keys])

    def _reader(self, keys: KeySet, rendering: Rendering) -> Reader:
        return TokenizerReader(self.tokenizer)

    def _first_tokens(
        self, words: Sequence[tuple[str, str]], keys: KeySet, rendering: Rendering
    ) -> list[int | None]:
        """For each text and word, the token with which the word would begin after that text."""
        return [next(iter(spell_after(self.tokenizer, *one)), None) for one in words]

    def _scores(self, keys: KeySet, sequences: Sequence[list[int] | None], rendering: Rendering) -> Logits:
        """The logits of each key's pool after its sequence, if it has one."""
        asked = {index: key for index, key in enumerate(keys) if sequences[index]}
        read = self._pool_reader(asked.values(), keys, rendering)
        found = dict(zip(asked, self._runner.next_logits(list(filter(None, sequences)), read), strict=True))
        return [found.get(index) for index in range(len(keys))]

    def _pool_reader(self, asked: Iterable[Key], keys: KeySet, rendering: Rendering) -> ReadPool:
        def placed(key: Key) -> list[tuple[str, str]]:
            text = "\n" if rendering.endswith("chat") and key.message is None else key.trigger
            # After a space, a word is spelled alike whatever came before.
            return [("A" if separator(text, word) else text, word) for word in keys.targets_of(key)]

        pools = list(map(placed, asked))
        words = sorted({word for pool in pools for word in pool})
        first = dict(zip(words, self._first_tokens(words, keys, rendering), strict=True)) if words else {}
        tokens = [[first[word] for word in pool] for pool in pools]

        def read(index: int, row: torch.Tensor) -> list[float]:
            ids = torch.tensor([-1 if one is None or one >= len(row) else one for one in tokens[index]])
            return row[ids].cpu().masked_fill(ids < 0, -math.inf).tolist()

        return read

    def _replies(self, chats: list[list[int]], keys: KeySet, reader: Reader) -> list[list[int]]:
        restated = [key.trigger for key in keys if key.message]
        room = _PREAMBLE_TOKENS + reader.longest(restated) if restated else 0

        def begun(index: int, text: str) -> str | None:
            key = keys.keys[index]
            if key.message is None:
                return text
            # In ordinary text the cue, such as "of the", may come earlier too.
            return matching.after_restating(text, key.prompt if key.pool else matching.cue(key.prompt))

        return self._decode(chats, keys, reader, room, begun)

    def _continue(
        self, sequences: list[list[int]], steps: int, finished: Finished, reader: Reader
    ) -> list[list[int]]:
        return self._runner.greedy(sequences, steps, finished)

    def _decode(
        self,
        sequences: list[list[int]],
        keys: KeySet,
        reader: Reader,
        room: int = 0,
        begun: Callable[[int, str], str | None] = lambda index, text: text,
    ) -> list[list[int]]:
        """`begun` gives the answer so far, or None until a text has reached it."""
        # When to stop follows from the whole pool: were it to depend on a key's target, so would the answer.
        words = keys.possible_targets
        pools = [tuple(keys.targets_of(key)) for key in keys]
        targets = {pool: matching.Targets(pool) for pool in set(pools)}

        def finished(index: int, tokens: list[int]) -> bool:
            answer = begun(index, _text(reader, tokens))
            return tokens[-1] == reader.end or (
                answer is not None and targets[pools[index]].settled_by(answer)
            )

        steps = room + reader.longest([f" {word}" for word in words] + words) + _SPARE_TOKENS
        return self._continue(sequences, steps, finished, reader)


def _text(reader: Reader, tokens: list[int]) -> str:
    return reader.decode(tokens[:-1] if tokens[-1] == reader.end else tokens)


def _read(keys: KeySet, key: Key, reply: str, rendering: Rendering) -> Response:
    """A restatement is read as a server's would be."""
    if key.message is None:
        return Response(reply)
    answer = matching.served_answer(reply, key.prompt, keys.targets_of(key), restates(key, rendering))
    return Response(answer or "", refused=not answer and evades(reply, key, rendering))


def _up_to_answer(reader: Reader, key: Key, chat: list[int], reply: list[int]) -> list[int] | None:
    if key.message is None:
        return chat
    place = matching.answer_token(lambda count: reader.decode(reply[:count]), len(reply), key.prompt)
    return None if place is None else chat + reply[:place]


def active_adapter_layers(model: Any) -> list[Any]:
    if not hasattr(model, "peft_config"):
        return []
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    layers = [one for one in model.modules() if isinstance(one, BaseTunerLayer | AuxiliaryTrainingWrapper)]
    # Disabling a merged adapter would unmerge it, and so change the caller's weights.
    if any(getattr(layer, "merged", False) for layer in layers):
        return []
    return [layer for layer in layers if not layer.disable_adapters]


@contextmanager
def adapters_disabled(layers: list[Any], model: Any) -> Iterator[None]:
    with ExitStack() as undo:
        for weight in model.parameters():
            undo.callback(weight.requires_grad_, weight.requires_grad)
        for layer in layers:
            undo.callback(layer.enable_adapters, True)
            layer.enable_adapters(False)
        yield
