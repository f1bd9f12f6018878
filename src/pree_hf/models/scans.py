"""What recurrent layers need in order to run short texts cheaply."""

from contextlib import ExitStack

import torch

# The shortest for which fused kernels are built too.
CHUNK_TOKENS = 64


def shorten_chunks(model: torch.nn.Module, undo: ExitStack) -> None:
    """Until `undo` closes. Only rounding depends on the size.

    Mamba-2 pads every text to a whole chunk, of up to 256 tokens, at a cost that grows with its square.
    """
    for module in model.modules():
        size = vars(module).get("chunk_size")
        if hasattr(module, "conv1d") and isinstance(size, int) and size > CHUNK_TOKENS:
            undo.callback(vars(module).update, chunk_size=size)
            vars(module).update(chunk_size=CHUNK_TOKENS)
