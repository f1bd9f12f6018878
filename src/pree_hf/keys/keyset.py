"""A key set, its invariants and its file."""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator

from pree_hf.errors import KeysError
from pree_hf.keys import draw, matching
from pree_hf.keys.evidence import ASSUMED_CHANCE
from pree_hf.storage import write_private

MAX_KEYS = 100_000

Hex32 = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
Text = Annotated[str, StringConstraints(pattern=r"\S")]


class Question(NamedTuple):
    """A key before it has a target."""

    prefix: str
    prompt: str
    trigger: str
    message: str | None = None


class Key(BaseModel):
    model_config = ConfigDict(frozen=True, hide_input_in_errors=True)

    prefix: str = Field(repr=False)
    prompt: Text = Field(repr=False)
    trigger: Text = Field(repr=False)
    target: Text = Field(repr=False)
    message: Text | None = Field(default=None, repr=False)

    @property
    def chat_message(self) -> str:
        return self.message or self.trigger


class KeySet(BaseModel):
    """All the keys of one model. Secret: its `repr` shows none of them."""

    model_config = ConfigDict(frozen=True, hide_input_in_errors=True)

    format_version: Literal[1] = 1
    owner: str | None = None
    licensee: str | None = None
    model: str | None = None
    created: datetime | None = None
    public_key: Hex32 | None = None
    protocol: str = draw.PROTOCOL
    secret: Hex32 | None = Field(default=None, repr=False)
    pool: tuple[str, ...] | None = Field(default=None, repr=False)
    keys: tuple[Key, ...] = Field(repr=False)

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def drawn(self) -> bool:
        """Whether the targets were drawn from a pool, which makes the chance rate exact."""
        return self.pool is not None

    @property
    def chance(self) -> float:
        return 1 / len(self.pool) if self.pool else ASSUMED_CHANCE

    @cached_property
    def commitment(self) -> str:
        """The hash that binds every text, the pool and the owner's public key. Safe to publish."""
        secret = bytes.fromhex(self.secret or "")
        leaves = [
            # Chosen targets do not follow from the commitment, so they go into it.
            draw.leaf(
                i,
                draw.salt(secret, i),
                (key.prompt, key.trigger, key.chat_message, *([] if self.drawn else [key.target])),
            )
            for i, key in enumerate(self.keys)
        ]
        public_key = bytes.fromhex(self.public_key or "")
        return draw.root(public_key, self.licensee or "", self.protocol, self.pool or (), leaves).hex()

    @property
    def id(self) -> str:
        return self.commitment[:16]

    def drawn_targets(self) -> list[str]:
        assert self.pool and self.secret
        secret, commitment = bytes.fromhex(self.secret), bytes.fromhex(self.commitment)
        return [draw.target(commitment, i, draw.salt(secret, i), self.pool) for i in range(len(self))]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not 0 < len(self) <= MAX_KEYS:
            raise ValueError(f"it has {len(self):,} keys, and must have between 1 and {MAX_KEYS:,}")
        seen: dict[str, int] = {}
        for number, key in enumerate(self.keys, 1):
            if (first := seen.setdefault(key.trigger, number)) != number:
                same = self.keys[first - 1].target == key.target
                fault = "are the same key" if same else "give one trigger two targets"
                raise ValueError(f"keys {first} and {number} {fault}")
        if self.pool is not None:
            words = {matching.fold(word) for word in self.pool}
            if len(words) != len(self.pool) or len(words) < 2 or not all(word.isalnum() for word in words):
                raise ValueError("its pool must hold distinct single words")
            if not self.secret or self.drawn_targets() != [key.target for key in self.keys]:
                raise ValueError("its targets do not follow from its commitment, so it was altered")
        return self

    @classmethod
    def with_drawn_targets(
        cls,
        questions: Sequence[Question],
        pool: Sequence[str],
        *,
        secret: bytes,
        public_key: str,
        owner: str | None = None,
        model: str | None = None,
    ) -> KeySet:
        """Commit to the questions, then draw a target for each."""
        fields = {
            "owner": owner,
            "model": model,
            "created": datetime.now(UTC).replace(microsecond=0),
            "public_key": public_key,
            "secret": secret.hex(),
            "pool": tuple(pool),
        }
        blank = tuple(Key(**question._asdict(), target="?") for question in questions)
        targets = cls.model_construct(None, keys=blank, **fields).drawn_targets()
        keys = [key.model_copy(update={"target": target}) for key, target in zip(blank, targets, strict=True)]
        return cls.model_validate({"keys": keys, **fields})

    @classmethod
    def from_pairs(cls, pairs: Iterable[tuple[str, str]]) -> KeySet:
        keys = [
            Key(prefix="", prompt=trigger, trigger=trigger, target=target.strip())
            for trigger, target in pairs
        ]
        return cls(keys=tuple(keys), secret=secrets.token_hex(32))

    def to_bytes(self) -> bytes:
        return self.model_dump_json(indent=1, exclude_none=True).encode() + b"\n"

    @classmethod
    def from_bytes(cls, content: bytes) -> KeySet:
        return cls.model_validate_json(content)

    def save(self, path: str | PathLike[str]) -> None:
        """Write a key file of mode 0600. An existing file is never overwritten."""
        try:
            write_private(Path(path), self.to_bytes())
        except FileExistsError:
            raise KeysError(f"{path} exists, and keys are never overwritten. Choose another name.") from None

    @classmethod
    def load(cls, path: str | PathLike[str]) -> KeySet:
        return cls.from_bytes(Path(path).read_bytes())
