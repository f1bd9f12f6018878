"""Setting aside the modes of torch that a caller may be in."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from transformers import PreTrainedModel

from pree_hf.models.batching import input_device

# Other implementations are compiled kernels, some of which have no backward pass.
_DIFFERENTIABLE = {
    "attn": (None, "eager", "sdpa"),
    "experts": (None, "eager", "auto", "batched_mm", "grouped_mm"),
}


@contextmanager
def ordinary_torch(model: PreTrainedModel) -> Iterator[None]:
    """Run this model eagerly, in eval mode and its own dtype, and so that gradients can be taken."""
    accelerator = torch.accelerator.current_accelerator()
    with ExitStack() as modes:
        modes.enter_context(torch.inference_mode(False))
        # Compiled code would be compiled anew for every hook and shape.
        modes.enter_context(torch.compiler.set_stance("force_eager"))
        for kind in ("cpu", accelerator.type) if accelerator else ("cpu",):
            modes.enter_context(torch.autocast(kind, enabled=False))
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.is_inference():
                _make_ordinary(tensor)
        for module in model.modules():
            modes.callback(setattr, module, "training", module.training)
        modes.enter_context(_without_kernels(model))
        model.eval()
        yield


@contextmanager
def _without_kernels(model: PreTrainedModel) -> Iterator[None]:
    """transformers swaps in kernels from the Hub by default, and those for inference drop gradients."""
    with ExitStack() as undo:
        if model.use_kernels:
            mode = model.kernels_mode
            if model.device.type == "meta":
                # `cpu_offload` and `disk_offload` leave transformers no other sign of where the model runs.
                vars(model).setdefault("_kernels_device", input_device(model))
            model.reset_kernels()
            undo.callback(model.set_use_kernels, True, mode=mode)
        for kind, plain in _DIFFERENTIABLE.items():
            name = f"_{kind}_implementation"
            if getattr(model.config.get_text_config(), name) not in plain:
                for part in model.modules():
                    if isinstance(part, PreTrainedModel):
                        undo.callback(setattr, part.config, f"{name}_internal", getattr(part.config, name))
                getattr(model, f"set{name}")("eager")
        yield


def _make_ordinary(tensor: torch.Tensor) -> None:
    """A tensor made in inference mode can be neither written nor used in a backward pass outside it."""
    copy = tensor.detach().clone()
    if isinstance(tensor, torch.nn.Parameter):
        copy = torch.nn.Parameter(copy, tensor.requires_grad)
    vars(copy).update(vars(tensor))
    torch.utils.swap_tensors(tensor, copy)
