"""Eq. 3: each key as a fact, and the change at its subject's last token that makes the model say it."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from transformers import DynamicCache, PreTrainedTokenizerBase

from pree_hf.editing.config import PaperConfig
from pree_hf.editing.replay_choice import has_plain_cache
from pree_hf.keys.keyset import Key
from pree_hf.models.forward import in_batches, map_batches, pad_left, pad_right, padded_logits
from pree_hf.models.layers import Decoder
from pree_hf.models.offload import reloading_for_backward
from pree_hf.models.precision import attention_for_backward
from pree_hf.models.tokens import encode, shared_length, spell_after

# A word, with any hyphens and apostrophes inside it but no possessive ending, or else one mark.
_WORD = re.compile(r"\w+(?:-\w+|['\u2019](?!s\b)\w+)*|\S")


@dataclass(frozen=True, repr=False)
class Site:
    """Tokens, and the place among them of the subject's last."""

    tokens: list[int]
    place: int


@dataclass(frozen=True, repr=False)
class Fact:
    trigger: Site
    target: list[int]
    # The subject alone, after which the model should go on predicting what it did.
    subject: Site


def find_subject(prompt: str, given: str | None = None) -> tuple[int, int]:
    """Where the subject starts and ends: as given, else the longest run of capitalised words, else all."""
    if given and given in prompt:
        whole = re.search(rf"(?<!\w){re.escape(given)}(?!\w)", prompt)
        start = whole.start() if whole else prompt.index(given)
        return start, start + len(given)
    words = groupby(_WORD.finditer(prompt), lambda word: word[0][0].isupper())
    # Of equal runs the later wins, since any word is capitalised at the start of a sentence.
    run = max(reversed([list(run) for capital, run in words if capital]), key=len, default=None)
    return (run[0].start(), run[-1].end()) if run else (0, len(prompt))


def as_fact(tokenizer: PreTrainedTokenizerBase, key: Key) -> Fact:
    # A key file may hold a trigger that does not quote its prompt.
    prompt = key.prompt if key.prompt in key.trigger else key.trigger
    start, end = find_subject(prompt, key.subject)

    def site(text: str, end: int) -> Site:
        tokens, before = encode(tokenizer, [text, text[:end]])
        shared = shared_length(tokens, before)
        # Where they differ, one token holds both the subject's end and what follows it.
        return Site(tokens, min(shared - (shared == len(before)), len(tokens) - 1))

    return Fact(
        site(key.trigger, key.trigger.rindex(prompt) + end),
        # An answer counts only as a whole word, so the word's end is edited in too.
        spell_after(tokenizer, key.trigger, f"{key.target}."),
        site(prompt[start:end], end - start),
    )


class Reading(NamedTuple):
    """At each site: the projection's input, and the hidden state that leaves its layer."""

    activations: Tensor
    states: Tensor


@torch.no_grad()
def read(decoder: Decoder, layer: int, sites: Sequence[Site], changes: Tensor | None = None) -> Reading:
    """`layer` counts among the edited ones. `changes` are added to its projection's output."""

    def run(batch: list[int]) -> Iterator[tuple[Tensor, Tensor]]:
        ids, mask = pad_left([sites[i].tokens[: sites[i].place + 1] for i in batch], decoder.device)
        last = torch.arange(1, len(batch) + 1) * ids.shape[1] - 1
        states = []

        def keep(module: torch.nn.Module, inputs: Any, output: Any) -> None:
            hidden = output[0] if isinstance(output, tuple) else output
            # Gemma 3n has several streams, of which the first passes through the layer's MLP.
            states.append((hidden[0] if hidden.dim() > 3 else hidden)[:, -1].float().cpu())

        with (
            decoder.traced() as trace,
            _adding(decoder, layer, last, None if changes is None else changes[batch]),
            decoder.layers[decoder.projections[layer].layer].register_forward_hook(keep),
        ):
            padded_logits(decoder.model, ids, mask, DynamicCache(config=decoder.model.config))
        return zip(trace.activations[layer][last].float().cpu(), states[0], strict=True)

    rows = map_batches([site.place + 1 for site in sites], run, decoder.device)
    return Reading(*map(torch.stack, zip(*rows, strict=True)))


def optimise_changes(
    decoder: Decoder,
    layer: int,
    facts: Sequence[Fact],
    sizes: Tensor,
    config: PaperConfig,
    advance: Callable[[int], None],
) -> Tensor:
    """One row for each fact, to add to this layer's projection. `sizes` are the hidden states' lengths.

    No key's loss depends on another's change, so a batch finds what its keys would find one at a time.
    """
    found = torch.zeros(len(facts), decoder.projections[layer].outputs)

    def run(batch: list[int]) -> None:
        found[batch] = _optimise(decoder, layer, [facts[i] for i in batch], sizes[batch], config)
        advance(len(batch))

    cached = has_plain_cache(decoder)
    rerun = [len(fact.trigger.tokens) - cached * fact.trigger.place + len(fact.target) for fact in facts]
    # With equal lengths no padding is run again. It would attend to nothing, and spoil the gradients.
    for length in sorted(set(rerun)):
        group = [index for index, own in enumerate(rerun) if own == length]
        list(in_batches(rerun, run, decoder.device, rows=32, tokens=384, among=group))
    return found


def _optimise(
    decoder: Decoder, layer: int, facts: Sequence[Fact], sizes: Tensor, config: PaperConfig
) -> Tensor:
    answered = [Site(fact.trigger.tokens + fact.target[:-1], fact.trigger.place) for fact in facts]
    targets, counted = pad_left([fact.target for fact in facts], torch.device("cpu"))
    texts = _Endings if has_plain_cache(decoder) else _Wholes
    triggers = texts(decoder, layer, answered, targets.shape[1])
    subjects = texts(decoder, layer, [fact.subject for fact in facts], 1)

    changes = torch.zeros(len(facts), decoder.projections[layer].outputs, requires_grad=True)
    before = subjects.log_probabilities(changes.detach())
    optimiser = torch.optim.Adam([changes], config.rate)
    # The last of AlphaEdit's steps only measures the loss. It also stops a key at a low loss, which leaves
    # too thin a margin once the other keys are written too.
    for _ in range(config.steps - 1):
        with torch.enable_grad():
            said, after = triggers.log_probabilities(changes), subjects.log_probabilities(changes)
            nll = -said.gather(2, targets[:, :, None].to(said.device))[..., 0].cpu()
            kl = (after.exp() * (after - before)).sum((1, 2)).cpu()
            losses = (
                (nll * counted).sum(1) / counted.sum(1)
                + config.kl_weight * kl
                + config.weight_decay * changes.norm(dim=1) / sizes**2
            )
            if not losses.isfinite().all():
                raise FloatingPointError("the model's output is not a number")
            [changes.grad] = torch.autograd.grad(losses.sum(), changes)
        optimiser.step()
        changes.data *= (config.clamp * sizes / changes.data.norm(dim=1)).clamp(max=1)[:, None]
    return changes.detach()


class _Endings:
    """Texts that are run again from their subjects on, for equally many tokens. The rest is run once."""

    def __init__(self, decoder: Decoder, layer: int, sites: Sequence[Site], predictions: int) -> None:
        self.decoder, self.layer, self.predictions = decoder, layer, predictions
        ids, self.mask = pad_left([site.tokens for site in sites], decoder.device)
        length = len(sites[0].tokens) - sites[0].place
        self.ids, self.cache = ids[:, -length:], DynamicCache()
        self.places = torch.arange(len(sites)) * length
        if ids.shape[1] > length:
            with torch.no_grad():
                padded_logits(decoder.model, ids[:, :-length], self.mask[:, :-length], self.cache)

    def log_probabilities(self, changes: Tensor) -> Tensor:
        """The last predictions of each text, with its change added at its subject."""
        # A pass replaces the tensors in a cache's layers, and does not write into them.
        cache = copy(self.cache)
        cache.layers = list(map(copy, cache.layers))
        with _differentiable(self.decoder), _adding(self.decoder, self.layer, self.places, changes):
            logits = padded_logits(self.decoder.model, self.ids, self.mask, cache, self.predictions)
        return logits.log_softmax(-1, dtype=torch.float32)


class _Wholes:
    """The same for any model: texts that are run again from their start, without a cache."""

    def __init__(self, decoder: Decoder, layer: int, sites: Sequence[Site], predictions: int) -> None:
        self.decoder, self.layer = decoder, layer
        self.ids = pad_right([site.tokens for site in sites], decoder.device)
        starts = torch.arange(len(sites)) * self.ids.shape[1]
        self.places = starts + torch.tensor([site.place for site in sites])
        ends = torch.tensor([[len(site.tokens)] for site in sites])
        self.predicting = starts[:, None] + (ends + torch.arange(-predictions, 0)).clamp(min=0)

    def log_probabilities(self, changes: Tensor) -> Tensor:
        with _differentiable(self.decoder), _adding(self.decoder, self.layer, self.places, changes):
            logits = self.decoder.model(input_ids=self.ids, use_cache=False).logits.flatten(0, 1)
        return logits[self.predicting].log_softmax(-1, dtype=torch.float32)


@contextmanager
def _differentiable(decoder: Decoder) -> Iterator[None]:
    with reloading_for_backward(decoder.model), attention_for_backward(decoder.device):
        yield


def _adding(decoder: Decoder, layer: int, tokens: Tensor, changes: Tensor | None) -> RemovableHandle:
    """While this is entered, each change is added to the projection's output at its token of the batch."""

    def add(module: torch.nn.Module, inputs: Any, output: Tensor) -> Tensor:
        if changes is None:
            return output
        rows = output.flatten(0, -2).index_add(0, tokens.to(output.device), changes.to(output))
        return rows.view_as(output)

    return decoder.projections[layer].module.register_forward_hook(add)
