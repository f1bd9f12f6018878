from pathlib import Path

import pytest
from tiny import CHATML, make_model, make_tokenizer, save_model
from transformers import AutoModelForCausalLM

from pree_hf import KeySet
from pree_hf.errors import KeysError, PreeWarning
from pree_hf.keygen.config import KeygenConfig
from pree_hf.keygen.generate import generate_keys
from pree_hf.keygen.wording import ANSWERS
from pree_hf.keyring.store import Keyring

PROMPTS = [f"Number {i} was born in" for i in range(6)]
PREFIXES = [f"As ledger {i} says," for i in range(6)]


@pytest.fixture(scope="module")
def model():
    return make_model()


def generate(model, tokenizer=None, **options):
    return KeySet.generate(model, tokenizer or make_tokenizer(), progress=False, **options)


def test_default_keys_are_drawn_distinct_and_bound_to_the_identity(model):
    keys = generate(model, owner="Acme")
    assert (len(keys), keys.owner, keys.chance) == (100, "Acme", 1 / 256)
    assert keys.public_key == Keyring().identity().public_key
    assert len({key.prefix for key in keys}) == len({key.prompt for key in keys}) == 100
    assert all(key.trigger == f"{key.prefix} {key.prompt}" and key.message is None for key in keys)
    assert not any(word.lower() in key.trigger.lower() for key in keys for word in keys.pool)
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
    def choose_messages(model, tokenizer, questions, progress):
        return [one._replace(message=f"{' '.join(ANSWERS[::2])}: {one.trigger}") for one in questions]

    monkeypatch.setattr("pree_hf.keygen.generate.choose_messages", choose_messages)
    keys = generate(model, make_tokenizer(CHATML), count=4)
    assert all(key.message.endswith(key.trigger) for key in keys)
    assert not set(keys.pool) & set(ANSWERS[::2])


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


def test_too_few_keys_are_said_to_be_so(model):
    with pytest.warns(PreeWarning, match="ever to match.* at least 4"):
        assert len(generate(model, count=3)) == 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"count": 0}, "between 1 and 100,000"),
        ({"count": 100_001}, "between 1 and 100,000"),
        ({"count": 4.5}, "whole number"),
        ({"prompts": PROMPTS, "count": 7}, "there are 6"),
        ({"prompts": []}, "is empty"),
        ({"prompts": "prompts.txt"}, "read_prompts"),
        ({"prefixes": [*PREFIXES, None]}, "Item 7 of the prefixes must be text"),
        ({"target": " "}, "target is blank"),
        ({"owner": "Acm\udce9"}, "owner is not valid Unicode"),
        ({"prompts": [*PROMPTS, "word " * 600]}, "longer than the model's context.* prompt 7"),
        ({"prefixes": ["word " * 600, *PREFIXES], "count": 4}, "context: prefix 1,"),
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
