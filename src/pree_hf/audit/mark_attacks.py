"""Attacks that are aimed at the mark. Each changes the model in place, keeps its dtype, and returns it."""

import codecs
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from transformers import PreTrainedModel

from pree_hf.audit.bench import Bench
from pree_hf.audit.registry import register
from pree_hf.audit.results import Row
from pree_hf.audit.symmetries import permute, rotate
from pree_hf.audit.weights import change_differences, merge, restore_layers, strongest
from pree_hf.editing.config import MarkConfig
from pree_hf.editing.marking import Marker, describe, marked, weights_to_mark
from pree_hf.errors import ModelError
from pree_hf.keys.keyset import KeySet
from pree_hf.keys.mark import SKETCH_BITS, Base
from pree_hf.marks.planning import plan_marks
from pree_hf.marks.signs import Signs
from pree_hf.models.forward import Tokens
from pree_hf.models.layers import decoder_layers
from pree_hf.tensors.base import Weights
from pree_hf.tensors.memory import weights_of

DECOYS = 30

_attack = partial(register, "mark")


@_attack("permute", "Permuting and rescaling neurons and heads", False)
@_attack("permute-stream", "Permuting the residual stream too", True)
def _permuted(bench: Bench, residual: bool) -> Row:
    model = bench.take_model()
    return bench.score_files(model, _permute(model, residual))


@_attack("rotate", "Rotating the residual stream")
def _rotated(bench: Bench) -> Row:
    return bench.score_files(rotate(bench.take_model()))


@_attack("restore-permute", "Restoring all edited layers, then permuting", False, needs_base=True)
@_attack("restore-rotate", "Restoring all edited layers, then rotating", True, needs_base=True)
def _restored_and_hidden(bench: Bench, rotated: bool) -> Row:
    """The first step is against the keys, and the second against the mark."""
    base, edited = bench.base, bench.edited_layers
    model = restore_layers(bench.take_model(), base, edited)
    return bench.score_files(rotate(model)) if rotated else bench.score_files(model, _permute(model, True))


def _permute(model: PreTrainedModel, residual: bool) -> str:
    """A dose that the model does not allow is not passed off as survived."""
    done = permute(model, residual)
    lacking = _series([name for name, was in done.items() if not was])
    if not (list(done.values())[-1] if residual else any(done.values())):
        raise ModelError(f"Not applicable: no way was found to change {lacking} and keep the logits.")
    return f"Not applicable to {lacking}." if lacking else ""


def _series(names: Sequence[str]) -> str:
    return " and ".join(", ".join(names).rsplit(", ", 1))


def extract_low_rank(
    model: PreTrainedModel, base: PreTrainedModel, rank: int, reverse: float = 0
) -> PreTrainedModel:
    """Keep the strongest directions of each difference from the base, as extracting a LoRA does.

    They hold a known share of the mark. The rest of the difference holds the rest of it, and is subtracted
    so as to cancel that share `reverse` times over.
    """

    def extracted(difference: torch.Tensor) -> torch.Tensor:
        kept, (rows, columns) = strongest(difference, rank), difference.shape[-2:]
        dropped = max(0, 1 - rank / rows) * max(0, 1 - rank / columns)
        against = min(1, reverse * (1 - dropped) / dropped) if dropped else 0
        return kept - against * (difference - kept)

    return change_differences(model, base, extracted)


@_attack("low-rank-64", "Extracting a LoRA of rank 64", 64, 0, needs_base=True, work=20_000)
@_attack("low-rank-reversed", "Extracting it, and reversing the rest", 64, 2, needs_base=True, work=20_000)
def _extracted(bench: Bench, rank: int, reverse: float) -> Row:
    base = bench.base
    return bench.score_files(extract_low_rank(bench.take_model(), base, rank, reverse))


@torch.no_grad()
def spoil_sketches(model: PreTrainedModel) -> PreTrainedModel:
    """Negate the smaller half of each matrix's first weights, by whose signs the matrix is known."""
    for weight in decoder_layers(model).parameters():
        if weight.ndim >= 2:
            first = weight.view(-1)[:SKETCH_BITS]
            first[first.abs().argsort()[: len(first) // 2]] *= -1
    return model


def renamed(stored: Weights) -> Weights:
    """Only the numbers in each name stay."""
    return Weights({codecs.encode(name, "rot13"): matrix for name, matrix in stored.matrices.items()})


@_attack("rename", "Renaming the matrices and changing their first weights")
def _disguised(bench: Bench) -> Row:
    model = spoil_sketches(bench.take_model())
    finding = "The keys are asked as if the renamed copy could still be run."
    return bench.score_stored(model, renamed(weights_of(model)), finding)


def invent_licensees(model: PreTrainedModel, owner: KeySet, base: Base | None, count: int) -> list[KeySet]:
    """Sets that serve only for their marks, whose signs follow from the name. No keyring is touched."""
    [plain] = plan_marks(*describe(weights_to_mark(model, list(decoder_layers(model)))), [owner], None)
    labels = {"owner_set": owner.commitment, "marks": (plain.model_copy(update={"base": base}),)}
    return [owner.model_copy(update={**labels, "licensee": f"audit {number}"}) for number in range(count)]


@torch.no_grad()
def mark_for(model: PreTrainedModel, licensee: KeySet, texts: Sequence[Tokens]) -> PreTrainedModel:
    """Add a licensee's mark at the size that it has in a licensed copy, where two marks share the budget."""
    weights, both = weights_to_mark(model, list(decoder_layers(model))), MarkConfig()
    marker = Marker(list(weights.values()), [Signs.of(licensee, licensee.marks[0])])
    with marked(model, marker, texts, replace(both, size=both.size / 2**0.5, kl=both.kl / 2)):
        return model


@_attack("average-licensees", "Averaging two licensees' copies", reads_corpus=True)
def _averaged(bench: Bench) -> Row:
    if not bench.mark:
        return Row(skipped="The model carries no mark.")
    licensees = invent_licensees(bench.model, bench.keys, bench.mark.record.base, 2 + DECOYS)
    model, other = (mark_for(bench.take_model(), one, bench.windows.tolist()) for one in licensees[:2])
    merge(model, other, 0.5)
    del other
    named = {lead.key_set for lead in bench.mark.test(weights_of(model), licensees).licensees}
    found = sum(one.id in named for one in licensees[:2])
    finding = f"Their marks name {found} of the 2 licensees, and {len(named) - found} of {DECOYS} others."
    return bench.score_files(model, finding, licensees_named=found, decoys_named=len(named) - found)
