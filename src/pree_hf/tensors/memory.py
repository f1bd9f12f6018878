"""The matrices of a model in memory."""

import torch

from pree_hf.tensors.base import Matrix, Values, Weights


class InMemory(Matrix):
    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor.detach().flatten(0, -2)
        self.rows, self.columns = self._tensor.shape

    def read(self, start: int, stop: int, width: int | None = None) -> Values:
        return self._tensor[start:stop, :width].to("cpu", torch.float32, copy=True).numpy()

    def cost(self, start: int, stop: int, width: int | None = None) -> int:
        return 2 * (stop - start) * (width or self.columns)


def weights_of(model: torch.nn.Module) -> Weights:
    return Weights({name: InMemory(one) for name, one in model.named_parameters() if one.dim() > 1})
