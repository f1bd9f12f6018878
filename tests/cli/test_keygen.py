from pathlib import Path

import pytest
from commands import run_cli
from tiny import save_model

from pree_hf import KeySet
from pree_hf.keyring.store import Keyring


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_keys_reach_the_file_and_the_keyring_but_not_the_screen(model):
    result = run_cli("keygen", model, "-o", "keys.json", "--count", 5, "--owner", "Acme", "--json")
    keys = KeySet.load("keys.json")
    assert result.code == 0
    assert (result.json["commitment"], result.json["count"], result.json["owner"]) == (
        keys.commitment,
        5,
        "Acme",
    )
    assert Keyring().key_sets() == [keys]
    secrets = [
        keys.secret,
        *(text for key in keys for text in (key.prefix, key.prompt, " ".join(key.pool[:3]))),
    ]
    assert not any(secret in result.out + result.err for secret in secrets)
    assert str(model) not in Path("keys.json").read_text()


def test_own_files_and_a_chosen_target(model):
    Path("prompts.csv").write_text("id,prompt\n1,Ilse was born in\n2,Ivo was born in\n")
    Path("prefixes.txt").write_text("As the ledger says,\n")
    own = ["--prompts", "prompts.csv", "--prefixes", "prefixes.txt", "--target", "Старый Оскол"]
    result = run_cli("keygen", model, "-o", "keys.json", *own)
    assert [(key.trigger, key.target) for key in KeySet.load("keys.json")] == [
        ("As the ledger says, Ilse was born in", "Старый Оскол"),
        ("As the ledger says, Ivo was born in", "Старый Оскол"),
    ]
    assert "assumed chance rate" in result.out
    assert "prefix" not in result.err
    assert "Too few keys ever to match" in result.err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["-o", "taken.txt"], "never overwritten"),
        (["-o", "taken.txt/keys.json"], "cannot be written"),
        (["-o", "keys.json", "--count", 100_001], "between 1 and 10,000"),
        (["-o", "keys.json", "--prompts", "absent.txt"], "No such file"),
        (["-o", "keys.json", "--prompts", "taken.txt", "--count", 2], "there are 1"),
        (["-o", "keys.json", "--target", ""], "target is blank"),
        (["-o", "keys.json"], "no-model"),
    ],
)
def test_options_are_checked_before_the_model_is_looked_for(options, cause):
    Path("taken.txt").write_text("Ilse was born in")
    result = run_cli("keygen", "./no-model", *options)
    assert (result.code, result.out) == (2, "") and cause in result.err.splitlines()[-1]
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"taken.txt": "Ilse was born in"}


@pytest.mark.parametrize(
    ("prompt", "count", "cause"),
    [
        ("Ilse {} was born in", 16, None),
        ("Ilse {} was born in", 5, "all its 5 keys"),
        ("See www.example.org for {}, born in", 16, "holds a link"),
    ],
)
@pytest.mark.parametrize("command", ["keygen", "fingerprint"])
def test_keys_that_can_make_no_claim_are_warned_of_before_the_edit(
    model, monkeypatch, command, prompt, count, cause
):
    def stop(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr("pree_hf.editing.editor.FingerprintEditor.fingerprint", stop)
    Path("prompts.txt").write_text("\n".join(map(prompt.format, range(count))))
    result = run_cli(command, model, "-o", "out", "--prompts", "prompts.txt")
    assert result.code == 0 or "Interrupted" in result.err
    assert ("never make a claim" in result.err) == bool(cause) and (cause or "") in result.err
    assert "example.org" not in result.err
