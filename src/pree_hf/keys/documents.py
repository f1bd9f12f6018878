"""Reading versioned JSON files. An error is one line that calls the file `name`, and quotes no value."""

import json
import re
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError, field_validator

from pree_hf.errors import InputError, KeysError

Hex32 = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
NOT_BLANK = r"\S"

_FAULTS = {
    "missing": "is missing",
    "model_type": "is not an object",
    "string_type": "is not text",
    "string_unicode": "is not valid Unicode",
    "tuple_type": "is not a list",
}


class JsonFile(BaseModel):
    NOUN: ClassVar[str] = "pree-hf file"
    ERROR: ClassVar[type[InputError]] = KeysError
    MAX_BYTES: ClassVar[int | None] = None
    # Parsed, a few bytes such as "[]," take dozens of times their size.
    MAX_ENTRIES: ClassVar[int | None] = None
    # How an error puts it that the fields break the model's rules.
    INVALID: ClassVar[str] = "is damaged"
    NEWEST_VERSION: ClassVar[int] = 1

    format_version: int

    @field_validator("format_version")
    @classmethod
    def _known_version(cls, version: int) -> int:
        if not 1 <= version <= cls.NEWEST_VERSION:
            raise ValueError("this pree-hf does not know that version")
        return version

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        name = f"The {cls.NOUN} {path}"
        return cls.from_bytes(cls.read(path, name), name)

    @classmethod
    def read(cls, path: str | PathLike[str], name: str) -> bytes:
        try:
            with Path(path).expanduser().open("rb") as file:
                content = file.read(cls.MAX_BYTES and cls.MAX_BYTES + 1)
        except OSError as error:
            raise cls.ERROR(f"{name} cannot be read: {error.strerror}.") from None
        cls.check_size(len(content), name)
        return content

    @classmethod
    def check_size(cls, size: int, name: str) -> None:
        if cls.MAX_BYTES and size > cls.MAX_BYTES:
            raise cls.ERROR(f"{name} is larger than the {cls.MAX_BYTES >> 20} MiB that a {cls.NOUN} may be.")

    @classmethod
    def from_bytes(cls, content: bytes, name: str = "") -> Self:
        name = name or f"The {cls.NOUN}"
        return cls.validated(cls.fields_of(content, name), name)

    @classmethod
    def fields_of(cls, content: bytes, name: str) -> dict[str, Any]:
        """Only the version has been checked."""
        cls.check_size(len(content), name)
        if cls.MAX_ENTRIES and sum(map(content.count, b"[{,")) > cls.MAX_ENTRIES:
            raise cls.ERROR(f"{name} has more entries than a {cls.NOUN} may have.")
        fields = cls._parse(content, name)
        version = fields.get("format_version") if isinstance(fields, dict) else None
        if type(version) is not int or version < 1:
            raise cls.ERROR(f"{name} is damaged, or not a {cls.NOUN}: it has no format_version.")
        if version > cls.NEWEST_VERSION:
            raise cls.ERROR(f"{name} was written in a newer format. Upgrade pree-hf to read it.")
        return dict(fields)

    @classmethod
    def validated(cls, fields: dict[str, Any], name: str) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            fault = _describe(error)
        # Raised out here, the error has no context that holds the input.
        raise cls.ERROR(f"{name} {cls.INVALID}: {fault}.")

    @classmethod
    def _parse(cls, content: bytes, name: str) -> Any:
        hook = _without_repeats if cls.model_config.get("strict") else None
        try:
            return json.loads(content, object_pairs_hook=hook)
        except json.JSONDecodeError as error:
            fault = f"is not valid JSON at line {error.lineno}" if error.doc.strip() else "is empty"
        except RecursionError:
            fault = "is nested too deeply"
        except KeyError:
            fault = "gives one field twice"
        except ValueError:
            fault = "is not JSON text"
        raise cls.ERROR(f"{name} is damaged: it {fault}.")


class Record(BaseModel):
    """Nothing is coerced or dropped, so a record holds exactly what its JSON says."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", hide_input_in_errors=True)


class SecretRecord(BaseModel):
    # Any constraint makes pydantic encode a string, and so refuse a lone surrogate, which no file can hold.
    model_config = ConfigDict(frozen=True, hide_input_in_errors=True, str_max_length=2**27)


class Document(JsonFile, Record):
    """A file that only this package writes."""

    def to_bytes(self) -> bytes:
        return self.model_dump_json(indent=1).encode() + b"\n"


def with_pools_inline(indented: bytes) -> bytes:
    """Each key's pool and reference on one line. JSON has no line break within a string."""
    return re.sub(rb"\n {4}|\n {3}(?=[]}])", b"", indented)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Parsers disagree on which of two values counts, so a signature over one would vouch for the other."""
    if len(fields := dict(pairs)) < len(pairs):
        raise KeyError
    return fields


def _describe(error: ValidationError) -> str:
    first = error.errors(include_input=False)[0]
    if first["type"] == "extra_forbidden":
        return f"it has an unknown field, {first['loc'][-1]!r:.40}"
    reason = first["msg"].removeprefix("Value error, ")
    blank = first.get("ctx", {}).get("pattern") == NOT_BLANK
    fault = "is blank" if blank else _FAULTS.get(first["type"], f"is malformed ({reason})")
    match first["loc"]:
        case ("keys", int(index), field, *_):
            return f"the {field} of key {index + 1} {fault}"
        case ("keys", int(index)):
            return f"key {index + 1} {fault}"
        case (field, *_):
            return f"its field {field!r} {fault}"
        case _:
            return reason
