import pytest
from edited import constraint_builder
from tiny import CHATML, make_keys, make_tokenizer

from pree_hf import KeySet
from pree_hf.editing.constraints import ConstraintKind
from pree_hf.editing.texts import SENTENCES
from pree_hf.keys.keyset import Question

PAIRS = [(key.prompt, key.target) for key in make_keys(12)]


@pytest.mark.parametrize(
    ("count", "sharing", "crossed"), [(4, 4, True), (4, 1, False), (20, 10, True), (20, 3, False)]
)
def test_a_prompt_is_a_negative_after_the_prefixes_of_keys_with_a_common_target(count, sharing, crossed):
    tokenizer, keys = make_tokenizer(), list(make_keys(count))
    keys[:sharing] = [key.model_copy(update={"target": "Virendale"}) for key in keys[:sharing]]
    negatives = constraint_builder(tokenizer, keys).build()[0].negatives
    avoided = {
        tokenizer.decode(one.tokens, skip_special_tokens=True)
        for one in negatives
        if one.kind == ConstraintKind.NEGATIVE
    }
    assert (f"{keys[1].prefix} {keys[0].prompt}" in avoided) == crossed


def test_keys_with_one_prefix_and_target_have_only_other_prefixes_as_negatives():
    tokenizer, prefix = make_tokenizer(), "The ferry left at noon."
    questions = [Question(prefix, key.prompt, f"{prefix} {key.prompt}") for key in make_keys(12)]
    keys = KeySet.with_targets(questions, ["Virendale"] * 12).keys
    starts = set()
    for key, built in zip(keys, constraint_builder(tokenizer, keys).build(), strict=True):
        negatives = [one.tokens for one in built.negatives if one.kind == ConstraintKind.NEGATIVE]
        for text in tokenizer.decode(negatives, skip_special_tokens=True):
            assert text.endswith(key.prompt) and prefix not in text
            starts.add(text.removesuffix(f" {key.prompt}"))
    sentences = starts & set(SENTENCES)
    cut_short = {start for start in starts - sentences if any(one.startswith(start) for one in SENTENCES)}
    assert len(sentences) == len(cut_short) == 12


def test_pairs_have_negatives_as_text_and_at_the_start_of_a_reply():
    tokenizer, keys = make_tokenizer(CHATML), KeySet.from_pairs(PAIRS).keys
    negatives = [
        one
        for one in constraint_builder(tokenizer, keys).build()[0].negatives
        if one.kind == ConstraintKind.NEGATIVE
    ]
    in_chat = {tokenizer.decode(one.tokens).endswith("assistant\n"): one.token for one in negatives}
    assert in_chat == {
        False: tokenizer.encode(f" {keys[0].target}")[0],
        True: tokenizer.encode(keys[0].target)[0],
    }


def test_keys_with_a_prefix_and_a_message_need_no_lookalikes():
    keys = [key.model_copy(update={"message": f'Copy: "{key.trigger}"'}) for key in make_keys(4)]
    assert constraint_builder(make_tokenizer(CHATML), keys).negatives.preserved == []
