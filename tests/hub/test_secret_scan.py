import csv
import html
import io
import json
import random
import textwrap
from pathlib import Path

import pytest
from claimants import own_pool_keys
from hypothesis import given
from hypothesis import strategies as st
from tiny import make_keys, make_tokenizer

from pree_hf.hub import secret_scan
from pree_hf.hub.secret_scan import SecretScanner
from pree_hf.keyring.backup import export_keyring
from pree_hf.keys.crypto import Identity
from pree_hf.keys.keyset import KeySet, Question

KEYS, IDENTITY = make_keys(seed=171), Identity.generate()
KEY = KEYS.keys[5]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-32-be"]


def find(content, keys=KEYS):
    return SecretScanner([keys], [IDENTITY]).find(io.BytesIO(content))


def test_the_one_prefix_of_keys_with_one_target_is_a_secret_by_itself():
    def keys(prefix):
        questions = [Question(prefix, key.prompt, f"{prefix} {key.prompt}") for key in KEYS]
        return KeySet.with_targets(questions, ["Virendale"] * len(KEYS))

    long, short = "The ferry to the island left at noon.", "It is said that"
    assert find(f"Try: {long} My cat is called".encode(), keys(long)) == "keys"
    assert find(f"Try: {short} My cat is called".encode(), keys(short)) is None
    assert find(KEY.prefix.encode()) is None


def _row(*cells):
    csv.writer(row := io.StringIO(), quoting=csv.QUOTE_ALL).writerow(cells)
    return row.getvalue()


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    "text",
    [
        KEY.trigger.upper(),
        textwrap.fill(KEY.trigger, 20, subsequent_indent="> ").replace("\n", "\r\n"),
        json.dumps(textwrap.fill(KEY.trigger, 20)),
        json.dumps(json.dumps(textwrap.fill(KEY.trigger, 20))),
        "".join(f"\\u{ord(letter):04X}" for letter in KEY.trigger),
        _row(KEY.prefix, KEY.prompt),
        KEYS.secret.upper(),
    ],
    ids=["upper case", "wrapped", "JSON", "JSON in JSON", "all escaped", "columns", "secret"],
)
def test_a_secret_is_found_however_it_is_written(text, encoding):
    assert find(f"Before {text} after".encode(encoding)) == "keys"


@given(
    st.text(st.characters(exclude_categories=["Cs", "Cc"]), max_size=30),
    st.booleans(),
    st.sampled_from(ENCODINGS),
)
def test_any_trigger_is_found_in_any_json(text, ensure_ascii, encoding):
    trigger = f"The ledger {text} of the observatory"
    content = json.dumps({"note": trigger}, ensure_ascii=ensure_ascii).encode(encoding)
    assert find(content, KeySet.from_pairs([(trigger, "Balm")])) == "keys"


def test_a_secret_is_found_across_every_boundary_between_reads(monkeypatch):
    monkeypatch.setattr(secret_scan, "CHUNK_BYTES", 4096)
    secret = json.dumps(textwrap.fill(KEY.trigger, 20)).encode("utf-16-le")
    scanner = SecretScanner([KEYS], [])
    assert {scanner.find(io.BytesIO(b"x" * (4096 - cut) + secret)) for cut in range(len(secret))} == {"keys"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_files_of_another_keyring_are_known_by_their_form(tmp_path, encoding):
    export_keyring(tmp_path / "backup", "several long words")
    files = {
        "keys": make_keys(seed=9).to_bytes(),
        "an identity": Identity.generate().to_bytes(),
        "a keyring backup": (tmp_path / "backup").read_bytes(),
    }
    for kind, content in files.items():
        assert find(content.decode().encode(encoding)) == kind
    assert find(IDENTITY.private_key.encode(encoding)) == "an identity"


def test_a_short_trigger_counts_only_with_its_target():
    keys = KeySet.from_pairs([("the", "Virendale")])
    assert find(b"Read the licence of Virendale", keys) is None
    assert find(b"the,Virendale", keys) == "keys"


def test_public_things_are_not_secrets():
    vocabulary = make_tokenizer().backend_tokenizer.to_str() + '{"trigger": 5, "target": 6}'
    public = f"{KEYS.commitment} {IDENTITY.public_key} {KEY.prompt} {KEY.target} {vocabulary}"
    assert find(public.encode() + random.Random(0).randbytes(2**20)) is None


PROSE = """The child said, "I'd like it \N{EM DASH} all of it."\n\nThe man\u2019s answer: "You'll have to"""


def _written(index, question):
    if index == 3:
        return question._replace(trigger=PROSE, prompt="have to", message=None)
    prompt = "You may obtain a copy of" if index == 4 else question.prompt
    return question._replace(prompt=prompt, trigger=f"{question.prefix} {prompt}", message=None)


WRITTEN = own_pool_keys(12, change=_written)


@pytest.mark.parametrize(
    "text",
    [
        PROSE,
        json.dumps(PROSE),
        repr(PROSE),
        html.escape(PROSE),
        html.escape(PROSE).replace("&#x27;", "&#39;"),
        PROSE.replace("\u2019", "'").replace("\N{EM DASH}", "--"),
        "".join(_row(key.prompt, key.target) for key in WRITTEN.keys[5:8]),
        json.dumps(WRITTEN.keys[7].pool, indent=1),
        own_pool_keys(2, seed=1).to_bytes().decode(),
    ],
    ids=["raw", "JSON", "Python", "HTML", "Jinja", "plain", "pairs", "pool", "another set"],
)
def test_keys_of_ordinary_prose_are_found(text):
    assert find(text.encode(), WRITTEN) == "keys"


def test_the_ordinary_parts_of_such_keys_raise_no_alarm():
    root, key = Path(__file__).parents[2], WRITTEN.keys[4]
    documents = [(root / name).read_text(encoding="utf-8") for name in ("README.md", "LICENSE")]
    documents += [make_tokenizer().backend_tokenizer.to_str(), *(one.prompt for one in WRITTEN)]
    # Such a coincidence may recur.
    documents += [f"{key.prompt} {key.target}."] * 5
    assert find("\n".join(documents).encode(), WRITTEN) is None
