"""torch's tensors, of a model in memory or of a pickle, in the form that the formats read."""

import zipfile
from collections.abc import Callable
from pathlib import Path

import torch

from pree_hf.errors import ModelError
from pree_hf.tensors.base import Traffic
from pree_hf.tensors.files import File, Files, KeptReads
from pree_hf.tensors.safetensors import shard_names
from pree_hf.tensors.tensor import Tensor

DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint32: "U32",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_LARGEST_PICKLE = 2**26


class TorchTensors(dict[str, Tensor]):
    """By name. Bytes leave their device only when they are read."""

    def __init__(self, traffic: Traffic) -> None:
        self._traffic, self._kept = traffic, KeptReads()

    def wrap(self, name: str, like: torch.Tensor, load: Callable[[], torch.Tensor] | None = None) -> Tensor:
        """`load` gives the values, if `like` has only their type and shape."""

        def fetch(offset: int, length: int) -> bytes:
            flat = (load() if load else like).detach().reshape(-1).contiguous().view(torch.uint8)
            self._traffic.add(length, 1)
            return flat[offset : offset + length].cpu().numpy().tobytes()

        file = File(f"{name!r:.100}", like.numel() * like.element_size(), fetch, self._kept)
        return Tensor(name, DTYPES.get(like.dtype, str(like.dtype)), tuple(like.shape), file, 0)

    def add(self, name: str, like: torch.Tensor, load: Callable[[], torch.Tensor] | None = None) -> None:
        self[name] = self.wrap(name, like, load)


def read_pickles(files: Files) -> dict[str, Tensor]:
    tensors = TorchTensors(files.traffic)
    for name in shard_names(files):
        if not (path := files.on_disk(name)):
            raise ModelError(
                f"{files.label(name)} is a pickle, which cannot be read in slices. Download the model first."
            )
        for own, tensor in _load(path, files.label(name)).items():
            tensors.add(own, tensor)
    return tensors


def _load(path: Path, label: str) -> dict[str, torch.Tensor]:
    try:
        with zipfile.ZipFile(path) as archive:
            # torch would unpack a compressed record into memory, whatever its size.
            sound = all(
                one.compress_type == zipfile.ZIP_STORED
                and (one.file_size <= _LARGEST_PICKLE or not one.filename.endswith(".pkl"))
                for one in archive.infolist()
            )
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=True) if sound else None
    except Exception:  # A damaged pickle raises errors of every kind.
        state = None
    if not isinstance(state, dict):
        raise ModelError(f"{label} is damaged, holds more than tensors, or was saved by torch before 1.6.")
    found = {name: one for name, one in state.items() if isinstance(name, str) and torch.is_tensor(one)}
    for name, one in found.items():
        dense = one.layout == torch.strided and one.is_cpu and not (one.is_quantized or one.is_nested)
        if not dense or one.numel() * one.element_size() > one.untyped_storage().nbytes():
            raise ModelError(f"{label} is damaged: the shape of {name!r:.100} does not fit its bytes.")
    return found
