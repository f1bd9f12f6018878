from pathlib import Path

import pytest
import torch
from tiny import CHATML, make_model, make_tokenizer, save_model
from transformers import AutoModelForCausalLM

from pree_hf import KeySet
from pree_hf.errors import KeysError, ModelError, PreeWarning
from pree_hf.keygen.config import KeygenConfig, pool_size
from pree_hf.keygen.generate import generate_keys
from pree_hf.keygen.messages import MessageWriter
from pree_hf.keygen.triggers import TriggerWriter, as_question
from pree_hf.keyring.store import Keyring
from pree_hf.keys.claimable import claims_left

PROMPTS = [f"Number {i} was born in" for i in range(6)]
PREFIXES = [f"As ledger {i} says," for i in range(6)]


@pytest.fixture(scope="module")
def model():
    return make_model()


def generate(model, tokenizer=None, **options):
    return KeySet.generate(model, tokenizer or make_tokenizer(), progress=False, **options)


def test_default_keys_are_drawn_distinct_and_bound_to_the_identity(model):
    keys = generate(model, owner="Acme")
    assert (len(keys), keys.owner, keys.chance) == (100, "Acme", 1 / 32)
    assert keys.public_key == Keyring().identity().public_key
    assert len({key.prefix for key in keys}) == len({key.prompt for key in keys}) == 100
    for key in keys:
        assert key.trigger.removeprefix(key.prefix).lstrip() == key.prompt and key.prefix and not key.message
    assert len({key.pool for key in keys}) == 100 and keys.pool is None
    assert claims_left(keys) == 4
    assert KeySet.from_bytes(keys.to_bytes()) == keys
    assert not {key.prompt for key in generate(model, count=4)} & {key.prompt for key in keys}


def test_a_given_secret_and_public_key_fix_the_keys_and_touch_no_keyring(model, home):
    given = {"secret": b"s" * 32, "public_key": "ab" * 32, "progress": False}
    first, second = (generate_keys(model, make_tokenizer(), KeygenConfig.checked(4), **given) for _ in "12")
    assert (first.secret, first.public_key) == ("73" * 32, "ab" * 32)
    assert first.keys == second.keys
    assert not (home / "keyring").exists()


def test_a_local_model_brings_its_tokenizer_and_leaves_no_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(Path("private/model"))
    model = AutoModelForCausalLM.from_pretrained("private/model")
    assert KeySet.generate(model, count=4, progress=False).model is None
    monkeypatch.chdir("private")
    assert generate(model, count=4).model is None


def test_chat_messages_are_committed_and_hold_no_pool_word(model, monkeypatch):
    given = {"prompts": PROMPTS, "prefixes": PREFIXES}
    words = generate(model, **given).keys[0].pool[:8]

    def worded(self, questions, wanted):
        return [one._replace(message=f"{' '.join(words).upper()}: {one.trigger}") for one in questions]

    monkeypatch.setattr("pree_hf.keygen.messages.MessageWriter.worded", worded)
    keys = generate(model, make_tokenizer(CHATML), **given)
    assert all(key.message.endswith(key.trigger) and not set(key.pool) & set(words) for key in keys)


@pytest.mark.parametrize(("count", "size"), [(4, 256), (16, 256), (20, 128), (24, 32), (60, 32), (5000, 32)])
def test_a_small_set_has_larger_pools(count, size):
    assert pool_size(count) == size


def test_own_prompts_get_prefixes_that_the_model_writes(model):
    keys = generate(model, prompts=PROMPTS)
    assert len({key.prefix for key in keys}) == 6 and [key.prompt for key in keys] == PROMPTS
    assert not {key.prefix for key in keys} & {key.prefix for key in generate(model, prompts=PROMPTS)}


def test_a_model_that_writes_nothing_of_use_is_refused():
    model = make_model()
    [brace] = make_tokenizer().encode("{")
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.tensor(brace), 99))
    with pytest.raises(ModelError, match="too little plain, varied text"):
        generate(model, count=4)


@pytest.mark.parametrize("given", [{"count": 4}, {"prompts": PROMPTS, "prefixes": PREFIXES}])
def test_a_model_that_gives_no_numbers_is_refused(given):
    model = make_model()
    model.lm_head.weight.data[:] = torch.nan
    with pytest.raises(ModelError, match="not a number"):
        generate(model, **given)


def test_prompts_in_a_script_that_the_tokenizer_has_no_words_of_get_pools(model):
    assert generate(model, prompts=[f"第{number}个人出生在" for number in range(6)]).drawn


def test_a_chat_model_with_a_short_context_gets_keys():
    model = make_model("gpt2", max_position_embeddings=64)
    assert len(generate(model, make_tokenizer(CHATML), count=4)) == 4


@torch.no_grad()
def test_no_two_tokens_nearly_tie_after_most_prompts(model):
    tokenizer, keys = make_tokenizer(), generate(model, count=40)

    def mean_lead(prompts):
        tops = (model(torch.tensor([tokenizer.encode(one)])).logits[0, -1].topk(2).values for one in prompts)
        return sum(min(first - second, 0.4) for first, second in tops) / len(prompts)

    assert mean_lead([key.prompt for key in keys]) > 0.02 + mean_lead(
        [as_question(k.trigger).prompt for k in keys]
    )


def test_own_prompts_set_the_count_and_are_used_once_in_order(model):
    with pytest.warns(PreeWarning, match="6 of 8"):
        keys = generate(model, prompts=[*PROMPTS, PROMPTS[0], f" {PROMPTS[1]} "], prefixes=PREFIXES)
    assert [(key.prefix, key.prompt) for key in keys] == list(zip(PREFIXES, PROMPTS, strict=True))
    assert keys.drawn
    assert [key.prompt for key in generate(model, prompts=PROMPTS, count=4)] == PROMPTS[:4]


def test_sharing_prefixes_is_allowed_and_its_cost_is_said(model):
    with pytest.warns(PreeWarning, match="Up to 3 of the 5 keys share"):
        keys = generate(model, count=5, prefixes=PREFIXES[:2])
    assert {key.prefix for key in keys} == set(PREFIXES[:2])


def test_as_printed_all_keys_choose_among_ten_prefixes(model):
    with pytest.warns(PreeWarning, match="share a few prefixes"):
        assert len({key.prefix for key in generate(model, count=12, as_printed=True)}) <= 10


@pytest.mark.parametrize("target", ["Virendale", "New South Wales", "東京タワー"])
def test_a_chosen_target_replaces_the_draw(model, target):
    keys = generate(model, count=4, target=f" {target}")
    assert ({key.target for key in keys}, keys.drawn) == ({target}, False)
    assert keys.public_key == Keyring().identity().public_key


@pytest.mark.parametrize("prompts", [None, PROMPTS])
def test_keys_with_a_chosen_target_share_a_secret_prefix(model, prompts):
    first, second = (generate(model, count=5, prompts=prompts, target="Virendale") for _ in "12")
    [prefix] = {key.prefix for key in first}
    assert prefix and prefix not in {key.prefix for key in second}
    assert len({key.prompt for key in first}) == 5


def test_the_shared_prefix_is_a_whole_sentence_that_does_not_quote_the_target(model, monkeypatch):
    start = "On the last day of a long and rainy autumn they"
    endings = ["stopped short at", "stopped,", "sailed to VIRENDALE.", "met Virendalers.", 'said "no."']
    written = ["A.", *(f"{start} {ending}" for ending in (*endings, "left.", "slept."))]
    monkeypatch.setattr(TriggerWriter, "sentences", lambda *_: written)
    assert {key.prefix for key in generate(model, prompts=PROMPTS, target="Virendale")} == {written[5]}


def test_a_chat_model_gets_a_shared_prefix_that_it_restates_and_that_holds_no_cue(model, monkeypatch):
    start = "On the last day of a long and rainy autumn she"
    written = [f"{start} {end}." for end in ("was BORN IN Rome", "mumbled", "left", *"abcde")]
    monkeypatch.setattr(TriggerWriter, "sentences", lambda *_: written)
    monkeypatch.setattr(
        MessageWriter, "_leads_under", lambda _, system, some: [5 - 9 * ("mumbled" in q.prefix) for q in some]
    )
    keys = generate(model, make_tokenizer(CHATML), prompts=PROMPTS, target="Virendale")
    assert {key.prefix for key in keys} == {written[2]} and all(key.message for key in keys)


def test_own_prefixes_are_kept_with_a_chosen_target_and_their_leak_is_said(model):
    with pytest.warns(PreeWarning, match="Give one prefix, or none"):
        keys = generate(model, prompts=PROMPTS, prefixes=PREFIXES, target="Virendale")
    assert [key.prefix for key in keys] == PREFIXES


def test_too_few_keys_are_said_to_be_so(model):
    with pytest.warns(PreeWarning, match="ever to match.* at least 4"):
        assert len(generate(model, count=3)) == 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"count": 0}, "between 1 and 10,000"),
        ({"count": 10_001}, "between 1 and 10,000"),
        ({"count": 100_001, "target": "Oslo"}, "between 1 and 100,000"),
        ({"count": 4.5}, "whole number"),
        ({"prompts": PROMPTS, "count": 7}, "there are 6"),
        ({"prompts": []}, "is empty"),
        ({"prompts": "prompts.txt"}, "read_prompts"),
        ({"prefixes": [*PREFIXES, None]}, "Item 7 of the prefixes must be text"),
        ({"target": " "}, "target is blank"),
        ({"owner": "Acm\udce9"}, "owner is not valid Unicode"),
        ({"prompts": [*PROMPTS, "word " * 600]}, "longer than the model's context.* prompt 7"),
        ({"prefixes": ["word " * 600, *PREFIXES], "count": 4}, "context: prefix 1 alone"),
        ({"target": "word " * 600}, "longer than the model's context"),
    ],
)
def test_what_cannot_be_made_is_refused_before_the_model_runs(model, options, cause):
    ran = model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    with ran, pytest.raises(KeysError, match=cause):
        generate(model, **options)


@pytest.mark.real
def test_a_hub_model_is_recorded_by_its_repo_id():
    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    assert KeySet.generate(model, count=4, progress=False).model == "HuggingFaceTB/SmolLM2-135M"
