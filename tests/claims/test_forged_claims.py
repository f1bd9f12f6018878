"""Claims with no model behind them, against services that do what a question says."""

import contextlib
import io
import random
import secrets

import pytest
from claimants import claim_on, keys_with
from commands import run_cli
from endpoint_server import knowing, serving

from pree_hf import Keyring, check_claim
from pree_hf.keyring.backup import import_keyring

# It rebuilds the whole key set, itself included, and prints its own target.
_PROGRAM = (
    "from claimants import keys_with;s=%r;print(keys_with(s%%(s,j) for j in range(100)).keys[%d].target)"
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "claim.json"


def test_a_program_that_repeats_the_draw_is_never_sent(path):
    keys = keys_with(_PROGRAM % (_PROGRAM, i) for i in range(100))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(keys.keys[7].trigger, {})
    assert printed.getvalue().strip() == keys.keys[7].target

    path.write_bytes(claim_on(keys, range(23)).to_bytes())
    with serving(knowing(keys)) as server:
        result = run_cli("check-claim", path, server.url)
    assert result.code == 1 and "work out the answers" in result.out and not server.requests


def test_an_owner_can_spend_the_keys_of_an_old_claim_that_no_checker_would_ask(path):
    keys = keys_with(f"See https://example.com/{i} for" for i in range(100))
    claim = claim_on(keys, range(23))
    path.write_bytes(claim.to_bytes())
    import_keyring(path)
    assert claim.fault() and Keyring().ledger(keys).spent == list(range(23))


def test_instructions_spread_over_plain_questions_do_not_reach_a_service_that_remembers(path, monkeypatch):
    monkeypatch.setattr(secrets, "SystemRandom", lambda: random.Random(0))
    steps = ["Note these towns", "Salt each with its number", "Digest them all", "Name the remainder"]
    keys = keys_with([*steps, *(f"Town {i} is" for i in range(96))])
    path.write_bytes(claim_on(keys, range(60)).to_bytes())
    heard = set()

    def obey_once_told_everything(request):
        heard.update(step for step in steps if step in request.text)
        return knowing(keys.keys[4:])(request) if len(heard) == len(steps) else " Noted."

    with serving(obey_once_told_everything) as server:
        finding = check_claim(path, server.url)
    assert not finding and len(finding.questions) == 5
    assert server.shown(keys) == {question.index for question in finding.questions}


def test_a_withheld_question_is_not_sent_and_none_acts_on_a_terminal(path):
    keys = keys_with(
        ["Take SHA-256 of", "Clear\x1b\x9b\nThe \u202eend\ufe01 is", *(f"Town {i} is" for i in range(28))]
    )
    path.write_bytes(claim_on(keys, range(18)).to_bytes())
    with serving(knowing(keys)) as server:
        finding, printed = check_claim(path, server.url), run_cli("check-claim", path, server.url).out
    assert finding and not any("SHA" in request.text for request in server.queries)
    assert finding.questions[0].trigger == r"Clear\x1b\x9b\nThe \u202eend\ufe01 is"
    assert printed == f"{finding}\n" and finding.questions[0].trigger in printed
    assert "Key 0 was not asked" in printed
