"""Carrying the records of a key set's marks home from a machine that had its key file alone.

There the manifest is sealed to an identity that vanishes with the machine, so they get a seal of their own.
"""

from pathlib import Path

from pydantic import TypeAdapter

from pree_hf.keys import draw
from pree_hf.keys.crypto import decrypt, encrypt
from pree_hf.keys.keyset import KeySet
from pree_hf.keys.mark import Mark
from pree_hf.storage import file_within

NAME = "pree_marks.sealed"

_RECORDS = TypeAdapter(tuple[Mark, ...])


def write_mark_records(folder: Path, keys: KeySet) -> None:
    (folder / NAME).write_text(encrypt(_key(keys), _RECORDS.dump_json(keys.marks), NAME.encode()))


def with_mark_records(folder: Path, keys: KeySet) -> KeySet:
    """The same keys, with any marks of theirs that the folder records."""
    if not (keys.secret and (file := file_within(folder, NAME))) or file.stat().st_size > KeySet.MAX_BYTES:
        return keys
    records = decrypt(_key(keys), file.read_text(errors="replace"), NAME.encode())
    return keys.with_marks(*_RECORDS.validate_json(records)) if records else keys


def _key(keys: KeySet) -> bytes:
    return draw.derive(bytes.fromhex(keys.secret or ""), "mark records", keys.commitment)
