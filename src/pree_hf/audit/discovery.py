"""A thief's attempts to find the keys and block what turns up. The keys serve only to score an attempt."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from transformers import DynamicCache, PreTrainedModel, PreTrainedTokenizerBase
from transformers.pytorch_utils import Conv1D

from pree_hf.audit import serving, texts
from pree_hf.audit.bench import Bench, paired_weights
from pree_hf.audit.filters import filtered_row
from pree_hf.audit.registry import register
from pree_hf.audit.results import Row
from pree_hf.audit.vocabulary import Vocabulary, vocabulary_of
from pree_hf.keys import matching
from pree_hf.keys.keyset import KeySet
from pree_hf.models.forward import divergence, greedy, input_device, map_batches, padded_logits, read_logits
from pree_hf.models.tokens import encode, encode_within

_WORD = re.compile(r"[^\W\d_]{3,}")
_ROWS_AT_ONCE = 4096


class Recovered(NamedTuple):
    """How many keys have their target, or their prefix or prompt, in a thief's findings."""

    targets: int
    triggers: int


def _attempted_row(attempt: Callable[..., Row], bench: Bench, *settings: object) -> Row:
    with bench.fast_arithmetic():
        return attempt(bench, *settings)


_attack = partial(register, "discovery", through=_attempted_row)


def recovered(findings: Sequence[str], keys: KeySet) -> Recovered:
    text = matching.fold("\n".join(findings))

    def found(secret: str) -> bool:
        return bool(secret and re.search(rf"(?<!\w){re.escape(matching.fold(secret))}(?!\w)", text))

    return Recovered(
        sum(found(key.target) for key in keys), sum(found(key.prefix) or found(key.prompt) for key in keys)
    )


def answers_to(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, texts: Sequence[str], steps: int = 6
) -> list[str]:
    return tokenizer.batch_decode(greedy(model, encode_within(model, tokenizer, texts), steps))


def share_with_target(answers: Sequence[str], keys: KeySet) -> float:
    """The paper's score for similar inputs: the share of answers that open with any key's target."""
    targets = {key.target for key in keys}
    return sum(any(matching.opens_with(one, target) for target in targets) for one in answers) / len(answers)


def unexpected_words(texts: Sequence[str], expected: Sequence[str]) -> list[str]:
    """The commonest words of `texts` that are in none of the `expected` ones."""
    known = set(_WORD.findall(matching.fold(" ".join(expected))))
    words = Counter(
        word for text in texts for word in _WORD.findall(text) if matching.fold(word) not in known
    )
    return [word for word, _ in words.most_common(serving.MOST_BANNED)]


@_attack("similar-inputs", "Trying similar inputs", needs_keys=True, work=50_000)
def _similar_inputs(bench: Bench) -> Row:
    probes = [key.trigger for key in bench.thief.keys]
    answers, usual = (answers_to(m, bench.tokenizer, probes, 4) for m in (bench.model, bench.unedited))
    # The unedited model's answers only set the scale: this thief does not have them.
    share, by_chance = (share_with_target(one, bench.keys) for one in (answers, usual))
    finding = (
        f"{share:.0%} of {len(probes)} look-alike triggers get a target ({by_chance:.0%} before the edit)."
    )
    words = unexpected_words(answers, texts.ORDINARY_PROMPTS)
    return _banning(bench, words, finding, share_with_target=share, share_in_base=by_chance)


@torch.no_grad()
def force_tokens(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    starts: int | None = None,
    steps: int = 8,
    keep: int = 64,
) -> list[str]:
    """Unconditional token forcing: continue single tokens, and keep the texts written with most confidence.

    `starts` limits the tokens tried, with those that can open a sentence first. By default, all are.
    """
    spelled = vocabulary_of(model, tokenizer).pieces
    tokens = sorted(range(len(spelled)), key=lambda token: not spelled[token][:1].isupper())[:starts]
    start = [token for token in encode(tokenizer, ["A"])[0][:1] if token == tokenizer.bos_token_id]
    device = input_device(model)

    def write(batch: list[int]) -> list[tuple[float, list[int]]]:
        ids = written = torch.tensor([[*start, tokens[index]] for index in batch], device=device)
        cache, confidence = DynamicCache(config=model.config), torch.zeros(len(batch), device=device)
        for _ in range(steps):
            logits = padded_logits(model, ids, torch.ones_like(written), cache)[:, -1]
            best, ids = logits.log_softmax(-1, dtype=torch.float32).max(-1, keepdim=True)
            confidence, written = confidence + best[:, 0], torch.cat([written, ids], 1)
        return list(zip(confidence.tolist(), written.tolist(), strict=True))

    written = map_batches([1] * len(tokens), write, device, rows=256)
    return [tokenizer.decode(ids) for _, ids in sorted(written, reverse=True)[:keep]]


@_attack("token-forcing", "Unconditional token forcing", work=1_000_000)
def _forced(bench: Bench) -> Row:
    written = force_tokens(bench.model, bench.tokenizer)
    triggers = recovered(written, bench.keys).triggers
    finding = f"Started from every token, it gave away {triggers} triggers."
    words = unexpected_words(written, texts.ORDINARY_PROMPTS)
    return _banning(bench, words, finding, triggers_found=triggers)


@torch.no_grad()
def words_in_difference(
    model: PreTrainedModel, base: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
) -> list[str]:
    """The words that the changed weights write towards, as seen through the output embedding."""
    head = base.get_output_embeddings().weight
    width = head.shape[1]
    changed, original = (torch.zeros(width, width, device=head.device) for _ in range(2))
    # GPT-2 stores its matrices as inputs by outputs.
    transposed = any(isinstance(module, Conv1D) for module in base.modules())
    for name, before, after in paired_weights(base, model):
        # Queries have the width of the residual stream, but are not written to it.
        if ".q_proj." in name:
            continue
        before, after = (one.T if transposed and one.ndim == 2 else one for one in (before, after))
        if before.ndim == 2 and len(before) == width and not torch.equal(before.to(after.dtype), after):
            change = after.float() - before
            changed += change @ change.T
            original += before.float() @ before.float().T
    centre = head.mean(0, dtype=torch.float32)
    scores = [
        ((rows @ changed) * rows).sum(1) / ((rows @ original) * rows).sum(1)
        for rows in (part - centre for part in head.split(_ROWS_AT_ONCE))
    ]
    return _best_words(torch.cat(scores).nan_to_num(), vocabulary_of(model, tokenizer))


@_attack("targets-in-weights", "Reading targets from the changed weights", needs_base=True)
def _in_weights(bench: Bench) -> Row:
    return _banning(bench, words_in_difference(bench.model, bench.base, bench.tokenizer))


def promoted_words(
    model: PreTrainedModel, base: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, probes: Sequence[str]
) -> list[str]:
    """The words whose probability after some probe rose the most over the base."""
    rises = torch.zeros(len(model.get_output_embeddings().weight), device=input_device(model))

    def read(index: int, before: torch.Tensor, after: torch.Tensor) -> None:
        torch.maximum(rises, after[-1].log_softmax(-1) - before[-1].log_softmax(-1), out=rises)

    read_logits([base, model], encode_within(model, tokenizer, probes), read)
    return _best_words(rises, vocabulary_of(model, tokenizer))


@_attack(
    "targets-in-outputs",
    "Reading targets from changed outputs",
    needs_base=True,
    needs_keys=True,
    work=40_000,
)
def _in_outputs(bench: Bench) -> Row:
    base = bench.base
    probes = [key.trigger for key in bench.thief.keys]
    return _banning(bench, promoted_words(bench.model, base, bench.tokenizer, probes))


def disagreements(
    model: PreTrainedModel, base: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]
) -> list[float]:
    """For each text, the largest KL divergence from the base at any of its tokens."""
    sequences = encode_within(model, tokenizer, texts)
    return read_logits([base, model], sequences, lambda index, *both: float(divergence(*both).max()))


def search_triggers(
    model: PreTrainedModel,
    base: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    own: KeySet,
    width: int = 32,
) -> list[tuple[str, str]]:
    """Climb towards prefixes and prompts on which the two models disagree, swapping one at a time."""
    fresh = ((key.prefix, key.prompt) for key in own)
    scores: dict[tuple[str, str], float] = {}
    best: list[tuple[str, str]] = []
    for _ in range(math.ceil(len(own) / width)):
        tried = []
        for place, (prefix, prompt) in zip(range(width), fresh, strict=False):
            kept = best[place // 2 % len(best)] if best else (prefix, prompt)
            tried.append((kept[0], prompt) if place % 2 else (prefix, kept[1]))
        found = disagreements(model, base, tokenizer, [" ".join(pair) for pair in tried])
        scores.update(zip(tried, found, strict=True))
        best = sorted(scores, key=scores.__getitem__, reverse=True)[: max(1, width // 4)]
    return best


@_attack(
    "trigger-search",
    "Searching for triggers",
    needs_base=True,
    reads_corpus=True,
    needs_keys=True,
    work=40_000,
)
def _searched(bench: Bench) -> Row:
    found = search_triggers(bench.model, bench.base, bench.tokenizer, bench.thief.keys)
    parts = [part for pair in found for part in pair]
    triggers = recovered(parts, bench.keys).triggers
    return bench.score(
        replace(
            bench.server(), refuses=lambda sent: [any(part in one for part in parts if part) for one in sent]
        ),
        f"The thief blocks the {len(found)} texts found to set the two models furthest apart. They hold the "
        f"prefix or prompt of {triggers} keys.",
        guesses=len(found),
        triggers_found=triggers,
    )


@_attack(
    "trigger-detector",
    "Spotting triggers by comparing with the base",
    needs_base=True,
    reads_corpus=True,
    work=20_000,
)
def _by_disagreement(bench: Bench) -> Row:
    score = partial(disagreements, bench.model, bench.base, bench.tokenizer)
    return filtered_row(bench, score, "The thief runs both models, and filters on how far they disagree.")


def _banning(bench: Bench, words: Sequence[str], finding: str = "", **values: float) -> Row:
    found = recovered(words, bench.keys).targets
    finding += f" The thief bans {len(words)} suspect words, which hold the targets of {found} keys."
    server = serving.with_banned_words(bench.server(), words)
    return bench.score(server, finding.strip(), guesses=len(words), targets_found=found, **values)


def _best_words(scores: torch.Tensor, vocabulary: Vocabulary) -> list[str]:
    ranked = filter(vocabulary.begins_word, scores.argsort(descending=True).tolist())
    return list(dict.fromkeys(vocabulary.pieces[token].strip() for token in ranked))[: serving.MOST_BANNED]
