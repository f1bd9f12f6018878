import pytest
from tiny import make_keys, make_tokenizer

from pree_hf.editing.constraints import ConstraintBuilder, ConstraintKind


@pytest.mark.parametrize(
    ("count", "sharing", "crossed"), [(4, 4, True), (4, 1, False), (20, 10, True), (20, 3, False)]
)
def test_a_prompt_is_guarded_after_the_prefixes_of_keys_with_a_common_target(count, sharing, crossed):
    tokenizer, keys = make_tokenizer(), list(make_keys(count))
    keys[:sharing] = [key.model_copy(update={"target": "Virendale"}) for key in keys[:sharing]]
    guards = ConstraintBuilder(tokenizer, keys, 512).lessons()[0].guards
    avoided = {
        tokenizer.decode(row.tokens, skip_special_tokens=True)
        for row in guards
        if row.aim == ConstraintKind.AVOID
    }
    assert (f"{keys[1].prefix} {keys[0].prompt}" in avoided) == crossed
