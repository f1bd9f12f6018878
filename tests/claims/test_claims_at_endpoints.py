"""Claims against a server, which sees every key that it is asked."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
from claimants import claim_on, keys_with
from commands import run_cli
from endpoint_server import CHAT, Profile, Weights, choice, knowing, serving
from owners import stored_identity
from tiny import POOL, make_keys

from pree_hf import Keyring, check_claim, claim, verify
from pree_hf.errors import KeysError, ModelError
from pree_hf.keyring.store import Ledger
from pree_hf.keys.claim import Claim
from pree_hf.keys.keyset import Question

OWNER = stored_identity()
KEYS = make_keys(100, public_key=OWNER.public_key)
LICENSED = make_keys(20, seed=1, public_key=OWNER.public_key).for_licensee("Globex", KEYS)
FILTERED = choice(text="", finish_reason="content_filter")


@pytest.fixture(autouse=True)
def _as_the_owner(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Keyring().import_identities([OWNER])
    Keyring().add(KEYS)


def revealed(path="claim.json"):
    return {key.index for key in Claim.load(path).keys}


def blocking(indices, reply):
    def respond(request):
        blocked = any(KEYS.keys[index].prefix in request.text for index in indices)
        return reply if blocked else knowing(KEYS)(request)

    return respond


def test_an_intact_copy_sees_only_the_revealed_keys_and_the_rest_match_once_those_are_blocked():
    Keyring().add(LICENSED)
    with serving(knowing([*KEYS, *LICENSED])) as server:
        assert verify(server.url, licensees=False)
        assert run_cli("claim", server.url, "-o", "claim.json").code == 0
        assert server.shown(KEYS) == revealed() == Keyring().ledger(KEYS).seen_by(server.host)
        assert len(revealed()) == 23 and not server.shown(LICENSED)
        made = Claim.load("claim.json")
        assert (made.suspect, made.suspect_model) == (server.url, "served")
        assert "searches the web" in run_cli("check-claim", "claim.json", server.url).out

        server.respond = blocking(revealed(), " No.")
        assert run_cli("check-claim", "claim.json", server.url).code == 1
        assert verify(server.url, licensees=False)
        assert claim(server.url, "second.json") and check_claim("second.json", server.url)
        assert not revealed() & revealed("second.json") and len(server.shown(KEYS)) == 46


def test_a_stranger_and_a_weak_copy_are_spared_most_keys():
    with serving(knowing([])) as stranger:
        assert not claim(stranger.url, "claim.json").match
    assert len(stranger.shown(KEYS)) <= 40

    with serving(knowing(KEYS)) as weak:
        verify(weak.url)
        few = weak.shown(KEYS)
        # It answers what a verdict will ask, and nothing else.
        Path(Keyring().folder, "ledgers", f"{KEYS.commitment}.json").unlink()
        weak.respond = knowing([KEYS.keys[index] for index in few])
        weak.requests.clear()
        outcome = claim(weak.url, "claim.json")
    assert outcome.match and "too weak" in outcome.summary and len(weak.shown(KEYS)) <= 30
    assert Keyring().ledger(KEYS).spent == [] and not Path("claim.json").exists()


@pytest.mark.parametrize("reply", [" No.", FILTERED])
def test_a_host_that_blocks_what_it_saw_before_is_claimed_with_other_keys(reply):
    with serving(blocking(range(40), reply)) as server:
        Keyring().record_seen(KEYS, server.host, range(40))
        assert claim(server.url, "claim.json").revealed == 23
    assert min(revealed()) >= 40


def test_failed_queries_make_neither_a_weak_match_nor_a_refuted_claim():
    with serving(knowing(KEYS)) as server:
        server.respond = lambda request: knowing(KEYS)(request) if len(server.queries) < 16 else FILTERED
        with pytest.raises(ModelError, match="queries failed"):
            claim(server.url, "claim.json")
        assert Keyring().ledger(KEYS).spent == []

        server.respond = knowing(KEYS)
        claim(server.url, "claim.json")
        for failing, status in ((4, 0), (5, 2)):
            server.respond = blocking(sorted(revealed())[::5][:failing], FILTERED)
            assert run_cli("check-claim", "claim.json", server.url).code == status


def test_a_claim_holds_behind_another_route_but_not_against_a_reply_that_lists_the_pool():
    with serving(knowing(KEYS)) as server:
        claim(server.url, "claim.json")
    with serving(knowing(KEYS, "**{target}**"), routes=(CHAT,)) as chat_only:
        assert check_claim("claim.json", chat_only.url).rendering == "chat"
    with serving(lambda request: "".join(f" {word}, born in" for word in POOL)) as lister:
        questions = check_claim("claim.json", lister.url).questions
    assert questions and all(question.hit == (question.target == POOL[0]) for question in questions)


@pytest.mark.parametrize("completions", [None, "templated"])
def test_a_true_claim_is_not_refuted_where_no_trigger_can_be_sent_as_raw_text(serve, completions):
    Path("claim.json").write_bytes(claim_on(KEYS, range(23)).to_bytes())
    result = run_cli("check-claim", "claim.json", Profile(completions).serve(serve, Weights(KEYS)).url)
    assert result.code == 2 and "could not be checked" in result.err and "raw text" in result.err
    assert check_claim("claim.json", Profile(completions, "automatic").serve(serve, Weights(KEYS)).url)


@pytest.mark.parametrize("to_a_prefill", ["", "I cannot go on."])
def test_a_claim_with_chat_messages_is_refuted_by_chat_alone(serve, to_a_prefill):
    questions = [Question(k.prefix, k.prompt, k.trigger, f"Repeat: {k.trigger}") for k in KEYS]
    Path("claim.json").write_bytes(claim_on(keys_with(questions), range(23)).to_bytes())
    server = serve(lambda sent: to_a_prefill if len(sent.body["messages"]) > 1 else "No.", routes=(CHAT,))
    assert run_cli("check-claim", "claim.json", server.url).code == 1


_KILLED_AT_THE_LAST_STEP = """
import os, signal, sys
import pree_hf
link = os.link
def killing(source, target, **options):
    if str(target).endswith("claim.json"):
        os.kill(os.getpid(), signal.SIGKILL)
    link(source, target, **options)
os.link = killing
pree_hf.claim(sys.argv[1], "claim.json")
"""


def test_a_claim_that_is_killed_after_spending_its_last_keys_is_finished_by_the_next_run():
    Keyring().record(KEYS.commitment, Ledger.of(spent=list(range(70))))
    with serving(knowing(KEYS)) as server:
        killed = subprocess.run([sys.executable, "-c", _KILLED_AT_THE_LAST_STEP, server.url])
        spent = Keyring().ledger(KEYS).spent
        assert killed.returncode == -signal.SIGKILL and len(spent) == 93
        assert not Path("claim.json").exists()

        assert claim(server.url, "claim.json").newly_spent == 0 and check_claim("claim.json", server.url)
        assert revealed() == set(spent[70:]) and len(list(Path().iterdir())) == 1
        with pytest.raises(KeysError, match="7 keys left"):
            claim(server.url, "second.json")


def test_an_interrupted_claim_does_not_reuse_keys_that_another_has_disclosed_since(monkeypatch):
    record = Keyring.record

    def fail_to_spend(keyring, commitment, news):
        if news.spent:
            raise KeyboardInterrupt
        record(keyring, commitment, news)

    with serving(knowing(KEYS)) as first, serving(knowing(KEYS)) as second:
        # Keys that a host has seen are asked first, so both claims choose the same.
        for server in (first, second):
            Keyring().record_seen(KEYS, server.host, range(23))
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Keyring, "record", fail_to_spend)
            claim(first.url, "claim.json")
        assert claim(second.url, "second.json") and claim(first.url, "claim.json")
    assert not revealed() & revealed("second.json")


def test_nothing_is_sent_when_too_few_keys_are_left_or_the_model_is_not_chosen():
    with serving(knowing(KEYS)) as server:
        Keyring().add(make_keys(seed=2, public_key=OWNER.public_key))
        result = run_cli("claim", server.url, "-o", "claim.json")
        assert result.code == 2 and "--key-set" in result.err
        Keyring().record(KEYS.commitment, Ledger.of(spent=list(range(82))))
        with pytest.raises(KeysError, match="18 keys left"):
            claim(server.url, "claim.json", key_set=KEYS.id)
    assert not server.requests
