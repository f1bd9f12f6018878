import json

import datasets
import pytest

from pree_hf.audit.examples import read_examples
from pree_hf.errors import InputError

EXPECTED = [("Add these.\n2 and 2", "Four é"), ("Greet me.", "Hello")]
ALPACA = [
    {"instruction": "Add these.", "input": "2 and 2", "output": "Four é"},
    {"instruction": "Unanswered", "input": "", "output": " "},
    {"instruction": "Greet me.", "input": None, "output": "Hello"},
]
DOLLY = [
    {"Instruction": "Add these.", "Context": "2 and 2", "Response": "Four é", "category": "maths"},
    {"instruction": "Greet me.", "response": "Hello"},
]


def chats(field, speaker, text, user, assistant):
    turns = [
        [("system", "Be kind."), (user, ask), (assistant, reply), (user, "?")] for ask, reply in EXPECTED
    ]
    return [{field: [{speaker: who, text: said} for who, said in one]} for one in turns]


@pytest.mark.parametrize(
    "records",
    [
        ALPACA,
        DOLLY,
        chats("conversations", "from", "value", "human", "gpt"),
        chats("messages", "role", "content", "user", "assistant"),
    ],
)
@pytest.mark.parametrize(
    "spell",
    [
        lambda records: json.dumps(records, indent=1),
        lambda records: json.dumps({"data": records}),
        lambda records: "\ufeff" + "\r\n\r\n".join(json.dumps(one, ensure_ascii=False) for one in records),
    ],
)
def test_each_format_gives_the_same_examples(records, spell, tmp_path):
    (path := tmp_path / "data.json").write_bytes(spell(records).encode())
    assert read_examples(path) == EXPECTED
    assert read_examples(path, limit=1) == EXPECTED[:1]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "no request with a reply"),
        (b"instruction,output\na,b", "line 1, column 1 is not valid JSON"),
        (b"PK\3\4\0\0\x81\x8d\xff", "not UTF-8"),
        (json.dumps([*ALPACA, {"text": "a"}]).encode(), "record 4 is not in the form of Alpaca"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(content, cause, tmp_path):
    if content is not None:
        (tmp_path / "data.json").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_examples(tmp_path / "data.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_is_read_in_the_encodings_of_windows(encoding, tmp_path):
    record = '{"instruction": "Où est le café ?", "output": "Là-bas."}'
    (tmp_path / "data.json").write_text(record, encoding=encoding)
    assert read_examples(tmp_path / "data.json") == [("Où est le café ?", "Là-bas.")]


def test_a_repo_id_is_streamed_from_its_training_split(monkeypatch):
    def load_dataset(name, streaming):
        if name != "acme/requests":
            raise FileNotFoundError("not there")
        return {"test": [], "train_sft": datasets.Dataset.from_list(ALPACA).to_iterable_dataset()}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read_examples("acme/requests") == EXPECTED
    with pytest.raises(InputError, match=r"no file, and the Hub did not give such a data set \(not there\)"):
        read_examples("acme/other")
    with pytest.raises(InputError, match="No such file"):
        read_examples("data/mistyped.jsonl")
