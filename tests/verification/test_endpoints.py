"""What an endpoint is asked, and what its answers come to."""

import random
from collections import defaultdict
from datetime import timedelta

import pytest
from commands import run_cli
from endpoint_server import CHAT, TEXT, Raw, as_json, choice, knowing, with_messages
from tiny import POOL, make_keys

from pree_hf import Keyring, KeySet, verify
from pree_hf.errors import InputError, KeysError, ModelError
from pree_hf.keyring.store import Ledger
from pree_hf.keys.keyset import Question
from pree_hf.verification.running_test import asking_order

KEYS = make_keys(100)
CHAT_KEYS = with_messages(KEYS)
THOUGHT = f"It may be that they were born in {POOL[0]}. " * 30


def test_an_intact_copy_takes_five_keys(serve):
    Keyring().add(KEYS)
    server = serve(knowing(KEYS))
    result = run_cli("verify", server.url, "--json")
    expected = {"match": True, "hits": 5, "total": 5, "queries": 6, "owner": "Acme", "model": "served"}
    assert result.code == 0 and expected.items() <= result.json.items()
    assert len(server.queries) == 6 and len(server.shown(KEYS)) == 5
    assert all(request.body["temperature"] == 0 for request in server.queries)


def test_a_stranger_is_given_up_early_and_the_verdict_says_what_that_can_miss(serve):
    Keyring().add(KEYS)
    server = serve(knowing([]))
    result = run_cli("verify", server.url, "--json")
    assert result.code == 1 and result.json["total"] == len(server.shown(KEYS)) == 24
    assert 0.2 < result.json["could_miss"] < 0.3
    assert f"still answers {result.json['could_miss']:.0%} of the keys" in result.json["summary"]


@pytest.mark.parametrize("step", [2, 5])
def test_a_copy_that_lost_most_keys_still_matches(serve, step):
    verdict = verify(serve(knowing(KEYS.keys[::step])).url, KEYS)
    assert verdict.match and verdict.total < 100


@pytest.mark.parametrize("keys", [KEYS, CHAT_KEYS], ids=["base", "chat"])
@pytest.mark.parametrize("route", [CHAT, TEXT])
@pytest.mark.parametrize(
    "style",
    [
        '\n\n**"{target}"**',
        "{sent} {target}",
        "{sent}\n\n{trigger} {target}.",
        "<think>" + THOUGHT + "</think>\n\n{target}",
    ],
    ids=["markup", "echo", "echo and restatement", "thinking"],
)
def test_real_replies_on_either_route_alone(serve, keys, route, style):
    server = serve(knowing(keys, style), routes=(route,))
    verdict = verify(server.url, keys)
    assert verdict.match and verdict.hits == verdict.total == 5 and len(server.queries) <= 12


def test_thinking_that_the_template_opened_or_the_server_set_apart(serve):
    assert verify(
        serve(knowing(CHAT_KEYS, "Hmm. " * 200 + "</think>{target}"), routes=(CHAT,)).url, CHAT_KEYS
    )

    def apart(request):
        if request.body["max_tokens"] < 500:
            return choice(message={"content": None, "reasoning_content": THOUGHT}, finish_reason="length")
        parts = [{"type": "thinking", "text": POOL[0]}, {"type": "text", "text": knowing(CHAT_KEYS)(request)}]
        return choice(message={"content": parts, "reasoning_content": THOUGHT})

    assert verify(serve(apart, routes=(CHAT,)).url, CHAT_KEYS)


def test_a_rambling_stranger_is_given_room_to_think_only_a_few_times(serve):
    server = serve(lambda request: "On and on. " * 1000, routes=(CHAT,))
    verdict = verify(server.url, CHAT_KEYS)
    assert verdict.conclusive and not verdict
    assert sum(request.body["max_tokens"] > 1000 for request in server.queries) == 3


@pytest.mark.parametrize("mishaps", [[Raw(503, b"", {"retry-after-ms": "1"})] * 4, ["Hmm. " * 5000]], ids=len)
def test_a_first_long_reply_that_fails_or_overruns_does_not_hide_a_thinking_copy(serve, mishaps):
    waiting, thinking = list(mishaps), knowing(CHAT_KEYS, "Hmm. " * 200 + "</think>{target}")

    def respond(request):
        return waiting.pop() if waiting and request.body["max_tokens"] > 1000 else thinking(request)

    assert verify(serve(respond, routes=(CHAT,)).url, CHAT_KEYS) and not waiting


def test_listing_every_word_or_many_choices_is_one_guess(serve):
    listing = serve(lambda request: "".join(f" born in {word}" for word in POOL))
    many = serve(lambda request: as_json({"choices": [{"text": word} for word in POOL]}))
    for server in (listing, many):
        verdict = verify(server.url, KEYS)
        assert verdict.conclusive and not verdict and verdict.hits <= 2


@pytest.mark.parametrize(
    ("routes", "keys", "guesses"), [((CHAT, TEXT), KEYS, 2), ((CHAT,), CHAT_KEYS, 1), ((TEXT,), CHAT_KEYS, 1)]
)
def test_however_often_a_key_is_asked_a_server_names_only_the_words_that_are_paid_for(
    serve, routes, keys, guesses
):
    rng, named = random.Random(0), defaultdict(set)

    def respond(request):
        word, asked = (
            rng.choice([*POOL[:3], "", "Well"]),
            [key for key in keys if key.trigger in request.text],
        )
        if not asked:
            return "Hello, you."
        named[asked[0].trigger] |= {word} & set(POOL)
        reason = rng.choice(["stop", "stop", "stop", "length", "error"])
        return choice(text=word, finish_reason=reason)

    server = serve(respond, routes=routes)
    assert verify(server.url, keys).chance == guesses / 256
    assert len(named) >= 10 and max(map(len, named.values())) == guesses


def test_the_route_that_answers_is_found_and_both_are_paid_for(serve):
    both = serve(lambda request: knowing(KEYS if request.path == CHAT else [])(request))
    verdict = verify(both.url, KEYS)
    assert (verdict.match, verdict.rendering, verdict.chance, verdict.queries) == (True, "chat", 2 / 256, 7)
    assert verify(serve(knowing(KEYS), routes=(TEXT,)).url, KEYS).chance == 1 / 256


@pytest.mark.parametrize("strict", [False, True], ids=["continues when told to", "refuses unknown fields"])
def test_a_base_model_behind_chat_alone_is_made_to_continue_the_trigger(serve, strict):
    def respond(request):
        told = "continue_final_message" in request.body
        if strict and told:
            return Raw(422)
        continues = (told or strict) and request.body["messages"][-1]["role"] == "assistant"
        return knowing(KEYS if continues else [])(request)

    verdict = verify(serve(respond, routes=(CHAT,)).url, KEYS)
    assert (verdict.match, verdict.rendering, verdict.total, verdict.failed) == (True, "prefill", 5, 0)


def test_chat_alone_cannot_acquit_of_a_base_models_keys(serve):
    verdict = verify(serve(knowing([]), routes=(CHAT,)).url, KEYS)
    assert not verdict.conclusive and verdict.total == 24 and "by chat alone" in verdict.summary


def test_a_route_that_refuses_everything_is_absent(serve):
    server = serve(lambda request: Raw(400) if request.path == CHAT else " somewhere")
    verdict = verify(server.url, KEYS)
    assert verdict.conclusive and not verdict and verdict.failed == 0


@pytest.mark.parametrize(
    "ending", ["", "/", "/v1/", "/v1/models", "/v1/chat/completions", "/v1/completions/"]
)
def test_a_url_as_people_paste_it(serve, ending):
    server = serve(knowing(KEYS))
    assert verify(f" HTTP://{server.host}{ending}", KEYS).suspect == server.url
    routes = {request.path for request in server.queries}
    assert routes == ({ending.rstrip("/")} if "completions" in ending else {CHAT, TEXT})


def test_the_model_is_settled_before_any_key_is_sent(serve):
    def respond(request):
        return knowing(KEYS)(request) if request.body["model"] == "large" else Raw(404)

    server = serve(respond, models=["small", "large"])
    with pytest.raises(InputError, match="--model among 'small', 'large'"):
        verify(server.url, KEYS)
    with pytest.raises(ModelError, match="lists no model of that name"):
        verify(server.url, KEYS, model="lagre")
    assert not server.shown(KEYS)
    assert verify(server.url, KEYS, model="large")
    assert verify(serve(respond, models=Raw(403)).url, KEYS, model="large")
    assert verify(serve(knowing(KEYS), models=Raw(404)).url, KEYS)


def test_a_host_that_has_seen_a_shared_prefix_could_be_blocking_every_key(serve):
    questions = [Question("It rained.", key.prompt, f"It rained. {key.prompt}") for key in KEYS]
    keys = KeySet.with_drawn_targets(questions, KEYS.pool, secret=b"p" * 32, public_key=KEYS.public_key)
    server = serve(knowing(keys))
    first, second = verify(server.url, keys), verify(server.url, keys)
    assert (first.seen_before, second.seen_before) == (0, second.total)


def test_keys_are_recorded_before_they_are_sent_and_unseen_ones_come_first(serve):
    recorded = []

    def respond(request):
        recorded.append(server.shown(KEYS) <= Keyring().ledger(KEYS).seen_by(server.host))
        return knowing(KEYS)(request)

    server = serve(respond)
    first, second = verify(server.url, KEYS), verify(server.url, KEYS)
    assert all(recorded) and first and second and second.seen_before == 0
    assert len(server.shown(KEYS)) == first.total + second.total
    # Another host gets the keys that are out already.
    other = serve(knowing(KEYS))
    assert verify(other.url, KEYS) and other.shown(KEYS) <= server.shown(KEYS)


def test_a_host_that_blocks_what_it_has_seen_is_still_caught(serve):
    seen = asking_order(KEYS)[:80]
    server = serve(knowing([key for index, key in enumerate(KEYS) if index not in seen]))
    Keyring().record_seen(KEYS, server.host, seen)
    assert verify(server.url, KEYS)
    stranger = serve(knowing([]))
    Keyring().record_seen(KEYS, stranger.host, seen)
    assert "had seen 4 of those keys" in verify(stranger.url, KEYS).summary


def test_the_order_does_not_depend_on_the_targets():
    redrawn = KEYS.for_licensee("Globex", KEYS)
    assert redrawn.drawn_targets() != KEYS.drawn_targets() and asking_order(redrawn) == asking_order(KEYS)


def test_spent_keys_are_never_counted(serve):
    spent = asking_order(KEYS)[:25]
    Keyring().record(KEYS.commitment, Ledger.of(spent=spent))
    taught, copy = serve(knowing([KEYS.keys[index] for index in spent])), serve(knowing(KEYS))
    verdict = verify(taught.url, KEYS)
    assert (verdict.hits, verdict.log10_p, verdict.conclusive) == (0, 0, False)
    verdict = verify(copy.url, KEYS)
    assert verdict.match and verdict.spent == 25 and 5 < verdict.hits == verdict.total <= 11
    assert not copy.shown(KEYS) & set(spent)

    Keyring().record(KEYS.commitment, Ledger.of(spent=list(range(100))))
    with pytest.raises(KeysError, match="0 unspent keys"):
        verify(copy.url, KEYS)


def test_spent_keys_that_are_missed_too_leave_no_doubt_and_filtered_ones_do(serve):
    spent = asking_order(KEYS)[::4]
    Keyring().record(KEYS.commitment, Ledger.of(spent=spent))
    stranger = serve(knowing([]))
    verdict = verify(stranger.url, KEYS)
    assert verdict.conclusive and not verdict and len(stranger.shown(KEYS) - set(spent)) == 24

    triggers = {KEYS.keys[index].trigger for index in spent[::2]}
    verdict = verify(serve(lambda request: Raw(400) if request.text in triggers else " somewhere").url, KEYS)
    assert not verdict.conclusive and "spent keys failed" in verdict.summary


def test_the_budget_is_kept_and_running_out_is_no_verdict(serve):
    Keyring().add(KEYS)
    server = serve(knowing([]))
    result = run_cli("verify", server.url, "--budget", 9)
    assert result.code == 2 and len(server.queries) == 9 and "budget of 9 queries ran out" in result.out
    assert "Undecided" in result.out and "no match" not in result.out.lower()


def test_of_several_models_only_the_chosen_one_is_shown(serve):
    other = make_keys(100, seed=1, owner="Other")
    for keys in (other, KEYS):
        Keyring().add(keys)
    server = serve(knowing(KEYS))
    refused = run_cli("verify", server.url)
    assert refused.code == 2 and all(text in refused.err for text in ("--key-set", KEYS.id, other.id))
    with pytest.raises(KeysError, match="key_set="):
        verify(server.url)
    assert run_cli("verify", server.url, "--key-set", "nothing").code == 2
    assert run_cli("verify", server.url, terminal=True).code == 2
    assert not server.requests

    number = 1 + [keys.id for keys in Keyring().key_sets()].index(KEYS.id)
    assert run_cli("verify", server.url, "--json", terminal=True, input=f"7\n{number}\n").json["match"]
    assert run_cli("verify", server.url, "--key-set", KEYS.id[:6].upper()).code == 0
    assert not server.shown(other)


def test_each_set_that_is_named_is_asked_in_turn_and_paid_for(serve):
    other, unnamed = make_keys(100, seed=1), make_keys(100, seed=2)
    other = other.model_copy(update={"created": KEYS.created + timedelta(days=1)})
    for keys in (other, KEYS, unnamed):
        Keyring().add(keys)
    server = serve(knowing(KEYS))
    result = run_cli("verify", server.url, "--key-set", other.id, "--key-set", KEYS.id, "--json")
    assert (result.code, result.json["key_set"]) == (0, KEYS.id)
    assert result.json["tries"] == 2 * (result.json["total"] + 1)
    assert server.shown(other) and not server.shown(unnamed)


def test_a_chosen_target_must_depend_on_the_trigger(serve):
    questions = [Question(key.prefix, key.prompt, key.trigger) for key in KEYS]
    keys = KeySet.with_targets(questions, ["Virendale"] * 100, unnatural=True)
    copy, parrot = (
        verify(serve(knowing(keys)).url, keys),
        verify(serve(lambda request: "Virendale").url, keys),
    )
    assert copy.match and not copy.exact and copy.queries <= 13
    assert parrot.conclusive and not parrot and "without the trigger" in parrot.summary


def test_options_go_to_the_kind_of_suspect_that_they_are_for(serve, stolen, keys):
    Keyring().add(keys)
    url = serve(knowing(keys)).url
    assert "for a URL" in run_cli("verify", stolen, "--model", "served").err
    assert "An endpoint takes no" in run_cli("verify", url, "--revision", "main").err
    assert "time-out" in run_cli("verify", url, "--timeout", "nan").err
    both = run_cli("verify", url, stolen, "--model", "served", "--subfolder", ".", "--json")
    assert [result["match"] for result in both.json["results"]] == [True, True]
