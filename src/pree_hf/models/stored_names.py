"""From the tensors of a checkpoint to the weights of its model, which may be renamed or stacked."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from pree_hf.models.quantization import LazyTensor, share_of

_FIRST_EXPERT = re.compile(r"(.*\.experts)\.0\.down_proj\.weight")
_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def weight_finder(model: PreTrainedModel) -> Callable[[str], str | None]:
    """From a stored name to that of the weight that loading makes of it, if any."""
    weights, transforms = model.state_dict(), get_model_conversion_mapping(model)
    renamings = [one for one in transforms if isinstance(one, WeightRenaming)]
    converters = [one for one in transforms if isinstance(one, WeightConverter)]

    def find(name: str) -> str | None:
        renamed, _ = rename_source_key(name, renamings, converters, model.base_model_prefix, weights)
        return next((key for key in (renamed, name) if key in weights), None)

    return find


def with_stacked_experts(tensors: Mapping[str, LazyTensor], model: PreTrainedModel) -> dict[str, LazyTensor]:
    """Quantisers store experts one by one, even for models that transformers loads only from stacks."""
    stacked, find = dict(tensors), weight_finder(model)
    for first in filter(None, map(_FIRST_EXPERT.fullmatch, tensors)):
        stem, stacks = first[1], {own: find(f"{first[1]}.{own}") for own in _STACKS}
        if find(first[0]) or not all(stacks.values()):
            continue
        gate_up, down = (model.get_parameter(str(name)).shape for name in stacks.values())
        names = {
            own: [[f"{stem}.{expert}.{part}.weight" for part in parts] for expert in range(down[0])]
            for own, parts in _STACKS.items()
        }
        wanted = [name for stack in names.values() for expert in stack for name in expert]
        module = model.get_submodule(str(stacks["down_proj"]).rpartition(".")[0])
        # gpt-oss interleaves the two halves.
        if all(name in tensors for name in wanted) and getattr(module, "is_concatenated", True):
            transposed = gate_up[2] == 2 * down[1]
            for own, stack in names.items():
                stacked[f"{stem}.{own}"] = _Stack([list(map(stacked.pop, one)) for one in stack], transposed)
    return stacked


@dataclass(frozen=True)
class _Stack:
    """Each expert's matrices, one below the other."""

    experts: Sequence[Sequence[LazyTensor]]
    transposed: bool

    @property
    def file(self) -> str:
        return self.experts[0][0].file

    def get_shape(self) -> list[int]:
        rows, columns = self.experts[0][0].get_shape()
        return [len(self.experts), *[rows * len(self.experts[0]), columns][:: -1 if self.transposed else 1]]

    def __getitem__(self, index: Any) -> torch.Tensor:
        experts = (torch.cat([part[...] for part in parts]) for parts in self.experts)
        return share_of(torch.stack([one.T if self.transposed else one for one in experts]), index)
