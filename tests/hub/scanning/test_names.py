import pytest
from commands import run_cli

from pree_hf.errors import InputError, PreeWarning
from pree_hf.hub.scanning.names import parse_repo, read_repo_list


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "list").write_bytes(text.encode(encoding))
        return list(map(str, read_repo_list(tmp_path / "list")))

    return read


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (" ann/m-1.5/ ", "ann/m-1.5"),
        ("ann/m@refs/pr/2", "ann/m@refs/pr/2"),
        ("https://huggingface.co/ann/m?library=transformers#card", "ann/m"),
        ("https://www.huggingface.co/ann/m/tree/main", "ann/m"),
        ("huggingface.co/ann/m/blob/v2/model.gguf", "ann/m@v2"),
        ("https://huggingface.co/ann/m/commit/ab12", "ann/m@ab12"),
        ("https://huggingface.co/ann/m/discussions/3", "ann/m"),
        ("https://huggingface.co/ann/settings", "ann/settings"),
        ("https://huggingface.co/ann/m.git", "ann/m"),
        ("hf.co/ann/m:Q4_K_M", "ann/m"),
        ("hf://ann/m", "ann/m"),
    ],
)
def test_ids_and_links(text, name):
    assert str(parse_repo(text)) == name


@pytest.mark.parametrize(
    "text",
    [
        "",
        "a/b/c",
        "a b/c",
        "https://hf.co/datasets/a/b",
        "https://hf.co/ann",
        "https://me:hunter2@a.example/v1",
    ],
)
def test_anything_else_is_refused(text):
    with pytest.raises(InputError) as refusal:
        parse_repo(text)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    "text",
    [
        "# Suspects: old/one\r\n\r\nann/a  # like bob/x\r\n  https://huggingface.co/bob/b\r\nann/a",
        "ann/a, bob/b",
        "ann/a bob/b",
        "1. `ann/a` copied and/or tuned\n- [Bob's](https://huggingface.co/bob/b).\n",
        '[\n "ann/a",\n "bob\\/b"\n]',
        '01/02/2026;"ann/a";N/A\n;;\n3/4;bob/b;seen on a forum\n',
        "ann/a,https://forum.example/thread/1\nbob/b,",
    ],
)
@pytest.mark.filterwarnings("error")
def test_lists_as_people_write_them(read, text):
    assert read(text) == read(text, "utf-16") == read(text, "utf-8-sig") == ["ann/a", "bob/b"]


def test_a_line_without_a_repo_is_told(read):
    with pytest.warns(PreeWarning, match="left out: 1, 3"):
        assert read("Repo,Note\nann/a,\nbob b\n") == ["ann/a"]
    with pytest.raises(InputError, match="see line 2"):
        read("ann/a\nhttps://github.com/bob/b\n")
    with pytest.raises(InputError, match="names no repo"):
        read("# Nothing yet\n")


def test_the_command_takes_a_list(world, hub, tmp_path):
    hub.publish("x/copy", world.files())
    (tmp_path / "list.txt").write_text(f"{hub.url}/x/copy\n")
    assert run_cli("scan", "--list", tmp_path / "list.txt", "--json").json["copies"] == ["x/copy"]
    assert "with --list" in run_cli("scan", tmp_path / "list.txt").err
