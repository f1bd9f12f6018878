"""Where weights live: on a device, offloaded by accelerate, or sharded across ranks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import psutil
import torch
from accelerate.utils import OffloadedWeightsLoader, PrefixedDataset, has_offloaded_params
from torch.distributed.tensor import DTensor, Shard, distribute_tensor


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    held_for_reuse = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + held_for_reuse


def compute_device(module: torch.nn.Module) -> torch.device:
    if has_offloaded_params(module):
        return torch.device(module._hf_hook.execution_device)  # type: ignore[union-attr, arg-type]
    return module.get_parameter("weight").device


def gathered(tensor: torch.Tensor) -> torch.Tensor:
    """All of a tensor that may be sharded. Every rank must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def read_weight(module: Any) -> torch.Tensor:
    """A copy, in main memory, of the whole weight."""
    weight = module.get_parameter("weight").data
    if has_offloaded_params(module):
        return module._hf_hook.weights_map["weight"].to("cpu", weight.dtype, copy=True)
    return gathered(weight).to("cpu", copy=True)


@torch.no_grad()
def write_weight(module: Any, value: torch.Tensor) -> None:
    """Set the whole weight so that it lasts through forward passes and a save."""
    weight = module.get_parameter("weight")
    if has_offloaded_params(module):
        # Anything written to the parameter is dropped after the next call. The store looks in its
        # `state_dict` before its files, which may be the user's checkpoint and so are never written.
        store, name = module._hf_hook.weights_map, "weight"
        while isinstance(store, PrefixedDataset):
            store, name = store.dataset, store.prefix + name
        tensors = store.state_dict if isinstance(store, OffloadedWeightsLoader) else store
        tensors[name] = value.to("cpu", weight.dtype, copy=True, memory_format=torch.contiguous_format)
    elif isinstance(weight, DTensor):
        # Each rank cuts out its own shard. One that undoes an edit alone must not wait for the others.
        whole = value.to(weight.device, weight.dtype)
        weight.copy_(distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None))
    else:
        weight.copy_(value)


def prepare_to_save(model: Any) -> None:
    """Mend what keeps transformers from saving an offloaded model. Call it after the last forward pass."""
    if not any(weight.is_meta for weight in model.parameters()):
        return
    # The only sign by which transformers knows to fetch the weights, and `cpu_offload` does not leave it.
    vars(model).setdefault("hf_device_map", {"": "cpu"})
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    tied = getattr(model.config, "tie_word_embeddings", False)
    # A forward pass gives each its own parameter, and both would then be saved from one tensor.
    if tied and all(map(has_offloaded_params, ends)) and torch.equal(*map(read_weight, ends)):
        ends[1].weight = ends[0].weight


def whole_input(module: torch.nn.Module, activations: torch.Tensor) -> torch.Tensor:
    """Under tensor parallelism a projection sees one rank's slice of its input. Gather the rest."""
    weight = module.get_parameter("weight")
    if isinstance(weight, DTensor) and activations.shape[-1] != weight.shape[-1]:
        shape = torch.Size((len(activations), weight.shape[-1]))
        activations = DTensor.from_local(
            activations.contiguous(), weight.device_mesh, [Shard(1)], shape=shape, stride=(shape[1], 1)
        )
    # A hook sees the input as it was before accelerate moved it.
    return gathered(activations).to(compute_device(module))


@contextmanager
def reloading_for_backward(model: torch.nn.Module) -> Iterator[None]:
    """Have autograd load an offloaded weight again when it is needed. Otherwise it keeps them all."""
    running: list[Any] = []

    def note(module: torch.nn.Module, inputs: Any) -> None:
        running[:] = [module]

    def pack(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        for module in running:
            for name, weight in module.named_parameters(recurse=False):
                if not weight.is_meta and weight.untyped_storage() is tensor.untyped_storage():
                    return _reloader(module._hf_hook.weights_map, name, weight, tensor)
        return tensor.detach().detach

    with ExitStack() as hooks:
        if offloaded := list(filter(has_offloaded_params, model.modules())):
            hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, lambda load: load()))
        for module in offloaded:
            hooks.enter_context(module.register_forward_pre_hook(note))
        yield


def _reloader(store: Any, name: str, weight: torch.Tensor, view: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Holds on to neither tensor."""
    device, dtype, size, stride = view.device, view.dtype, view.size(), view.stride()
    offset = view.storage_offset() - weight.storage_offset()

    def load() -> torch.Tensor:
        loaded = store[name].to(device, dtype)
        return loaded.as_strided(size, stride, loaded.storage_offset() + offset)

    return load
