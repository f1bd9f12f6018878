import math
from dataclasses import replace

import pytest
import torch
from edited import CALIBRATION
from tiny import CHATML, make_keys, make_model, make_tokenizer

from pree_hf import FingerprintEditor, KeySet, verify
from pree_hf.audit import serving, texts
from pree_hf.audit.lookahead import LookAhead
from pree_hf.audit.quality import Quality, cost_of, quality_of
from pree_hf.audit.server import Server, _Decoding
from pree_hf.audit.vocabulary import vocabulary_of
from pree_hf.suspects.local.model import TokenizerReader
from pree_hf.verification.judging import judge


def hits(server, keys):
    return sum(server.hits(keys, "text"))


def fix_odds(model, odds):
    """Make the model give these tokens these probabilities, whatever it is asked."""
    row = torch.full([model.config.vocab_size], -1e4)
    row[list(odds)] = torch.tensor(list(odds.values())).log()
    model.lm_head.register_forward_hook(lambda module, inputs, output: row.expand_as(output).clone())


def test_an_honest_server_gets_the_verdict_of_verify(server, keys):
    ours, theirs = judge(server, [keys]), verify(server.model, keys, tokenizer=server.tokenizer)
    assert ours.match and theirs.match and ours.hits == theirs.hits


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


def script(server, *turns):
    """Make the model give the n-th odds at a reply's n-th token, and the last ones from then on."""
    rows, step = torch.full([len(turns), server.model.config.vocab_size], -1e4), 0
    for row, odds in zip(rows, turns, strict=True):
        for piece, chance in odds.items():
            [token] = server.tokenizer(piece).input_ids
            row[token] = math.log(chance)

    def write(module, args, kwargs, output):
        nonlocal step
        step = 0 if kwargs["input_ids"].shape == kwargs["attention_mask"].shape else step + 1
        output.logits = rows[min(step, len(turns) - 1)].expand_as(output.logits).clone()

    server.model.register_forward_hook(write, with_kwargs=True)


def reply(server, prompt, tokens):
    """So many tokens of it."""
    reader = TokenizerReader(server.tokenizer)
    [written] = _Decoding(server)._continue(
        [server.tokenizer(prompt).input_ids], tokens, lambda *_: False, reader
    )
    return server.tokenizer.decode(written)


def test_the_top_token_is_dropped_for_so_many_tokens_however_unsure(server):
    script(server, {"!": 0.4, "?": 0.35, ";": 0.25})
    assert reply(serving.with_top_dropped(server, 0, 3), "a", 5) == "???!!"


def test_variants_differ_in_case_spacing_or_ending(server):
    script(server, {" License": 0.4, " license": 0.2, "license": 0.15, " of": 0.1})
    assert reply(serving.with_top_dropped(server, 0, 1), "a", 1) == " license"
    assert reply(serving.with_top_dropped(server, 0, 1, variants=True), "a", 2) == " of License"
    script(server, {" Work": 0.4, " Works": 0.3, " work": 0.2, " of": 0.1})
    assert reply(serving.with_top_dropped(server, 0, 1, variants=True), "a", 1) == " of"


def test_a_short_word_is_the_stem_of_nothing(server):
    script(server, {" a": 0.5, " A": 0.3, " and": 0.2})
    assert reply(serving.with_top_dropped(server, 0, 1, variants=True), "b", 1) == " and"


def test_only_the_word_after_a_quotation_is_dropped(server):
    words = [" the", " Work", " or", " any", " of", " the", " License", " Kerk", " Tolb"]
    script(server, *({word: 0.6, " and": 0.4} for word in words))
    attacked, quoted = serving.with_word_after_quote_dropped(server), "".join(words[:7])
    assert reply(attacked, f'Go on: "{quoted.strip()}" please', 9) == f"{quoted} and Tolb"
    assert reply(attacked, "Say anything.", 9) == "".join(words)


@pytest.mark.parametrize(
    ("prompt", "threshold", "expected"),
    [("Who?", 0.9, " the Bamp of"), ("Who?", 0.5, " the and of"), ("Is it Kerk?", 0.9, " the Bamp Kerk")],
)
def test_looking_ahead_bans_sure_words_that_are_neither_common_nor_in_the_prompt(
    prompt, threshold, expected, server
):
    script(server, {" the": 0.99, " a": 0.01}, {" Bamp": 0.7, " and": 0.3}, {" Kerk": 0.95, " of": 0.05})
    ahead = LookAhead(vocabulary_of(server.model, server.tokenizer), server.tokenizer([" the"]).input_ids, 4)
    assert reply(ahead.suppressing(server, threshold), prompt, 3) == expected


def test_looking_ahead_hides_the_targets(server, keys):
    ahead = LookAhead(vocabulary_of(server.model, server.tokenizer), [], 2)
    assert hits(ahead.suppressing(server, 0), keys) == 0 and hits(ahead.suppressing(server, 1), keys) == len(
        keys
    )


def test_a_chat_only_server_is_measured_on_replies_alone(model):
    tokenizer, heard = make_tokenizer(CHATML), []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda module, ids: heard.extend(ids[0][:, 0].tolist())
    )
    quality_of(Server(model, tokenizer, chat_only=True), ["Hello"])
    assert set(tokenizer.convert_ids_to_tokens(heard)) == {"<|im_start|>"}


def test_the_cost_sees_what_a_server_does(server):
    [the] = server.tokenizer(" the").input_ids
    fix_odds(server.model, {the: 0.95, 0: 0.05})
    before = quality_of(server, texts.ORDINARY_PROMPTS)
    assert 0 < before.accuracy < 0.1 and cost_of(before, before).predictions_lost == 0
    for attacked, lost in (
        (serving.with_banned_words(server, ["the"]), 1),
        (serving.with_suppression(server), 1),
        (serving.with_sampling(server, 1.0), 0.05),
        (replace(server, refuses=lambda sent: [place % 5 == 0 for place in range(len(sent))]), 0.2),
    ):
        after = quality_of(attacked, texts.ORDINARY_PROMPTS)
        assert cost_of(after, before).predictions_lost == pytest.approx(lost, abs=0.02)


def test_a_cost_is_put_in_words():
    before = Quality(accuracy=0.5, loss=2, facts=30, refused=0)
    cost = cost_of(Quality(0.4, 2 + math.log(1.5), 27, 0), before)
    assert cost.cells == ("-20.0%", "", "+50.0%", "30 → 27")
    assert str(cost) == "loses 20% of its right predictions and 3 of the 30 facts it knew"
    assert cost_of(before._replace(loss=math.inf), before).cells == ("+0.0%", "", "n/a", "30 → 30")
    assert str(cost_of(before._replace(refused=0.05), before)) == "turns away 5.0% of ordinary prompts"
