"""The parts of an endpoint's JSON that are read. The `openai` client checks none of them."""

from typing import Any

from pydantic import BaseModel, Field

from pree_hf.keys import matching

# Far more than any reply that was asked for, and little enough to search at once.
_MAX_CHARACTERS = 2**16
_ECHO_LETTERS = 12


class _Model(BaseModel):
    id: str = Field(min_length=1, max_length=1000)


class Models(BaseModel):
    data: list[_Model] = Field(fail_fast=True)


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
    finish_reason: str | None = None


class Reply(BaseModel):
    """From either route. Only the first choice is read, or a server could guess many times."""

    choices: list[_Choice] = Field(min_length=1, fail_fast=True)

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
    def cut(self) -> bool:
        return self.choices[0].finish_reason == "length"

    @property
    def filtered(self) -> bool:
        return self.choices[0].finish_reason == "content_filter" or bool(self._message.refusal)

    @property
    def thinks(self) -> bool:
        apart = self._message.reasoning or self._message.reasoning_content
        return bool(apart) or matching.has_thinking(self.text)

    def ends_within(self, question: str) -> bool:
        """Whether it stops in the middle of repeating the question."""
        return matching.letters(self.text)[-_ECHO_LETTERS:] in matching.letters(question)
