"""Adding marks to a model's matrices where they lie, and taking them out again exactly."""

import traceback
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from pree_hf.editing.backup import undo_all
from pree_hf.editing.config import MarkConfig
from pree_hf.errors import ModelError
from pree_hf.keys.mark import SKETCH_BITS, MarkedMatrix
from pree_hf.marks.locating import sketch_of
from pree_hf.marks.signs import SIGNS_OF_BYTE, Signs
from pree_hf.models.forward import Tokens, divergence, read_logits
from pree_hf.models.offload import Part, Weight
from pree_hf.models.precision import can_widen, precisely

# Narrower ones are gates, convolutions and the like, which hold few weights and are sensitive.
_NARROWEST, _MOST_SLENDER = 16, 32


def weights_to_mark(model: PreTrainedModel, layers: Sequence[torch.nn.Module]) -> dict[str, Weight]:
    """The matrices of these decoder layers, by the names that they have without an adapter."""
    names = {module: name for name, module in model.named_modules()}
    found: dict[int, tuple[str, Weight]] = {}

    def visit(module: torch.nn.Module, name: str, experts: Container[int]) -> None:
        while isinstance(module, BaseTunerLayer):
            module = module.get_base_layer()
        if isinstance(module, AuxiliaryTrainingWrapper):
            return
        for own, value in module.named_parameters(recurse=False):
            if _is_wide(value) and (value.dim() > 2 or _is_plain(module, value, experts)):
                found.setdefault(id(value), (f"{name}.{own}", Weight(module, own)))
        for own, child in module.named_children():
            visit(child, f"{name}.{own}", experts)

    for layer in layers:
        experts = {len(value) for value in layer.parameters() if value.dim() > 2 and _is_wide(value)}
        visit(layer, names[layer], experts)
    return dict(found.values())


def _is_wide(value: torch.Tensor) -> bool:
    return value.dim() > 1 and value.is_floating_point() and min(value.shape[-2:]) >= _NARROWEST


def _is_plain(module: torch.nn.Module, matrix: torch.Tensor, experts: Container[int]) -> bool:
    """Not a router, which has a row for each expert, nor biases, nor what sets a recurrent layer's decay."""
    slender = max(matrix.shape) >= _MOST_SLENDER * min(matrix.shape)
    return isinstance(module, torch.nn.Linear | Conv1D) and len(matrix) not in experts and not slender


def describe(weights: dict[str, Weight]) -> tuple[list[MarkedMatrix], bool]:
    """The matrices of a mark's record, and whether they are transposed. Every rank calls this."""
    matrices = []
    for name, weight in weights.items():
        whole = weight.whole().flatten(0, -2)
        first = whole[: -(-SKETCH_BITS // whole.shape[1])].to("cpu", torch.float32).numpy()
        matrices.append(MarkedMatrix(name, len(whole), whole.shape[1], sketch_of(first)))
    return matrices, any(isinstance(weight.module, Conv1D) for weight in weights.values())


@dataclass(frozen=True)
class _Added:
    """One mark on some rows: `steps` is its size in each row."""

    part: Part
    index: int
    signs: Signs
    steps: torch.Tensor

    def change(self) -> torch.Tensor:
        start, width = self.part.start, self.signs.matrices[self.index].columns
        bits, _ = self.signs.packed(self.index, start, start + len(self.steps))
        table = torch.from_numpy(SIGNS_OF_BYTE).to(self.steps.device, self.steps.dtype)
        signs = torch.embedding(table, torch.from_numpy(bits).to(table.device).int()).flatten(1)
        return self.part.cut(signs.mul_(self.steps)[:, :width])


def _shifted(values: torch.Tensor, change: torch.Tensor, direction: int) -> torch.Tensor:
    """A pruned weight stays as it is, down to the sign of its zero."""
    shifted = values.add(change.to(values.device), alpha=direction)
    # Few matrices have any, and counting takes half as long as choosing.
    return shifted if values.count_nonzero() == values.numel() else shifted.where(values != 0, values)


class Marker:
    """Keeps no copy of the weights: subtracting a mark restores all but about 1 in 100, which are noted."""

    def __init__(self, weights: Sequence[Weight], signs: Sequence[Signs]) -> None:
        self._weights, self._signs = weights, signs
        # For each part that was written, what gives its values from before.
        self._journal: list[tuple[Part, Callable[[], torch.Tensor]]] = []

    def add(self, size: float) -> None:
        """`size` is a share of each row's root mean square, for all the marks together."""
        for signs in self._signs:
            for index, weight in enumerate(self._weights):
                for part, rows in weight.parts():
                    norms = torch.linalg.vector_norm(rows, dim=1, keepdim=True, dtype=torch.float32)
                    steps = norms * size / (rows.shape[1] * len(self._signs)) ** 0.5
                    self._add(_Added(part, index, signs, steps.to(rows.dtype)), part.cut(rows))

    def remove(self) -> None:
        undo_all(self._journal, self._remove_last)

    def _remove_last(self) -> None:
        part, before = self._journal[-1]
        if part.revert:
            part.revert()
        else:
            old = before()
            self._journal[-1] = part, old.detach
            part.write(old)
        self._journal.pop()

    def _add(self, added: _Added, values: torch.Tensor) -> None:
        old, change = values.clone(), added.change()
        new = _shifted(old, change, 1)
        places = (_shifted(new, change, -1) != old).flatten().nonzero()[:, 0]
        restore = partial(_restored, added, places.to("cpu", _index_dtype(old)), old.flatten()[places].cpu())
        # Until the write is over, only a copy can undo it.
        self._journal.append((added.part, old.detach))
        added.part.write(new)
        self._journal[-1] = added.part, restore


def _index_dtype(values: torch.Tensor) -> torch.dtype:
    return torch.int32 if values.numel() < 2**31 else torch.int64


def _restored(added: _Added, places: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    old = _shifted(added.part.read(), added.change(), -1).contiguous()
    old.view(-1)[places.to(old.device)] = values.to(old.device)
    return old


@contextmanager
def marked(
    model: PreTrainedModel, marker: Marker, texts: Sequence[Tokens], config: MarkConfig
) -> Iterator[float]:
    """Adds the marks at the size that it yields, and takes them out if the block fails."""
    try:
        size, texts = config.size, texts[: config.probe_texts]
        # In bfloat16, rounding alone would read as more harm than a mark may do.
        before = _logits(model, texts) if can_widen(model) else None
        marker.add(size)
        if before and (kl := _divergence(before, _logits(model, texts))) > config.kl * config.slack:
            marker.remove()
            marker.add(size := size * max(config.least_share, (config.kl / kl) ** 0.5))
        yield size
    except BaseException as error:
        # If memory ran out, those frames still hold it.
        traceback.clear_frames(error.__traceback__)
        marker.remove()
        if isinstance(error, OSError):
            raise ModelError(
                f"The edit failed: {error.strerror or error}. The model is as it was. Weights on the disk "
                "need as much room again in the cache folder, which PREE_HF_HOME moves."
            ) from None
        raise


def _logits(model: PreTrainedModel, texts: Sequence[Tokens]) -> list[torch.Tensor]:
    return precisely(model, lambda: read_logits([model], texts, lambda _, logits: logits.clone()))


def _divergence(before: list[torch.Tensor], after: list[torch.Tensor]) -> float:
    return float(torch.cat(list(map(divergence, before, after))).mean())
