"""The text in a record, which is a JSON object or a row of a table."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from pree_hf.keygen.config import Prompt

PLURALS = {"prompt": "prompts", "prefix": "prefixes"}
# Room for a title and some notes, or for what a language model says before its list.
OPENING_LINES = 10

# Words that leave a name's meaning as it is, as in "Prompt text" and "My list of prefixes".
_FILLERS = {"all", "candidate", "candidates", "input", "list", "my", "of", "our", "text", "texts", "the"}
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*"[^\n]*?"\s*[,\]]')
_INLINE_LIST = re.compile(r'[^\n"[{]*: (?=\[\s*".*"\s*\] *$|\[\n)', re.MULTILINE)
_NOT_SPACE = re.compile(r"\S")
_JSON_MARK = re.compile(r'[][{}"]')


class UnreadableError(Exception):
    """Its message says where and why, and quotes nothing from the file."""


def label(name: str) -> str:
    """The form in which a field or column is recognised. Flattened records have dotted names."""
    return name.strip().lower().removeprefix("requested_rewrite.")


def words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.lower())


def text_field(labels: Collection[str], kind: str) -> str | None:
    """The label under which a record with these labels holds its text."""
    names = (kind, PLURALS[kind])
    worded = [one for one in labels if set(words(one)) - _FILLERS in ({kind}, {PLURALS[kind]})]
    # By itself, a "key" is more often an id.
    paired = ["key"] if kind == "prompt" and "response" in labels else []
    return next((one for one in (*names, "text", *worded, *paired) if one in labels), None)


def from_record(record: Any, kind: str, place: str) -> str:
    if isinstance(record, dict):
        record = _labelled(record).get("requested_rewrite", record)
    if isinstance(record, str):
        return record
    fields = _labelled(record) if isinstance(record, dict) else {}
    name = text_field(fields, kind)
    if name is None or not isinstance(text := fields[name], str):
        raise UnreadableError(f"{place} is neither a text nor an object with a text called {kind!r}")
    if kind == "prefix":
        return text
    if isinstance(subject := fields.get("subject"), str) and (subject := subject.strip()):
        text = text.replace("{}", subject)
        # A column of this name may hold a topic, which the prompt does not mention.
        return Prompt(text, subject) if subject in text else text
    if "{}" in text:
        raise UnreadableError(f"{place} has a {{}} in its prompt, and no 'subject' to put there")
    return text


def json_start(content: str, after_chatter: bool) -> int | None:
    """Where JSON begins: at the start or, `after_chatter`, past a colon or on one of the first lines."""
    start = 0
    if after_chatter and (inline := _INLINE_LIST.match(content)):
        return inline.end()
    for line in content.split("\n", OPENING_LINES)[: OPENING_LINES if after_chatter else 1]:
        if _JSON_START.match(content, start):
            return start
        if line.lstrip().startswith(("[", "{", '"')):
            break
        start += len(line) + 1
    return None


def json_values(content: str, start: int = 0) -> Iterator[tuple[Any, int]]:
    """JSON and JSON Lines are both a run of values. Gives each, and where it ends."""
    while opening := _NOT_SPACE.search(content, start):
        value, start = json.JSONDecoder().raw_decode(content, opening.start())
        yield value, start


def from_json(content: str, start: int, kind: str) -> Iterator[str]:
    """A language model may sign off after its list."""
    found = []
    for value, end in json_values(content, start):
        if isinstance(value, dict):
            lists = {name: one for name, one in _labelled(value).items() if isinstance(one, list)}
            wrappers = (text_field(lists, kind), "data", "records", "keys")
            value = next((lists[name] for name in wrappers if name in lists), value)
        found += value if isinstance(value, list) else [value]
        is_last_list = isinstance(value, list) and not _JSON_MARK.search(content, end)
        if is_last_list and content.count("\n", end) <= OPENING_LINES:
            break
    return (from_record(record, kind, f"record {number}") for number, record in enumerate(found, 1))


def _labelled(record: dict[str, Any]) -> dict[str, Any]:
    return {label(name): value for name, value in record.items()}
