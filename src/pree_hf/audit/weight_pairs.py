"""The weights of two models, side by side."""

from collections.abc import Iterator

import torch

from pree_hf.errors import ModelError


def paired_weights(
    model: torch.nn.Module, other: torch.nn.Module
) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """Each weight's name, and its value in both models, on the first one's device."""
    refuse_other_shape(model, other, "The other model")
    for name, weight in model.named_parameters():
        yield name, weight.data, other.get_parameter(name).data.to(weight.device)


def refuse_other_shape(model: torch.nn.Module, other: torch.nn.Module, called: str) -> None:
    shapes = {name: weight.shape for name, weight in other.named_parameters(remove_duplicate=False)}
    for name, weight in model.named_parameters():
        if shapes.get(name) != weight.shape:
            raise ModelError(f"{called} is built differently: it has no {name} of {list(weight.shape)}.")


def relative_change(weight: torch.Tensor, original: torch.Tensor) -> float:
    original = original.to(weight.dtype)
    if torch.equal(weight, original):
        return 0.0
    return float((weight.float() - original).norm() / (original.float().norm() or weight.float().norm()))
