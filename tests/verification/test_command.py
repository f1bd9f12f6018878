import pytest
from commands import run_cli
from tiny import make_keys

from pree_hf.keys.keyring import Keyring


@pytest.fixture(autouse=True)
def _in_keyring(home, keys):
    Keyring().add(keys)


def test_one_suspect(stolen, innocent):
    found, clear = run_cli("verify", stolen, "--json"), run_cli("verify", innocent)
    expected = {"match": True, "hits": 12, "total": 12, "fsr": 1.0, "owner": "Acme", "exact": True}
    assert found.code == 0 and expected.items() <= found.json.items() and found.json["log10_p"] < -28
    assert clear.code == 1 and "No match: it answered" in clear.out


def test_a_failing_suspect_does_not_hide_the_others(stolen, innocent, keys, tmp_path):
    suspects = (tmp_path / "[bold]gone\x1b[2J", stolen, innocent)
    shown, listed = run_cli("verify", *suspects), run_cli("verify", *suspects, "--json")
    assert shown.code == listed.code == 2
    assert [result.get("match") for result in listed.json["results"]] == [None, True, False]
    assert "was not found" in listed.json["results"][0]["error"] and "was not found" in shown.err
    failed, matched, clear = shown.out.splitlines()[1:4]
    assert "[bold]gone" in failed and "not checked" in failed and "12/12" in matched and "no match" in clear
    everything = shown.out + shown.err + listed.out + listed.err
    assert "\x1b[2J" not in everything
    assert not any(text in everything for key in keys.keys for text in (key.prefix, key.prompt, key.target))
    assert run_cli("verify", innocent, stolen).code == 0


def test_too_few_keys_is_not_no_match(innocent, tmp_path):
    make_keys(3).save(tmp_path / "few.json")
    result = run_cli("verify", innocent, "--keys", tmp_path / "few.json")
    assert (
        result.code == 2 and "too small ever to match" in result.out and "no match" not in result.out.lower()
    )


@pytest.mark.parametrize(
    ("pattern", "fault", "cause"),
    [
        ("/api/", 401, "hf auth login"),
        ("/api/", 403, "denied permission"),
        ("/api/", 404, "not found"),
        ("/api/", 409, "Another commit"),
        ("/api/", 429, "rate limit"),
        ("/api/", "drop", "connection"),
        ("/tree/", 500, "server error"),
        ("GET .*safetensors", 503, "server error"),
        ("GET .*safetensors", "drop", "connection"),
    ],
)
def test_hub_failures_are_named_and_running_again_finishes(hub, stolen, pattern, fault, cause):
    hub.seed("thief/copy", stolen)
    hub.fail(pattern, fault)
    result = run_cli("verify", "thief/copy", "--json")
    assert result.code == 2 and cause in result.json["error"] and "\n" not in result.json["error"]
    hub.heal()
    assert run_cli("verify", "thief/copy").code == 0


def test_gated_repos_and_bad_revisions_are_named(hub, stolen):
    hub.seed("thief/gated", stolen, gated=True)
    assert "is gated" in run_cli("verify", "thief/gated").err
    assert "no such revision" in run_cli("verify", "thief/gated", "--revision", "v9").err
    assert "only a Hub repo has revisions" in run_cli("verify", stolen, "--revision", "v9").err
