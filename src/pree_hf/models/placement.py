"""Where weights live: on a device, offloaded by accelerate, or sharded across ranks."""

import psutil
import torch


def is_plain(parameter: torch.Tensor) -> bool:
    """Whether this is an ordinary tensor that is all here: not offloaded, sharded or quantised."""
    return (
        type(parameter) is torch.nn.Parameter
        and parameter.device.type != "meta"
        and parameter.is_floating_point()
    )


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    held_for_reuse = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + held_for_reuse
