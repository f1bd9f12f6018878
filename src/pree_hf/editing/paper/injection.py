"""Running texts with a change added to one projection's output, at each text's subject."""

from collections.abc import Sequence
from contextlib import ExitStack
from copy import copy
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from transformers import DynamicCache

from pree_hf.editing.paper.facts import Site
from pree_hf.editing.replay_choice import has_plain_cache
from pree_hf.models.forward import pad_left, pad_right, padded_logits
from pree_hf.models.layers import Decoder, skipped
from pree_hf.models.offload import reloading_for_backward
from pree_hf.models.precision import attention_for_backward
from pree_hf.models.tokens import context_length


class Injection:
    """For the decoder's lowest projection. If the model allows, what no change can reach is run only once."""

    def __init__(self, decoder: Decoder, sites: Sequence[Site], predictions: int, once: bool = False) -> None:
        """With `once`, the texts will not be run again, so nothing is worth keeping."""
        self._decoder, device = decoder, decoder.device
        # Each text is padded on both sides of its subject, and some models take no more than their context.
        padded = max(site.place for site in sites) + max(len(site.tokens) - site.place for site in sites)
        self._cached = not once and has_plain_cache(decoder) and padded <= context_length(decoder.model)
        starts = [site.place * self._cached for site in sites]
        self._rests = [site.tokens[start:] for site, start in zip(sites, starts, strict=True)]
        self._places = torch.tensor([site.place - start for site, start in zip(sites, starts, strict=True)])
        ends = torch.tensor([[len(rest)] for rest in self._rests])
        self._predicting = (ends + torch.arange(-predictions, 0)).clamp(min=0)
        earlier = [site.tokens[:start] for site, start in zip(sites, starts, strict=True)]
        self._cache, self._entering = DynamicCache(), None
        ids, self._mask = pad_left(earlier, device)
        if any(earlier):
            with torch.no_grad():
                padded_logits(decoder.model, ids, self._mask, self._cache)
        if self._cached and decoder.first:
            with torch.no_grad(), decoder.layers[decoder.first - 1].register_forward_hook(self._keep):
                self._logits(list(range(len(sites))), predicting=self._predicting[:, :1])

    @staticmethod
    def rerun(decoder: Decoder, site: Site) -> int:
        """How many of a text's tokens each pass runs."""
        return len(site.tokens) - site.place * has_plain_cache(decoder)

    def _keep(self, module: torch.nn.Module, inputs: Any, output: Any) -> None:
        self._entering = output

    def log_probabilities(self, rows: list[int], changes: Tensor) -> Tensor:
        """The last predictions of these texts, each with its row of `changes`."""
        decoder, width = self._decoder, max(len(self._rests[row]) for row in rows)
        with ExitStack() as stack:
            stack.enter_context(reloading_for_backward(decoder.model))
            stack.enter_context(attention_for_backward(decoder.device))
            stack.enter_context(
                adding(decoder, 0, torch.arange(len(rows)) * width + self._places[rows], changes)
            )
            if (entering := self._entering) is not None:
                is_tuple = isinstance(entering, tuple)
                hidden = (entering[0] if is_tuple else entering)[rows, :width]
                stack.enter_context(
                    skipped(decoder.layers[: decoder.first], (hidden, None) if is_tuple else hidden)
                )
            return self._logits(rows, self._predicting[rows]).log_softmax(-1, dtype=torch.float32)

    def _logits(self, rows: list[int], predicting: Tensor) -> Tensor:
        model, device = self._decoder.model, self._decoder.device
        ids = pad_right([self._rests[row] for row in rows], device)

        def only_predictions(module: torch.nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            return inputs[0].take_along_dim(predicting[:, :, None].to(inputs[0].device), 1)

        with model.get_output_embeddings().register_forward_pre_hook(only_predictions, prepend=True):
            if not self._cached:
                return model(input_ids=ids, use_cache=False).logits
            # A pass replaces the tensors in a cache's layers, and does not write into them.
            cache = copy(self._cache)
            cache.layers = list(map(copy, cache.layers))
            cache.batch_select_indices(torch.tensor(rows))
            real = pad_right([[1] * len(self._rests[row]) for row in rows], device)
            return padded_logits(model, ids, torch.cat([self._mask[rows], real], 1), cache, last=0)


def adding(decoder: Decoder, index: int, tokens: Tensor, changes: Tensor | None) -> RemovableHandle:
    """While this is entered, each change is added to the projection's output at its token of the batch."""

    def add(module: torch.nn.Module, inputs: Any, output: Tensor) -> Tensor:
        if changes is None:
            return output
        rows = output.flatten(0, -2).index_add(0, tokens.to(output.device), changes.to(output))
        return rows.view_as(output)

    return decoder.projections[index].module.register_forward_hook(add)
