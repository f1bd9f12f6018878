"""The keys of a set in the tokens of the owner's own tokenizer, which no thief can edit."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import Field, StringConstraints

from pree_hf.keys.documents import SecretRecord

# One string, since a key file gives each item of a list a line of its own.
Ids = Annotated[str, StringConstraints(pattern=r"^[0-9]{1,9}( [0-9]{1,9})*$")]


class TokenIds(SecretRecord):
    """As secret as the triggers. Nothing in it depends on which target a key has drawn."""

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
