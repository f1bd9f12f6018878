"""Setting aside the modes of torch that a caller may be in."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def ordinary_torch(model: torch.nn.Module) -> Iterator[None]:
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
        model.eval()
        yield


def _make_ordinary(tensor: torch.Tensor) -> None:
    """A tensor made in inference mode can be neither written nor used in a backward pass outside it."""
    copy = tensor.detach().clone()
    if isinstance(tensor, torch.nn.Parameter):
        copy = torch.nn.Parameter(copy, tensor.requires_grad)
    vars(copy).update(vars(tensor))
    torch.utils.swap_tensors(tensor, copy)
