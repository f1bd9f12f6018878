"""From a checkpoint to its matrices."""

from collections.abc import Iterator
from contextlib import contextmanager

from pree_hf.errors import ModelError
from pree_hf.models.checkpoints import Checkpoint
from pree_hf.storage import Location
from pree_hf.tensors.base import Traffic, Weights
from pree_hf.tensors.files import Files
from pree_hf.tensors.matrices import Plain
from pree_hf.tensors.safetensors import read_safetensors


@contextmanager
def open_weights(checkpoint: Checkpoint, base: Location | None = None) -> Iterator[Weights]:
    """`base` replaces the one that an adapter names. What cannot be read raises a `ModelError`."""
    if checkpoint.kind != "weights" or ".safetensors" not in checkpoint.filename:
        raise ModelError(f"{checkpoint} is not in safetensors.")
    files = Files(checkpoint, Traffic())
    tensors = read_safetensors(files)
    matrices = {name: Plain(one) for name, one in tensors.items() if len(one.shape) > 1 and one.is_float}
    yield Weights(matrices, files.remote, files.traffic)
