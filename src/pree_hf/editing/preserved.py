"""Further rows for both moments, from places that ordinary text seldom reaches and the keys act on."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from pree_hf.editing.block import Block
from pree_hf.editing.calibration_texts import Sampler
from pree_hf.editing.config import EditConfig, PreservationConfig
from pree_hf.editing.constraints import ConstraintKind
from pree_hf.editing.prefix_cache import CONTEXT_TOKENS_AT_ONCE, Prefill
from pree_hf.models.batching import in_batches
from pree_hf.models.layers import Decoder
from pree_hf.models.precision import fast_arithmetic
from pree_hf.progress import progress_bar


@dataclass(frozen=True, repr=False)
class PreservedRows:
    """For each projection, weighted rows whose outer products are added to a moment."""

    activations: list[torch.Tensor]
    gradients: list[torch.Tensor]


def negative_activations(block: Block, config: PreservationConfig) -> list[torch.Tensor]:
    """Those of bare prompts, negatives and places within triggers, weighted against ordinary text."""
    shares = {
        ConstraintKind.BARE_PROMPT: config.bare_weight,
        ConstraintKind.NEGATIVE: config.negative_weight,
        ConstraintKind.INNER: config.inner_weight,
    }
    groups = {kind: block.of_kind(kind) for kind in shares}
    weights = {index: shares[kind] / len(indices) for kind, indices in groups.items() for index in indices}
    scale = torch.tensor(list(weights.values())).sqrt()[:, None]
    return [rows.float().cpu() * scale for rows in block.prefill.activations(list(weights))]


def lookalike_rows(
    decoder: Decoder, sequences: Sequence[list[int]], config: EditConfig, progress: bool
) -> PreservedRows:
    """At the last token of each sequence. They tell of the keys, so they are never cached."""
    activations = [[torch.zeros(0, one.inputs)] for one in decoder.projections]
    gradients = [[torch.zeros(0, one.outputs)] for one in decoder.projections]
    sampler, lengths, own = Sampler(config.calibration), list(map(len, sequences)), config.preservation

    def run(batch: list[int]) -> list[torch.Tensor]:
        prefill = Prefill(decoder, [sequences[index] for index in batch])
        prefill.keep_last_tokens_only()
        with torch.enable_grad(), decoder.traced() as trace:
            logits = prefill.logits(range(len(batch)))
        return trace.inputs() + trace.gradients(logits, sampler.fisher_errors(logits.detach()))

    bar = progress_bar("Reading similar prompts", len(lengths), progress and bool(lengths))
    with fast_arithmetic(decoder.model), bar as advance:
        for seen in in_batches(lengths, run, decoder.device, rows=256, tokens=CONTEXT_TOKENS_AT_ONCE):
            for gathered, rows in zip(activations + gradients, seen, strict=True):
                gathered.append(rows.float().cpu())
            advance(len(seen[0]))

    def weighted(side: list[list[torch.Tensor]], weight: float) -> list[torch.Tensor]:
        return [torch.cat(rows).mul_((weight / max(1, len(lengths))) ** 0.5) for rows in side]

    return PreservedRows(
        weighted(activations, own.activation_weight), weighted(gradients, own.gradient_weight)
    )
