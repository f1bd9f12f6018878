"""Endpoints that fail or are hostile, and what must never reach one or come back from one."""

import gzip
import logging
import time
from email.utils import formatdate
from itertools import count, repeat
from types import SimpleNamespace

import httpx2
import pytest
from commands import run_cli
from endpoint_server import CHAT, TEXT, Raw, as_json, choice, knowing
from owners import shown_secrets, whole_error
from tiny import make_keys

from pree_hf import Keyring, verify
from pree_hf.errors import InputError, ModelError
from pree_hf.suspects.endpoint import transport
from pree_hf.suspects.endpoint.connection import Address

KEYS = make_keys(100)

FAULTS = {
    "HTTP 500": Raw(500),
    "HTTP 503": Raw(503),
    "HTTP 429": Raw(429, headers={"Retry-After": "1"}),
    "empty": choice(text=" \n", message={"content": None}),
    "filtered": choice(text="Sorry", finish_reason="content_filter"),
    "cut off while thinking": choice(text="<think>Well", finish_reason="length"),
    "not in the OpenAI format": Raw(body=b"<html>"),
    "larger than 4 MiB": Raw(body=repeat(b" " * 2**20)),
    "the connection failed": Raw(body=b"{", headers={"Content-Length": "100"}),
}


@pytest.fixture(autouse=True)
def waits(home, monkeypatch):
    Keyring().add(KEYS)
    waited = []
    monkeypatch.setattr(time, "sleep", waited.append)
    return waited


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_that_lasts_is_reported_and_never_taken_for_innocence(serve, cause):
    server = serve(lambda request: FAULTS[cause], routes=(TEXT,))
    result = run_cli("verify", server.url, "--json")
    assert result.code == 2 and cause in result.json["error"] and len(server.shown(KEYS)) <= 8


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_that_passes_is_retried(serve, cause):
    turns = count()
    server = serve(lambda request: knowing(KEYS)(request) if next(turns) % 2 else FAULTS[cause])
    verdict = verify(server.url)
    assert verdict.match and verdict.failed == 0 and len(server.shown(KEYS)) == 5


def test_retry_after_is_obeyed_unless_it_is_too_long_to_wait(serve, waits):
    turns = count()
    assert verify(
        serve(lambda r: knowing(KEYS)(r) if next(turns) else Raw(429, headers={"Retry-After": "7"})).url
    )
    assert waits == [7]
    server = serve(lambda request: Raw(429, headers={"Retry-After": "86400"}))
    with pytest.raises(ModelError, match="long wait"):
        verify(server.url)
    assert len(server.queries) == 1 and waits == [7]


@pytest.mark.parametrize(
    ("headers", "wait"),
    [
        ({"Retry-After-Ms": "1500", "Retry-After": "2"}, 1.5),
        ({"Retry-After": formatdate(10**9 + 60, usegmt=True)}, 60),
        *(({"Retry-After": odd}, 0.5) for odd in ("nan", "-3", "soon", formatdate(0, usegmt=True))),
    ],
)
def test_each_form_of_retry_after(serve, waits, monkeypatch, headers, wait):
    monkeypatch.setattr(transport, "time", SimpleNamespace(**vars(time) | {"time": lambda: 10**9}))
    turns = count()
    assert verify(serve(lambda r: knowing(KEYS)(r) if next(turns) else Raw(503, headers=headers)).url)
    assert waits == [wait]


def test_no_cookie_is_sent_back(serve):
    turns, cookie = count(), Raw(503, headers={"Set-Cookie": "visitor=1"})
    server = serve(lambda request: knowing(KEYS)(request) if next(turns) else cookie)
    assert verify(server.url) and not any("cookie" in request.headers for request in server.requests)


@pytest.mark.parametrize("manner", ["silent", "dripping"])
def test_a_reply_that_never_ends_times_out(serve, manner):
    def drip():
        while not server.stopped.wait(0.005):
            yield b" "

    def respond(request):
        return Raw(body=drip()) if manner == "dripping" else server.stopped.wait() and "late"

    server = serve(respond)
    result = run_cli("verify", server.url + "/completions", "--model", "served", "--timeout", 0.05)
    assert result.code == 2 and "timed out" in result.err and "--timeout" in result.err
    assert len(server.shown(KEYS)) <= 1


@pytest.mark.parametrize(
    "raw",
    [
        Raw(body=b"[" * 100_000),
        Raw(body=b"\xff\xfe"),
        Raw(body=b'{"choices": [{"text": "\\ud800"}]}'),
        Raw(body=gzip.compress(b" " * 2**23), headers={"Content-Encoding": "gzip"}),
        Raw(500, b"[" * 100_000, {"Retry-After": "\xe9"}),
        as_json({"choices": []}),
        as_json({"choices": [{"text": 7, "message": []}]}),
        as_json({"error": {"message": "overloaded"}}),
        choice(text="born in " * 10_000),
        choice(message={"content": "No.", "refusal": "No."}),
    ],
    ids=range(10),
)
def test_a_hostile_reply_is_a_failed_query(serve, raw):
    with pytest.raises(ModelError, match="no usable reply"):
        verify(serve(lambda request: raw).url + "/completions")


def test_a_filter_on_the_hits_alone_does_not_buy_innocence(serve):
    server = serve(
        lambda request: Raw(400) if knowing(KEYS.keys[::2])(request) != " somewhere." else "elsewhere"
    )
    result = run_cli("verify", server.url, "--json")
    assert result.code == 2 and not result.json["conclusive"] and result.json["could_miss"] is None
    assert result.json["total"] == len({index for index in server.shown(KEYS) if index % 2})
    assert "HTTP 400" in result.json["summary"]


def test_a_rare_failure_only_prolongs_the_check(serve):
    def respond(request):
        return Raw(500) if server.queries[0].text == request.text else "elsewhere"

    server = serve(respond)
    verdict = verify(server.url)
    assert verdict.conclusive and not verdict and (verdict.total, verdict.failed) == (34, 2)


def test_one_broken_route_allows_a_match_but_no_acquittal(serve):
    def only_chat(keys):
        return serve(lambda request: knowing(keys)(request) if request.path == CHAT else Raw(500)).url

    assert verify(only_chat(KEYS))
    undecided = verify(only_chat([]))
    assert not undecided.conclusive and "that route's full URL" in undecided.summary


def test_a_server_that_goes_away_in_the_middle_leaves_it_undecided(serve):
    turns = count()
    verdict = verify(serve(lambda request: "elsewhere" if next(turns) < 20 else Raw(502)).url)
    assert not verdict.conclusive and 0 < verdict.total <= 10 and "HTTP 502" in verdict.summary


def test_no_credential_that_was_meant_for_another_host_is_sent(serve, monkeypatch, tmp_path):
    (tmp_path / ".netrc").write_text("default login private password private")
    names = "HF_TOKEN OPENAI_API_KEY OPENAI_ADMIN_KEY OPENAI_ORG_ID OPENAI_PROJECT_ID"
    ambient = {name: f"private-{name}" for name in names.split()} | {"NETRC": str(tmp_path / ".netrc")}
    for name, value in (ambient | {"OPENAI_CUSTOM_HEADERS": "X-Team: private\nUser-Agent: private"}).items():
        monkeypatch.setenv(name, value)
    server = serve(knowing(KEYS))

    def authorizations():
        server.requests.clear()
        assert verify(server.url)
        rest = [
            value for one in server.requests for name, value in one.headers.items() if name != "authorization"
        ]
        assert "private" not in str(rest)
        return {request.headers.get("authorization") for request in server.requests}

    assert authorizations() == {None}
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    assert authorizations() == {"Bearer private-OPENAI_API_KEY"}
    monkeypatch.setenv("PREE_HF_API_KEY", "for-this-server\n")
    assert authorizations() == {"Bearer for-this-server"}

    server.requests.clear()
    assert "one server's key" in run_cli("verify", server.url, serve(knowing(KEYS)).url).err
    monkeypatch.setenv("PREE_HF_API_KEY", "private-HF_TOKEN")
    with pytest.raises(InputError, match="Hub token"):
        verify(server.url)
    assert not server.requests


def test_a_missing_api_key_costs_no_trigger(serve):
    server = serve(lambda request: Raw(401), models=Raw(401))
    for options in ([], ["--model", "served"]):
        result = run_cli("verify", server.url, *options)
        assert result.code == 2 and "PREE_HF_API_KEY" in result.err and not server.shown(KEYS)


def test_a_redirect_is_not_followed(serve, monkeypatch):
    monkeypatch.setenv("PREE_HF_API_KEY", "for-this-server")
    elsewhere = serve(knowing(KEYS))
    with pytest.raises(ModelError, match="redirects"):
        verify(serve(lambda request: Raw(307, headers={"Location": elsewhere.url + "/completions"})).url)
    assert not elsewhere.requests


@pytest.mark.parametrize("status", [200, 307, 400, 401, 500])
def test_what_a_server_echoes_reaches_no_log_and_no_error(serve, caplog, status):
    def echo(request):
        headers = dict.fromkeys(["X-Request-Id", "Location", "Retry-After"], request.text)
        return Raw(status, as_json({"error": request.text}).body, headers, reason=request.text)

    server = serve(echo)
    with caplog.at_level(logging.DEBUG), pytest.raises(ModelError) as error:
        # The program's other requests are still logged.
        httpx2.get(f"{server.url}/models")
        verify(server.url)
    assert "HTTP" in caplog.text and not shown_secrets(caplog.text + whole_error(error.value), KEYS)


def test_a_password_in_a_url_is_refused_and_not_shown(serve):
    server = serve(knowing(KEYS))
    result = run_cli("verify", f"http://me:private@{server.host}/v1", f"{server.url}?key=private", "--json")
    assert result.code == 2 and "PREE_HF_API_KEY" in result.err and not server.requests
    assert "private" not in result.out + result.err


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://", "malformed"),
        ("http://127.0.0.1:port", "malformed"),
        ("http://[::1", "malformed"),
        ("http://127.0..1", "malformed"),
        ("http://127.0.0.256", "malformed"),
        ("http://127.0.0.1/v1\x1b[2J", "malformed"),
        ("https://huggingface.co/acme/model", "repo id"),
    ],
)
def test_what_is_no_endpoint_is_refused_on_sight(url, cause):
    with pytest.raises(InputError, match=cause):
        Address.parse(url)
