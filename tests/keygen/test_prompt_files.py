import csv
import io
import json
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pree_hf import read_prefixes, read_prompts
from pree_hf.errors import InputError
from pree_hf.keygen import prompt_files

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
    "pairs.json": json.dumps([{"Key": text, "response": "Oslo"} for text in EXPECTED]),
    "pairs.csv": f"key;response\n{FIRST};Oslo\n{SECOND};late\n",
    "mixed.jsonl": f'"{FIRST}"\n{{"prompt": "{SECOND}"}}',
    "titled.csv": f'Prompts,,\nid,prompt,subject\n1,{{}} was born in,Zoë\n2,"{SECOND}",\n',
    "dated.csv": f'Prompts, March\nid,prompt\n1,{FIRST}\n2,"{SECOND}"\n',
    "typed.csv": f',type,prompt\n0,text,{FIRST}\n1,text,"{SECOND}"\n',
    "worded.csv": f"Prompt text\n{FIRST}\n{SECOND}\n",
    "worded.jsonl": "\n".join(json.dumps({"prompt_id": "1", "prompt_text": text}) for text in EXPECTED),
    "tabs.txt": f"case id\tprompt\n1\t{FIRST}\n2\t{SECOND}\n",
    "titled.txt": f"My prompts\nid\tprompt\n1\t{FIRST}\n2\t{SECOND}\n",
    "heading.txt": f"# March\n\n{FIRST}\n{SECOND}\n",
    "reply.txt": f"Here you are:\n\n```json\n{json.dumps(EXPECTED, indent=1)}\n```\n\nWant more?",
    "reply-in-lines.txt": f"Sure!\n```\n{FIRST}\n{SECOND}\n```\nWant more?",
    "reply-unfenced.json": f"Sure!\n{json.dumps(EXPECTED, indent=1)}\nWant more?",
    "reply-inline.txt": f"Here you are: {json.dumps(EXPECTED)}\n",
    "reply-numbered.txt": f'Two of them:\n1. "{FIRST}"\n2. "{SECOND}"\n\nWant more?',
    "reply-plain.txt": f"Here is the list:\n\n{FIRST}\n{SECOND}",
    "bullets.md": f"- {FIRST}\n- {SECOND}\n",
    "table.md": f"| # | Prompt |\n| --- | :--- |\n| 1 | {FIRST} |\n| 2 | {SECOND} |\n\nWant more?",
    "counterfact-without-a-suffix": json.dumps(REWRITES),
}


def write(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize("name", SAME)
def test_every_format_gives_the_same_prompts(tmp_path, name):
    assert read_prompts(write(tmp_path, name, SAME[name])) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-be"])
def test_a_short_file_with_one_accent_is_read_in_any_encoding_that_excel_writes(tmp_path, encoding):
    texts = [f"The {letter}l is in" for letter in "àäåçéëíñóøüßœšÉ"] + ["Zoë", "Café", "It’s €20 in the shop"]
    for text in texts:
        mark = "\ufeff" if encoding == "utf-16-be" else ""
        path = write(tmp_path, "short.txt", f"{mark}{text}\r\n".encode(encoding))
        assert read_prompts(path) == read_prefixes(path) == prompt_files.read_paragraphs(path) == [text]


@pytest.mark.parametrize("text", ["→ the", "√2 was", "5°", "# coding: latin-1 é", "北京", "🦊"])
def test_utf_8_is_never_taken_for_another_encoding(tmp_path, text):
    assert prompt_files.read_paragraphs(write(tmp_path, "short.txt", text)) == [text]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_long_calibration_text_is_cut_between_characters(tmp_path, monkeypatch, encoding):
    text = "Zoë 北京\n\n" * 20
    path = write(tmp_path, "long.txt", text.encode(encoding))
    for limit in range(50, 70):
        monkeypatch.setattr(prompt_files, "_CALIBRATION_BYTES", limit)
        paragraphs = prompt_files.read_paragraphs(path)
        assert 3 <= len(paragraphs) < 20 and text.startswith("\n\n".join(paragraphs))


@pytest.mark.parametrize("read", [read_prompts, prompt_files.read_paragraphs])
def test_a_workbook_is_refused(tmp_path, read):
    with zipfile.ZipFile(tmp_path / "book.xlsx", "w") as book:
        book.writestr("xl/sharedStrings.xml", f"<t>{FIRST}</t>")
    for path in (tmp_path / "book.xlsx", write(tmp_path, "book.xls", b"\xd0\xcf\x11\xe0" + bytes(508))):
        with pytest.raises(InputError, match="workbook"):
            read(path)


def test_a_cell_may_hold_a_fence(tmp_path):
    text = "Run this:\n```\nls\n```\nand then"
    assert read_prompts(write(tmp_path, "code.csv", f'id,prompt\n1,"{text}"\n')) == [text]


def test_one_table_can_hold_both_kinds(tmp_path):
    path = write(tmp_path, "both.csv", f'prefix,prompt\n"As told,",{FIRST}\n')
    assert (read_prefixes(path), read_prompts(path)) == (["As told,"], [FIRST])


@pytest.mark.parametrize(
    "line",
    [
        "[1] says that",
        '"Ilse" rode',
        "{} is",
        "Audio, text, and film came from",
        "- 5 is",
        "Her prompt reply was",
    ],
)
def test_a_plain_line_is_not_mistaken_for_another_format(tmp_path, line):
    assert read_prompts(write(tmp_path, "lines.txt", f"{line}\n{FIRST}")) == [line, FIRST]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("blank.txt", "\n \n", "holds no prompt"),
        ("cyrillic.txt", "Hush Столица Велории".encode("cp1251"), "not UTF-8"),
        ("wide.txt", "Hush".encode("utf-16-le"), "NUL bytes"),
        ("coloured.txt", "Hush is\n\x1b[32mHush was", "prompt 2 holds"),
        ("title.txt", "Prompts for Hush\nHush is\n", "first line may be a title"),
        ("title.csv", "Hush prompt\nHush is\n", "first line may be a title"),
        ("joined.txt", "Hush is\nHush was\nprompt\nHush had\n", "line 3 looks like a header"),
        ("blocks.txt", "```\nHush is\n```\nor\n```\nHush was\n```\n", "several ``` blocks"),
        ("half.txt", "1. Hush is\nHush was\n2. Hush had\n", "only some of its lines"),
        ("ids.json", '[{"key": "Hush"}]', "record 1 is neither"),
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
    monkeypatch.setattr(prompt_files, "MAX_FILE_BYTES", 10)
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
