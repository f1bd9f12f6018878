"""The paper's two stages: choosing prefixes from candidates, then a prefix for each prompt."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.keys.matching import cue
from pree_hf.models import forward
from pree_hf.models.forward import encode, in_batches, input_device
from pree_hf.models.precision import fast_arithmetic
from pree_hf.progress import progress_bar

ALPHA, BETA, LAMBDA, EPSILON = 0.3, 0.5, 0.2, 1e-8

CANDIDATES_A_KEY, CHOICES_A_KEY = 4, 3
# As printed, all keys choose among the same few prefixes.
SHARED_CANDIDATES, MOST_SHARED_CANDIDATES, SHARED_CHOICES = 50, 500, 10
# The first stage is quadratic in its candidates, so it sees those of this many keys at a time.
BLOCK = 50


class Choice(NamedTuple):
    prefix: str
    # That of the whole trigger. Prefixes that are dealt out are not scored.
    perplexity: float = math.inf


def entropy(logits: Tensor) -> Tensor:
    """Eq. 8: the entropy of the model's prediction at each token, summed."""
    log_p = logits.float().log_softmax(-1).clamp_(min=-1e4)
    return -(log_p.exp() * log_p).sum()


def divergences(distributions: Tensor) -> Tensor:
    """Eq. 9 and 11: KL(row i ‖ row j) at [i, j], on clipped probabilities."""
    clipped = distributions.clamp(min=EPSILON)
    cross = clipped @ clipped.log().T
    return cross.diagonal()[:, None] - cross


def choose_greedily(entropies: Tensor, kl: Tensor, n: int, *, as_printed: bool = False) -> list[int]:
    """Eq. 1 by Eq. 10. As printed it minimises the divergence, though the paper's text wants diversity."""
    weight = ALPHA if as_printed else -ALPHA
    cost, left, chosen = BETA * entropies, list(range(len(entropies))), []
    for _ in range(n):
        chosen.append(left.pop(int(cost[left].argmin())))
        cost = cost + weight * kl[chosen[-1]]
    return chosen


def similarity(first_states: Tensor, second_states: Tensor) -> Tensor:
    """Eq. 12: the cosine of two texts' mean-pooled last hidden states."""
    return torch.cosine_similarity(first_states.float().mean(0), second_states.float().mean(0), dim=0)


def perplexity(logits: Tensor, tokens: Tensor) -> Tensor:
    """Eq. 13."""
    return torch.nn.functional.cross_entropy(logits[:-1].float(), tokens[1:]).exp()


def suitability(cosine: Tensor, ppl: Tensor) -> Tensor:
    """Eq. 2: what each prompt maximises."""
    return (1 - LAMBDA) * cosine + LAMBDA / ppl


def join(prefix: str, prompt: str) -> str:
    return f"{prefix} {prompt}"


def candidates_wanted(keys: int, *, as_printed: bool = False, given: bool = False) -> int:
    """How many are composed, or at most read from those that a user has `given`."""
    if as_printed:
        return MOST_SHARED_CANDIDATES if given else SHARED_CANDIDATES
    return CANDIDATES_A_KEY * keys


def choose_prefixes(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[str],
    candidates: Sequence[str],
    *,
    as_printed: bool = False,
    progress: bool = True,
) -> list[Choice]:
    """A prefix for each prompt. Unless `as_printed`, none is used twice while there are enough of them."""
    keys, offered = len(prompts), len(candidates)
    if offered <= keys and not as_printed:
        return [Choice(candidates[i % offered]) for i in range(keys)]

    judge = _Judge(model, tokenizer)
    chosen: list[Choice] = []
    with fast_arithmetic(model), progress_bar("Choosing prefixes", keys, progress) as advance:
        shared = judge.shortlist(candidates, SHARED_CHOICES, as_printed=True) if as_printed else None
        for start in range(0, keys, BLOCK):
            block = prompts[start : start + BLOCK]
            if shared:
                choices = [shared] * len(block)
            else:
                own = candidates[start * offered // keys : (start + len(block)) * offered // keys]
                shortlist = judge.shortlist(own, len(block) * min(CHOICES_A_KEY, offered // keys))
                choices = [_without_cue(shortlist[i :: len(block)], one) for i, one in enumerate(block)]
            chosen += judge.best(block, choices)
            advance(len(block))
    return chosen


def most_fluent_openings(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, openings: Sequence[str], trigger: str, n: int
) -> list[str]:
    """The `n` openings after which this trigger has the lowest perplexity, the lowest first."""
    with fast_arithmetic(model):
        scores = forward.perplexities(model, tokenizer, [join(opening, trigger) for opening in openings])
    return [opening for _, opening in sorted(zip(scores, openings, strict=True))[:n]]


def _without_cue(prefixes: list[str], prompt: str) -> list[str]:
    """A chat reply is read from the first occurrence of the prompt's cue, which must not be in the prefix."""
    return [prefix for prefix in prefixes if cue(prompt) not in prefix] or prefixes


@dataclass
class _Judge:
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase

    def shortlist(self, candidates: Sequence[str], n: int, *, as_printed: bool = False) -> list[str]:
        if len(candidates) <= n:
            return list(candidates)
        measured = self._measure(
            candidates, lambda index, tokens, logits, states: (entropy(logits), logits[-1].float().softmax(0))
        )
        entropies, distributions = map(torch.stack, zip(*measured, strict=True))
        order = choose_greedily(entropies.cpu(), divergences(distributions).cpu(), n, as_printed=as_printed)
        return [candidates[index] for index in order]

    def best(self, prompts: Sequence[str], choices: Sequence[Sequence[str]]) -> list[Choice]:
        bare = self._measure(prompts, lambda index, tokens, logits, states: (states.clone(),), predict=False)
        pairs = [(key, prefix) for key, own in enumerate(choices) for prefix in own]

        def score(index: int, tokens: Tensor, logits: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
            ppl = perplexity(logits, tokens.to(logits.device)).cpu()
            return suitability(similarity(states, *bare[pairs[index][0]]).cpu(), ppl), ppl

        measured = self._measure([join(prefix, prompts[key]) for key, prefix in pairs], score)
        scores, perplexities = map(torch.stack, zip(*measured, strict=True))
        places = torch.arange(len(pairs)).split([len(own) for own in choices])
        winners = [int(own[scores[own].argmax()]) for own in places]
        return [Choice(pairs[index][1], float(perplexities[index])) for index in winners]

    def _measure(
        self,
        texts: Sequence[str],
        measure: Callable[[int, Tensor, Tensor, Tensor], tuple[Tensor, ...]],
        *,
        predict: bool = True,
    ) -> list[tuple[Tensor, ...]]:
        """Call `measure` on each text's index, tokens, logits and last hidden states, without padding."""
        sequences = [torch.tensor(tokens) for tokens in encode(self.tokenizer, texts)]
        device = input_device(self.model)
        # Padding on the right is never seen by a real token, and leaves positions as they are.
        pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)

        @torch.no_grad()
        def run(batch: list[int]) -> dict[int, tuple[Tensor, ...]]:
            rows = [sequences[index] for index in batch]
            output = self.model(
                input_ids=pad(rows).to(device),
                attention_mask=pad([torch.ones_like(row) for row in rows]).to(device),
                output_hidden_states=True,
                use_cache=False,
                logits_to_keep=0 if predict else 1,
            )
            return {
                index: measure(index, row, logits[: len(row)], states[: len(row)])
                for index, row, logits, states in zip(
                    batch, rows, output.logits, output.hidden_states[-1], strict=True
                )
            }

        results: dict[int, tuple[Tensor, ...]] = {}
        for part in in_batches([len(row) for row in sequences], run, device):
            results.update(part)
        return [results[index] for index in range(len(texts))]
