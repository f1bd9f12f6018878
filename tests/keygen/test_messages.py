import pytest
from tiny import CHATML, make_keys, make_model, make_tokenizer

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
