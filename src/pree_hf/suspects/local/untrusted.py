"""A suspect that is not trusted: a question that never reached it is an error, not a miss."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from operator import eq

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.errors import ModelError
from pree_hf.keys.keyset import KeySet
from pree_hf.keys.ranking import Logits
from pree_hf.models.forward import Finished, Result, is_out_of_memory
from pree_hf.models.spacing import separator
from pree_hf.suspects.base import Rendering, Response
from pree_hf.suspects.local.model import LocalSuspect, Reader
from pree_hf.suspects.local.owner_tokens import OwnerTokens
from pree_hf.suspects.local.runner import Runner
from pree_hf.suspects.local.untrusted_tokenizer import ORDINARY_TEXT, UntrustedTokenizer, misfit

# The bare vocabulary spells a rare word otherwise than an honest tokenizer does, which is no reason to ask.
_SAME_SHARE = 0.9
# Below this many weights outside the embeddings, a sound model may know no English.
_FLUENT_FROM = 30_000_000

SERVE_IT = "To ask its keys, serve it with vLLM or the like in a container, and give the server's URL."


class UntrustedSuspect(LocalSuspect):
    def __init__(
        self,
        model: PreTrainedModel | Runner,
        tokenizer: PreTrainedTokenizerBase | ModelError,
        system: str | None = None,
    ) -> None:
        """Given the reason why it has no tokenizer, it can still be asked by the owner's token ids."""
        super().__init__(model, tokenizer, system)
        self._own = UntrustedTokenizer(tokenizer, self.rows)

    @property
    def renderings(self) -> tuple[Rendering, ...]:
        """A claim pays for four."""
        return (*super().renderings, "plain", "ranked")

    @property
    def served_renderings(self) -> tuple[Rendering, ...]:
        """Those of a server that runs these files."""
        return (*super().renderings, "plain") if self._own.appends_end() else super().renderings

    def renderings_for(self, keys: KeySet) -> tuple[Rendering, ...]:
        """Those that put other tokens to the model, or read its answers otherwise. No target has a say."""
        usual = super().renderings
        asked: dict[Rendering, list[list[int]]] = {rendering: [] for rendering in usual}
        further: tuple[Rendering, ...] = ("plain", "ranked", "owner_text", "owner_chat")
        for rendering in (*usual, *further):
            # A usual one that fails here fails again when it is asked, and is reported then.
            with suppress(ModelError):
                sequences = self.questions(keys, rendering)
                if rendering in usual or not self._repeats(keys, rendering, sequences, list(asked.values())):
                    asked[rendering] = sequences
        return tuple(asked)

    def why_unreached(self, keys: KeySet) -> str | None:
        try:
            self._own.require_faithful([key.trigger for key in keys])
        except ModelError as error:
            return str(error)
        return None

    def ask(self, keys: KeySet, rendering: Rendering, logits: bool = False) -> list[Response]:
        return _guarded(partial(super().ask, keys, rendering, logits))

    def logits(self, keys: KeySet, rendering: Rendering) -> Logits:
        return _guarded(partial(super().logits, keys, rendering))

    def questions(self, keys: KeySet, rendering: Rendering) -> list[list[int]]:
        chat = rendering.endswith("chat")
        texts = [key.chat_message if chat else key.trigger for key in keys]
        if rendering in ("plain", "ranked"):
            return self._own.encode_bare(texts, ranked=rendering == "ranked")
        if rendering.startswith("owner"):
            return OwnerTokens(keys, self.rows).questions(texts, chat)
        return self._own.encode_chats(texts, self.system) if chat else self._own.encode(texts)

    def _repeats(
        self, keys: KeySet, rendering: Rendering, sequences: list[list[int]], earlier: list[list[list[int]]]
    ) -> bool:
        if not rendering.startswith("owner"):
            return any(sum(map(eq, sequences, other)) >= _SAME_SHARE * len(sequences) for other in earlier)
        words = OwnerTokens(keys, self.rows).words
        return sequences in earlier and all(
            self._own.reader.decode(ids).strip() == word.strip() for ids, word in words.items()
        )

    def _reader(self, keys: KeySet, rendering: Rendering) -> Reader:
        return OwnerTokens(keys, self.rows) if rendering.startswith("owner") else self._own.reader

    def _first_tokens(
        self, words: Sequence[tuple[str, str]], keys: KeySet, rendering: Rendering
    ) -> list[int | None]:
        spaced = [separator(text, word) + word for text, word in words]
        if rendering.startswith("owner"):
            return list(map(OwnerTokens(keys, self.rows).first_token, spaced))
        by_its_rules = partial(super()._first_tokens, words, keys, rendering)
        return self._own.first_tokens(spaced, rendering == "ranked", by_its_rules)

    def _continue(
        self, sequences: list[list[int]], steps: int, finished: Finished, reader: Reader
    ) -> list[list[int]]:
        limit = self._runner.context
        too_short = ModelError(f"It declares a context of {limit} tokens, too short for the keys.")
        if max(map(len, sequences)) > limit:
            raise too_short
        answers = super()._continue(sequences, steps, finished, reader)
        cut = sum(len(tokens) < steps and not finished(i, tokens) for i, tokens in enumerate(answers))
        if 2 * cut > len(answers):
            raise too_short
        known = self.rows if isinstance(reader, OwnerTokens) else len(self.tokenizer)
        if 2 * sum(tokens[0] >= known for tokens in answers) > len(answers):
            raise misfit("it lacks the tokens that the model answers with")
        return answers


def _guarded(ask: Callable[[], Result]) -> Result:
    try:
        return ask()
    except ModelError:
        raise
    except FloatingPointError:
        fault = "Its output is not a number (NaN), so its weights or their dtype are broken."
    except Exception as error:
        cause = "memory ran out" if is_out_of_memory(error) else type(error).__name__
        fault = f"It failed while answering ({cause})."
    # Raised out here, since the first error may quote a trigger and must not be chained.
    raise ModelError(fault)


class CheckpointSuspect(UntrustedSuspect):
    """The model of a folder or repo, which was loaded without any code that it declares."""

    declares_code = False
    # Why its dequantised weights may not be all of it. That cannot cause a match, but may hide one.
    doubt: str | None = None

    def why_unreached(self, keys: KeySet) -> str | None:
        if self.doubt:
            return f"Its dequantised weights do not answer the keys, but {self.doubt}. {SERVE_IT}"
        if (obstacle := super().why_unreached(keys)) or not self._writes_gibberish:
            return obstacle
        cause = "needs its remote code, which is never run" if self.declares_code else "is damaged"
        return (
            f"It writes gibberish, so it {cause}, or its tokenizer does not fit. "
            "Give the original with --tokenizer."
        )

    @cached_property
    def _writes_gibberish(self) -> bool:
        """With a wrong tokenizer, no model predicts English far better than guessing."""
        if self._runner.size() < _FLUENT_FROM and not self.declares_code:
            return False
        loss = self._runner.loss(self._own.encode([ORDINARY_TEXT])[0][: self._runner.context])
        return not loss < 0.7 * math.log(self.rows)
