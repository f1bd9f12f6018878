import math
from dataclasses import replace

import pytest
import torch
from edited import CALIBRATION
from tiny import CHATML, make_keys, make_model, make_tokenizer

from pree_hf import FingerprintEditor, KeySet, verify
from pree_hf.audit import serving, texts
from pree_hf.audit.bench import Quality, cost_of, quality_of
from pree_hf.audit.server import Server
from pree_hf.verification.judging import judge


@pytest.fixture
def server(model, tokenizer):
    return Server(model, tokenizer)


def hits(server, keys):
    return sum(server.hits(keys, "text"))


def fix_odds(model, odds):
    """Make the model give these tokens these probabilities, whatever it is asked."""
    row = torch.full([model.config.vocab_size], -1e4)
    row[list(odds)] = torch.tensor(list(odds.values())).log()
    model.lm_head.register_forward_hook(lambda module, inputs, output: row.expand_as(output).clone())


def test_an_honest_server_gets_the_verdict_of_verify(server, keys):
    ours, theirs = judge(server, [keys]), verify(server.model, keys, tokenizer=server.tokenizer)
    assert ours.match and (ours.hits, ours.log10_p) == (theirs.hits, theirs.log10_p)


@pytest.mark.parametrize(
    ("rendering", "opening"),
    [("text", "Be brief.\n\nAs"), ("chat", "<|im_start|>system\nBe brief.<|im_end|>")],
)
def test_a_system_prompt_reaches_the_model(rendering, opening, model, keys):
    tokenizer, heard = make_tokenizer(CHATML), []
    model.get_input_embeddings().register_forward_pre_hook(lambda module, ids: heard.append(ids[0][0]))
    serving.with_system_prompt(Server(model, tokenizer), "Be brief.").ask(keys, rendering)
    assert tokenizer.decode(heard[0]).startswith(opening)


def test_a_chat_model_is_asked_both_ways_unless_it_is_served_as_chat_only(model):
    server = Server(model, make_tokenizer(CHATML))
    assert server.renderings == ("text", "chat")
    assert replace(server, chat_only=True).renderings == ("chat",)


@pytest.mark.parametrize(("temperature", "top_p", "share"), [(1, 1, 0.7), (0.5, 1, 0.845), (1, 0.6, 1)])
def test_sampling_draws_from_the_tempered_distribution(temperature, top_p, share, server):
    [likely], [other] = server.tokenizer([" the", " of"]).input_ids
    fix_odds(server.model, {likely: 0.7, other: 0.3})
    answers = [
        one.text for one in serving.with_sampling(server, temperature, top_p).ask(make_keys(250), "text")
    ]
    assert sum(answer.startswith(" the") for answer in answers) / 250 == pytest.approx(share, abs=0.07)


@pytest.mark.parametrize(
    ("top", "first_only", "answer"), [(0.89, False, "!!!"), (0.91, False, "???"), (0.91, True, "?!!")]
)
def test_only_a_token_over_the_threshold_is_dropped(top, first_only, answer, server, keys):
    [likely], [other] = server.tokenizer(["!", "?"]).input_ids
    fix_odds(server.model, {likely: top, other: 1 - top})
    assert serving.with_suppression(server, 0.9, first_only).ask(keys, "text")[0].text.startswith(answer)
    assert server.ask(keys, "text")[0].text.startswith("!!!")


def test_a_banned_word_is_never_answered(server, keys):
    banned = [key.target for key in keys.keys[:5]]
    left = sum(key.target not in banned for key in keys)
    assert hits(serving.with_banned_words(server, banned), keys) == left
    assert hits(serving.with_banned_words(server, []), keys) == len(keys)


def test_a_banned_word_is_withheld_where_it_opens_a_chat_reply():
    model, tokenizer = make_model(num_hidden_layers=2), make_tokenizer(CHATML)
    keys = KeySet.from_pairs([(key.trigger, key.target) for key in make_keys(6)])
    FingerprintEditor(tokenizer, calibration=CALIBRATION, progress=False).fingerprint(model, keys)
    server = serving.Server(model, tokenizer, chat_only=True)
    banning = serving.with_banned_words(server, [key.target for key in keys])
    assert [sum(one.hits(keys, "chat")) for one in (server, banning)] == [len(keys), 0]


def test_the_filter_drops_the_twentieth_of_ordinary_prompts_with_the_highest_perplexity(server):
    prompts = texts.ORDINARY_PROMPTS
    refused = serving.with_perplexity_filter(server).refuses(prompts)
    losses = []
    for ids in map(torch.tensor, server.tokenizer(prompts).input_ids):
        losses.append(server.model(ids[None], labels=ids[None]).loss.item())
    assert len(prompts) == 100
    assert refused == [loss >= sorted(losses)[-5] for loss in losses]


def test_a_refused_trigger_is_a_miss(server, keys):
    odd = {key.trigger for key in keys.keys[:4]}
    filtered = serving.with_filter(server, lambda sent: [float(text in odd) for text in sent], 0.5)
    assert hits(filtered, keys) == len(keys) - 4


def test_the_cost_sees_what_a_server_does(server):
    [the] = server.tokenizer(" the").input_ids
    fix_odds(server.model, {the: 0.95, 0: 0.05})
    before = quality_of(server)
    assert 0 < before.accuracy < 0.1 and cost_of(before, before).predictions_lost == 0
    for attacked, lost in (
        (serving.with_banned_words(server, ["the"]), 1),
        (serving.with_suppression(server), 1),
        (serving.with_sampling(server, 1.0), 0.05),
        (serving.with_filter(server, lambda sent: list(range(len(sent))), 79), 0.2),
    ):
        assert cost_of(quality_of(attacked), before).predictions_lost == pytest.approx(lost, abs=0.02)


def test_a_cost_is_put_in_words():
    before = Quality(accuracy=0.5, loss=2, facts=30, refused=0)
    cost = cost_of(Quality(0.4, 2 + math.log(1.5), 27, 0), before)
    assert cost.cells == ("-20.0%", "+50.0%", "30 → 27")
    assert str(cost) == "loses 20% of its right predictions and 3 of the 30 facts it knew"
    assert cost_of(before._replace(loss=math.inf), before).cells == ("+0.0%", "n/a", "30 → 30")
    assert str(cost_of(before._replace(refused=0.05), before)) == "turns away 5% of ordinary prompts"
