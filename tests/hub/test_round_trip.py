"""From a rented machine to the Hub, and months later to another computer, by the command line alone."""

import base64
import json
import re

from commands import run_cli
from published import contents
from tiny import save_model

from pree_hf.keys.keyring import Keyring

PASSPHRASE = "several long words"


def _spellings(secret):
    text = [secret.encode(), json.dumps(secret)[1:-1].encode(), secret.encode("utf-16-le")]
    return text + (
        [bytes.fromhex(secret), base64.b64encode(bytes.fromhex(secret))] if _is_hex(secret) else []
    )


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
    # Targets are ordinary names, which a vocabulary holds too, so they are sought in what we write.
    manifest = json.loads(hub.files("acme/model")["pree_manifest.json"]) | {"sealed_keys": ""}
    ours = output + hub.files("acme/model")["README.md"] + json.dumps(manifest).encode()
    assert not {key.target for key in keys.keys} & set(re.findall(r"\w+", ours.decode()))
