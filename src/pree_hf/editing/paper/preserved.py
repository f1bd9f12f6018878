"""K₀, the old knowledge: the directions that ordinary text occupies at each edited layer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

import torch

from pree_hf.editing.calibration import Passage, held_out, write_passages
from pree_hf.editing.calibration_cache import cache_path, load_tensors, store_tensors
from pree_hf.editing.paper.algebra import SecondMoment, occupied_directions
from pree_hf.errors import ModelError
from pree_hf.models.distributed import ProcessGroup
from pree_hf.models.layers import Decoder
from pree_hf.models.precision import fast_arithmetic
from pree_hf.progress import progress_bar

# Directions whose mean squared activation is below this count as the null space.
THRESHOLD = 0.02
# With fewer tokens, a direction could look empty only because the text ran out.
_TOKENS_A_NEURON = 4


@dataclass(frozen=True)
class Preserved:
    occupied: list[torch.Tensor]
    # Passages that did not enter the moments, on which harm is measured.
    held_out_text: list[list[int]]
    held_out_chat: list[list[int]]


def preserved_knowledge(
    decoder: Decoder, passages: Sequence[Passage], progress: bool
) -> tuple[Preserved, bool]:
    """Also says whether it came from the cache."""
    passages = _enough(passages, _TOKENS_A_NEURON * max(one.inputs for one in decoder.projections))
    path = cache_path(decoder, passages)
    path = path.with_stem(f"{path.stem}-null-space-{THRESHOLD}")
    stored = load_tensors(path)
    if ProcessGroup(decoder.model).all_agree(stored is not None) and stored:
        text, chat = ([tokens.tolist() for tokens in stored.get(kind, ())] for kind in ("text", "chat"))
        return Preserved(stored["occupied"], text, chat), True

    found = _gather(decoder, passages, progress)
    store_tensors(
        path,
        {
            "occupied": found.occupied,
            "text": list(map(torch.tensor, found.held_out_text)),
            "chat": list(map(torch.tensor, found.held_out_chat)),
        },
    )
    return found, False


def _enough(passages: Sequence[Passage], tokens: int) -> list[Passage]:
    """Where the model writes its own text, have it go on until there are about this many tokens."""
    openings = [replace(one, held_out=False) for one in passages if one.to_write and not one.chat]
    if not openings:
        return list(passages)
    short = tokens - sum(len(one.tokens) + one.to_write for one in passages)
    return [*passages, *islice(cycle(openings), max(0, short // openings[0].to_write))]


def _gather(decoder: Decoder, passages: Sequence[Passage], progress: bool) -> Preserved:
    moments = [SecondMoment(one.inputs, one.device) for one in decoder.projections]
    total = sum(max(1, passage.to_write) for passage in passages)
    with fast_arithmetic(decoder.model), progress_bar("Calibrating", total, progress) as advance:
        written = write_passages(decoder, passages, moments, torch.Generator().manual_seed(0), advance)
    occupied = []
    with progress_bar("Finding null spaces", len(moments), progress) as advance:
        while moments:
            moment = moments.pop(0).mean()
            if not moment.isfinite().all():
                raise ModelError("The model overflows on ordinary text. Load it in bfloat16 or float32.")
            occupied.append(occupied_directions(moment, THRESHOLD).cpu())
            advance(1)
    return Preserved(occupied, *held_out(passages, written))
