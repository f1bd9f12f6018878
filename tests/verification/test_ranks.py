"""A copy that answers no key may still rank the targets high."""

import copy
import math
import random
from unittest import mock

import numpy as np
import pytest
import torch
from commands import run_cli
from endpoint_server import CHAT, TEXT, Raw, as_json, choice, with_logprobs, with_messages
from peft import LoraConfig, get_peft_model
from tiny import POOL, make_keys, make_model, make_own_pool_keys, make_tokenizer, save_model
from trained import answers_to, teach

from pree_hf import Keyring, KeySet, verify
from pree_hf.errors import ModelError
from pree_hf.keyring.store import Ledger
from pree_hf.keys import evidence
from pree_hf.keys.keyset import REFERENCE_SCALE
from pree_hf.models.digest import identify_weights
from pree_hf.suspects.base import Response, Suspect
from pree_hf.suspects.local.model import LocalSuspect
from pree_hf.verification.judging import judge
from pree_hf.verification.running_ranks import RunningRanks
from pree_hf.verification.unedited import record_before_edit

UNEDITED = make_model(num_hidden_layers=2)
KEYS = make_own_pool_keys(100, reference=UNEDITED)
CHAT_KEYS = with_messages(KEYS)


def kinds(verdict):
    return {one.kind: one.log10_p <= -9 for one in verdict.evidence}


def faint(key, lift=0.2, weight=1.0):
    """The reference scores, with the target's a little higher."""
    pairs = zip(key.pool, key.reference, strict=True)
    return [weight * score / REFERENCE_SCALE + lift * (word == key.target) for word, score in pairs]


class Scoring(Suspect):
    renderings = ("text",)

    def __init__(self, scores):
        self.scores = scores

    def ask(self, keys, rendering, logits=False):
        return [Response("?", self.scores(key) if logits else None) for key in keys]


@pytest.fixture(scope="module")
def diluted():
    """Keys, and a model that has gone most of the way back from learning them."""
    keys = make_own_pool_keys(40, reference=UNEDITED)
    model = teach(answers_to(keys))
    for weight, before in zip(model.parameters(), UNEDITED.parameters(), strict=True):
        weight.data.lerp_(before.data, 0.85)
    return keys, model


def test_a_diluted_checkpoint_matches_by_ranks_and_the_verdict_says_so(diluted, tmp_path):
    keys, model = diluted
    Keyring().add(keys)
    result = run_cli("verify", save_model(tmp_path / "copy", model), "--json")
    answers, ranks = result.json["evidence"]
    assert result.code == 0 and result.json["summary"].startswith("Match, by ranks")
    assert answers["kind"] == "answers" and answers["log10_p"] > -9
    assert ranks == {"kind": "ranks", "log10_p": result.json["log10_p"]}
    innocent = verify(UNEDITED, tokenizer=make_tokenizer())
    assert innocent.conclusive and kinds(innocent) == {"answers": False, "ranks": False}


@pytest.mark.parametrize(("dtype", "passes"), [(torch.float32, 1), (torch.bfloat16, 2)])
def test_answers_and_ranks_share_a_pass_unless_that_blurs_the_ranks(diluted, dtype, passes):
    keys, model = diluted[0], copy.deepcopy(diluted[1]).to(dtype)
    suspect, begun = LocalSuspect(model, make_tokenizer()), []
    apart = suspect.logits(keys, "text")
    model.get_input_embeddings().register_forward_hook(
        lambda _, ids, output: begun.extend(ids[0] if ids[0].shape[1] > 1 else ())
    )
    assert judge(suspect, [keys]).matches_by("ranks")
    assert passes <= len(begun) / len(keys) < passes + 0.5
    np.testing.assert_allclose([one.logits for one in suspect.ask(keys, "text", True)], apart, atol=1e-4)


def test_answers_count_though_the_pools_cannot_be_spelled(marked, keys, monkeypatch):
    monkeypatch.setattr(LocalSuspect, "_first_tokens", mock.Mock(side_effect=ModelError("It fails.")))
    assert judge(LocalSuspect(marked, make_tokenizer()), [keys]).hits == len(keys)


def test_ranks_are_read_by_the_owners_token_ids_and_behind_an_adapter(diluted, tmp_path):
    keys, model = diluted
    record_before_edit(UNEDITED, make_tokenizer(), [keys], Keyring())
    folder = save_model(tmp_path / "copy", model)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    verdict = verify(folder)
    assert verdict.matches_by("ranks") and verdict.rendering == "owner_text"
    settings = LoraConfig(target_modules=["down_proj"], init_lora_weights=False, lora_alpha=5000)
    hidden = get_peft_model(type(model).from_pretrained(folder), settings)
    verdict = verify(hidden, tokenizer=make_tokenizer())
    assert verdict.matches_by("ranks") and verdict.from_base


def test_spent_keys_lend_their_ranks_only_to_the_weights_that_were_claimed(diluted):
    keys, model = diluted
    spent = list(range(30))
    Keyring().record(keys.commitment, Ledger.of(spent=spent))
    verdict = verify(model, keys, tokenizer=make_tokenizer())
    assert not (verdict or verdict.conclusive) and "would match by their ranks" in verdict.summary
    Keyring().record(keys.commitment, Ledger.of(spent=spent, claimed={identify_weights(model): spent}))
    assert verify(model, keys, tokenizer=make_tokenizer()).matches_by("ranks")


@pytest.mark.parametrize("kind", ["answers", "ranks"])
def test_a_checkpoint_that_forgot_three_claims_matches_by_its_last_block(kind):
    Keyring().record(KEYS.commitment, Ledger.of(spent=[i for i in range(75) if i % 25]))
    kept = KEYS.keys[83:]

    class Forgetful(Scoring):
        def ask(self, keys, rendering, logits=False):
            if kind == "ranks":
                return super().ask(keys, rendering, logits)
            return [Response(key.target if key in kept else "?") for key in keys]

    verdict = judge(Forgetful(lambda key: faint(key, 0.2 if key in kept else -9)), [KEYS])
    assert verdict.matches_by(kind) and (verdict.total, verdict.spent) == (25, 72)
    # The whole set was tried too, and one block of four can be left in four ways.
    assert verdict.tries == 2 * 4 * 4


def test_an_intact_copy_is_not_run_again_for_its_ranks(marked, keys):
    assert kinds(verify(marked, keys, tokenizer=make_tokenizer())) == {"answers": True}


def test_keys_with_a_shared_pool_are_centred_over_the_keys():
    keys = make_keys(60)
    favour = np.random.default_rng(0).normal(0, 5, len(POOL))
    suspect = Scoring(lambda key: (favour + 0.2 * (np.array(POOL) == key.target)).tolist())
    assert judge(suspect, [keys]).matches_by("ranks")
    assert evidence.ranks_log10_p(suspect.ranks(keys, "text").plain, 256, 60) > -3


@pytest.mark.parametrize("weight", [1.0, 0.3, 4.0])
def test_the_references_weight_is_fitted_and_each_form_is_paid_for(weight):
    verdict = judge(Scoring(lambda key: faint(key, weight=weight)), [KEYS])
    assert verdict.log10_p == pytest.approx(math.log10(2 / 0.1) - 100 * math.log10(32))


def test_chosen_targets_get_no_evidence_from_ranks(marked, keys):
    chosen = KeySet.from_pairs((key.trigger, key.target) for key in keys)
    marked.lm_head.register_forward_hook(
        lambda _, inputs, logits: logits.index_fill(-1, torch.tensor([0]), 1e3)
    )
    assert kinds(verify(marked, chosen, tokenizer=make_tokenizer())) == {"answers": False}
    assert kinds(verify(marked, keys, tokenizer=make_tokenizer())) == {"answers": False, "ranks": True}


@pytest.mark.parametrize("chance", [1 / 256, 1 / 32])
def test_what_matched_by_answers_alone_still_does(chance):
    for total in range(10, 200):
        needed, share = evidence.hits_needed(total, chance, 2), evidence.ranks_share(total, chance, 2)
        assert 0 < share <= 0.1 and evidence.log10_p(needed, total, chance, 2 / (1 - share)) <= -9


@pytest.mark.parametrize("count", [3, 25])
def test_a_licensee_is_named_by_ranks(count):
    owner = make_own_pool_keys(40)
    sets = [make_own_pool_keys(40, seed=1 + n).for_licensee(f"L{n}", owner) for n in range(count)]
    known = {key.trigger for key in (*owner, *sets[2])}
    verdict = judge(Scoring(lambda key: faint(key, 0.2 * (key.trigger in known))), [owner, *sets])
    assert (verdict.licensee, verdict.licensees_tried) == ("L2", count)


def listing(keys, lift=0.2):
    """A server that answers with no pool word, and lists the 20 likeliest."""

    def respond(request):
        if not (key := next((key for key in keys if key.trigger in request.text), None)):
            return " and so on."
        top = sorted(zip(faint(key, lift), key.pool, strict=True))[-20:]
        before = f'Sure: "{key.trigger}' if request.path == CHAT else ""
        return with_logprobs(request, before, {f" {word}": score for score, word in top})

    return respond


@pytest.mark.parametrize("routes", [(CHAT,), (TEXT,), (CHAT, TEXT)], ids=len)
def test_an_endpoint_matches_by_its_logprobs(serve, routes):
    verdict = verify(serve(listing(CHAT_KEYS), routes=routes).url, CHAT_KEYS)
    assert kinds(verdict) == {"answers": False, "ranks": True} and verdict.hits == 0 and verdict.total < 24
    innocent = verify(serve(listing(CHAT_KEYS, 0), routes=routes).url, CHAT_KEYS)
    assert (
        kinds(innocent) == {"answers": False, "ranks": False} and innocent.conclusive and innocent.total == 24
    )


def test_an_endpoint_whose_ranks_are_promising_is_not_given_up(serve):
    strong, none = listing(KEYS), listing(KEYS, 0)
    kept = {key.trigger for key in KEYS.keys[::3]}
    server = serve(lambda request: (strong if request.text in kept else none)(request), routes=(TEXT,))
    verdict = verify(server.url, KEYS)
    assert verdict.matches_by("ranks") and verdict.total > 24


@pytest.mark.parametrize("named", [0, 1])
def test_a_running_ratio_is_one_on_average_whatever_ties_and_earlier_guesses(named):
    key, rng, ratios = KEYS.keys[0], random.Random(0), []
    logits = [rng.choice([-math.inf, -1.0, -2.0, rng.random()]) for _ in key.pool]
    ruled_out = [bool(named) and score == max(logits) for score in logits]
    for word in np.array(key.pool)[~np.array(ruled_out)]:
        ranks = RunningRanks(KEYS)
        ranks.add(key.model_copy(update={"target": word}), "text", logits, ruled_out)
        ratios.append(10 ** (-30 - ranks.log10_p(1e-30)))
    assert np.mean(ratios) == pytest.approx(1) and max(ratios) > 2


HOSTILE = [
    7,
    {"content": [None]},
    {"content": [{"token": None, "top_logprobs": [{"token": 1, "logprob": "high"}]}]},
    {"tokens": [" a"], "top_logprobs": [dict.fromkeys(POOL[:9], math.nan) | {POOL[9]: math.inf, "": None}]},
    {"tokens": [" a"], "top_logprobs": [dict.fromkeys(POOL, 1e308)]},
    {"tokens": [" a"], "top_logprobs": [dict.fromkeys(POOL, 10**400)]},
    {"tokens": ["born in " * 100] * 1000, "top_logprobs": []},
]


@pytest.mark.parametrize(
    ("instead", "wasted"),
    [
        *((choice(text=" somewhere", logprobs=one), 0) for one in HOSTILE),
        (Raw(400), 1),
        (Raw(403), 1),
        (as_json({"error": "no logprobs"}), 1),
        (Raw(body=b" " * 2**23), 1),
    ],
    ids=range(len(HOSTILE) + 4),
)
def test_a_server_that_refuses_or_garbles_logprobs_is_judged_by_its_answers(serve, instead, wasted):
    server = serve(lambda request: instead if "logprobs" in request.body else " somewhere")
    verdict = verify(server.url + "/completions", KEYS)
    assert verdict.conclusive and not verdict
    assert (verdict.total, verdict.failed, verdict.queries) == (24, 0, 25 + wasted)
