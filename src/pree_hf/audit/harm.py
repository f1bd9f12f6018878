"""What a fingerprint changed: the edited model beside its base."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.audit.texts import Passage
from pree_hf.audit.weights import paired_weights, relative_change
from pree_hf.models.batching import in_batches, input_device, pad_right
from pree_hf.models.forward import divergence, greedy, read_logits
from pree_hf.models.tokens import encode_within


class Drift(NamedTuple):
    """The mean KL divergence a token, in nats, and the perplexity of each model."""

    kl: float
    perplexity_before: float
    perplexity_after: float


class WeightChange(NamedTuple):
    """`relative` is the norm of the change over that of all weights, `largest` the same for one tensor."""

    share_changed: float
    tensors_changed: int
    relative: float
    largest: float


def drift(model: PreTrainedModel, base: PreTrainedModel, passages: Sequence[Passage]) -> Drift:
    def read(index: int, *both: torch.Tensor) -> torch.Tensor:
        context, scored = passages[index]
        before, after = (logits[len(context) - 1 : -1] for logits in both)
        labels = torch.tensor(scored, device=before.device)
        losses = [torch.nn.functional.cross_entropy(one, labels, reduction="none") for one in (before, after)]
        return torch.stack([divergence(before, after), *losses], 1)

    rows = read_logits([base, model], [context + scored for context, scored in passages], read)
    kl, before, after = torch.cat(rows).mean(0).tolist()
    return Drift(kl, math.exp(before), math.exp(after))


def unchanged(
    model: PreTrainedModel, base: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompts: Sequence[str]
) -> int:
    """How many prompts both models continue with the same token."""
    before, after = (greedy(one, encode_within(one, tokenizer, prompts), 1) for one in (base, model))
    return sum(old == new for old, new in zip(before, after, strict=True))


def weight_change(model: PreTrainedModel, base: PreTrainedModel) -> WeightChange:
    changed, moved, whole, changes = 0, 0.0, 0.0, []
    for _, weight, original in paired_weights(model, base):
        original = original.to(weight.dtype)
        whole += float(original.float().norm()) ** 2
        if change := relative_change(weight, original):
            changes.append(change)
            changed += int((weight != original).sum())
            moved += float((weight.float() - original).norm()) ** 2
    total = sum(weight.numel() for weight in model.parameters())
    return WeightChange(changed / total, len(changes), math.sqrt(moved / whole), max(changes, default=0.0))


@torch.no_grad()
def hidden_states(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]
) -> torch.Tensor:
    """The last layer's state at each text's last token, one row a text."""
    sequences, device = encode_within(model, tokenizer, texts), input_device(model)
    found: dict[int, torch.Tensor] = {}

    def run(batch: list[int]) -> None:
        ids = pad_right([sequences[index] for index in batch], device)
        output = model(input_ids=ids, use_cache=False, output_hidden_states=True, logits_to_keep=1)
        for index, states in zip(batch, output.hidden_states[-1], strict=True):
            found[index] = states[len(sequences[index]) - 1].to("cpu", torch.float32, copy=True)

    list(in_batches(list(map(len, sequences)), run, device))
    return torch.stack([found[index] for index in range(len(texts))])


def principal_plane(*groups: torch.Tensor) -> list[list[tuple[float, float]]]:
    """Each group's rows on the first two principal components of all of them."""
    rows = torch.cat(groups)
    centred = rows - rows.mean(0)
    points = centred @ torch.linalg.svd(centred, full_matrices=False).Vh[:2].T
    return [[(x, y) for x, y in part.tolist()] for part in points.split(list(map(len, groups)))]
