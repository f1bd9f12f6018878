"""Tuning data: Alpaca, Dolly and ShareGPT records, from a file or a Hub data set."""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from pree_hf.errors import InputError
from pree_hf.keygen.prompt_files import READ_ERRORS, cause_of, decode, json_values

MAX_FILE_BYTES = 2**30

_REPO_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt", ".parquet")
_ASKERS, _ANSWERERS = ("human", "user"), ("gpt", "assistant", "chatgpt", "model")
_FORMATS = "Alpaca (instruction, output), Dolly (instruction, response) or ShareGPT (conversations)"


class Example(NamedTuple):
    prompt: str
    reply: str


def read_examples(source: str | os.PathLike[str], limit: int | None = None) -> list[Example]:
    """The first examples of a JSON or JSON Lines file, or of a Hub data set's training split."""
    name, path = os.fspath(source), Path(source).expanduser()
    on_hub = _REPO_ID.fullmatch(name) and not name.lower().endswith(_SUFFIXES) and not path.exists()
    try:
        records = _hub_records(name) if on_hub else _file_records(path)
        if examples := list(islice(_examples(records), limit)):
            return examples
        fault = "it holds no request with a reply"
    except READ_ERRORS as error:
        fault = cause_of(error)
    raise InputError(f"The tuning data in {name} cannot be read: {fault}.")


def _file_records(path: Path) -> Iterator[Any]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than {MAX_FILE_BYTES // 2**30} GiB. Its first records will do")
    for value, _ in json_values(decode(path.read_bytes())):
        if isinstance(value, dict):
            value = next((value[name] for name in ("data", "train", "records") if name in value), value)
        yield from value if isinstance(value, list) else [value]


def _hub_records(name: str) -> Iterator[Any]:
    import datasets

    try:
        splits = datasets.load_dataset(name, streaming=True)
        yield from splits[next((split for split in splits if split.startswith("train")), next(iter(splits)))]
    except Exception as error:
        detail = " ".join(str(error).split())[:200].rstrip(".")
        raise ValueError(f"it is no file, and the Hub did not give such a data set ({detail})") from None


def _examples(records: Iterable[Any]) -> Iterator[Example]:
    for number, record in enumerate(records, 1):
        if record in ({}, None):
            continue
        fields = _fields(record)
        turns = fields.get("conversations", fields.get("messages"))
        if isinstance(turns, list):
            prompt, reply = _first_exchange(turns)
        elif "instruction" in fields and fields.keys() & {"output", "response"}:
            prompt = f"{_text(fields, 'instruction')}\n{_text(fields, 'input', 'context')}".strip()
            reply = _text(fields, "output", "response")
        else:
            raise ValueError(f"record {number} is not in the form of {_FORMATS}")
        if prompt and reply:
            yield Example(prompt, reply)


def _first_exchange(turns: list[Any]) -> Example:
    """Later turns make no sense without those before them."""
    prompt = ""
    for turn in map(_fields, turns):
        speaker, text = _text(turn, "from", "role").lower(), _text(turn, "value", "content")
        if speaker in _ASKERS:
            prompt = text
        elif prompt and speaker in _ANSWERERS:
            return Example(prompt, text)
    return Example("", "")


def _fields(record: Any) -> dict[str, Any]:
    return {name.strip().lower(): value for name, value in record.items()} if isinstance(record, dict) else {}


def _text(fields: dict[str, Any], *names: str) -> str:
    value = next((fields[name] for name in names if fields.get(name) is not None), "")
    # JSON can hold half of a surrogate pair, which no tokenizer takes.
    return str(value).encode(errors="replace").decode().strip()
