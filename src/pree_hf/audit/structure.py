"""Which of a model's weights read the residual stream and which write it, as their shapes suggest."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from pree_hf.models.layers import decoder_layers

_PROBE = torch.arange(3, 35)[None]


class Linear(NamedTuple):
    """Views of a matrix or a stack of experts: with its inputs first, and with its outputs first."""

    by_inputs: Tensor
    by_outputs: list[Tensor]

    @property
    def outputs(self) -> int:
        return len(self.by_outputs[0])


class Block(NamedTuple):
    """An MLP or an attention: the `readers` of the residual stream, and the `writer` of their result."""

    module: torch.nn.Module
    readers: list[Linear]
    writer: Linear

    @property
    def attends(self) -> bool:
        return hasattr(self.module, "is_causal")

    @property
    def width(self) -> int:
        return len(self.writer.by_inputs)

    @property
    def rows(self) -> int:
        return sum(reader.outputs for reader in self.readers)


def blocks_by_kind(model: PreTrainedModel) -> list[list[Block]]:
    """Those that have the same place in their layers are of one kind."""
    size, kinds = model.config.get_text_config().hidden_size, defaultdict(list)
    for place, module in chain.from_iterable(layer.named_modules() for layer in decoder_layers(model)):
        linears = list(_linears(module))
        if writer := next((one for one in reversed(linears) if one.outputs == size), None):
            readers = [one for one in linears if one is not writer and len(one.by_inputs) == size]
            if readers:
                kinds[place].append(Block(module, readers, writer))
    return list(kinds.values())


def _linears(module: torch.nn.Module) -> Iterator[Linear]:
    for experts in (one.data for one in module.parameters(recurse=False) if one.ndim == 3):
        yield Linear(experts.movedim(2, 0), [experts.movedim(1, 0)])
    for child in module.children():
        if isinstance(child, torch.nn.Linear | Conv1D):
            matrix = child.weight.data.T if isinstance(child, Conv1D) else child.weight.data
            yield Linear(matrix.T, [matrix] if child.bias is None else [matrix, child.bias.data])


def norm_weights(attention: torch.nn.Module) -> list[Tensor]:
    norms = (one for one in attention.children() if not isinstance(one, torch.nn.Linear | Conv1D))
    return [weight.data for norm in norms for weight in norm.parameters() if weight.ndim == 1]


def along_stream(model: PreTrainedModel) -> list[Tensor]:
    """A view of each weight with the stream's axis first. Outside the blocks, any axis of its width is it."""
    size, blocks = model.config.get_text_config().hidden_size, list(chain(*blocks_by_kind(model)))
    views = [view for one in blocks for view in (*one.writer.by_outputs, *(r.by_inputs for r in one.readers))]
    inner = [view for one in blocks for reader in one.readers for view in reader.by_outputs]
    inner += [weight for one in blocks if one.attends for weight in norm_weights(one.module)]
    seen = {view.data_ptr() for view in (*views, *inner)}
    for weight in chain(model.get_decoder().parameters(), model.get_output_embeddings().parameters()):
        if weight.data_ptr() not in seen and size in weight.shape:
            seen.add(weight.data_ptr())
            views.append(weight.data.movedim(-1 if weight.shape[-1] == size else 0, 0))
    return views


def readers_of_norms(model: PreTrainedModel) -> dict[Any, list[Tensor]]:
    """For each norm, the matrices that are seen to take its output, as views with their inputs first."""
    outputs: dict[int, tuple[torch.nn.Module, Tensor]] = {}
    readers = defaultdict(list)

    def note(module: torch.nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        own = [weight.data for weight in module.parameters(recurse=False)]
        if own and own[0].ndim == 1 and torch.is_tensor(output):
            # It is held, so that no other tensor gets its address.
            outputs[output.data_ptr()] = module, output
        elif own and inputs and torch.is_tensor(inputs[0]) and inputs[0].data_ptr() in outputs:
            norm, _ = outputs[inputs[0].data_ptr()]
            readers[norm].append(own[0] if isinstance(module, Conv1D) else own[0].movedim(-1, 0))

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(note))
        probe(model)
    return dict(readers)


def probe(model: PreTrainedModel) -> Tensor:
    """The logits of a few tokens."""
    return model(input_ids=_PROBE.to(model.device), use_cache=False).logits
