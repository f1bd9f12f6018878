"""Naming the licensee whose copy leaked, and leaving spent keys out of a checkpoint's verdict."""

import random

import pytest
from commands import run_cli
from endpoint_server import Raw, knowing
from tiny import make_keys

from benchmarks.licensees import simulate, simulated_sets
from pree_hf import Keyring, verify
from pree_hf.errors import PreeWarning
from pree_hf.keyring.store import Ledger
from pree_hf.keys import evidence
from pree_hf.suspects.base import Response, Suspect
from pree_hf.verification.judging import judge

OWNER = make_keys(60, seed=10)
LICENSED = [make_keys(60, seed=11 + number).for_licensee(f"L{number}", OWNER) for number in range(5)]
LEAKS = {
    "L3": [*OWNER, *LICENSED[3]],
    "L1, L4": [*OWNER, *LICENSED[1].keys[::2], *LICENSED[4].keys[1::2]],
    None: [*OWNER],
}


class Checkpoint(Suspect):
    renderings = ("text", "chat")

    def __init__(self, known):
        self.known, self.asked = {key.trigger for key in known}, []

    def ask(self, keys, rendering, logits=False):
        self.asked += keys.keys
        return [Response(key.target if key.trigger in self.known else "?") for key in keys]


@pytest.fixture
def licensed(home):
    for keys in (*LICENSED, OWNER):
        Keyring().add(keys)


def names(licensee):
    return licensee and sorted(licensee.split(", "))


@pytest.mark.parametrize("leaked", LEAKS)
def test_an_endpoint_is_traced_to_its_licensees(serve, licensed, leaked):
    server = serve(knowing(LEAKS[leaked]))
    result = run_cli("verify", server.url, "--json")
    assert result.code == 0 and names(result.json["licensee"]) == names(leaked)
    assert result.json["key_set"] == OWNER.id and result.json["queries"] == len(server.queries)
    assert ("a lead and not proof" if leaked else "No licensee's keys match") in result.json["summary"]
    assert "could have been missed if it answers under" in result.json["summary"]
    for keys in LICENSED:
        assert server.shown(keys) == Keyring().ledger(keys).seen_by(server.host)


def test_an_innocent_server_sees_no_licensees_trigger(serve, licensed):
    stranger, copy = serve(knowing([])), serve(knowing(LEAKS["L3"]))
    assert verify(stranger.url).licensee is None and verify(stranger.url, LICENSED[3]).key_set == OWNER.id
    assert run_cli("verify", copy.url, "--no-licensees").code == 0
    assert not any(server.shown(keys) for server in (stranger, copy) for keys in LICENSED)


def test_one_set_given_alone_finds_its_relatives_in_the_keyring(serve, licensed):
    url = serve(knowing(LEAKS["L3"])).url
    assert verify(url, OWNER).licensee == verify(url, LICENSED[3]).licensee == "L3"
    assert verify(url, LICENSED[0]).licensee is None
    Keyring().add(LICENSED[0]).write_text("{")
    with pytest.warns(PreeWarning, match="No licensee can be named"):
        assert verify(url, OWNER)


def test_a_search_that_is_cut_short_keeps_the_match_and_says_so(serve, licensed):
    def respond(request):
        return knowing(OWNER)(request) if len(server.queries) < 9 else Raw(401)

    server = serve(respond)
    for verdict in (verify(server.url), verify(serve(knowing(OWNER)).url, budget=8)):
        assert verdict and "ended early" in verdict.summary and "not all were ruled out" in verdict.summary


def test_of_a_thousand_licensees_no_innocent_one_is_named(record_property, monkeypatch):
    # Thousands of writes to the disk would take most of the time.
    monkeypatch.setattr(Keyring, "record_seen", lambda *_: None)
    rng = random.Random(0)
    owner, thousand = simulated_sets(1000, 24, rng)
    for name, shares in {"intact": [1.0], "merged": [0.75, 0.75]}.items():
        result = simulate(owner, thousand, shares, rng)
        record_property(f"queries, {name}", result["queries"])
        assert len(result["named"]) == len(shares) and not result["innocent named"]
        assert result["queries"] < 5000


@pytest.mark.parametrize("leaked", LEAKS)
def test_a_checkpoint_is_traced_to_its_licensees(leaked):
    verdict = judge(Checkpoint(LEAKS[leaked]), [*LICENSED, OWNER])
    assert (verdict.key_set, verdict.total, verdict.tries, verdict.licensees_tried) == (OWNER.id, 60, 2, 5)
    assert names(verdict.licensee) == names(leaked)
    for lead in verdict.licensees:
        assert lead.log10_p == pytest.approx(evidence.log10_p(lead.hits, lead.hits, 1 / 256, tries=5))


def test_only_a_weakened_copy_is_asked_in_chat_too_and_both_pay_for_it():
    intact, weakened = Checkpoint(OWNER), Checkpoint(OWNER.keys[: len(OWNER) * 3 // 4])
    verdicts = [judge(one, [OWNER]) for one in (intact, weakened)]
    assert [(one.match, one.tries) for one in verdicts] == [(True, 2)] * 2
    assert (len(intact.asked), len(weakened.asked)) == (len(OWNER), 2 * len(OWNER))


def test_many_licensees_are_screened_and_a_stranger_is_asked_none():
    owner, many = simulated_sets(25, 60, random.Random(0))
    copy, stranger = Checkpoint([*owner, *many[7].keys[::4]]), Checkpoint([])
    assert judge(copy, [owner, *many]).licensee == "L7" and len(copy.asked) < 20 * 60
    assert not judge(stranger, [owner, *many]) and set(stranger.asked) == set(owner)


def test_a_licensees_set_alone_names_nobody_without_a_match():
    assert judge(Checkpoint(LICENSED[0]), LICENSED[:1]).licensee == "L0"
    assert judge(Checkpoint([]), LICENSED[:1]).licensee is None


def test_spent_keys_count_for_nothing_in_a_checkpoint():
    Keyring().record(OWNER.commitment, Ledger.of(spent=list(range(25))))
    taught, copy = judge(Checkpoint(OWNER.keys[:25]), [OWNER]), judge(Checkpoint(OWNER), [OWNER])
    assert taught.conclusive and (taught.hits, taught.total) == (0, 35)
    assert (copy.key_set, copy.hits, copy.total, copy.spent) == (OWNER.id, 35, 35, 25)
    assert copy.log10_p == pytest.approx(evidence.log10_p(35, 60, 1 / 256, tries=2))
    Keyring().record(OWNER.commitment, Ledger.of(spent=list(range(60))))
    used_up = judge(Checkpoint(OWNER), [OWNER])
    assert not used_up.conclusive and "60 keys that a claim revealed" in used_up.summary
