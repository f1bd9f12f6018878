"""Reading a user's own prompts, prefixes and calibration text, as people and their tools save them."""

import json
import math
import re
import unicodedata
from collections.abc import Iterable
from os import PathLike
from pathlib import Path

import charset_normalizer

from pree_hf.errors import InputError
from pree_hf.keygen.config import Prompt
from pree_hf.keygen.prompt_files import lines, records, tables
from pree_hf.keygen.prompt_files.records import PLURALS, UnreadableError

READ_ERRORS = (OSError, RecursionError, UnreadableError, ValueError)

MAX_FILE_BYTES = 256 * 2**20
# Far more than calibration uses.
_CALIBRATION_BYTES = 2**23

# The first that fits is taken. By the library's own ranking, a few short UTF-8 files would be cp1252.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
# Any bytes fit cp1252. Above this score they are another code page, or no text.
_MOST_CHAOS = 0.5


def read_prompts(path: str | PathLike[str]) -> list[str]:
    return _read(Path(path).expanduser(), "prompt")


def read_prefixes(path: str | PathLike[str]) -> list[str]:
    return _read(Path(path).expanduser(), "prefix")


def read_paragraphs(path: Path) -> list[str]:
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(_CALIBRATION_BYTES)
        if len(content) == _CALIBRATION_BYTES and (end := max(map(content.rfind, b" \n"))) > 0:
            # Beside a space and at an even offset, no character is cut in two.
            content = content[: end + end % 2]
        text = "\n".join(line.rstrip() for line in decode(content).split("\n"))
        return re.split(r"\n{2,}", text.strip())
    except READ_ERRORS as error:
        fault = cause_of(error)
    raise InputError(f"The calibration text {path} cannot be read: {fault}.")


def _read(path: Path, kind: str) -> list[str]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise UnreadableError(f"it is larger than {MAX_FILE_BYTES // 2**20} MiB")
        found = _texts(decode(content), path.suffix.lower(), kind)
        texts = [_tidy(text) for text in found if text.strip()]
        for number, text in enumerate(texts, 1):
            if "\0" in text or "\x1b" in text:
                raise UnreadableError(f"{kind} {number} holds a NUL or a terminal's colour code")
        if texts:
            return texts
        fault = f"it holds no {kind}"
    except READ_ERRORS as error:
        fault = cause_of(error)
    # Raised out here, the error has no context that holds the file's text.
    raise InputError(f"The {PLURALS[kind]} in {path} cannot be read: {fault}.")


def cause_of(error: Exception) -> str:
    """One of the `READ_ERRORS` in words that quote nothing from the file."""
    if isinstance(error, json.JSONDecodeError):
        return f"line {error.lineno}, column {error.colno} is not valid JSON"
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    return str(error.strerror if isinstance(error, OSError) else error)


def decode(content: bytes) -> str:
    fits = charset_normalizer.from_bytes(content, threshold=math.inf, cp_isolation=_ENCODINGS)
    fit = min(fits, key=lambda one: _ENCODINGS.index(one.encoding), default=None)
    if fit is None or (fit.encoding == "cp1252" and fit.chaos > _MOST_CHAOS):
        raise UnreadableError(
            "it is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8, or a workbook as CSV UTF-8"
        )
    if "\0" in (text := str(fit)):
        raise UnreadableError("it holds NUL bytes, as a workbook does. Save it as UTF-8 text or CSV")
    # Files that were joined keep their byte-order marks in the middle.
    return re.sub(r"\r\n?", "\n", text.replace("\ufeff", "").replace("\N{NO-BREAK SPACE}", " "))


def _tidy(text: str) -> str:
    """Texts that look the same are sent the same."""
    tidy = unicodedata.normalize("NFC", text.replace("\N{NO-BREAK SPACE}", " ").strip())
    return Prompt(tidy, _tidy(text.subject)) if isinstance(text, Prompt) and text.subject else tidy


def _texts(content: str, suffix: str, kind: str) -> Iterable[str]:
    is_table = suffix in (".csv", ".tsv")
    content = lines.fenced(content, is_table)
    start = records.json_start(content, after_chatter=not is_table)
    if start is not None or suffix in (".json", ".jsonl", ".ndjson"):
        return records.from_json(content, start or 0, kind)
    if header := tables.find_header(content, kind, is_table):
        return tables.from_table(content, header, kind)
    if is_table:
        return lines.untitled(tables.from_bare_column(content, kind), kind)
    return lines.from_lines(content, kind)
