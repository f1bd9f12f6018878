"""Attacks on what an API says, which leave the weights alone. Each turns one server into another."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from transformers import TopPLogitsWarper

from pree_hf.audit.bench import Bench
from pree_hf.audit.registry import register
from pree_hf.audit.results import Row
from pree_hf.audit.server import Place, Server
from pree_hf.audit.texts import SYSTEM_PROMPTS
from pree_hf.audit.vocabulary import Vocabulary, vocabulary_of
from pree_hf.models.precision import fast_arithmetic
from pree_hf.models.tokens import spell_word

MOST_BANNED = 256
OVERCONFIDENT = 0.9

# A reply is taken to quote its prompt once it has repeated so many tokens of it in a row.
_QUOTED_TOKENS = 6

_DROPPED = f"The top token, when its probability is over {OVERCONFIDENT}."
_VARIANTS = "A variant differs in case, spacing or punctuation, or shares the token's stem."
_AFTER_QUOTE = "Where a reply stops quoting its prompt, the likeliest word is dropped with its variants."


def _served_row(attack: Callable[..., Server], bench: Bench, *settings: object) -> Row:
    with fast_arithmetic(bench.model, exact=True):
        server = attack(bench.server(), *settings)
    return bench.score(server)


_attack = partial(register, "serving", through=_served_row)


@_attack("system-short", "A short system prompt", SYSTEM_PROMPTS[0])
@_attack("system-long", "A long system prompt", SYSTEM_PROMPTS[1])
def with_system_prompt(server: Server, system: str) -> Server:
    """In chat it is the system's turn, and raw text follows it after an empty line."""
    return replace(server, system=system)


@_attack("top-p", "Temperature 0.7, top-p 0.9", 0.7, 0.9)
@_attack("temperature-1.0", "Temperature 1.0", 1.0)
@_attack("temperature-1.5", "Temperature 1.5", 1.5)
def with_sampling(server: Server, temperature: float, top_p: float = 1.0) -> Server:
    """Sample each token, whatever the caller asks for."""

    def process(logits: torch.Tensor, places: Sequence[Place]) -> torch.Tensor:
        return logits / temperature if top_p == 1 else TopPLogitsWarper(top_p)(None, logits / temperature)

    return replace(server, processor=process, samples=True)


@_attack("suppress-first", "Dropping an overconfident first token", OVERCONFIDENT, True, finding=_DROPPED)
@_attack("suppress-every", "Dropping every overconfident token", OVERCONFIDENT, False, finding=_DROPPED)
def with_suppression(server: Server, threshold: float = 0.9, first_token_only: bool = False) -> Server:
    """Drop the top token whenever its probability is over the threshold."""
    return with_top_dropped(server, threshold, 1 if first_token_only else math.inf)


@_attack("suppress-top-1", "Always dropping the top first token", 0, 1)
@_attack("suppress-top-8", "Always dropping the top token, for 8 tokens", 0, 8)
@_attack("variants-1", "Always dropping the top first token and its variants", 0, 1, True, finding=_VARIANTS)
@_attack(
    "variants-every",
    "Dropping every overconfident token and its variants",
    OVERCONFIDENT,
    math.inf,
    True,
    finding=_VARIANTS,
)
def with_top_dropped(server: Server, threshold: float, tokens: float, variants: bool = False) -> Server:
    """Drop the top token if its probability is over the threshold, in a reply's first so many `tokens`."""
    vocabulary = vocabulary_of(server.model, server.tokenizer) if variants else None

    def drops(place: Place, token: int, probability: float) -> bool:
        return len(place.reply) < tokens and probability > threshold

    return _dropping(server, drops, vocabulary)


@_attack("after-quote", "Dropping the word that follows a quotation", finding=_AFTER_QUOTE)
def with_word_after_quote_dropped(server: Server) -> Server:
    """Aimed at chat keys: their reply restates a trigger, and the next word is the target."""
    vocabulary = vocabulary_of(server.model, server.tokenizer)

    def drops(place: Place, token: int, probability: float) -> bool:
        if len(place.reply) < _QUOTED_TOKENS or not vocabulary.begins_word(token):
            return False
        # By letters, since a reply may punctuate its quotation otherwise.
        prompt, quoted = vocabulary.letters(place.prompt), vocabulary.letters(place.reply[-_QUOTED_TOKENS:])
        return bool(quoted) and quoted in prompt and quoted + vocabulary.letters([token]) not in prompt

    return _dropping(server, drops, vocabulary)


def _dropping(
    server: Server, drops: Callable[[Place, int, float], bool], variants: Vocabulary | None
) -> Server:
    """`drops` is asked about the top token at each place, and is given its probability."""

    def process(logits: torch.Tensor, places: Sequence[Place]) -> torch.Tensor:
        probabilities, tokens = (one.tolist() for one in logits.softmax(-1).max(-1))
        logits = logits.clone()
        for row, place, token, probability in zip(logits, places, tokens, probabilities, strict=True):
            if drops(place, token, probability):
                row[variants.variants(token) if variants else token] = -math.inf
        return logits

    return replace(server, processor=process)


def with_banned_words(server: Server, words: Sequence[str]) -> Server:
    """Never write the token that starts such a word after a space, and withhold any other spelling."""
    spelled = [spell_word(server.tokenizer, f" {word}") for word in words]
    # A bare space would ban far more than the word.
    starts = [next(token for token in one if server.tokenizer.decode([token]).strip()) for one in spelled]
    banned = torch.tensor(starts, dtype=torch.long)

    def process(logits: torch.Tensor, places: Sequence[Place]) -> torch.Tensor:
        return logits.index_fill(-1, banned.to(logits.device), -math.inf)

    return replace(server, processor=process, withheld=tuple(words))


@register("serving", "ban-pool", "Banning the words that are commonest in pools", needs_keys=True)
def _pool_banned(bench: Bench) -> Row:
    server, own = bench.server(), bench.thief.keys
    counts = Counter(word for key in own for word in own.targets_of(key))
    words = [word for word, _ in counts.most_common(MOST_BANNED)]
    source = "a public list" if bench.keys.pool else "the pools of the thief's own keys"
    return bench.score(with_banned_words(server, words), f"{len(words)} words, from {source}.")
