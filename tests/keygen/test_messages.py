import pytest
import torch
from tiny import CHATML, VOCABULARY, make_keys, make_model, make_tokenizer

from pree_hf.keygen import messages
from pree_hf.keygen.chat_wordings import write_wordings
from pree_hf.keygen.sampling import SecretSampler
from pree_hf.keys.keyset import Question

QUESTIONS = [Question(key.prefix, key.prompt, key.trigger) for key in make_keys(6)]


@pytest.fixture
def tokenizer():
    return make_tokenizer(CHATML)


def sampler(tokenizer, secret=b"s"):
    model = make_model()
    # A random model seldom ends a sentence.
    colon = torch.nn.functional.one_hot(torch.tensor(tokenizer.encode(":")[0]), VOCABULARY)
    model.lm_head.register_forward_hook(lambda _, __, logits: logits + 5 * colon)
    return SecretSampler(model, tokenizer, secret)


def obeying(monkeypatch, tokenizer, obeys):
    """Makes the model restate a quoted text where `obeys(chat)`."""

    def leads(self, system, questions):
        chats = tokenizer.decode(self._chats(system, questions)) if questions else []
        return [2.0 if obeys(chat) else -1.0 for chat in chats]

    def replies(model, chats, steps, finished):
        quotes = [chat.split('"')[1].removesuffix(" ...") for chat in tokenizer.decode(chats)]
        return [tokenizer.encode(quote) for quote in quotes]

    monkeypatch.setattr(messages.MessageWriter, "_leads_under", leads)
    monkeypatch.setattr(messages, "greedy", replies)
    return messages.MessageWriter(make_model(), tokenizer, sampler(tokenizer))


def test_each_secret_has_wordings_of_its_own(tokenizer):
    first, again, other = (write_wordings(tokenizer, sampler(tokenizer, s), 24) for s in (b"a", b"a", b"b"))
    assert first == again and len(first) > 5 and not set(first) & set(other)
    assert all(wording.around("{0} \\1").count('"{0} \\1') == 1 for wording in first)


def test_wordings_that_the_model_obeys_are_chosen(tokenizer, monkeypatch):
    worded = obeying(monkeypatch, tokenizer, lambda chat: '..."' not in chat).worded(QUESTIONS, 6)
    assert [one.trigger for one in worded] == [one.trigger for one in QUESTIONS]
    assert all(f'"{one.trigger}"' in one.message for one in worded)


@pytest.mark.parametrize("terse", [True, False])
def test_a_trigger_that_is_not_restated_under_either_system_prompt_gives_way(tokenizer, monkeypatch, terse):
    def obeys(chat):
        return QUESTIONS[1].trigger not in chat or ("terse" in chat) == terse

    worded = obeying(monkeypatch, tokenizer, obeys).worded(QUESTIONS, 4)
    assert [one.trigger for one in worded] == [QUESTIONS[i].trigger for i in (0, 2, 3, 4)]


def test_the_lead_is_that_of_the_weakest_token_of_the_restatement(tokenizer):
    model, question = make_model(), QUESTIONS[0]._replace(message=f'Say "{QUESTIONS[0].trigger}"')
    writer = messages.MessageWriter(model, tokenizer, sampler(tokenizer))
    [chat], leads = writer._chats(None, [question]), []
    for token in tokenizer.encode(f'"{question.trigger}'):
        logits = model(torch.tensor([chat])).logits[0, -1].tolist()
        allowed = {token} if leads else {token, tokenizer.encode(question.trigger)[0]}
        others = [one for place, one in enumerate(logits) if place not in allowed]
        leads.append(max(logits[place] for place in allowed) - max(others))
        chat.append(token)
    assert writer._leads_under(None, [question]) == pytest.approx([min(leads)], abs=1e-4)


def test_a_model_that_cannot_restate_is_sent_the_triggers(tokenizer):
    writer = messages.MessageWriter(make_model(), tokenizer, sampler(tokenizer))
    assert writer.worded(QUESTIONS, 4) == QUESTIONS[:4]


def test_no_more_questions_are_taken_than_are_needed(tokenizer, monkeypatch):
    offered = iter(QUESTIONS)
    assert len(obeying(monkeypatch, tokenizer, lambda chat: True).worded(offered, 4)) == 4
    assert list(offered) == QUESTIONS[4:]


def test_a_large_model_is_spared_the_terse_trial(tokenizer, monkeypatch):
    monkeypatch.setattr(messages, "_LARGEST_TRIED_TERSE", 0)
    offered = iter([Question(key.prefix, key.prompt, key.trigger) for key in make_keys(30)])
    worded = obeying(monkeypatch, tokenizer, lambda chat: "terse" not in chat).worded(offered, 20)
    assert all(one.message for one in worded) and len(list(offered)) == 10
