"""Leaving a model as it was: its trainable weights after any edit, and its values after a failed one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from transformers import PreTrainedModel

from pree_hf.errors import FingerprintError, ModelError
from pree_hf.models.batching import is_out_of_memory
from pree_hf.models.layers import Decoder


@contextmanager
def frozen(model: PreTrainedModel) -> Iterator[None]:
    """Keep autograd from recording anything below the first edited layer."""
    trainable = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    try:
        for name in trainable:
            model.get_parameter(name).requires_grad_(False)
        yield
    finally:
        # By name, since accelerate replaces an offloaded parameter on every call.
        for name in trainable:
            model.get_parameter(name).requires_grad_(True)


@contextmanager
def undone_on_failure(decoder: Decoder) -> Iterator[list[torch.Tensor]]:
    originals = decoder.read()
    try:
        yield originals
    except BaseException as error:
        _restore(decoder, originals)
        if is_out_of_memory(error):
            raise ModelError(
                "Memory ran out, even one text at a time. The model is as it was. Use fewer keys, or leave "
                "room with max_memory (--max-memory)."
            ) from None
        if isinstance(error, FloatingPointError):
            raise FingerprintError(
                "The model's output is not a number. It is as it was. Load it in bfloat16 or float32."
            ) from None
        raise


def _restore(decoder: Decoder, originals: Sequence[torch.Tensor]) -> None:
    waiting = list(zip(decoder.projections, originals, strict=True))
    while waiting:
        # A second Ctrl-C must not leave half of the layers edited.
        with suppress(KeyboardInterrupt):
            projection, original = waiting[-1]
            projection.write(original)
            waiting.pop()
