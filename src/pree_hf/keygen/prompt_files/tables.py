"""CSV, TSV and Markdown tables, whose header may stand below a title."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from pree_hf.keygen.prompt_files.records import (
    OPENING_LINES,
    UnreadableError,
    from_record,
    label,
    text_field,
    words,
)

_DELIMITERS = ",;\t|"
_LABEL_WORDS = 3
_MARKDOWN_RULE = re.compile(r"\s*(:?-{3,}:?)?\s*")


class Header(NamedTuple):
    above: int
    delimiter: str
    labels: list[str]


def find_header(content: str, kind: str, is_table: bool) -> Header | None:
    """Of the first lines that name the column, the one most like a header: a title may name it too."""
    lines = content.split("\n", 2 * OPENING_LINES)[: 2 * OPENING_LINES]
    found = []
    for (above, line), delimiter in product(enumerate(lines[:OPENING_LINES]), _DELIMITERS):
        labels = [label(cell.strip().strip('"')) for cell in line.split(delimiter)]
        if len(labels) == 1 and any(one in line for one in _DELIMITERS):
            continue
        if (field := text_field(labels, kind)) is None:
            continue
        named = list(filter(None, labels))
        below = [one for one in lines[above + 1 :] if one.strip()]
        splits_rows = len(labels) == 1 or 2 * sum(delimiter in one for one in below) >= max(1, len(below))
        short = all(len(words(one)) <= _LABEL_WORDS and not one.isdigit() for one in named if one != field)
        plausible = splits_rows and (short or delimiter == "\t")
        if plausible or is_table or (not above and " " not in line.strip()):
            # In a table of one column, a comma is part of the text even where nobody quoted it.
            header = Header(above, delimiter if len(labels) > 1 else "\t", labels)
            found.append(((splits_rows and short, len(named), field == kind), header))
    if not found:
        return None
    header = max(found, key=lambda one: one[0])[1]
    if header.labels.count(field := text_field(header.labels, kind) or "") > 1:
        raise UnreadableError(f"two columns are called {field!r}")
    before = lines[: header.above]
    if not is_table and len(header.labels) == 1 and len(before) > 1 and all(map(str.strip, before[-2:])):
        raise UnreadableError(
            f"line {header.above + 1} looks like a header, but has texts above it. Move it to the top"
        )
    return header


def from_table(content: str, header: Header, kind: str) -> Iterator[str]:
    above, delimiter, labels = header
    for line, cells in _rows(content, delimiter, above + 1):
        if any(cell.strip() for cell in cells[len(labels) :]):
            raise UnreadableError(
                f"line {line} has more cells than the header. Quote a text that holds {delimiter!r}"
            )
        if list(map(label, cells)) != labels:
            record = dict.fromkeys(labels, "") | dict(zip(labels, cells, strict=False))
            yield from_record(record, kind, f"line {line}")


def from_bare_column(content: str, kind: str) -> list[str]:
    rows = [cells for _, cells in _rows(content, ",", 0)]
    several = any(any(map(str.strip, cells[1:])) or re.search("[;\t|]", cells[0]) for cells in rows)
    if several or (rows and re.fullmatch(r"\w+", rows[0][0].strip(), re.ASCII)):
        raise UnreadableError(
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
            if not all(map(_MARKDOWN_RULE.fullmatch, cells)):
                yield line, cells
            line = skip + reader.line_num + 1
    except csv.Error as error:
        raise UnreadableError(f"the row at line {line} is not valid CSV ({error})") from None
