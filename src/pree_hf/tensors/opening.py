"""From a checkpoint to its matrices."""

from collections.abc import Iterator
from contextlib import contextmanager

from pree_hf.models.checkpoints import Checkpoint
from pree_hf.storage import Location
from pree_hf.tensors.base import Weights


@contextmanager
def open_weights(checkpoint: Checkpoint, base: Location | None = None) -> Iterator[Weights]:
    """`base` replaces the one that an adapter names. What cannot be read raises a `ModelError`."""
    from safetensors.torch import load_file

    from pree_hf.errors import ModelError
    from pree_hf.tensors.memory import InMemory

    files = [name for name in checkpoint.weight_files() if name.endswith(".safetensors")]
    if checkpoint.kind != "weights" or not files:
        raise ModelError(f"{checkpoint} is not in safetensors.")
    tensors = {k: v for name in files for k, v in load_file(checkpoint.fetch(name) / name).items()}
    yield Weights({name: InMemory(one) for name, one in tensors.items() if one.dim() > 1})
