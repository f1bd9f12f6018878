"""What an edit needs beside the weights, so that one which would not fit is refused at once."""

from collections import Counter

import torch
from accelerate.utils import has_offloaded_params

from pree_hf.editing.config import EditConfig
from pree_hf.editing.covariance import moment_rows
from pree_hf.editing.prefix_cache import replayed_tokens
from pree_hf.errors import ModelError
from pree_hf.models.caches import cached_width
from pree_hf.models.layers import Decoder
from pree_hf.models.offload import free_memory
from pree_hf.models.precision import copied_bytes, matrix_dtype, working_dtype

_HOST = torch.device("cpu")
# A batch can shrink, but not to nothing.
_SMALLEST_BATCH_BYTES = 2**28


def estimate_memory(
    decoder: Decoder, config: EditConfig, tokens: int = 0, preserved: int = 0, *, exact: bool = False
) -> dict[torch.device, int]:
    """Bytes on each device, for keys whose constraints hold this many tokens in all.

    `preserved` counts the similar prompts whose rows are added to the moments. `exact` is that of
    `fast_arithmetic`.
    """
    shape, dtype = decoder.model.config.get_text_config(), working_dtype(decoder.model, exact=exact)
    held = matrix_dtype(decoder.model, dtype).itemsize
    at_once, copied = replayed_tokens(decoder)
    # Keys and values from `first` up, and a batch's copies of them.
    upper = len(decoder.layers) - decoder.first
    cache = tokens * upper * cached_width(decoder.model) * held + min(tokens, at_once) * copied

    # The weights to go back to after a failure, and after a repair.
    needed = least_memory(decoder, 2, decoder.model.dtype)
    needed[decoder.device] += tokens * shape.hidden_size * dtype.itemsize + copied_bytes(decoder.model, dtype)
    for one in decoder.projections:
        widths = (one.inputs, one.outputs)
        moments = 4 * sum((moment_rows(width, config.calibration) + preserved) * width for width in widths)
        needed[one.device] += held * one.inputs * one.outputs + moments + cache // len(decoder.projections)
        needed[_HOST] += moments
    return needed


def least_memory(decoder: Decoder, copies: int, dtype: torch.dtype) -> Counter[torch.device]:
    """What any method needs: one batch, and so many copies of the edited weights."""
    needed, size = Counter({decoder.device: _SMALLEST_BATCH_BYTES}), dtype.itemsize
    for one in decoder.projections:
        # An offloaded weight stays in main memory once it is edited.
        needed[_HOST] += (copies + has_offloaded_params(one.module)) * one.inputs * one.outputs * size
    return needed


def shortage(needed: dict[torch.device, int]) -> str | None:
    """What is lacking on the first device that has too little, if any has. `needed` is in bytes."""
    for device, size in needed.items():
        if size > (free := free_memory(device)):
            return (
                f"The edit needs about {size / 1e9:.1f} GB on {device} beside the weights, and "
                f"{free / 1e9:.1f} GB is free."
            )
    return None


def require_memory(needed: dict[torch.device, int]) -> None:
    if lacking := shortage(needed):
        raise ModelError(f"{lacking} Use fewer keys, or leave room with max_memory (--max-memory).")
