"""What ordinary text does at each edited layer: which directions it excites, and which it is sensitive to."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from pree_hf.editing.calibration_cache import Tensors, cached
from pree_hf.editing.calibration_texts import (
    CalibrationText,
    HeldOut,
    Sampler,
    held_out,
    write_texts,
)
from pree_hf.editing.config import CalibrationConfig
from pree_hf.editing.covariance import InverseMoment, MomentSum
from pree_hf.models.forward import in_batches, pad_right
from pree_hf.models.heap import trim_heap
from pree_hf.models.layers import Decoder
from pree_hf.models.precision import attention_for_backward, fast_arithmetic
from pree_hf.progress import progress_bar


@dataclass(frozen=True)
class Calibration:
    activations: list[InverseMoment]
    gradients: list[InverseMoment]
    held_out: HeldOut
    cached: bool = False


def cached_calibration(
    decoder: Decoder,
    texts: Sequence[CalibrationText],
    config: CalibrationConfig,
    progress: bool,
) -> Calibration:
    def compute() -> tuple[Tensors, HeldOut]:
        found = calibrate(decoder, texts, Sampler(config), progress)
        matrices, diagonals = map(list, zip(*found.activations, *found.gradients, strict=True))
        return {"matrices": matrices, "diagonals": diagonals}, found.held_out

    tensors, held, was_cached = cached(decoder, texts, config, {}, compute)
    moments = list(map(InverseMoment, tensors["matrices"], tensors["diagonals"]))
    return Calibration(moments[: len(moments) // 2], moments[len(moments) // 2 :], held, was_cached)


def calibrate(
    decoder: Decoder, texts: Sequence[CalibrationText], sampler: Sampler, progress: bool
) -> Calibration:
    config, device = sampler.config, decoder.device

    def gradients(batch: list[int]) -> list[torch.Tensor]:
        # On the left, padding would attend to nothing, for which some kernels have no finite gradient.
        ids = pad_right([used[index] for index in batch], device)
        real = pad_right([[1] * len(used[index]) for index in batch], device).bool().flatten()
        with torch.enable_grad(), attention_for_backward(device), decoder.traced() as trace:
            logits = decoder.model(input_ids=ids, use_cache=False).logits.flatten(0, 1)
        errors = sampler.fisher_errors(logits.detach()).mul_(real[:, None].to(logits))
        return [rows[real.to(rows.device)] for rows in trace.gradients(logits, errors)]

    total = sum(text.to_write + 1 for text in texts) + 2 * config.gradient_tokens
    with fast_arithmetic(decoder.model), progress_bar("Calibrating", total, progress) as advance:
        trim_heap()
        sums = [MomentSum(one.inputs, one.device, config) for one in decoder.projections]
        written = write_texts(decoder, texts, [one.add for one in sums], sampler, advance)
        inputs = [sums.pop(0).inverse(*config.activation_damping, squared=True) for _ in decoder.projections]

        # The Fisher information at each projection's output.
        used = [tokens for tokens, text in zip(written, texts, strict=True) if not text.held_out]
        used = used[:: max(1, sum(map(len, used)) // config.gradient_tokens)]
        sums = [MomentSum(one.outputs, one.device, config) for one in decoder.projections]
        for batch in in_batches(
            list(map(len, used)), gradients, device, tokens=320 if device.type == "cpu" else 1024
        ):
            for one, rows in zip(sums, batch, strict=True):
                one.add(rows)
            advance(2 * len(batch[0]))
        # Few edits add rows to these, which is all that float32 is needed for.
        damping = config.gradient_damping
        outputs = [sums.pop(0).inverse(*damping).narrowed(p.device, p.dtype) for p in decoder.projections]
    return Calibration(inputs, outputs, held_out(texts, written, config))
