"""A quantised checkpoint as the tensors of a plain one. Each is unpacked only when transformers takes it."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from pree_hf.errors import ModelError
from pree_hf.models.checkpoints import Checkpoint
from pree_hf.models.quantization import Dequantized, LazyTensor, is_activation_scale, share_of
from pree_hf.tensors.base import Matrix, Traffic
from pree_hf.tensors.files import Files
from pree_hf.tensors.opening import read_config, read_tensors
from pree_hf.tensors.quantized.formats import quantized_matrices
from pree_hf.tensors.quantized.parts import FLOATS, Quantization
from pree_hf.tensors.safetensors import read_safetensors
from pree_hf.tensors.tensor import Tensor
from pree_hf.tensors.torch_tensors import DTYPES

_TORCH_DTYPES = {name: dtype for dtype, name in DTYPES.items()}
_CODES = re.compile(r".*(weight|weight_packed|proj|proj_blocks)")
_WEIGHTS_AT_ONCE, _BYTES_AT_ONCE = 2**20, 2**24
# transformers reads in four threads.
_MATRICES_AT_ONCE = 5


def dequantize(checkpoint: Checkpoint, dtype: torch.dtype, more_files: Sequence[str] = ()) -> Dequantized:
    """Tensors that are not quantised keep their own dtype. `more_files` are shards that no index lists."""
    files = Files(checkpoint, Traffic())
    stored = (read_safetensors(files, more_files) if more_files else {}) | read_tensors(files)
    model = Quantization(stored, partial(read_config, files))
    matrices, unreadable = quantized_matrices(model)
    tensors: dict[str, LazyTensor] = {
        name: _Copied(tensor)
        for name, tensor in stored.items()
        if name not in model.taken and tensor.dtype in _TORCH_DTYPES and not is_activation_scale(name)
    }
    unpacked = {name: _Unpacked(matrix, codes, dtype) for name, (matrix, codes) in matrices.items()}
    # Where columns are packed together, every few rows need all the codes of their matrix again.
    largest = max((one.codes.size // one.experts for one in unpacked.values()), default=0)
    files.kept.most_bytes = _MATRICES_AT_ONCE * largest
    return Dequantized({**tensors, **unpacked}, next(iter(unreadable.values()), None))


def holds_codes(checkpoint: Checkpoint) -> bool:
    """Whatever its config says. transformers would take codes for weights, if their shape fits."""
    # Whatever loads a damaged file meets the damage again, and explains it.
    with suppress(ModelError):
        tensors = read_tensors(Files(checkpoint, Traffic()))
        return any(one.dtype not in FLOATS for name, one in tensors.items() if _CODES.fullmatch(name))
    return False


@dataclass(frozen=True)
class _Copied:
    tensor: Tensor

    @property
    def file(self) -> str:
        return self.tensor.file.label

    def get_shape(self) -> list[int]:
        return list(self.tensor.shape)

    def __getitem__(self, index: Any) -> torch.Tensor:
        whole = torch.empty(self.tensor.shape, dtype=_TORCH_DTYPES[self.tensor.dtype], device="cpu")
        data, flat = whole.view(-1).view(torch.uint8).numpy(), self.tensor.shaped(whole.numel(), 1).as_bytes()
        rows = data.reshape(flat.shape)
        for start in range(0, flat.rows, step := _BYTES_AT_ONCE // flat.columns):
            rows[start : start + step] = flat.raw(start, min(start + step, flat.rows), flat.columns)
        return share_of(whole, index)


@dataclass(frozen=True)
class _Unpacked:
    matrix: Matrix
    codes: Tensor
    dtype: torch.dtype

    @property
    def file(self) -> str:
        return self.codes.file.label

    @property
    def experts(self) -> int:
        return math.prod(self._stack)

    @property
    def _stack(self) -> tuple[int, ...]:
        return self.codes.shape[:1] if len(self.codes.shape) > 2 else ()

    def get_shape(self) -> list[int]:
        return [*self._stack, self.matrix.rows // self.experts, self.matrix.columns]

    def __getitem__(self, index: Any) -> torch.Tensor:
        rows, columns = self.matrix.rows, self.matrix.columns
        whole = torch.empty(rows, columns, dtype=self.dtype, device="cpu")
        # An expert may be stored transposed, and is then unpacked whole for any of its rows.
        step = rows // self.experts if self._stack else -(-_WEIGHTS_AT_ONCE // columns)
        for start in range(0, rows, step):
            whole[start : start + step] = torch.from_numpy(self.matrix.read(start, start + step))
        return share_of(whole.view(self.get_shape()), index)
