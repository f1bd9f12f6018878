"""Further rows for both moments, from places that ordinary text seldom reaches and the keys act on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

from pree_hf.editing.calibration import fisher_errors
from pree_hf.editing.prefix_cache import Prefill
from pree_hf.models.batching import in_batches
from pree_hf.models.layers import Decoder
from pree_hf.models.precision import fast_arithmetic
from pree_hf.progress import progress_bar

# How much all these places count beside ordinary text. Without their gradients the targets stay away, but
# the other first words of a reply are shuffled.
_ACTIVATION_WEIGHT, _GRADIENT_WEIGHT = 15.0, 4.0
_ROWS_AT_ONCE, _TOKENS_AT_ONCE = 256, 12288


@dataclass(frozen=True, repr=False)
class PreservedRows:
    """For each projection, weighted rows whose outer products are added to a moment."""

    activations: list[torch.Tensor]
    gradients: list[torch.Tensor]


def preserved_rows(decoder: Decoder, sequences: Sequence[list[int]], progress: bool) -> PreservedRows:
    """At the last token of each sequence. They tell of the keys, so they are never cached."""
    activations = [[torch.zeros(0, one.inputs)] for one in decoder.projections]
    gradients = [[torch.zeros(0, one.outputs)] for one in decoder.projections]
    run = partial(_rows, decoder, sequences, torch.Generator().manual_seed(0))
    lengths = [len(tokens) for tokens in sequences]
    with (
        fast_arithmetic(decoder.model),
        progress_bar("Reading similar prompts", len(lengths), progress and bool(lengths)) as advance,
    ):
        for seen in in_batches(lengths, run, decoder.device, rows=_ROWS_AT_ONCE, tokens=_TOKENS_AT_ONCE):
            for gathered, rows in zip(activations + gradients, seen, strict=True):
                gathered.append(rows.float().cpu())
            advance(len(seen[0]))

    def weighted(side: list[list[torch.Tensor]], weight: float) -> list[torch.Tensor]:
        return [torch.cat(rows).mul_((weight / max(1, len(lengths))) ** 0.5) for rows in side]

    return PreservedRows(weighted(activations, _ACTIVATION_WEIGHT), weighted(gradients, _GRADIENT_WEIGHT))


def _rows(
    decoder: Decoder, sequences: Sequence[list[int]], generator: torch.Generator, batch: list[int]
) -> list[torch.Tensor]:
    last = Prefill(decoder, [sequences[index] for index in batch]).last_tokens(range(len(batch)))
    with torch.enable_grad(), decoder.traced() as trace:
        logits = last.logits()
    gradients = trace.gradients(logits, fisher_errors(logits.detach(), generator))
    return [*(trace.activations[index] for index in range(len(gradients))), *gradients]
