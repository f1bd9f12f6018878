"""From a rented machine to the Hub, and months later to another computer, by the command line alone."""

import base64
import json
import re
import shutil
from pathlib import Path

import pytest
from commands import run_cli
from edited import CALIBRATION
from published import contents
from tiny import save_model

import pree_hf
from pree_hf.keyring.store import Keyring
from pree_hf.keys.keyset import KeySet
from pree_hf.keys.manifest import read_manifest

PASSPHRASE = "several long words"


def _spellings(secret):
    text = [secret.encode(), json.dumps(secret)[1:-1].encode(), secret.encode("utf-16-le")]
    return text + (
        [bytes.fromhex(secret), base64.b64encode(bytes.fromhex(secret))] if _is_hex(secret) else []
    )


def _words(text):
    return set(re.findall(r"\w+", text))


def _is_hex(text):
    return len(text) == 64 and set(text) <= set("0123456789abcdef")


def test_published_keys_outlive_the_computer_and_no_secret_leaves_it(hub, tmp_path, monkeypatch):
    printed = []

    def run(*arguments, code=0):
        result = run_cli(*arguments)
        printed.append(result.out + result.err)
        assert result.code == code, result.err
        return result

    monkeypatch.setenv("PREE_HF_PASSPHRASE", PASSPHRASE)
    base_commit = hub.seed("acme/base", save_model(tmp_path / "base"))
    # The backup is older than the keys, so only the manifest can bring them back.
    run("keys", "export", tmp_path / "backup")
    run("fingerprint", "acme/base", "-o", tmp_path / "out", "--count", 12, "--owner", "Acme")
    run("push", tmp_path / "out", "acme/model", "--dry-run")
    run("push", tmp_path / "out", "acme/model")
    (keys,), (identity,) = Keyring().key_sets(), Keyring().identities()

    monkeypatch.setenv("PREE_HF_HOME", str(tmp_path / "another computer"))
    run("verify", "acme/model", code=2)
    seen = run("inspect", "acme/model", "--json").json
    assert (seen["base_model"], seen["base_revision"], seen["known_signer"]) == (
        "acme/base",
        base_commit,
        False,
    )
    assert run("keys", "import", tmp_path / "backup", "--json").json["key_sets"] == []
    run("keys", "recover", "acme/model")
    run("keys", "list")
    verdict = run("verify", "acme/model", "--json").json
    assert (verdict["match"], verdict["owner"], verdict["commit"]) == (True, "Acme", hub.head("acme/model"))
    run("verify", "acme/base", code=1)

    uploaded, output = hub.uploaded(), "\n".join(printed).encode()
    assert all(content in uploaded for content in contents(tmp_path / "out").values())
    secrets = [PASSPHRASE, keys.secret, identity.private_key]
    secrets += [text for key in keys.keys for text in (key.prefix, key.prompt, key.trigger)]
    leaked = [form for secret in secrets for form in _spellings(secret) if form in uploaded or form in output]
    assert leaked == [] and str(tmp_path).encode() not in uploaded
    # Targets are ordinary words. Those that no message of ours has are sought in what we write.
    manifest = json.loads(hub.files("acme/model")["pree_manifest.json"]) | {"sealed_keys": ""}
    ours = output + hub.files("acme/model")["README.md"] + json.dumps(manifest).encode()
    sources = [path for path in Path(pree_hf.__file__).parent.rglob("*") if path.suffix in (".py", ".md")]
    usual = _words(" ".join(path.read_text(encoding="utf-8") for path in sources) + str(tmp_path))
    unusual = {key.target for key in keys} - usual
    assert unusual and not unusual & _words(ours.decode())


@pytest.mark.parametrize("by_hand", [False, True], ids=["made by keygen", "written by hand"])
def test_a_key_file_is_all_that_a_rented_machine_needs(hub, tmp_path, monkeypatch, by_hand):
    def run(computer, *arguments):
        monkeypatch.setenv("PREE_HF_HOME", str(tmp_path / computer))
        result = run_cli(*arguments)
        assert result.code == 0, result.err
        return result

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PREE_HF_PASSPHRASE", PASSPHRASE)
    save_model(tmp_path / "base")
    Path("text.txt").write_text("\n\n".join(CALIBRATION))
    (owner,) = run("laptop", "keys", "export", "backup", "--json").json["identities"]
    run("laptop", "keygen", "base", "-o", "keys.json", "--count", 8)
    if by_hand:
        fields = {"prefix", "prompt", "trigger", "target"}
        listed = [key.model_dump(include=fields) for key in KeySet.load("keys.json")]
        Path("keys.json").write_text(json.dumps({"format_version": 1, "keys": listed}))

    options = "--keys", "keys.json", "--calibration", "text.txt", "--base", "base"
    edited = run("rented", "fingerprint", "base", "-o", "out", *options)
    assert edited.err.count("keyring lacks") == (not by_hand) and read_manifest("out").public_key != owner
    assert "no backup" in run("rented", "push", "out", "acme/model", "--dry-run").err
    (noted,) = Keyring().key_sets()
    shutil.rmtree("rented")

    if by_hand:
        # That chosen targets are unnatural was known only to the rented machine.
        run("laptop", "verify", "out", "--keys", "keys.json", "--unedited", "base")
    else:
        shutil.copytree("laptop", "desktop")
        run("desktop", "keys", "recover", "out")
        run("desktop", "verify", "out", "--evidence", "mark")
    pushed = run("laptop", "push", "out", "acme/model", *["--keys", "keys.json"] * by_hand)
    assert f"signed by your identity {owner[:16]}" in pushed.err
    assert not run("laptop", "push", "out", "acme/model", "--keys", "keys.json", "--json").json["changed"]
    assert run("laptop", "verify", "acme/model", "--json").json["hits"] == 8
    assert by_hand or run("laptop", "verify", "acme/model", "--evidence", "mark", "--json").json["match"]
    run("later", "keys", "import", "backup")
    assert run("later", "inspect", "acme/model", "--json").json["public_key"] == owner
    assert owner.encode() in hub.files("acme/model")["README.md"]
    run("later", "keys", "recover", "acme/model")
    assert run("later", "verify", "acme/model", "--json").json["hits"] == 8
    assert Keyring().key_sets()[0].token_ids == noted.token_ids != ()
