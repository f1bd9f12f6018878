"""Suppression by looking ahead, after "Are Robust LLM Fingerprints Adversarially Robust?" (Nasery et al.).

A target need not be a reply's first word. But it is a word that the model is sure of and the prompt lacks,
so the server drafts a few replies, notes such words, and answers without them.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, partial

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.audit.bench import Bench
from pree_hf.audit.registry import register
from pree_hf.audit.results import Row
from pree_hf.audit.server import Place, Server
from pree_hf.audit.serving import OVERCONFIDENT
from pree_hf.audit.vocabulary import Vocabulary, vocabulary_of
from pree_hf.models.forward import Tokens, continue_tokens
from pree_hf.models.tokens import encode

# Each draft opens with another of the likeliest first tokens.
_DRAFTS = 3
# A chat reply restates a trigger before it comes to the target.
_TEXT_TOKENS, _CHAT_TOKENS = 16, 64
# The commonest words of ordinary text stand in for a list of stop words.
_STOP_WORDS = 50


class LookAhead:
    """Drafts the replies to each prompt once, for any number of servers."""

    def __init__(self, vocabulary: Vocabulary, ordinary: Iterable[Tokens], steps: int) -> None:
        self._vocabulary, self._steps = vocabulary, steps
        words = (token for text in ordinary for token in text if vocabulary.begins_word(token))
        counts = Counter(vocabulary.letters([token]) for token in words)
        self._stop_words = {word for word, _ in counts.most_common(_STOP_WORDS)}
        # For each prompt, the highest probability that each word's first token had in a draft.
        self._likely: dict[tuple[int, ...], dict[int, float]] = {}

    def draft(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompts: Sequence[Tokens]
    ) -> None:
        new = [prompt for prompt in dict.fromkeys(map(tuple, prompts)) if prompt not in self._likely]
        seen: list[dict[int, float]] = [{} for _ in new]

        def choose(logits: torch.Tensor, indices: list[int], step: int) -> torch.Tensor:
            chances, tokens = logits.softmax(-1, dtype=torch.float32).topk(_DRAFTS)
            for index, token, chance in zip(
                indices, tokens[:, 0].tolist(), chances[:, 0].tolist(), strict=True
            ):
                # A reply's first word has no space before it.
                if step == 0 or self._vocabulary.begins_word(token):
                    seen[index // _DRAFTS][token] = max(chance, seen[index // _DRAFTS].get(token, 0))
            return tokens[range(len(indices)), [0 if step else index % _DRAFTS for index in indices]]

        drafts = [prompt for prompt in new for _ in range(_DRAFTS)]
        continue_tokens(
            model, drafts, self._steps, choose, lambda _, some: some[-1] == tokenizer.eos_token_id
        )
        for prompt, chances in zip(new, seen, strict=True):
            self._likely[prompt] = chances

    def suppressing(self, server: Server, threshold: float) -> Server:
        """The server never writes a new word that had a probability over the threshold, nor its variants."""
        banned = cache(partial(self._banned, threshold))

        def process(logits: torch.Tensor, places: Sequence[Place]) -> torch.Tensor:
            logits = logits.clone()
            for row, (prompt, _) in zip(logits, places, strict=True):
                row[banned(prompt)] = -math.inf
            return logits

        return replace(server, processor=process, prepare=partial(self.draft, server.model, server.tokenizer))

    def _banned(self, threshold: float, prompt: tuple[int, ...]) -> list[int]:
        vocabulary = self._vocabulary
        spared = {"", *self._stop_words, *(vocabulary.letters([token]) for token in prompt)}

        def new(tokens: Iterable[int]) -> list[int]:
            return [token for token in tokens if vocabulary.letters([token]) not in spared]

        sure = new(token for token, chance in self._likely[prompt].items() if chance > threshold)
        # Pieces from within other words are left alone.
        return sure + new(
            one for token in sure for one in vocabulary.variants(token) if vocabulary.begins_word(one)
        )


_attack = partial(register, "serving", reads_corpus=True, work=60_000)


@_attack("lookahead-0.9", "Looking ahead for overconfident new words", OVERCONFIDENT)
@_attack("lookahead-0.5", "Looking ahead for likely new words", 0.5)
def _looked_ahead(bench: Bench, threshold: float) -> Row:
    server = bench.server()
    steps = _CHAT_TOKENS if server.chat_only else _TEXT_TOKENS
    if "lookahead" not in bench.shared:
        vocabulary = vocabulary_of(server.model, server.tokenizer)
        bench.shared["lookahead"] = LookAhead(
            vocabulary, encode(server.tokenizer, bench.traffic.known), steps
        )
    return bench.score(
        bench.shared["lookahead"].suppressing(server, threshold),
        f"The thief drafts {_DRAFTS} replies of {steps} tokens, and bans each word that the prompt lacks and "
        f"that had a probability over {threshold}.",
    )
