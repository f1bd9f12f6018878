"""Switching off a suspect's adapter for a while."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def active_adapter_layers(model: Any) -> list[Any]:
    if not hasattr(model, "peft_config"):
        return []
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    layers = [
        layer for layer in model.modules() if isinstance(layer, BaseTunerLayer | AuxiliaryTrainingWrapper)
    ]
    # Disabling a merged adapter would unmerge it, and so change the caller's weights.
    if any(getattr(layer, "merged", False) for layer in layers):
        return []
    return [layer for layer in layers if not layer.disable_adapters]


@contextmanager
def adapters_disabled(layers: list[Any], model: Any) -> Iterator[None]:
    trainable = {weight: weight.requires_grad for weight in model.parameters()}
    try:
        for layer in layers:
            layer.enable_adapters(False)
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)
        for weight, flag in trainable.items():
            weight.requires_grad_(flag)
