"""Calibrations on disk, named by the weights, the texts and the settings. They hold nothing of a key."""

import hashlib
import json
import os
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from pree_hf.editing.calibration_texts import CalibrationText, HeldOut
from pree_hf.editing.config import CalibrationConfig
from pree_hf.models.digest import weights_digest
from pree_hf.models.distributed import ProcessGroup
from pree_hf.models.layers import Decoder
from pree_hf.storage import cache_folder

CACHE_BYTES = 4 * 2**30
# Raised when the code comes to give another calibration. A changed number or text needs no new version.
CACHE_VERSION = 9

Tensors = dict[str, list[torch.Tensor]]


def cached(
    decoder: Decoder,
    texts: Sequence[CalibrationText],
    config: CalibrationConfig,
    inputs: dict[str, Any],
    compute: Callable[[], tuple[Tensors, HeldOut]],
) -> tuple[Tensors, HeldOut, bool]:
    """What `compute` gives, and whether that was stored already. `inputs` is all else that it depends on."""
    weights, edited = weights_digest(decoder.model), [one.name for one in decoder.projections]
    name = [CACHE_VERSION, weights, edited, list(map(astuple, texts)), asdict(config), inputs]
    digest = hashlib.sha256(json.dumps(name).encode()).hexdigest()
    path = cache_folder() / "calibration" / f"{digest}.safetensors"
    stored = load_tensors(path)
    if ProcessGroup(decoder.model).all_agree(stored is not None) and stored:
        return stored, HeldOut(*([one.tolist() for one in stored[kind]] for kind in HeldOut._fields)), True
    tensors, held = compute()
    tokens = {kind: list(map(torch.tensor, some)) for kind, some in held._asdict().items()}
    store_tensors(path, tensors | tokens)
    return tensors, held, False


def load_tensors(path: Path) -> Tensors | None:
    """None if the file is absent or damaged. A group that is not in the file is empty."""
    try:
        tensors = load_file(path)
    except (OSError, SafetensorError):
        return None
    if not torch.equal(tensors.pop("checksum", torch.zeros(0)), _checksum(tensors.values())):
        return None
    with suppress(OSError):
        os.utime(path)
    sizes = Counter(key.rpartition(".")[0] for key in tensors)
    return defaultdict(list, {name: [tensors[f"{name}.{i}"] for i in range(sizes[name])] for name in sizes})


def store_tensors(path: Path, groups: Tensors) -> None:
    """Make room by removing the least recently used. A cache that cannot be written only costs time."""
    tensors = {f"{name}.{i}": one.contiguous() for name in groups for i, one in enumerate(groups[name])}
    used = sum(tensor.nbytes for tensor in tensors.values())
    if used > CACHE_BYTES:
        return
    with suppress(OSError, SafetensorError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        for older in sorted(path.parent.iterdir(), key=os.path.getmtime, reverse=True):
            used += older.stat().st_size
            if used > CACHE_BYTES:
                older.unlink()
        # Waiting for the disk would take seconds. The checksum shows a file that never reached it.
        handle, staged = tempfile.mkstemp(dir=path.parent)
        os.close(handle)
        try:
            save_file(tensors | {"checksum": _checksum(tensors.values())}, staged)
            Path(staged).replace(path)
        finally:
            Path(staged).unlink(missing_ok=True)


def _checksum(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    words = (one.flatten().view(torch.int16) for one in tensors if one.numel())
    return torch.tensor(1 + sum(int(one.sum(dtype=torch.int16)) for one in words))
