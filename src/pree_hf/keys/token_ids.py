"""The keys of a set in the tokens of the owner's own tokenizer, which no thief can edit."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

# One string, since a key file gives each item of a list a line of its own.
Ids = Annotated[str, StringConstraints(pattern=r"^[0-9]{1,9}( [0-9]{1,9})*$")]


class TokenIds(BaseModel):
    """As secret as the triggers. Nothing in it depends on which target a key has drawn."""

    model_config = ConfigDict(frozen=True, hide_input_in_errors=True)

    # The rows of the model's embedding.
    vocabulary: int
    end: int | None = None
    # What the model is given for each raw text, and for each chat message with the template around it.
    texts: dict[str, Ids] = Field(repr=False)
    chats: dict[str, Ids] = Field(repr=False)
    # The words to look for in an answer.
    words: dict[str, Ids] = Field(repr=False)

    def is_like(self, other: "TokenIds") -> bool:
        """Chats are not compared, since a template may print the date."""
        mine, theirs = ((one.vocabulary, one.texts, bool(one.chats)) for one in (self, other))
        return mine == theirs


def pack(ids: Iterable[int]) -> str:
    return " ".join(map(str, ids))


def unpack(ids: str) -> list[int]:
    return list(map(int, ids.split()))
