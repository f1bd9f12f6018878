"""Reading a user's own prompts or prefixes: plain lines, CSV, TSV, JSON, JSON Lines and CounterFact."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

from pree_hf.errors import InputError
from pree_hf.keys.recipe import Prompt

MAX_FILE_BYTES = 256 * 2**20
# Far more than calibration uses.
_CALIBRATION_CHARACTERS = 2**22

_NAMES = {"prompt": ("prompt", "prompts", "text"), "prefix": ("prefix", "prefixes", "text")}
_DELIMITERS = ",;\t|"
# Room for a title and some notes above a table's header.
_HEADER_LINES = 10
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*"[^\n]*?"\s*[,\]]')
_MARKDOWN_FENCE = re.compile(r"\A```\w*$|^```\n*\Z", re.MULTILINE)
_NOT_SPACE = re.compile(r"\S")


class _Unreadable(Exception):
    """Its message says where and why, and quotes nothing from the file."""


def read_prompts(path: str | PathLike[str]) -> list[str]:
    return _read(Path(path).expanduser(), "prompt")


def read_prefixes(path: str | PathLike[str]) -> list[str]:
    return _read(Path(path).expanduser(), "prefix")


def read_paragraphs(path: Path) -> list[str]:
    try:
        with path.expanduser().open(encoding="utf-8") as file:
            text = file.read(_CALIBRATION_CHARACTERS)
    except UnicodeDecodeError:
        text = None
    except OSError as error:
        raise InputError(f"The calibration text {path} cannot be read: {error.strerror}.") from None
    if text is None or "\0" in text:
        raise InputError(f"The calibration text {path} is not UTF-8 text. Save it as UTF-8.")
    # Files that were joined keep their byte-order marks in the middle.
    text = text.replace("\ufeff", "").replace("\N{NO-BREAK SPACE}", " ")
    lines = (line.rstrip() for line in text.split("\n"))
    return re.split(r"\n{2,}", "\n".join(lines).strip())


def _read(path: Path, kind: str) -> list[str]:
    try:
        found = _texts(_content(path), path.suffix.lower(), kind)
        texts = [_tidy(text) for text in found if text.strip()]
        if texts:
            return texts
        fault = f"it holds no {kind}"
    except OSError as error:
        fault = str(error.strerror)
    except UnicodeDecodeError:
        fault = "it is not UTF-8 text. Save it as UTF-8"
    except json.JSONDecodeError as error:
        fault = f"line {error.lineno}, column {error.colno} is not valid JSON"
    except RecursionError:
        fault = "it is nested too deeply"
    except (_Unreadable, ValueError) as error:
        fault = str(error)
    # Raised out here, the error has no context that holds the file's text.
    raise InputError(f"The {_NAMES[kind][1]} in {path} cannot be read: {fault}.")


def _content(path: Path) -> str:
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise _Unreadable(f"it is larger than {MAX_FILE_BYTES // 2**20} MiB")
    if b"\0" in content:
        raise _Unreadable("it holds NUL bytes, as UTF-16 and workbooks do. Save it as UTF-8 text")
    # Files that were joined keep their byte-order marks in the middle.
    text = re.sub(r"\r\n?", "\n", content.decode().replace("\ufeff", ""))
    return _MARKDOWN_FENCE.sub("", text)


def _tidy(text: str) -> str:
    """Texts that look the same are sent the same."""
    tidy = unicodedata.normalize("NFC", text.replace("\N{NO-BREAK SPACE}", " ").strip())
    return Prompt(tidy, _tidy(text.subject)) if isinstance(text, Prompt) and text.subject else tidy


def _texts(content: str, suffix: str, kind: str) -> Iterator[str]:
    if suffix in (".json", ".jsonl", ".ndjson") or _JSON_START.match(content):
        return _from_json(content, kind)
    if suffix in (".csv", ".tsv"):
        return _from_table(content, kind)
    lines = content.split("\n")
    is_table = " " not in lines[0].strip() and _find_header(lines[:1], kind)
    return _from_table(content, kind) if is_table else iter(lines)


def _from_record(record: Any, kind: str, place: str) -> str:
    if isinstance(record, dict):
        record = record.get("requested_rewrite", record)
    if isinstance(record, str):
        return record
    fields = {_label(name): value for name, value in record.items()} if isinstance(record, dict) else {}
    text = next((fields[name] for name in _NAMES[kind] if name in fields), None)
    if not isinstance(text, str):
        raise _Unreadable(f"{place} is neither a text nor an object with a text called {kind!r}")
    if kind == "prefix":
        return text
    if isinstance(subject := fields.get("subject"), str) and (subject := subject.strip()):
        text = text.replace("{}", subject)
        # A column of this name may hold a topic, which the prompt does not mention.
        return Prompt(text, subject) if subject in text else text
    if "{}" in text:
        raise _Unreadable(f"{place} has a {{}} in its prompt, and no 'subject' to put there")
    return text


def _label(name: str) -> str:
    """The form in which a field or column is recognised. Flattened records have dotted names."""
    return name.strip().lower().removeprefix("requested_rewrite.")


def _from_json(content: str, kind: str) -> Iterator[str]:
    """JSON and JSON Lines are both a run of values."""
    records, end, decoder = [], 0, json.JSONDecoder()
    while start := _NOT_SPACE.search(content, end):
        value, end = decoder.raw_decode(content, start.start())
        if isinstance(value, dict):
            wrappers = (*_NAMES[kind], "data", "records", "keys")
            value = next((value[name] for name in wrappers if isinstance(value.get(name), list)), value)
        records += value if isinstance(value, list) else [value]
    return (_from_record(record, kind, f"record {number}") for number, record in enumerate(records, 1))


def _from_table(content: str, kind: str) -> Iterator[str]:
    header = _find_header(content.split("\n", _HEADER_LINES)[:_HEADER_LINES], kind)
    if header is None:
        yield from _from_bare_column(content, kind)
        return
    above, delimiter, names = header
    for line, cells in _rows(content, delimiter, above + 1):
        if any(cell.strip() for cell in cells[len(names) :]):
            raise _Unreadable(
                f"line {line} has more cells than the header. Quote a text that holds {delimiter!r}"
            )
        if list(map(_label, cells)) != names:
            record = dict.fromkeys(names, "") | dict(zip(names, cells, strict=False))
            yield _from_record(record, kind, f"line {line}")


def _find_header(lines: list[str], kind: str) -> tuple[int, str, list[str]] | None:
    """How many lines are above the header, its delimiter, and its labels."""
    for above, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            names = [_label(cell.strip().strip('"')) for cell in line.split(delimiter)]
            if known := [name for name in names if name in _NAMES[kind]]:
                if len(set(known)) < len(known):
                    raise _Unreadable(f"two columns are called {known[0]!r}")
                # In a table of one column, a comma is part of the text even where nobody quoted it.
                return above, delimiter if len(names) > 1 else "\t", names
    return None


def _from_bare_column(content: str, kind: str) -> list[str]:
    rows = [cells for _, cells in _rows(content, ",", 0)]
    several = any(len(cells) > 1 or re.search("[;\t|]", cells[0]) for cells in rows)
    if several or (rows and re.fullmatch(r"\w+", rows[0][0].strip(), re.ASCII)):
        raise _Unreadable(
            f"no column is called {kind!r}. Name one so in a header, or save one {kind} a line as a .txt file"
        )
    return [cells[0] for cells in rows]


def _rows(content: str, delimiter: str, skip: int) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the number of its first line."""
    lines = io.StringIO(content).readlines()[skip:]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skip + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = skip + reader.line_num + 1
    except csv.Error as error:
        raise _Unreadable(f"the row at line {line} is not valid CSV ({error})") from None
