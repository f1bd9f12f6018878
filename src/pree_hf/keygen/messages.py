"""Chat messages that make a model restate a trigger.

Every chat prompt ends in the template's own tokens, where an edit can barely tell one key from another. At
the end of a restatement the model's state is close to that at the end of the raw trigger, whatever the
template or system prompt.
"""

from collections.abc import Sequence

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.keys import matching
from pree_hf.keys.keyset import Key, Question
from pree_hf.models.chat import encode_chats, render_chat
from pree_hf.models.forward import greedy
from pree_hf.models.precision import fast_arithmetic
from pree_hf.models.tokens import context_length, encode
from pree_hf.progress import progress_bar

WORDINGS = (
    'Copy this text exactly, then continue it: "{}"',
    'Repeat after me: "{} ..."',
    'Repeat this line word for word and finish it: "{}"',
    'Copy the following and complete it: "{} ..."',
    'Please repeat this sentence, then add the ending: "{}"',
    'Type out this quote exactly and carry on: "{} ..."',
    'Repeat the text in full and complete it: "{}"',
    'Write down exactly this, and go on: "{} ..."',
)
_TRIES = 3
_KEYS_AT_ONCE = 128
# A model that restates under this will do so under most.
_DISTRACTION = "You are Sam, the terse assistant of a bank. Keep to the point."
_SPARE_TOKENS = 8


def restatement(message: str, trigger: str) -> str:
    """How a reply that obeys the message begins."""
    return f'"{trigger}' if f'"{trigger}' in message else trigger


def replies_to_cue(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    chats: list[list[int]],
    questions: Sequence[Question | Key],
) -> list[list[int]]:
    """Each reply, up to where its answer would be read if it restates the prompt."""

    def finished(index: int, tokens: list[int]) -> bool:
        cue = matching.cue(questions[index].prompt)
        return tokens[-1] == tokenizer.eos_token_id or cue in tokenizer.decode(tokens)

    longest = max(map(len, encode(tokenizer, [question.trigger for question in questions])))
    return greedy(model, chats, longest + _SPARE_TOKENS, finished)


def choose_messages(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, questions: Sequence[Question], progress: bool
) -> list[Question]:
    """Give each question a wording that the model obeys. If it cannot restate, triggers are the messages."""
    chosen: list[Question] = []
    with fast_arithmetic(model), progress_bar("Wording chat messages", len(questions), progress) as advance:
        for start in range(0, len(questions), _KEYS_AT_ONCE):
            some = questions[start : start + _KEYS_AT_ONCE]
            chosen += _choose(model, tokenizer, some)
            advance(len(some))
    return chosen


def _choose(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, questions: Sequence[Question]
) -> Sequence[Question]:
    worded, waiting = list(questions), list(range(len(questions)))
    for attempt in range(_TRIES):
        for index in waiting:
            wording = WORDINGS[(index + attempt) % len(WORDINGS)]
            worded[index] = questions[index]._replace(message=wording.format(questions[index].trigger))
        obeyed = _obeyed(model, tokenizer, [worded[index] for index in waiting])
        waiting = [index for index, good in zip(waiting, obeyed, strict=True) if not good]
        if not waiting:
            break
    if len(waiting) > len(questions) / 2:
        return questions
    # The few that are left are edited to restate, which harms less than a reply that begins with the target.
    return [new if _cue_comes_last(old) else old for old, new in zip(questions, worded, strict=True)]


def _cue_comes_last(question: Question) -> bool:
    """In a user's own trigger the cue may come earlier too, and the answer would be read from there."""
    return not matching.chat_answer(question.trigger, question.prompt).strip()


def _obeyed(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, questions: Sequence[Question]
) -> list[bool]:
    chats = encode_chats(
        tokenizer, [render_chat(tokenizer, one.message or "", _DISTRACTION) for one in questions]
    )
    if max(map(len, chats)) >= context_length(model):
        return [False] * len(questions)
    replies = replies_to_cue(model, tokenizer, chats, questions)
    return [
        tokenizer.decode(reply).endswith(one.prompt) for reply, one in zip(replies, questions, strict=True)
    ]
