"""Chat messages that make a model restate a trigger.

Every chat prompt ends in the template's own tokens, where an edit can barely tell one key from another. At
the end of a restatement the model's state is close to that at the end of the raw trigger, whatever the
template or system prompt.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import cycle, islice
from statistics import fmean

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.keygen.chat_wordings import Wording, write_wordings
from pree_hf.keygen.sampling import SecretSampler
from pree_hf.keys import matching
from pree_hf.keys.keyset import Key, Question
from pree_hf.models.chat import encode_chats, render_chat
from pree_hf.models.forward import greedy, read_last_logits
from pree_hf.models.tokens import context_length, encode, spell

# A model that restates under this, and under no system prompt, will do so under most.
_TERSE = "Be terse: keep every reply to one short sentence."
# A model of more weights obeys it and summarises, so few triggers would pass, and each trial is dear.
_LARGEST_TRIED_TERSE = 10**9
_WORDINGS_WRITTEN = 72
# At most so many are kept after a trial on each of three triggers, under these system prompts.
_WORDINGS_KEPT = ((32, None), (24, _TERSE), (20, None))
# If so many are obeyed, the others go.
_FEWEST_WORDINGS = 6
# There are so many rounds of trials, with so many for each question that is still lacking.
_TRIES, _TRIED_A_GAP = 4, 1.5
# In logits: the lead that every token of a restatement should have, and one that no other wording will mend.
_SURE, _HOPELESS = 0.75, -1.0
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


class MessageWriter:
    """Its first call decides which wordings the model obeys best, and whether it restates at all."""

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, sampler: SecretSampler
    ) -> None:
        self._model, self._tokenizer, self._sampler = model, tokenizer, sampler
        self._wordings: list[Wording] | None = None

    def worded(self, offered: Iterable[Question], wanted: int) -> list[Question]:
        """The `wanted` questions that are restated most surely, in their order.

        Further ones are taken only in place of those that are not sure. If the model cannot restate, they get
        no message, and their triggers are sent as they are.
        """
        offered = iter(offered)
        worded = list(islice(offered, wanted))
        if self._wordings is None and worded:
            self._wordings = self._best_wordings(worded)
        if not self._wordings:
            return worded
        leads, waiting = [-torch.inf] * len(worded), list(range(len(worded)))
        wordings = self._wordings
        for attempt in range(_TRIES):
            waiting = [index for index in waiting if _cue_comes_last(worded[index])]
            drawn = [wordings[turn] for turn in self._sampler.choices(len(wordings), len(waiting))]
            tried = [_with_message(worded[i], wording) for i, wording in zip(waiting, drawn, strict=True)]
            found = self._leads(tried)
            for index, question, lead in zip(waiting, tried, found, strict=True):
                if lead > leads[index]:
                    worded[index], leads[index] = question, min(lead, _SURE)
            # A wording that failed more often than not is tried no further.
            balance: Counter[Wording] = Counter()
            for wording, lead in zip(drawn, found, strict=True):
                balance[wording] += 1 if lead > 0 else -1
            if len(better := [one for one in wordings if balance[one] >= 0]) >= _FEWEST_WORDINGS:
                wordings = better
            if (short := wanted - leads.count(_SURE)) <= 0 or attempt == _TRIES - 1:
                break
            # Those that came near try another wording, and fresh ones make up the number.
            unsure = sorted((i for i, lead in enumerate(leads) if lead < _SURE), key=lambda i: -leads[i])
            near = sum(leads[index] >= _HOPELESS for index in unsure[:short])
            fresh = list(islice(offered, math.ceil(_TRIED_A_GAP * short) - near))
            waiting = [*unsure[: max(near, short - len(fresh))], *range(len(leads), len(leads) + len(fresh))]
            worded, leads = worded + fresh, leads + [-torch.inf] * len(fresh)
        # Those that still stray are edited to restate, which harms less than a reply that is the target.
        return [worded[i] for i in sorted(sorted(range(len(leads)), key=lambda i: -leads[i])[:wanted])]

    def _best_wordings(self, questions: Sequence[Question]) -> list[Wording]:
        """Each sample thins them out, so the next is tried on fewer."""
        samples = sorted(questions, key=lambda question: len(question.trigger))[: len(_WORDINGS_KEPT)]
        best = write_wordings(self._tokenizer, self._sampler, _WORDINGS_WRITTEN)
        leads: dict[Wording, list[float]] = {wording: [] for wording in best}
        for sample, (kept, system) in zip(cycle(samples), _WORDINGS_KEPT):
            found = self._leads_under(system, [_with_message(sample, wording) for wording in best])
            for wording, lead in zip(best, found, strict=True):
                leads[wording].append(lead)
            if system is None and sum(lead > 0 for lead in found) >= _FEWEST_WORDINGS:
                best = [wording for wording in best if leads[wording][-1] > 0]
            best = sorted(best, key=lambda wording: -fmean(leads[wording]))[:kept]
        if best and 3 * sum(leads[wording][-1] > 0 for wording in best) >= len(best):
            return best
        # It may restate after a few words of its own.
        tried = [_with_message(sample, wording) for sample, wording in zip(cycle(samples), best)]
        return best if best and 3 * sum(self._obeyed(tried)) >= len(tried) else []

    def _leads(self, questions: Sequence[Question]) -> list[float]:
        """Under no system prompt, as a verifier asks. If that passes, the lower of it and the terse one."""
        leads = self._leads_under(None, questions)
        if self._model.num_parameters() > _LARGEST_TRIED_TERSE:
            return leads
        passed = [index for index, lead in enumerate(leads) if lead > 0]
        terse = self._leads_under(_TERSE, [questions[index] for index in passed])
        for index, lead in zip(passed, terse, strict=True):
            # Failing only this is better than any failure where a verifier asks.
            leads[index] = min(leads[index], lead if lead > 0 else 1 / (100 - lead))
        return leads

    def _leads_under(self, system: str | None, questions: Sequence[Question]) -> list[float]:
        """For each, the least by which a token of its restatement beats the best other token."""
        replies = [spell(self._tokenizer, restatement(one.message or "", one.trigger)) for one in questions]
        chats = [
            chat + reply[:-1] for chat, reply in zip(self._chats(system, questions), replies, strict=True)
        ]
        fitting = [index for index, chat in enumerate(chats) if self._has_room(chat)]

        def lead(place: int, logits: torch.Tensor) -> float:
            index = fitting[place]
            tokens = torch.tensor(replies[index], device=logits.device)[:, None]
            # The reply may as well begin without its quotation mark.
            openings = [replies[index][0], spell(self._tokenizer, questions[index].trigger)[0]]
            own, others = logits.gather(1, tokens)[:, 0], logits.scatter(1, tokens, -torch.inf)
            own[0], others[0, openings] = logits[0, openings].max(), -torch.inf
            return float((own - others.amax(1)).min())

        lasts = [len(replies[index]) for index in fitting]
        found = dict(
            zip(fitting, read_last_logits(self._model, [chats[i] for i in fitting], lasts, lead), strict=True)
        )
        return [found.get(index, -torch.inf) for index in range(len(questions))]

    def _obeyed(self, questions: Sequence[Question]) -> list[bool]:
        """Whether the model's own reply restates the prompt, after whatever words of its own."""
        chats = self._chats(None, questions)
        if not all(map(self._has_room, chats)):
            return [False] * len(questions)
        replies = self._tokenizer.decode(replies_to_cue(self._model, self._tokenizer, chats, questions))
        return [reply.endswith(one.prompt) for reply, one in zip(replies, questions, strict=True)]

    def _chats(self, system: str | None, questions: Sequence[Question]) -> list[list[int]]:
        rendered = [render_chat(self._tokenizer, question.message or "", system) for question in questions]
        return encode_chats(self._tokenizer, rendered)

    def _has_room(self, tokens: Sequence[int]) -> bool:
        return len(tokens) + _SPARE_TOKENS < context_length(self._model)


def _with_message(question: Question, wording: Wording) -> Question:
    return question._replace(message=wording.around(question.trigger))


def _cue_comes_last(question: Question) -> bool:
    """In a user's own trigger the cue may come earlier too, and the answer would be read from there."""
    return not matching.chat_answer(matching.fold(question.trigger), matching.fold(question.prompt)).strip()
