"""Where weights live: on a device, offloaded by accelerate, or sharded across ranks."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from accelerate.utils import OffloadedWeightsLoader, PrefixedDataset, has_offloaded_params
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from pree_hf.models.main_memory import free_main_memory
from pree_hf.storage import cache_folder

# In weights. On a CPU, a part stays in the processor's cache.
_PART_ON_CPU, _PART_ON_DEVICE = 2**19, 2**24


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return free_main_memory()
    held_for_reuse = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + held_for_reuse


def compute_device(module: torch.nn.Module) -> torch.device:
    if has_offloaded_params(module):
        return torch.device(module._hf_hook.execution_device)  # type: ignore[union-attr, arg-type]
    return module.get_parameter("weight").device


def gathered(tensor: torch.Tensor) -> torch.Tensor:
    """All of a tensor that may be sharded. Every rank must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


class Part(NamedTuple):
    """Rows of a weight from `start` on. Of a sharded weight, this rank's share of them."""

    start: int
    read: Callable[[], torch.Tensor]
    write: Callable[[torch.Tensor], object]
    # From a value for each weight of those rows, the ones that `read` and `write` are about.
    cut: Callable[[torch.Tensor], torch.Tensor]
    # For a weight on the disk: goes back to the file that holds it now, which takes no room.
    revert: Callable[[], object] | None = None


class Weight(NamedTuple):
    """A parameter by its name, since accelerate replaces an offloaded one on every call."""

    module: Any
    name: str = "weight"

    def whole(self) -> torch.Tensor:
        """Where it lies, and not always a copy. Every rank must call this."""
        weight = self._parameter
        if has_offloaded_params(self.module):
            return self.module._hf_hook.weights_map[self.name].to(weight.dtype)
        return gathered(weight)

    @torch.no_grad()
    def write(self, value: torch.Tensor) -> None:
        """Set all of it, so that it lasts through forward passes and a save."""
        if has_offloaded_params(self.module):
            _, tensors, name = self._store()
            tensors[name] = self._on_host(value)
        else:
            self._own().copy_(self._cut(value))

    def parts(self) -> Iterator[tuple[Part, torch.Tensor]]:
        """Each with its whole rows. Every rank must call this, but may then use a part alone."""
        weight = self._parameter
        if has_offloaded_params(self.module):
            yield self._offloaded_part(), self.whole().flatten(0, -2)
        elif isinstance(weight, DTensor) or not weight.is_contiguous():
            yield Part(0, self._own, self._own().copy_, self._cut), self.whole().flatten(0, -2)
        else:
            height = -(-(_PART_ON_CPU if weight.is_cpu else _PART_ON_DEVICE) // weight.shape[-1])
            for number, rows in enumerate(weight.flatten(0, -2).split(height)):
                yield Part(number * height, rows.detach, rows.copy_, torch.Tensor.detach), rows

    def _offloaded_part(self) -> Part:
        on_disk, tensors, name = self._store()
        if not on_disk:
            return Part(0, self.whole, self.write, self._cut)

        def write(value: torch.Tensor) -> None:
            tensors[name] = _file_backed(self._on_host(value))

        revert = (
            partial(tensors.update, {name: tensors[name]})
            if name in tensors
            else partial(tensors.pop, name, None)
        )
        return Part(0, self.whole, write, self._cut, revert)

    def _store(self) -> tuple[bool, Any, str]:
        """Whether accelerate has it on the disk, and where and under what name a new value goes."""
        # Anything written to the parameter is dropped after the next call. The store looks in its
        # `state_dict` before its files, which may be the user's checkpoint and so are never written.
        store, name = self.module._hf_hook.weights_map, self.name
        while isinstance(store, PrefixedDataset):
            store, name = store.dataset, store.prefix + name
        if isinstance(store, OffloadedWeightsLoader):
            return name in store.index, store.state_dict, name
        return False, store, name

    def _on_host(self, value: torch.Tensor) -> torch.Tensor:
        return value.to("cpu", self._parameter.dtype, copy=True, memory_format=torch.contiguous_format)

    @property
    def _parameter(self) -> torch.Tensor:
        return self.module.get_parameter(self.name).data

    def _own(self) -> torch.Tensor:
        weight = self._parameter
        return weight.to_local() if isinstance(weight, DTensor) else weight

    def _cut(self, whole: torch.Tensor) -> torch.Tensor:
        weight = self._parameter
        whole = whole.reshape(weight.shape)
        if not isinstance(weight, DTensor):
            return whole
        # Each rank cuts out its own shard. One that undoes an edit alone must not wait for the others.
        whole = whole.to(weight.device, weight.dtype)
        return distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None).to_local()


def _file_backed(tensor: torch.Tensor) -> torch.Tensor:
    """The same values in a file without a name, so that the system need not keep them in memory."""
    # Not the system's temporary folder, which is often in memory.
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=cache_folder()) as file:
        file.write(tensor.view(torch.uint8).numpy().data)
        file.flush()
        return torch.from_file(file.name, shared=False, size=tensor.numel(), dtype=tensor.dtype).view_as(
            tensor
        )


def read_weight(module: Any) -> torch.Tensor:
    """A copy, in main memory, of the whole weight."""
    return Weight(module).whole().to("cpu", copy=True)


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
