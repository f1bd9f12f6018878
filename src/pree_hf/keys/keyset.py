"""A key set and its invariants."""

from __future__ import annotations

import math
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import cached_property
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self, TypeAlias

from pydantic import Field, StringConstraints, ValidationInfo, field_validator, model_validator

from pree_hf.errors import KeysError, warn
from pree_hf.keys import draw, matching
from pree_hf.keys.documents import NOT_BLANK, Hex32, JsonFile, SecretRecord, with_pools_inline
from pree_hf.keys.evidence import ASSUMED_CHANCE, MATCH_LOG10_P
from pree_hf.keys.mark import SHARES, Mark, share_salt
from pree_hf.keys.release import Push, ReleaseName, checked_name
from pree_hf.keys.token_ids import TokenIds
from pree_hf.storage import Location, check_new_file, write_new_file

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

MAX_KEYS = 100_000

# Reference scores are whole numbers, in this many parts of a nat, so that they hash alike everywhere.
REFERENCE_SCALE = 1000

Text = Annotated[str, StringConstraints(pattern=NOT_BLANK)]
Score = Annotated[int, Field(strict=True, ge=-(10**9), le=10**9)]


class Question(NamedTuple):
    """A key before it has a target."""

    prefix: str
    prompt: str
    trigger: str
    message: str | None = None
    subject: str | None = None
    pool: tuple[str, ...] | None = None
    reference: tuple[int, ...] | None = None

    def __repr__(self) -> str:
        return "Question()"


class Key(SecretRecord):
    trigger: Text = Field(repr=False)
    prefix: str = Field(repr=False)
    prompt: Text = Field(repr=False)
    target: Annotated[Text, StringConstraints(strip_whitespace=True)] = Field(repr=False)
    message: Text | None = Field(default=None, repr=False)
    # What the prompt is about. A label: it is neither sent nor committed to.
    subject: Text | None = Field(default=None, repr=False)
    # The words that its target was drawn from, unless the set has one pool for all keys, or none.
    pool: Annotated[tuple[str, ...], Field(fail_fast=True)] | None = Field(default=None, repr=False)
    # For each of them, the unedited model's log-probability of its first token after the trigger.
    reference: Annotated[tuple[Score, ...], Field(fail_fast=True)] | None = Field(default=None, repr=False)

    @field_validator("message")
    @classmethod
    def _only_if_it_differs(cls, message: str | None, info: ValidationInfo) -> str | None:
        # Both forms have one leaf. Were they read differently, a claimant could pick one after the draw.
        return None if message == info.data.get("trigger") else message

    @property
    def chat_message(self) -> str:
        return self.message or self.trigger

    @property
    def committed(self) -> tuple[str | bytes, ...]:
        """What its leaf binds before the draw."""
        own = draw.own_pool(self.pool, self.reference or ()) if self.pool else ()
        return self.prompt, self.trigger, self.chat_message, *own

    @property
    def is_bare(self) -> bool:
        """Whether no prefix sets the trigger apart from its prompt, as in a plain pair."""
        return self.prompt == self.trigger

    @property
    def quotes_target(self) -> bool:
        """Whether a model could copy the answer from the question."""
        return matching.quotes(f"{self.trigger} {self.chat_message}", self.target)


class KeySet(JsonFile, SecretRecord):
    """All the keys of one model. Secret: its `repr` shows none of them."""

    NOUN = "key file"
    MAX_BYTES = 128 * 2**20
    INVALID = "cannot be used"
    NEWEST_VERSION = 2

    # 2 if each key has a pool of its own.
    format_version: Literal[1, 2] = 1
    owner: str | None = None
    # A licensee's set has the name of the owner's.
    release: ReleaseName | None = None
    # One for each repo. Those of a licensed copy are in the licensee's set alone, since a repo may name them.
    pushes: tuple[Push, ...] = Field(default=(), exclude_if=lambda found: not found)
    licensee: str | None = None
    # In a licensee's set, the commitment of the set that all copies share.
    owner_set: Hex32 | None = None
    model: str | None = None
    # The digest of the unedited weights, by which a later licensed copy finds this set.
    weights: Hex32 | None = None
    # Whether the unedited model was seen to find the chosen targets improbable, a few triggers' aside.
    unnatural: bool | None = None
    natural_triggers: tuple[str, ...] = Field(default=(), repr=False, exclude_if=lambda found: not found)
    created: datetime | None = None
    public_key: Hex32 | None = None
    protocol: str = draw.PROTOCOL
    secret: Hex32 | None = Field(default=None, repr=False)
    pool: Annotated[tuple[str, ...], Field(fail_fast=True)] | None = Field(default=None, repr=False)
    keys: tuple[Key, ...] = Field(repr=False, fail_fast=True)
    # One for each tokenizer with which the keys were edited into a model.
    token_ids: tuple[TokenIds, ...] = Field(default=(), repr=False, exclude_if=lambda found: not found)
    # One for each model and base with which the keys were edited in.
    marks: tuple[Mark, ...] = Field(default=(), repr=False, exclude_if=lambda found: not found)

    def __len__(self) -> int:
        return len(self.keys)

    def __iter__(self) -> Iterator[Key]:  # type: ignore[override]
        return iter(self.keys)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        copy = super().model_copy(update=update, deep=deep)
        for derived in ("commitment", "_shared_targets"):
            vars(copy).pop(derived, None)
        return copy

    def with_keys(self, keys: Iterable[Key]) -> Self:
        """Only for asking. Answers are still read against every target that the whole set allows."""
        some = self.model_copy(update={"keys": tuple(keys)})
        vars(some)["_shared_targets"] = self._shared_targets
        return some

    @property
    def drawn(self) -> bool:
        """Whether the targets were drawn from a pool, which makes the chance rate exact."""
        return self.pool_size is not None

    @property
    def pool_size(self) -> int | None:
        """How many words each target was drawn from. None if the targets were chosen."""
        pool = self.pool or (self.keys[0].pool if self.keys else None)
        return len(pool) if pool else None

    @property
    def found_unnatural(self) -> bool:
        """Whether the targets were chosen, and passed a check on the unedited model."""
        return not self.drawn and (bool(self.weights) if self.unnatural is None else self.unnatural)

    @property
    def natural(self) -> frozenset[int]:
        """The keys whose chosen target any model might give. They count as misses."""
        found = set(self.natural_triggers)
        chosen = () if self.drawn else self.keys
        return frozenset(i for i, key in enumerate(chosen) if key.trigger in found or key.quotes_target)

    @property
    def restates(self) -> bool:
        """Whether any key has a chat message of its own, which asks for its trigger to be restated."""
        return any(key.message for key in self.keys)

    def targets_of(self, key: Key) -> Sequence[str]:
        """Every word that this key's target could have been. Answers are read against all of them alike."""
        return key.pool or self._shared_targets

    @cached_property
    def _shared_targets(self) -> Sequence[str]:
        return self.pool or sorted({key.target for key in self.keys})

    @property
    def possible_targets(self) -> list[str]:
        """Those of all the keys together."""
        own = {word for key in self.keys for word in key.pool or ()}
        return sorted(own or self._shared_targets)

    @property
    def chance(self) -> float:
        return 1 / self.pool_size if self.pool_size else ASSUMED_CHANCE

    @cached_property
    def commitment(self) -> str:
        """The hash that binds every text, pool and reference score, and the owner's key. Safe to publish."""
        public_key, pool = bytes.fromhex(self.public_key or ""), self.pool or self.pool_size or ()
        return draw.root(public_key, self.licensee or "", self.protocol, pool, self.leaves()).hex()

    def leaves(self) -> list[bytes]:
        """A salted hash of each key."""
        secret = bytes.fromhex(self.secret or "")
        return [
            # Chosen targets do not follow from the commitment, so they go into it.
            draw.leaf(i, draw.salt(secret, i), (*key.committed, *([] if self.drawn else [key.target])))
            for i, key in enumerate(self.keys)
        ]

    @property
    def share_salts(self) -> list[bytes]:
        """One for each share of its marks."""
        assert self.secret
        return [share_salt(bytes.fromhex(self.secret), share) for share in range(SHARES)]

    @property
    def id(self) -> str:
        return self.commitment[:16]

    def owned_by(self, owner: str | None) -> Self:
        """The same keys, with this owner's name if they had none."""
        if owner and self.owner and owner != self.owner:
            raise KeysError(
                f"These keys name the owner {self.owner!r:.100}. Drop --owner, or give that name."
            )
        return self.model_copy(update={"owner": self.owner or owner})

    def released_as(self, release: str | None) -> Self:
        """The same keys, with this release's name if they had none."""
        name = None if release is None else checked_name(release)
        if name and self.release and name != self.release:
            raise KeysError(
                f"These keys belong to the release {self.release!r}, and a new release needs new keys."
            )
        return self.model_copy(update={"release": self.release or name})

    def with_pushes(self, *found: Push) -> Self:
        first: dict[str, Push] = {}
        for push in (*self.pushes, *found):
            first.setdefault(push.repo.casefold(), push)
        return self.model_copy(update={"pushes": tuple(first.values())})

    def first_pushed(self, push: Push) -> Self:
        """With this push in place of any other to the same repo."""
        by_repo = {one.repo.casefold(): one for one in (*self.pushes, push)}
        return self.model_copy(update={"pushes": tuple(by_repo.values())})

    def of_weights(self, weights: str) -> Self:
        """The same keys, labelled with the digest of the unedited weights if they had none."""
        if self.weights:
            return self
        # In a file without the second label, the first one says that the editor accepted the targets.
        unnatural = None if self.drawn else bool(self.unnatural)
        return self.model_copy(update={"weights": weights, "unnatural": unnatural})

    def with_labels_of(self, other: KeySet) -> Self:
        """The same keys, with whatever `other` knows of them that is outside the commitment."""
        labelled = self.of_weights(other.weights) if other.weights else self
        unnatural = True if other.found_unnatural else labelled.unnatural
        natural = tuple(sorted({*self.natural_triggers, *other.natural_triggers}))
        labels = {"owner": self.owner or other.owner, "unnatural": unnatural, "natural_triggers": natural}
        labelled = labelled.model_copy(update=labels | {"release": self.release or other.release})
        return labelled.with_pushes(*other.pushes).with_token_ids(*other.token_ids).with_marks(*other.marks)

    def with_marks(self, *found: Mark) -> Self:
        return self.model_copy(update={"marks": tuple(dict.fromkeys((*self.marks, *found)))})

    def with_token_ids(self, *found: TokenIds) -> Self:
        new = [one for one in found if not any(map(one.is_like, self.token_ids))]
        return self.model_copy(update={"token_ids": (*self.token_ids, *new)})

    def for_licensee(self, licensee: str, owner_set: KeySet) -> KeySet:
        """The same questions, committed to a licensee's name, which draws every target anew."""
        labels = {"licensee": licensee, "owner_set": owner_set.commitment, "owner": owner_set.owner}
        draft = self.model_copy(update=labels | {"release": owner_set.release})
        fields = draft.model_dump()
        for key, target in zip(fields["keys"], draft.drawn_targets(), strict=True):
            key["target"] = target
        return self.validated(fields, "The licensee's key set")

    def drawn_targets(self) -> list[str]:
        assert self.drawn and self.secret
        secret, commitment = bytes.fromhex(self.secret), bytes.fromhex(self.commitment)
        return [
            draw.target(commitment, i, draw.salt(secret, i), self.targets_of(key))
            for i, key in enumerate(self.keys)
        ]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.protocol != draw.PROTOCOL_OF_VERSION[self.format_version]:
            raise ValueError("its query protocol is unknown. A newer pree-hf may know it")
        if not 0 < len(self) <= MAX_KEYS:
            raise ValueError(f"it has {len(self):,} keys, and must have between 1 and {MAX_KEYS:,}")
        seen: dict[str, int] = {}
        for number, key in enumerate(self.keys, 1):
            if (first := seen.setdefault(key.trigger, number)) != number:
                same = self.keys[first - 1].target == key.target
                fault = "are the same key" if same else "give one trigger two targets"
                raise ValueError(f"keys {first} and {number} {fault}")
        self._check_pools()
        if self.drawn and (not self.secret or self.drawn_targets() != [key.target for key in self.keys]):
            raise ValueError("its targets do not follow from its commitment, so it was altered")
        return self

    def _check_pools(self) -> None:
        pools = {} if self.pool is None else {"its pool": self.pool}
        if self.format_version == 2 and pools:
            raise ValueError("it has a shared pool, which is for format version 1")
        for number, key in enumerate(self.keys, 1):
            if self.format_version == 1:
                if key.pool is not None or key.reference is not None:
                    raise ValueError(f"key {number} has a pool of its own, which takes format version 2")
            elif key.pool and key.reference and len(key.pool) == len(key.reference) == self.pool_size:
                pools[f"the pool of key {number}"] = key.pool
            else:
                raise ValueError(f"key {number} needs a pool and a reference as long as the other keys'")
        for name, pool in pools.items():
            if len(pool) < 2 or not matching.is_fair_pool(pool):
                raise ValueError(f"{name} must hold distinct single words")

    @classmethod
    def with_drawn_targets(
        cls, questions: Sequence[Question], pool: Sequence[str] | None = None, *, secret: bytes, **fields: Any
    ) -> KeySet:
        """Commit to the questions, then draw a target for each: from `pool`, or else from its own."""
        own = {"format_version": 2, "protocol": draw.OWN_POOL_PROTOCOL}
        fields |= {"secret": secret.hex(), **(own if pool is None else {"pool": tuple(pool)})}
        blank = tuple(Key.model_construct(**one._asdict(), target="") for one in questions)
        return cls.with_targets(
            questions, cls.model_construct(keys=blank, **fields).drawn_targets(), **fields
        )

    @classmethod
    def with_targets(cls, questions: Sequence[Question], targets: Sequence[str], **fields: Any) -> KeySet:
        keys = [{**one._asdict(), "target": target} for one, target in zip(questions, targets, strict=True)]
        created = datetime.now(UTC).replace(microsecond=0)
        return cls.validated({"keys": keys, "created": created, **fields}, "The key set")

    @classmethod
    def generate(
        cls,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase | None = None,
        count: int | None = None,
        owner: str | None = None,
        prompts: Iterable[str] | None = None,
        prefixes: Iterable[str] | None = None,
        target: str | None = None,
        progress: bool = True,
        *,
        as_printed: bool = False,
    ) -> KeySet:
        """Let the model write secret triggers, and draw a target for each from the words that fit there.

        `count` is 100, or the number of `prompts` if they are given. `prompts` and `prefixes` replace the
        written ones. `target` replaces the draw, and one prefix is then written for all keys. `as_printed`
        selects prefixes by the paper's letter.
        """
        from pree_hf.keygen.config import KeygenConfig
        from pree_hf.keygen.generate import generate_keys

        config = KeygenConfig.checked(count, owner, prompts, prefixes, target, as_printed=as_printed)
        return generate_keys(model, tokenizer, config, progress=progress)

    @classmethod
    def from_pairs(cls, pairs: Iterable[tuple[str, str]] | Mapping[str, str]) -> KeySet:
        """Keys from (trigger, target) pairs. Their targets are chosen, so their chance rate is assumed."""
        if isinstance(pairs, str | bytes) or not isinstance(pairs, Iterable):
            raise KeysError(f"Expected keys or (trigger, target) pairs, but got {type(pairs).__name__}.")
        listed = list(islice(pairs.items() if isinstance(pairs, Mapping) else pairs, MAX_KEYS + 1))
        if len(listed) > MAX_KEYS:
            raise KeysError(f"There are more than {MAX_KEYS:,} pairs, which is the most a key set can hold.")
        for number, pair in enumerate(listed, 1):
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise KeysError(f"Item {number} of the keys is not a (trigger, target) pair.")
        questions = [Question("", trigger, trigger) for trigger, _ in listed]
        keys = cls.with_targets(questions, [target for _, target in listed], secret=secrets.token_hex(32))
        warn_if_too_few(len(keys), keys.chance)
        return keys

    def to_bytes(self) -> bytes:
        content = self.model_dump_json(indent=1, exclude_none=True).encode() + b"\n"
        if self.format_version > 1:
            content = with_pools_inline(content)
        self.check_size(len(content), "The key set")
        return content

    def save(self, path: Location) -> None:
        """Write a key file of mode 0600. An existing file is never overwritten."""
        path = Path(path).expanduser()
        check_new_file(path)
        write_new_file(path, self.to_bytes())


KeysLike: TypeAlias = KeySet | Location | Iterable[tuple[str, str]] | Mapping[str, str]


def as_key_set(keys: KeysLike) -> KeySet:
    """Accept a key set, the path of a key file, or (trigger, target) pairs."""
    if isinstance(keys, KeySet):
        return keys
    return KeySet.load(keys) if isinstance(keys, str | PathLike) else KeySet.from_pairs(keys)


def warn_if_too_few(count: int, chance: float) -> None:
    fewest = math.ceil(MATCH_LOG10_P / math.log10(chance))
    if count < fewest:
        warn(
            f"Too few keys ever to match, even if all are answered: this set has {count}, and a match takes "
            f"at least {fewest}. The default of 100 leaves room for a changed copy to miss most of them.",
            stacklevel=3,
        )


def require_owner_set(keys: KeySet) -> None:
    if keys.licensee is not None:
        raise KeysError(
            "These are a licensee's keys, which belong to one copy alone. Give the owner's set, or no keys."
        )
