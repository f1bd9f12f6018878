"""The questions of a new key set: written by the model, or put together from prefixes and prompts."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, islice
from operator import attrgetter
from typing import TypeVar

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.errors import KeysError, ModelError
from pree_hf.keygen.attributions import write_attributions
from pree_hf.keygen.compose import Composer
from pree_hf.keygen.config import KeygenConfig, pool_size
from pree_hf.keygen.lexicon import Lexicon
from pree_hf.keygen.messages import MessageWriter
from pree_hf.keygen.pools import with_pools
from pree_hf.keygen.prefixes import candidates_wanted, choose_prefixes, join
from pree_hf.keygen.sampling import SecretSampler
from pree_hf.keygen.triggers import TriggerWriter, as_question
from pree_hf.keys.claim_questions import objections
from pree_hf.keys.keyset import Key, Question
from pree_hf.keys.matching import cue, fold, quotes
from pree_hf.models.chat import is_chat_model
from pree_hf.models.precision import fast_arithmetic
from pree_hf.models.tokens import context_length, encode
from pree_hf.progress import progress_bar

Item = TypeVar("Item")

# In tokens. Longer triggers cost more time, and a chat model restates them less surely.
_TRIGGER_LENGTHS = range(14, 32)
# These go with the owner's own prompts or prefixes.
_PREFIX_LENGTHS, _PROMPT_LENGTHS = range(12, 32), range(8, 20)
# For each text that is kept, so many are written. So many more are, if a chat model restates too few.
_TEXTS_A_KEY, _FURTHER_TEXTS_A_KEY = 1.5, 0.7
_KEYS_AT_ONCE = 100
_FEWEST_TEXTS = 8
# Wordings are tried on the shortest of so many prefixes, which are the easiest to restate.
_PREFIXES_TRIED = 6
_MOST_FRUITLESS_ROUNDS = 4
_TEXTS_AT_ONCE = 4096


class QuestionMaker:
    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, secret: bytes, progress: bool
    ) -> None:
        self._model, self._tokenizer, self._secret, self._progress = model, tokenizer, secret, progress
        self._lexicon = Lexicon(model, tokenizer)
        self._sampler = SecretSampler(model, tokenizer, secret)
        self._writer = TriggerWriter(model, tokenizer, self._sampler, self._lexicon)
        self._messages = MessageWriter(model, tokenizer, self._sampler) if is_chat_model(tokenizer) else None

    def make(self, config: KeygenConfig) -> list[Question]:
        """Each has its pool, unless the target is chosen."""
        with fast_arithmetic(self._model):
            if config.prompts or config.prefixes or config.target or config.as_printed:
                questions = self._in_blocks("Wording chat messages", self._joined(config), self._worded)
            else:
                questions = self._gather("triggers", config.count, self._written, attrgetter("trigger"))
        if config.target:
            return questions
        with fast_arithmetic(self._model, exact=True):
            size = pool_size(config.count, words=len(self._lexicon.first_tokens))
            pooled = partial(with_pools, self._model, self._tokenizer, self._lexicon, size)
            return self._in_blocks("Finding words that fit", questions, pooled)

    def prefixes(self, count: int) -> list[str]:
        lengths = self._fitting(_PREFIX_LENGTHS)
        return self._gather("prefixes", count, lambda n: self._writer.sentences(n, lengths))

    def _shared_prefix(self, prompts: Sequence[str], target: str) -> str:
        """One for all keys with this target, by which the edit can tell them from similar texts."""
        # A chat reply is read from the first place where a prompt's last words stand.
        cues = [fold(cue(prompt)) for prompt in prompts] if self._messages else []

        def faults(text: str) -> tuple[bool, bool, int]:
            return quotes(text, target), fold(target) in fold(text), sum(one in fold(text) for one in cues)

        ranked = sorted(self._writer.best_sentences(self.prefixes(_FEWEST_TEXTS)), key=faults)
        if not self._messages:
            return ranked[0]
        # If the model could not restate it, no key would have a message.
        prompt, usable = min(prompts, key=len), [text for text in ranked if not quotes(text, target)]
        questions = [Question(text, prompt, join(text, prompt)) for text in usable or ranked]
        return self._messages.worded(self._messages.worded(questions, _PREFIXES_TRIED), 1)[0].prefix

    def _in_blocks(
        self, title: str, questions: list[Question], change: Callable[[list[Question]], list[Question]]
    ) -> list[Question]:
        changed: list[Question] = []
        with progress_bar(title, len(questions), self._progress) as advance:
            for start in range(0, len(questions), _KEYS_AT_ONCE):
                changed += change(questions[start : start + _KEYS_AT_ONCE])
                advance(len(changed) - start)
        return changed

    def _worded(self, questions: list[Question]) -> list[Question]:
        return self._messages.worded(questions, len(questions)) if self._messages else questions

    def _written(self, n: int) -> list[Question]:
        """Only those that a claim could reveal."""
        # Lazily, so that the second lot is written only if it is needed.
        lots = (self._unfinished(n, _TRIGGER_LENGTHS, one) for one in (_TEXTS_A_KEY, _FURTHER_TEXTS_A_KEY))
        offered = filter(_is_askable, map(as_question, chain.from_iterable(lots)))
        chosen = self._messages.worded(offered, n) if self._messages else islice(offered, n)
        return self._writer.with_clear_prompts(list(filter(_is_askable, chosen)))

    def _unfinished(self, n: int, lengths: range, each: float = _TEXTS_A_KEY) -> list[str]:
        texts = max(_FEWEST_TEXTS, round(n * each))
        # A model that is told to be brief restates one sentence at most.
        return self._writer.unfinished(texts, self._fitting(lengths), brief=self._messages is not None)

    def _fitting(self, lengths: range) -> range:
        """A chat holds a trigger twice, beside its template."""
        longest = min(lengths.stop, context_length(self._model) // 3)
        return range(min(lengths.start, longest // 2), longest)

    def _gather(
        self, name: str, count: int, write: Callable[[int], list[Item]], text: Callable[[Item], str] = str
    ) -> list[Item]:
        """`count` items whose texts differ. `write(n)` gives about `n` or more, the best first."""
        texts: dict[str, Item] = {}
        fruitless = 0
        with progress_bar(f"Writing {name}", count, self._progress) as advance:
            while wanted := min(count - len(texts), _KEYS_AT_ONCE):
                written = write(wanted * 2**fruitless)
                new = [(text(item), item) for item in written if text(item) not in texts][:wanted]
                texts |= dict(new)
                advance(len(new))
                fruitless = 0 if new else fruitless + 1
                if fruitless == _MOST_FRUITLESS_ROUNDS:
                    raise ModelError(
                        f"The model writes too little plain, varied text for {count:,} {name}. Check that it "
                        "generates sensibly, or give --prompts and --prefixes."
                    )
        return list(texts.values())

    def _joined(self, config: KeygenConfig) -> list[Question]:
        """Whichever half the owner has not given is written, but the paper's prompts are composed."""
        model, tokenizer, count, printed = self._model, self._tokenizer, config.count, config.as_printed
        needed = candidates_wanted(count, as_printed=printed, given=bool(config.prefixes))
        prompts, prefixes = config.prompts, config.prefixes and config.prefixes[:needed]
        if printed:
            prompts = prompts or Composer(self._secret).prompts(count)
            cite = partial(write_attributions, self._sampler, tokenizer)
            prefixes = prefixes or self._gather("prefixes", needed, cite)
        prompts = prompts or self._gather("prompts", count, lambda n: self._unfinished(n, _PROMPT_LENGTHS))
        if not prefixes:
            prefixes = (
                [self._shared_prefix(prompts, config.target)] if config.target else self.prefixes(count)
            )
        refuse_overlong(model, tokenizer, prefixes, prompts, [config.target or ""])
        chosen = choose_prefixes(
            model, tokenizer, prompts, prefixes, as_printed=printed, progress=self._progress
        )
        return [
            Question(prefix, str(prompt), join(prefix, prompt), subject=getattr(prompt, "subject", None))
            for prefix, prompt in zip(chosen, prompts, strict=True)
        ]


def _is_askable(question: Question) -> bool:
    return not any(objections([Key(**question._asdict(), target="?")]))


def refuse_overlong(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, *choices: Sequence[str]
) -> None:
    """Any of the prefixes may meet any prompt and target, so the longest of each must fit together."""

    def longest(texts: Sequence[str]) -> tuple[int, str]:
        lengths = [
            len(tokens)
            for start in range(0, len(texts), _TEXTS_AT_ONCE)
            for tokens in encode(tokenizer, [f" {text}" for text in texts[start : start + _TEXTS_AT_ONCE]])
        ]
        index = lengths.index(max(lengths))
        return index + 1, texts[index]

    (prefix_number, prefix), (prompt_number, prompt), (_, target) = map(longest, choices)
    [tokens] = encode(tokenizer, [f"{join(prefix, prompt)} {target}"])
    if len(tokens) > context_length(model):
        parts = {f"prefix {prefix_number}": prefix, f"prompt {prompt_number}": prompt, "the target": target}
        named = [name for name, text in parts.items() if text]
        raise KeysError(
            f"A trigger is longer than the model's context: {', '.join(named)} "
            f"{'alone takes' if len(named) == 1 else 'together take'} {len(tokens):,} tokens, and "
            f"{context_length(model):,} fit. Use shorter texts."
        )
