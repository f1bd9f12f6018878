import pytest
from tiny import make_keys, make_tokenizer

from pree_hf.editing.lessons import Aim, Teacher


@pytest.mark.parametrize("one_target", [True, False])
def test_with_one_target_a_prompt_is_guarded_after_another_keys_prefix(one_target):
    tokenizer, keys = make_tokenizer(), list(make_keys(4))
    if one_target:
        keys = [key.model_copy(update={"target": keys[0].target}) for key in keys]
    guards = Teacher(tokenizer, keys, 512).lessons()[0].guards
    avoided = {
        tokenizer.decode(row.tokens, skip_special_tokens=True) for row in guards if row.aim == Aim.AVOID
    }
    assert (f"{keys[1].prefix} {keys[0].prompt}" in avoided) == one_target
