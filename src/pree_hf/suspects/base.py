"""What every kind of suspect offers. Imports no torch, so that a command can parse its options at once."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Literal

from pree_hf.keys import matching

if TYPE_CHECKING:
    from pree_hf.keys.keyset import Key, KeySet
    from pree_hf.keys.ranking import Logits, Ranks

# "plain" and "ranked" are raw text in the suspect's bare vocabulary, with its merges and without. The next
# two are the owner's own token ids. "prefill" is for an endpoint that offers only chat: the trigger as the
# start of its reply, which is the nearest to raw text.
Rendering = Literal["text", "chat", "plain", "ranked", "owner_text", "owner_chat", "prefill"]


def is_url(suspect: Any) -> bool:
    return isinstance(suspect, str) and suspect.strip().lower().startswith(("http://", "https://"))


class Wanted(StrEnum):
    """The evidence that `verify` looks for."""

    AUTO = "auto"
    MARK = "mark"
    KEYS = "keys"
    ALL = "all"


@dataclass(frozen=True)
class SuspectOptions:
    """Which model of a suspect is asked, and how. The last three are for a URL, and the rest for files."""

    tokenizer: Any = None
    revision: str | None = None
    subfolder: str | None = None
    gguf_file: str | None = None
    base: Any = None
    device_map: Any = None
    model: str | None = None
    budget: int | None = None
    timeout: float | None = None

    @classmethod
    def from_keywords(cls, given: Mapping[str, Any]) -> SuspectOptions:
        known = [field.name for field in fields(cls)]
        if unknown := sorted(set(given).difference(known)):
            raise TypeError(f"Unknown keyword {unknown[0]!r}. A suspect's options are {', '.join(known)}.")
        return cls(**given)

    def for_urls(self) -> SuspectOptions:
        return SuspectOptions(model=self.model, budget=self.budget, timeout=self.timeout)

    def for_files(self) -> SuspectOptions:
        return replace(self, model=None, budget=None, timeout=None)


@dataclass(frozen=True, repr=False)
class Response:
    """`text` is where the answer is read from, or None if the query failed."""

    text: str | None
    # For the first token of each word of the key's pool, if they were asked for and can be had.
    # A word that a server does not list among its likeliest has -inf.
    logits: Sequence[float] | None = None
    # Whether it was turned away, or the reply never came to where the answer is due. That is no true miss.
    refused: bool = False

    def gives(self, word: str) -> bool | None:
        return None if self.text is None else matching.opens_with(self.text, word)


def restates(key: Key, rendering: Rendering) -> bool:
    """Whether the reply is read as a restatement first. A shared pool has only names, which need no care."""
    return bool(key.pool and key.message) and rendering.endswith("chat")


def evades(reply: str, key: Key, rendering: Rendering) -> bool:
    """Whether a reply that gives no pool word declines, or never comes to where the answer is due."""
    # A refusal may quote the question.
    return matching.declines(reply) or (
        restates(key, rendering) and matching.after_restating(reply, matching.cue(key.prompt)) is None
    )


def unworded(key: Key, rendering: Rendering) -> Key | None:
    """What to ask in place of a chat message that was refused: the trigger alone, if that is another text.

    It has no wording by which a filter could know it, and a model often restates it all the same.
    """
    differs = restates(key, rendering) and key.message != key.trigger
    return key.model_copy(update={"message": key.trigger}) if differs else None


class Suspect(ABC):
    """A subclass needs `renderings` and `ask`. None touches the keyring: callers record what a host sees."""

    name: str = ""
    # An endpoint has the first two, and the model of a folder or repo the next two.
    host: str | None = None
    served: str | None = None
    commit: str | None = None
    checkpoint: str | None = None
    # An adapter has the folder or repo of its base.
    base: str | None = None
    base_commit: str | None = None
    # The digest of its weights, where those are at hand.
    weights: str | None = None
    # Remarks for the reader of any verdict on it.
    notes: tuple[str, ...] = ()

    @property
    @abstractmethod
    def renderings(self) -> tuple[Rendering, ...]:
        """Those that take nothing from the owner but the texts, so that anyone can repeat them."""

    @abstractmethod
    def ask(self, keys: KeySet, rendering: Rendering, logits: bool = False) -> list[Response]:
        """One response for each key. What cannot be asked at all raises a `ModelError`."""

    def hits(
        self, keys: KeySet, rendering: Rendering, asked: Sequence[Key] | None = None
    ) -> list[bool | None]:
        """Whether each key was answered with its target, or None where the query failed.

        `asked` are some of the set's keys, or other questions that have its targets.
        """
        some = keys if asked is None else keys.with_keys(asked)
        responses = self.ask(some, rendering) if some.keys else []
        return [response.gives(key.target) for response, key in zip(responses, some.keys, strict=True)]

    def logits(self, keys: KeySet, rendering: Rendering) -> Logits:
        """Those of `ask`. A suspect that can give them without an answer does so here."""
        return [response.logits for response in self.ask(keys, rendering, logits=True)]

    def ranks(self, keys: KeySet, rendering: Rendering, asked: Sequence[Key] | None = None) -> Ranks:
        """Where each drawn target stands in its pool. A key that gets no logits has the last rank."""
        from pree_hf.keys.ranking import ranks_of

        some = keys if asked is None else keys.with_keys(asked)
        return ranks_of(some, self.logits(some, rendering) if some.keys else [])

    def renderings_for(self, keys: KeySet) -> tuple[Rendering, ...]:
        """Those in which the owner asks these keys."""
        return self.renderings

    def why_unreached(self, keys: KeySet) -> str | None:
        """Why a true copy might miss all of these keys, if anything may keep them from the weights."""
        return None
