"""Finding, from a model's structure alone, the matrices to edit."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from pree_hf.errors import ModelError
from pree_hf.models import offload
from pree_hf.models.forward import input_device

# What a projection gives: attention's queries, a mixer's output, or the decoder layer's output.
Role = Literal["query", "attention", "output"]
Matrices = Sequence[torch.Tensor]
# From the index of a projection and its inputs, what to add to its outputs. Both have one row a token.
Change = Callable[[int, torch.Tensor], torch.Tensor]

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
    """A linear layer to edit. Its matrix is always seen as inputs by outputs."""

    def __init__(self, name: str, module: torch.nn.Module, layer: int, role: Role) -> None:
        self.name, self.module, self.layer, self.role = name, module, layer, role
        self.inputs, self.outputs = _shape(module) or (0, 0)
        self.device = offload.compute_device(module)

    @property
    def dtype(self) -> torch.dtype:
        return self.module.get_parameter("weight").dtype

    def matrix(self) -> torch.Tensor:
        """Where it lies, and not always a copy."""
        weight = offload.Weight(self.module).whole()
        return weight if isinstance(self.module, Conv1D) else weight.T

    def read(self) -> torch.Tensor:
        """A copy in main memory."""
        return self.matrix().to("cpu", copy=True)

    def write(self, matrix: torch.Tensor) -> None:
        offload.Weight(self.module).write(matrix if isinstance(self.module, Conv1D) else matrix.T)

    def unfit(self, reason: str) -> ModelError:
        return ModelError(f"{self.name} cannot be edited: {reason}. {_OVERRIDE}")


@dataclass
class Trace:
    """What passed through each projection in the latest forward pass."""

    activations: dict[int, torch.Tensor] = field(default_factory=dict)
    outputs: dict[int, torch.Tensor] = field(default_factory=dict)

    def inputs(self) -> list[torch.Tensor]:
        return [self.activations[index] for index in sorted(self.activations)]

    def gradients(self, value: torch.Tensor, weights: torch.Tensor | None = None) -> list[torch.Tensor]:
        """The gradient of `value` at each projection's output, one row a token."""
        outputs = [self.outputs.pop(index) for index in sorted(self.outputs)]
        return [gradient.flatten(0, -2) for gradient in torch.autograd.grad(value, outputs, weights)]


@dataclass(frozen=True, eq=False)
class Decoder:
    """A model, its decoder layers, and the projections to edit, of which the lowest is in layer `first`."""

    model: PreTrainedModel
    layers: Sequence[torch.nn.Module]
    first: int
    projections: Sequence[Projection]

    @property
    def device(self) -> torch.device:
        return input_device(self.model)

    def read(self) -> list[torch.Tensor]:
        return [projection.read() for projection in self.projections]

    def write(self, matrices: Matrices) -> None:
        for projection, matrix in zip(self.projections, matrices, strict=True):
            projection.write(matrix)

    @contextmanager
    def traced(self, change: Change | None = None) -> Iterator[Trace]:
        trace = Trace()

        def record(index: int, module: torch.nn.Module, inputs: Any, output: torch.Tensor) -> torch.Tensor:
            trace.activations[index] = offload.whole_input(module, inputs[0].detach().flatten(0, -2))
            if change:
                rows = offload.whole_input(module, inputs[0].flatten(0, -2))
                output = output + change(index, rows).to(output).view_as(output)
            if not torch.is_grad_enabled():
                return output
            trace.outputs[index] = output.requires_grad_()
            # Falcon and others add to it in place.
            return output.clone()

        with ExitStack() as hooks:
            hooks.enter_context(self.model.register_forward_pre_hook(_running_every_token, with_kwargs=True))
            if torch.is_grad_enabled():
                hooks.enter_context(offload.reloading_for_backward(self.model))
            for index, projection in enumerate(self.projections):
                hooks.enter_context(projection.module.register_forward_hook(partial(record, index)))
            yield trace


def _running_every_token(model: torch.nn.Module, inputs: Any, options: dict[str, Any]) -> None:
    """Given a number of logits to keep, Gemma 4 drops all other tokens before its upper layers."""
    if isinstance(count := options.get("logits_to_keep"), int) and count:
        # Not a tensor, which accelerate would move to the first device, while the last holds what it indexes.
        options["logits_to_keep"] = slice(-count, None)


@contextmanager
def skipped(layers: Sequence[torch.nn.Module], output: Any) -> Iterator[None]:
    """Make these layers return `output` without running."""
    with ExitStack() as undo:
        for own in map(vars, layers):
            # accelerate keeps its own `forward` on the instance.
            if "forward" in own:
                undo.callback(own.update, forward=own["forward"])
            undo.callback(own.pop, "forward", None)
            own["forward"] = lambda *args, **kwargs: output
        yield


def decoder_layers(model: PreTrainedModel) -> torch.nn.ModuleList:
    """The decoder's largest list of modules, or an empty one. The model need not be editable."""
    lists = (module for module in model.get_decoder().modules() if isinstance(module, torch.nn.ModuleList))
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    return max(
        lists,
        key=lambda layers: (len(layers) == count, sum(weight.numel() for weight in layers.parameters())),
        default=torch.nn.ModuleList(),
    )


def find_decoder(
    model: PreTrainedModel,
    projection: str | None = None,
    layers: Callable[[int], Sequence[int]] = range,
    attention: bool = False,
) -> Decoder:
    """`layers` chooses which of so many to edit. Runs nothing, so a model without weights will do.

    Each has one projection, and with `attention` also those of its mixers that can be found. Where layers
    are of several kinds, those without such a projection are passed over.
    """
    config = model.config.get_text_config()
    # A PeftModel lists its modules under this prefix.
    path, star, inner = (projection or "").removeprefix("base_model.model.").rpartition(".*.")
    stack = _submodule(model, path) if star else decoder_layers(model)
    whole = star or len(stack) == config.num_hidden_layers
    if not (isinstance(stack, torch.nn.ModuleList) and stack and whole):
        fault = f"{path!r} is not a list of" if star else "Cannot find the"
        raise ModelError(f"{fault} decoder layers of {type(model).__name__}. {_OVERRIDE}")

    def output_of(layer: torch.nn.Module) -> Any:
        named = projection is not None
        return _submodule(layer, inner) if named else _output_projection(layer, config.hidden_size)

    outputs = {number: one for number in layers(len(stack)) if _shape(one := output_of(stack[number]))}
    if not outputs:
        fault = "Cannot find a" if projection is None else f"{projection!r} does not name a"
        raise ModelError(f"{fault} linear layer in the layers to edit of {type(model).__name__}. {_OVERRIDE}")
    names = {module: name for name, module in model.named_modules()}
    projections = []
    for number, output in outputs.items():
        # In a mixture of experts, or a layer without an MLP, the layer's output is its mixer's.
        roles = _mixer_projections(stack[number], config.hidden_size) if attention else {}
        roles[output] = "output"
        projections += [Projection(names[module], module, number, role) for module, role in roles.items()]
    return Decoder(model, list(stack), min(outputs), projections)


def _without_adapter(module: torch.nn.Module) -> torch.nn.Module:
    return module.get_base_layer() if hasattr(module, "get_base_layer") else module  # type: ignore[operator]


def _submodule(parent: torch.nn.Module, path: str) -> Any:
    try:
        return _without_adapter(parent.get_submodule(path))
    except AttributeError:
        return None


def _is_mixer(module: torch.nn.Module) -> bool:
    """Whether it mixes tokens: attention, or a recurrent layer, which begins with a short convolution."""
    return hasattr(module, "is_causal") or any(isinstance(one, torch.nn.Conv1d) for one in module.children())


def _mixer_output(mixer: torch.nn.Module, hidden_size: int) -> Any:
    linear = [(name, _without_adapter(child)) for name, child in mixer.named_children()]
    writers = [(name, one) for name, one in linear if (shape := _shape(one)) and shape[1] == hidden_size]
    # A gate may have the same shape as `o_proj` or `out_proj`, and come after it.
    return max(reversed(writers), key=lambda one: one[0].startswith("o"), default=("", None))[1]


def _mixer_projections(layer: torch.nn.Module, hidden_size: int) -> dict[Any, Role]:
    """The queries, unless they are fused with the keys or split across ranks, and the output."""
    roles: dict[Any, Role] = {}
    for mixer in filter(_is_mixer, layer.modules()):
        # Latent attention makes its queries in two steps.
        query = _submodule(mixer, "q_proj") or _submodule(mixer, "q_b_proj")
        if _shape(query) and not isinstance(query.weight, DTensor):
            roles[query] = "query"
        if output := _mixer_output(mixer, hidden_size):
            roles[output] = "attention"
    return roles


def _output_projection(layer: torch.nn.Module, hidden_size: int) -> Any:
    """The last of the widest linear layers that write the hidden size, outside its mixers if possible."""

    def candidates(module: torch.nn.Module) -> Iterator[tuple[tuple[bool, int], Any]]:
        module = _without_adapter(module)
        if (shape := _shape(module)) and shape[1] == hidden_size:
            yield (True, shape[0]), module
        elif _is_mixer(module) and (output := _mixer_output(module, hidden_size)):
            yield (False, 0), output
        # A list holds experts, each of which sees only some tokens.
        elif not isinstance(module, torch.nn.ModuleList):
            for child in module.children():
                yield from candidates(child)

    found = [one for child in layer.children() for one in candidates(child)]
    return max(reversed(found), key=lambda candidate: candidate[0])[1] if found else None
