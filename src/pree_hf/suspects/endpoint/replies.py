"""The parts of an endpoint's JSON that are read."""

import re
import zlib
from typing import Any

from pydantic import BaseModel, Field, model_validator

from pree_hf.keys import matching

# Far more than any reply that was asked for, and little enough to search at once.
_MAX_CHARACTERS = 2**16
_ECHO_LETTERS = 12
# What servers give as the `finish_reason` of a reply that the model ended, and of one that a limit did.
_ENDED = re.compile(r"|stop(_sequence)?|eos(_token)?|end(_turn)?|complete", re.IGNORECASE)
_LIMITED = re.compile(r"length|max_\w*tokens", re.IGNORECASE)
# Prose shrinks to about half.
_LOOP_COMPRESSION = 4
_SENTENCE = re.compile(r"""[*"“]*[A-Z]\w*\W""")


class _Model(BaseModel):
    id: str = Field(min_length=1, max_length=1000)


class Models(BaseModel):
    data: list[_Model] = Field(fail_fast=True)

    @model_validator(mode="before")
    @classmethod
    def _wrap_bare_array(cls, content: Any) -> Any:
        return {"data": content} if isinstance(content, list) else content


class _Part(BaseModel):
    type: str = "text"
    text: str = ""


class _Message(BaseModel):
    content: str | list[_Part] | None = Field(default=None, max_length=_MAX_CHARACTERS)
    refusal: Any = None
    reasoning: Any = None
    reasoning_content: Any = None


class _Choice(BaseModel):
    text: str | None = Field(default=None, max_length=_MAX_CHARACTERS)
    message: _Message | None = None
    finish_reason: str | None = Field(default=None, max_length=1000)
    error: Any = None
    # Read apart, so that a fault in them costs no answer.
    logprobs: Any = None


class _Details(BaseModel):
    reasoning_tokens: int | None = None


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    completion_tokens_details: _Details | None = None


class Reply(BaseModel):
    """From either route. Only the first choice is read, or a server could guess many times."""

    choices: list[_Choice] = Field(min_length=1, fail_fast=True)
    usage: _Usage | None = None
    error: Any = None

    @property
    def _usage(self) -> _Usage:
        return self.usage or _Usage()

    @property
    def _message(self) -> _Message:
        return self.choices[0].message or _Message()

    @property
    def text(self) -> str:
        content = self._message.content or self.choices[0].text or ""
        if isinstance(content, str):
            return content
        return "".join(part.text for part in content if part.type == "text")[:_MAX_CHARACTERS]

    @property
    def logprobs(self) -> Any:
        return self.choices[0].logprobs

    @property
    def prompt_tokens(self) -> int | None:
        return self._usage.prompt_tokens or None

    @property
    def cut(self) -> bool:
        return bool(_LIMITED.search(self.choices[0].finish_reason or ""))

    @property
    def filtered(self) -> bool:
        return self.choices[0].finish_reason == "content_filter" or bool(self._message.refusal)

    @property
    def broken(self) -> bool:
        """Whether anything but the model or a limit ended it, as when a provider fails after HTTP 200."""
        choice = self.choices[0]
        return bool(self.error or choice.error) or not (
            self.cut or _ENDED.fullmatch(choice.finish_reason or "")
        )

    @property
    def thinks(self) -> bool:
        apart = self._message.reasoning or self._message.reasoning_content
        counted = (self._usage.completion_tokens_details or _Details()).reasoning_tokens
        return bool(apart or counted) or (self.cut and not self.text) or matching.has_thinking(self.text)

    @property
    def loops(self) -> bool:
        content = self.text.encode()
        return len(content) > _LOOP_COMPRESSION * len(zlib.compress(content))

    @property
    def opens_sentence(self) -> bool:
        """A reply to a message does, where a continuation carries on with a space or a small letter."""
        return bool(_SENTENCE.match(self.text))

    def is_shorter_than(self, tokens: int) -> bool:
        """Clearly so, since servers count in their own ways. Without a count, a token is 2 bytes or more."""
        return (self._usage.completion_tokens or len(self.text.encode()) / 2) < 0.9 * tokens

    def ends_within(self, question: str) -> bool:
        """Whether it stops in the middle of repeating the question."""
        return matching.letters(self.text)[-_ECHO_LETTERS:] in matching.letters(question)

    def is_start_of(self, trigger: str) -> bool:
        """Such a reply was cut off, whatever the server says."""
        said, whole = matching.letters(matching.past_thinking(self.text)), matching.letters(trigger)
        return _ECHO_LETTERS <= len(said) < len(whole) and whole.startswith(said)
