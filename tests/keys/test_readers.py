import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pree_hf import read_prefixes, read_prompts
from pree_hf.errors import InputError
from pree_hf.keys import readers

FIRST, SECOND = EXPECTED = ["Zoë was born in", "The ship, of course, is"]
REWRITES = [
    {"case_id": 0, "requested_rewrite": {"prompt": "{} was born in", "subject": "Zoë", "target_new": {}}},
    {"case_id": 1, "requested_rewrite": {"prompt": "The {}, of course, is", "subject": "ship"}},
]

SAME = {
    "lines.txt": f"{FIRST}\n{SECOND}",
    "windows.txt": f"\ufeff{FIRST} \r\n\r\n\ufeff{SECOND}\r\n",
    "pasted.txt": f"```text\nZoe\u0308\xa0was born in\n{SECOND}\n```\n",
    "header.txt": f"Prompts\n{FIRST}\n{SECOND}\n",
    "columns.csv": f'id,prompt\n1,{FIRST}\n,\n2,"{SECOND}",\n',
    "excel.CSV": f"sep=;\nMy list\n\nid; Prompt \n1;{FIRST}\n2;{SECOND}\n",
    "unquoted.csv": f"prompt\n{FIRST}\nprompt\n{SECOND}\n",
    "headless.csv": f'{FIRST}\n"{SECOND}"\n',
    "subjects.tsv": f"subject\tprompt\nZoë\t{{}} was born in\n\t{SECOND}\n",
    "list.json": json.dumps(EXPECTED, indent=1),
    "wrapped.json": json.dumps({"prompts": EXPECTED}),
    "objects.jsonl": "\n\n".join(json.dumps({"text": text}) for text in EXPECTED),
    "counterfact.json": json.dumps(REWRITES, indent=1),
    "counterfact.jsonl": "\n".join(map(json.dumps, REWRITES)),
    "counterfact-without-a-suffix": json.dumps(REWRITES),
}


def write(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize("name", SAME)
def test_every_format_gives_the_same_prompts(tmp_path, name):
    assert read_prompts(write(tmp_path, name, SAME[name])) == EXPECTED


def test_one_table_can_hold_both_kinds(tmp_path):
    path = write(tmp_path, "both.csv", f'prefix,prompt\n"As told,",{FIRST}\n')
    assert (read_prefixes(path), read_prompts(path)) == (["As told,"], [FIRST])


@pytest.mark.parametrize("line", ["[1] says that", '"Ilse" rode', "{} is", "Audio, text, and film came from"])
def test_a_plain_line_is_not_mistaken_for_another_format(tmp_path, line):
    assert read_prompts(write(tmp_path, "lines.txt", f"{line}\n{FIRST}")) == [line, FIRST]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("blank.txt", "\n \n", "holds no prompt"),
        ("latin.txt", "Hush Zoë".encode("latin-1"), "not UTF-8"),
        ("wide.txt", "Hush".encode("utf-16-le"), "UTF-16"),
        ("cut.jsonl", '"Hush"\n{"prompt": "Hush', "line 2, column 12 is not valid JSON"),
        ("deep.json", b"[" * 100_000, "nested too deeply"),
        ("other.json", '["Hush", {"question": "Hush"}]', "record 2 is neither"),
        ("template.json", '[{"prompt": "Hush {} is"}]', "no 'subject'"),
        ("unnamed.csv", "question\nHush was born in\n", "no column is called 'prompt'"),
        ("headless.csv", "Hush was born in,Oslo\n", "no column is called 'prompt'"),
        ("twice.csv", "prompt,prompt\nHush,Hush\n", "two columns"),
        ("comma.csv", "id,prompt\n1,Hush is\n2,Hush, of course, is\n", "line 3 has more cells"),
        ("quote.csv", 'id,prompt\n1,"Hush is\n2,Hush was\n', "line 2 is not valid CSV"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_an_unclear_file_is_refused_without_being_quoted(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause) as raised:
        read_prompts(write(tmp_path, name, content))
    assert "Hush" not in str(raised.value)
    assert raised.value.__context__ is None


def test_a_missing_or_oversized_file_is_refused(tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"prefixes in .*absent\.txt .* No such file"):
        read_prefixes(tmp_path / "absent.txt")
    monkeypatch.setattr(readers, "MAX_FILE_BYTES", 10)
    with pytest.raises(InputError, match="larger than"):
        read_prompts(write(tmp_path, "big.txt", FIRST))


@given(
    texts=st.lists(st.text("aé東 ,;|\t\n\"'\\").map(lambda text: f"x{text}y"), min_size=1, max_size=4),
    delimiter=st.sampled_from(",;\t|"),
)
def test_whatever_a_csv_writer_writes_is_read_back(tmp_path_factory, texts, delimiter):
    table = io.StringIO()
    csv.writer(table, delimiter=delimiter).writerows([("id", "prompt"), *enumerate(texts)])
    assert read_prompts(write(tmp_path_factory.getbasetemp(), "written.csv", table.getvalue())) == texts
