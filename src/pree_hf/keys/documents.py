"""Strict reading of the JSON documents that only this package writes."""

import json
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError

from pree_hf.errors import InputError, KeysError

Hex32 = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]


class Record(BaseModel):
    """Nothing is coerced or dropped, so a record holds exactly what its JSON says."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", hide_input_in_errors=True)


class Document(Record):
    format_version: Literal[1]

    def to_bytes(self) -> bytes:
        return self.model_dump_json(indent=1).encode() + b"\n"

    @classmethod
    def parse(cls, content: bytes, name: str, error: type[InputError] = KeysError) -> Self:
        """Raises `error` in one line that calls the document `name` and quotes none of its values."""
        try:
            fields = json.loads(content, object_pairs_hook=_without_repeats)
            version = fields.get("format_version") if isinstance(fields, dict) else None
            if type(version) is not int:
                raise ValueError("it has no format_version")
            if version <= 1:
                return cls.model_validate(fields)
            fault = "was written in a newer format. Upgrade pree-hf to read it"
        except ValidationError as invalid:
            first = invalid.errors()[0]
            reason = first["msg"].removeprefix("Value error, ")
            fault = f"is damaged: {reason}" + (f" ({first['loc'][0]!r:.40})" if first["loc"] else "")
        except RecursionError:
            fault = "is damaged: it is nested too deeply"
        except (json.JSONDecodeError, UnicodeError):
            fault = "is damaged: it is not JSON"
        except ValueError as invalid:
            fault = f"is damaged: {invalid}"
        # Raised out here, since the parsers' own exceptions carry the document.
        raise error(f"{name} {fault}.")


def read_up_to(
    path: str | PathLike[str], limit: int, name: str, error: type[InputError] = KeysError
) -> bytes:
    """One byte more than `limit` at most, by which the caller can tell that the file is too large."""
    try:
        with Path(path).expanduser().open("rb") as file:
            return file.read(limit + 1)
    except OSError as failure:
        raise error(f"{name} cannot be read: {failure.strerror}.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    # Parsers disagree on which of two values counts, so a signature over one would vouch for the other.
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("it gives one field twice")
    return fields
