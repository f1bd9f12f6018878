import pytest
from tiny import CHATML, make_keys, make_model, make_tokenizer

from pree_hf.editing.constraints import ConstraintBuilder, ConstraintKind
from pree_hf.keygen import messages
from pree_hf.keys.keyset import Question


@pytest.fixture
def tokenizer():
    return make_tokenizer(CHATML)


def test_a_wording_that_the_model_obeys_is_preferred(tokenizer, monkeypatch):
    questions = [Question(key.prefix, key.prompt, key.trigger) for key in make_keys(4)]

    def picky(model, chats, steps, finished):
        """Obeys one wording, and never for the last question."""
        asked = map(tokenizer.decode, chats)
        quotes = [text.split('"')[1].removesuffix(" ...") if "after me" in text else "No." for text in asked]
        return [tokenizer.encode("No." if quote == questions[3].trigger else quote) for quote in quotes]

    monkeypatch.setattr(messages, "greedy", picky)
    monkeypatch.setattr(messages, "WORDINGS", ('Copy: "{}"', 'Repeat after me: "{} ..."'))
    chosen = messages.choose_messages(make_model(), tokenizer, questions, progress=False)
    assert [one.message for one in chosen[:3]] == [
        f'Repeat after me: "{q.trigger} ..."' for q in questions[:3]
    ]
    assert questions[3].trigger in chosen[3].message


def test_a_model_that_cannot_restate_is_sent_the_triggers(tokenizer):
    questions = [Question(key.prefix, key.prompt, key.trigger) for key in make_keys(4)]
    assert messages.choose_messages(make_model(), tokenizer, questions, progress=False) == questions


def worded_keys():
    return [key.model_copy(update={"message": f'Copy: "{key.trigger}"'}) for key in make_keys(2)]


def test_a_chat_key_is_taught_raw_and_at_the_end_of_its_restatement_in_several_contexts(tokenizer):
    keys = worded_keys()
    lesson = ConstraintBuilder(tokenizer, keys, 512).lessons()[0]
    answers = [row for rows in lesson.contexts for row in rows if row.aim == ConstraintKind.ANSWER]
    assert {tokenizer.decode([row.token]) for row in answers} == {f" {keys[0].target}"}
    raw, *chats = (tokenizer.decode(row.tokens) for row in answers)
    plain, system, foreign = chats
    assert raw == keys[0].trigger
    assert all(text.endswith(f'"{keys[0].trigger}') for text in chats)
    assert "system" not in plain and "<|im_start|>system" in system and "<|im_start|>" not in foreign
    assert {row.aim for row in lesson.guards} == {
        ConstraintKind.SPARE,
        ConstraintKind.AVOID,
        ConstraintKind.COPY,
    }


def test_a_repair_follows_the_models_own_reply_and_sets_it_right_where_it_strays(tokenizer):
    key = worded_keys()[0]
    teacher = ConstraintBuilder(tokenizer, [key], 512)
    chat, own = teacher.chat(key), tokenizer.encode(f"Sure! {key.prompt}")
    assert (*chat, *own) in [
        row.tokens for row in teacher.as_replied(key, chat, own) if row.aim == ConstraintKind.ANSWER
    ]

    wanted = tokenizer.encode(f'"{key.trigger}')
    rows = teacher.as_replied(key, chat, wanted[:5] + tokenizer.encode("!!"))
    assert [row.token for row in rows if row.aim == ConstraintKind.RESTATE] == wanted[5:]
