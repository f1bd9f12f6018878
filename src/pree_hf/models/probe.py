"""Trying on a few tokens all that an edit asks of a model, so that an unfit one is refused at once."""

import torch
from accelerate.utils import has_offloaded_params

from pree_hf.errors import ModelError, PreeError
from pree_hf.models.batching import is_out_of_memory
from pree_hf.models.modes import ordinary_torch
from pree_hf.models.prefill import Prefill
from pree_hf.models.structure import Decoder, unsupported, wrong_projection

_TEXTS = ([1, 2, 3], [2, 1])


def probe(decoder: Decoder) -> None:
    model = decoder.model
    for name, module in model.named_modules():
        if any(weight.is_meta for weight in module.parameters(False)) and not has_offloaded_params(module):
            raise ModelError(
                f"The weights of {name} are on the meta device, and it has no hook of its own to load them. "
                "Load the model with from_pretrained."
            )
    try:
        with ordinary_torch(model):
            _replay(decoder)
    except Exception as error:
        if isinstance(error, PreeError):
            raise
        if is_out_of_memory(error):
            raise ModelError("Memory ran out at once. Leave room with max_memory (--max-memory).") from None
        reason = f"its last token cannot be run again from a cache ({type(error).__name__})"
        raise unsupported(model, reason) from error


def _replay(decoder: Decoder) -> None:
    ids = torch.tensor([_TEXTS[0]] * 2, device=decoder.device)
    with torch.no_grad(), decoder.traced() as trace:
        decoder.model(input_ids=ids, use_cache=False)
    for index, projection in enumerate(decoder.projections):
        if len(trace.activations.get(index, ())) != ids.numel():
            raise wrong_projection(projection, "not every token passes through it once")

    last = Prefill(decoder, _TEXTS).last_tokens(range(len(_TEXTS)))
    with torch.enable_grad(), decoder.traced() as trace:
        total = last.logits().sum()
    for projection, gradient in zip(decoder.projections, trace.gradients(total), strict=True):
        if gradient.shape != (len(_TEXTS), projection.outputs):
            raise wrong_projection(projection, "its output is split across ranks")
