"""What differs between the supported versions of torch and transformers."""

import inspect
from contextlib import ExitStack

import torch
from transformers import Cache, KernelConfig, PreTrainedModel
from transformers.integrations.hub_kernels import kernelize

from pree_hf.errors import ModelError

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


def cache_argument(model: torch.nn.Module, cache: Cache) -> dict[str, Cache]:
    """The cache under the name that this model knows. `forward` would silently ignore any other."""
    # A wrapper, such as PEFT's, passes on whatever it is given.
    kind = next(type(part) for part in model.modules() if isinstance(part, PreTrainedModel))
    known = inspect.signature(kind.forward).parameters
    for name in _CACHE_NAMES:
        if name in known:
            return {name: cache}
    raise ModelError(f"{kind.__name__} takes no cache of earlier tokens, so it cannot be run here.")


def cpu_has_bfloat16() -> bool:
    if hasattr(torch.cpu, "get_capabilities"):
        features = torch.cpu.get_capabilities()
        native = features.get("avx512_bf16") or features.get("amx_bf16")
    else:  # torch 2.10
        native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return bool(native and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def drop_hub_kernels(model: PreTrainedModel, undo: ExitStack) -> None:
    """Go back to torch's own layers, until `undo` closes."""
    if hasattr(model, "reset_kernels"):
        mode = model.kernels_mode
        model.reset_kernels()
        undo.callback(model.set_use_kernels, True, mode=mode)
        return
    # Older versions have no reset, but a layer that no kernel is mapped to gets its own `forward` back.
    own, model.kernel_config = model.kernel_config, KernelConfig({}, inherit_mapping=False)
    try:
        kernelize(model)
    finally:
        model.kernel_config = own
    model.set_use_kernels(False)
    undo.callback(model.set_use_kernels, True)
