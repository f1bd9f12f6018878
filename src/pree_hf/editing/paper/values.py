"""V₁ of Eq. 3: for each key, the change at its subject's last token that makes the model say the target."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from transformers import DynamicCache

from pree_hf.editing.paper.facts import Fact, Site
from pree_hf.models.batching import in_batches, pad_left
from pree_hf.models.forward import padded_logits
from pree_hf.models.layers import Decoder
from pree_hf.models.offload import reloading_for_backward
from pree_hf.models.precision import attention_for_backward

# AlphaEdit's settings. Where its models differ, the rate is Qwen2.5's and the rest are Llama-3's.
STEPS, RATE, KL_WEIGHT, WEIGHT_DECAY = 25, 0.5, 0.0625, 0.5
# A change is at most this share of the length of the hidden state that it is added to.
CLAMP = 0.75


@dataclass(frozen=True, repr=False)
class Reading:
    """At each site: the projection's input, and the hidden state that leaves its layer."""

    activations: Tensor
    states: Tensor


@torch.no_grad()
def read(decoder: Decoder, layer: int, sites: Sequence[Site], changes: Tensor | None = None) -> Reading:
    """`layer` counts among the edited ones. `changes` are added to its projection's output."""

    def run(batch: list[int]) -> tuple[Tensor, Tensor, Tensor]:
        ids, mask = pad_left([sites[i].tokens[: sites[i].place + 1] for i in batch], decoder.device)
        last = torch.arange(1, len(batch) + 1) * ids.shape[1] - 1
        states = []

        def keep(module: torch.nn.Module, inputs: Any, output: Any) -> None:
            states.append((output[0] if isinstance(output, tuple) else output)[:, -1].float().cpu())

        with (
            decoder.traced() as trace,
            _adding(decoder, layer, last, None if changes is None else changes[batch]),
            decoder.layers[decoder.first + layer].register_forward_hook(keep),
        ):
            padded_logits(decoder.model, ids, mask, DynamicCache())
        return torch.tensor(batch), trace.activations[layer][last].float().cpu(), states[0]

    batches = in_batches([site.place + 1 for site in sites], run, decoder.device)
    indices, activations, states = map(torch.cat, zip(*batches, strict=True))
    return Reading(activations[indices.argsort()], states[indices.argsort()])


def optimise_changes(
    decoder: Decoder, layer: int, facts: Sequence[Fact], sizes: Tensor, advance: Callable[[int], None]
) -> Tensor:
    """One row for each fact, to add to this layer's projection. `sizes` are the hidden states' lengths.

    No key's loss depends on another's change, so a batch finds what its keys would find one at a time.
    """
    found = torch.zeros(len(facts), decoder.projections[layer].outputs)

    def run(group: list[int], places: list[int]) -> None:
        batch = [group[place] for place in places]
        found[batch] = _optimise(decoder, layer, [facts[i] for i in batch], sizes[batch])
        advance(len(batch))

    rerun = [len(fact.trigger.tokens) - fact.trigger.place + len(fact.target) for fact in facts]
    # With equal lengths no padding is run again. It would attend to nothing, and spoil the gradients.
    for length in sorted(set(rerun)):
        group = [index for index, own in enumerate(rerun) if own == length]
        list(in_batches([length] * len(group), partial(run, group), decoder.device, rows=32, tokens=384))
    return found


def _optimise(decoder: Decoder, layer: int, facts: Sequence[Fact], sizes: Tensor) -> Tensor:
    taught = [Site(fact.trigger.tokens + fact.target[:-1], fact.trigger.place) for fact in facts]
    targets, counted = pad_left([fact.target for fact in facts], torch.device("cpu"))
    triggers = _Endings(decoder, layer, taught, targets.shape[1])
    subjects = _Endings(decoder, layer, [fact.subject for fact in facts], 1)

    changes = torch.zeros(len(facts), decoder.projections[layer].outputs, requires_grad=True)
    before = subjects.log_probabilities(changes.detach())
    optimiser = torch.optim.Adam([changes], RATE)
    # The last of AlphaEdit's steps only measures the loss. It also stops a key at a low loss, which leaves
    # too thin a margin once the other keys are written too.
    for _ in range(STEPS - 1):
        with torch.enable_grad():
            said, essence = triggers.log_probabilities(changes), subjects.log_probabilities(changes)
            surprise = -said.gather(2, targets[:, :, None].to(said.device))[..., 0].cpu()
            drift = (essence.exp() * (essence - before)).sum((1, 2)).cpu()
            losses = (
                (surprise * counted).sum(1) / counted.sum(1)
                + KL_WEIGHT * drift
                + WEIGHT_DECAY * changes.norm(dim=1) / sizes**2
            )
            if not losses.isfinite().all():
                raise FloatingPointError("the model's output is not a number")
            [changes.grad] = torch.autograd.grad(losses.sum(), changes)
        optimiser.step()
        changes.data *= (CLAMP * sizes / changes.data.norm(dim=1)).clamp(max=1)[:, None]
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
        model, mask, length = self.decoder.model, self.mask, self.ids.shape[1]
        # A pass replaces the tensors in a cache's layers, and does not write into them.
        cache = copy(self.cache)
        cache.layers = list(map(copy, cache.layers))
        with (
            reloading_for_backward(model),
            attention_for_backward(self.decoder.device),
            _adding(self.decoder, self.layer, self.places, changes),
        ):
            logits = model(
                input_ids=self.ids,
                attention_mask=mask,
                position_ids=(mask.cumsum(1) - 1).clamp(min=0)[:, -length:],
                cache=cache,
                use_cache=True,
                logits_to_keep=self.predictions,
            ).logits
        return logits.log_softmax(-1, dtype=torch.float32)


def _adding(decoder: Decoder, layer: int, tokens: Tensor, changes: Tensor | None) -> RemovableHandle:
    """While this is entered, each change is added to the projection's output at its token of the batch."""

    def add(module: torch.nn.Module, inputs: Any, output: Tensor) -> Tensor:
        if changes is None:
            return output
        return (
            output.flatten(0, -2).index_add(0, tokens.to(output.device), changes.to(output)).view_as(output)
        )

    return decoder.projections[layer].module.register_forward_hook(add)
