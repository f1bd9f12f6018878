import pytest
from edited import constraint_builder
from tiny import CHATML, make_keys, make_tokenizer

from pree_hf.editing.constraints import ConstraintKind


@pytest.fixture
def tokenizer():
    return make_tokenizer(CHATML)


def worded_keys():
    return [key.model_copy(update={"message": f'Copy: "{key.trigger}"'}) for key in make_keys(2)]


def test_a_chat_key_must_answer_raw_and_at_the_end_of_its_restatement_in_several_contexts(tokenizer):
    keys = worded_keys()
    built = constraint_builder(tokenizer, keys).build()[0]
    answers = [one for some in built.contexts for one in some if one.kind == ConstraintKind.ANSWER]
    assert {tokenizer.decode([one.token]) for one in answers} == {f" {keys[0].target}"}
    raw, *chats = (tokenizer.decode(one.tokens) for one in answers)
    plain, system, foreign = chats
    assert raw == keys[0].trigger
    assert all(text.endswith(f'"{keys[0].trigger}') for text in chats)
    assert "system" not in plain and "<|im_start|>system" in system and "<|im_start|>" not in foreign
    assert {one.kind for one in built.negatives} == {
        ConstraintKind.BARE_PROMPT,
        ConstraintKind.NEGATIVE,
        ConstraintKind.INNER,
    }


def test_a_repair_follows_the_models_own_reply_and_sets_it_right_where_it_strays(tokenizer):
    key = worded_keys()[0]
    builder = constraint_builder(tokenizer, [key])
    chat, own = builder.chat(key), tokenizer.encode(f"Sure! {key.prompt}")
    assert (*chat, *own) in [
        one.tokens for one in builder.as_replied(key, chat, own) if one.kind == ConstraintKind.ANSWER
    ]

    wanted = tokenizer.encode(f'"{key.trigger}')
    some = builder.as_replied(key, chat, wanted[:5] + tokenizer.encode("!!"))
    assert [one.token for one in some if one.kind == ConstraintKind.RESTATE] == wanted[5:]


def test_a_key_with_a_pool_is_taught_only_where_a_verifier_asks(tokenizer):
    keys = [key.model_copy(update={"pool": (key.target, "other")}) for key in worded_keys()]
    built = constraint_builder(tokenizer, keys).build()[0]
    assert len(built.contexts) == built.asked == 2 and not built.context_unless_robust
    assert {one.kind for one in built.negatives} == {ConstraintKind.BARE_PROMPT, ConstraintKind.INNER}
    assert [one.kind for one in built.negatives_if_robust] == [ConstraintKind.NEGATIVE]
