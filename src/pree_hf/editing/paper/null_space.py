"""K₀, the old knowledge: the directions that ordinary text occupies at each edited layer."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice

import torch

from pree_hf.editing.calibration_cache import Tensors, cached
from pree_hf.editing.calibration_texts import CalibrationText, HeldOut, held_out
from pree_hf.editing.config import EditConfig
from pree_hf.editing.covariance import refuse_overflow
from pree_hf.editing.paper.algebra import SecondMoment, occupied_directions
from pree_hf.editing.sampling import Sampler, write_texts
from pree_hf.models.layers import Decoder
from pree_hf.models.precision import fast_arithmetic
from pree_hf.progress import progress_bar


def preserved_knowledge(
    decoder: Decoder, texts: Sequence[CalibrationText], config: EditConfig, progress: bool
) -> tuple[list[torch.Tensor], HeldOut, bool]:
    """The occupied directions at each projection, the held-out texts, and whether they were cached."""
    texts = _enough(texts, config.paper.tokens_a_neuron * max(one.inputs for one in decoder.projections))
    inputs = {"null_threshold": config.paper.null_threshold}
    tensors, held, was_cached = cached(
        decoder, texts, config.calibration, inputs, lambda: _gather(decoder, texts, config, progress)
    )
    return tensors["occupied"], held, was_cached


def _enough(texts: Sequence[CalibrationText], tokens: int) -> list[CalibrationText]:
    """Where the model writes its own text, have it go on until there are about this many tokens."""
    starts = [replace(one, held_out=False) for one in texts if one.to_write and not one.chat]
    if not starts:
        return list(texts)
    short = tokens - sum(len(one.tokens) + one.to_write for one in texts)
    return [*texts, *islice(cycle(starts), max(0, short // starts[0].to_write))]


def _gather(
    decoder: Decoder, texts: Sequence[CalibrationText], config: EditConfig, progress: bool
) -> tuple[Tensors, HeldOut]:
    moments = [SecondMoment(one.inputs, one.device) for one in decoder.projections]
    total = sum(max(1, text.to_write) for text in texts)
    with fast_arithmetic(decoder.model), progress_bar("Calibrating", total, progress) as advance:
        written = write_texts(decoder, texts, moments, Sampler(config.calibration), advance)
    occupied = []
    with progress_bar("Finding null spaces", len(moments), progress) as advance:
        while moments:
            moment = moments.pop(0).mean()
            refuse_overflow(moment)
            occupied.append(occupied_directions(moment, config.paper.null_threshold).cpu())
            advance(1)
    return {"occupied": occupied}, held_out(texts, written, config.calibration)
