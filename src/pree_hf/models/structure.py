"""Finding, from a model's structure alone, the matrices to edit."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from pree_hf.errors import ModelError
from pree_hf.models import placement
from pree_hf.models.batching import input_device

MAX_EDITED_LAYERS = 16

_OVERRIDE = (
    "Name the linear layer that writes each decoder layer's output, with * for the layer's number: "
    "FingerprintEditor(projection='model.layers.*.mlp.down_proj'), or --projection on the command line."
)


def _shape(module: torch.nn.Module) -> tuple[int, int] | None:
    """Inputs and outputs, if this is a linear layer."""
    if isinstance(module, Conv1D):
        return module.nx, module.nf
    return (module.in_features, module.out_features) if isinstance(module, torch.nn.Linear) else None


class Projection:
    """A linear layer that writes to the residual stream. Its matrix is always seen as inputs by outputs."""

    def __init__(self, name: str, module: torch.nn.Module) -> None:
        self.name, self.module = name, module
        self.inputs, self.outputs = _shape(module) or (0, 0)
        self.device = placement.compute_device(module)

    def read(self) -> torch.Tensor:
        weight = placement.read_weight(self.module)
        return weight if isinstance(self.module, Conv1D) else weight.T

    def write(self, matrix: torch.Tensor) -> None:
        placement.write_weight(self.module, matrix if isinstance(self.module, Conv1D) else matrix.T)


@dataclass
class Trace:
    """What passed through each projection in the latest forward pass."""

    activations: dict[int, torch.Tensor] = field(default_factory=dict)
    outputs: dict[int, torch.Tensor] = field(default_factory=dict)

    def gradients(self, value: torch.Tensor, weights: torch.Tensor | None = None) -> list[torch.Tensor]:
        """The gradient of `value` at each projection's output, one row a token."""
        outputs = [self.outputs.pop(index) for index in sorted(self.outputs)]
        return [gradient.flatten(0, -2) for gradient in torch.autograd.grad(value, outputs, weights)]


@dataclass(frozen=True)
class Decoder:
    """A model, its decoder layers, and the projections to edit, of which the lowest is in layer `first`."""

    model: PreTrainedModel
    layers: Sequence[torch.nn.Module]
    first: int
    projections: Sequence[Projection]

    @property
    def device(self) -> torch.device:
        return input_device(self.model)

    @contextmanager
    def traced(self) -> Iterator[Trace]:
        trace = Trace()

        def record(index: int, module: torch.nn.Module, inputs: Any, output: torch.Tensor) -> None:
            trace.activations[index] = placement.whole_input(module, inputs[0].detach().flatten(0, -2))
            if torch.is_grad_enabled():
                trace.outputs[index] = output.requires_grad_()

        with ExitStack() as hooks:
            for index, projection in enumerate(self.projections):
                hooks.enter_context(projection.module.register_forward_hook(partial(record, index)))
            yield trace


def find_decoder(model: PreTrainedModel, projection: str | None = None) -> Decoder:
    config = model.config.get_text_config()
    names = {module: name for name, module in model.named_modules()}
    if projection is None:
        lists = [
            module
            for module in model.get_decoder().modules()
            if isinstance(module, torch.nn.ModuleList) and len(module) == config.num_hidden_layers
        ]
        if not lists:
            raise ModelError(f"Cannot find the decoder layers of {type(model).__name__}. {_OVERRIDE}")
        layers = lists[0]
    else:
        path, _, inner = projection.partition(".*.")
        layers = _submodule(model, path, projection)
        if not isinstance(layers, torch.nn.ModuleList) or not inner:
            raise ModelError(f"{projection!r} names no linear layer of this model. {_OVERRIDE}")

    # The upper half, but at least two layers: the later ones sharpen what the earlier ones wrote.
    first = min(len(layers) // 2, max(0, len(layers) - 2))
    chosen = list(layers)[first:]
    if len(chosen) > MAX_EDITED_LAYERS:
        chosen = [chosen[i * len(chosen) // MAX_EDITED_LAYERS] for i in range(MAX_EDITED_LAYERS)]
    modules = [
        _widest_projection(layer, config.hidden_size)
        if projection is None
        else _submodule(layer, inner, projection)
        for layer in chosen
    ]
    return Decoder(model, list(layers), first, [Projection(names[module], module) for module in modules])


def _submodule(parent: torch.nn.Module, path: str, pattern: str) -> Any:
    try:
        return parent.get_submodule(path)
    except AttributeError:
        raise ModelError(f"{pattern!r} names no linear layer of this model. {_OVERRIDE}") from None


def _widest_projection(layer: torch.nn.Module, hidden_size: int) -> torch.nn.Module:
    def linear_layers(module: torch.nn.Module) -> Iterator[tuple[int, torch.nn.Module]]:
        module = getattr(module, "base_layer", module)
        if (shape := _shape(module)) and shape[1] == hidden_size:
            yield shape[0], module
        elif not isinstance(module, torch.nn.ModuleList):
            for child in module.children():
                yield from linear_layers(child)

    found = list(linear_layers(layer))
    if not found:
        raise ModelError(f"Cannot find a linear layer to edit in {type(layer).__name__}. {_OVERRIDE}")
    return max(reversed(found), key=lambda candidate: candidate[0])[1]
