"""A suspect: keys in, answers out."""

from collections.abc import Sequence
from typing import Literal, Protocol

from pree_hf.keys import matching
from pree_hf.keys.keyset import KeySet

# "plain" and "ranked" are raw text in the suspect's bare vocabulary, with its merges and without. The next
# two are the owner's own token ids. "prefill" is for an endpoint that offers only chat: the trigger as the
# start of its reply, which is the nearest to raw text.
Rendering = Literal["text", "chat", "plain", "ranked", "owner_text", "owner_chat", "prefill"]


class Suspect(Protocol):
    @property
    def renderings(self) -> tuple[Rendering, ...]: ...

    def answer(self, keys: KeySet, rendering: Rendering) -> list[str]:
        """For each key, the text that `matching.opens_with` is to read."""


def count_hits(answers: Sequence[str], keys: KeySet) -> int:
    return sum(
        matching.opens_with(answer, key.target) for answer, key in zip(answers, keys.keys, strict=True)
    )
