"""Calibrations on disk, named by the weights, the texts and the settings. They hold nothing about any key."""

import hashlib
import json
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from pree_hf.editing.calibration_texts import CalibrationText, HeldOut
from pree_hf.editing.config import CalibrationConfig
from pree_hf.models.digest import weights_digest
from pree_hf.models.distributed import ProcessGroup
from pree_hf.models.layers import Decoder
from pree_hf.storage import cache_folder, write_private

CACHE_BYTES = 4 * 2**30
# Raised when the code comes to give another calibration. A changed number or text needs no new version.
CACHE_VERSION = 6

Tensors = dict[str, list[torch.Tensor]]


def cached(
    decoder: Decoder,
    texts: Sequence[CalibrationText],
    config: CalibrationConfig,
    inputs: dict[str, Any],
    compute: Callable[[], tuple[Tensors, HeldOut]],
) -> tuple[Tensors, HeldOut, bool]:
    """What `compute` gives, and whether that was stored already. `inputs` is all else that it depends on."""
    name = [
        CACHE_VERSION,
        weights_digest(decoder.model),
        [projection.name for projection in decoder.projections],
        list(map(astuple, texts)),
        asdict(config),
        inputs,
    ]
    digest = hashlib.sha256(json.dumps(name).encode()).hexdigest()
    path = cache_folder() / "calibration" / f"{digest}.safetensors"
    stored = load_tensors(path)
    if ProcessGroup(decoder.model).all_agree(stored is not None) and stored:
        return stored, HeldOut(*([one.tolist() for one in stored[kind]] for kind in HeldOut._fields)), True
    tensors, held = compute()
    store_tensors(
        path, tensors | {kind: list(map(torch.tensor, some)) for kind, some in held._asdict().items()}
    )
    return tensors, held, False


def load_tensors(path: Path) -> Tensors | None:
    """None if the file is absent or damaged. A group that is not in the file is empty."""
    try:
        tensors = load_file(path)
    except (OSError, SafetensorError):
        return None
    with suppress(OSError):
        os.utime(path)
    sizes = Counter(key.rpartition(".")[0] for key in tensors)
    return defaultdict(list, {name: [tensors[f"{name}.{i}"] for i in range(sizes[name])] for name in sizes})


def store_tensors(path: Path, groups: Tensors) -> None:
    """Make room by removing the least recently used. A cache that cannot be written only costs time."""
    tensors = {
        f"{name}.{i}": one.contiguous() for name, group in groups.items() for i, one in enumerate(group)
    }
    used = sum(tensor.nbytes for tensor in tensors.values())
    if used > CACHE_BYTES:
        return
    with suppress(OSError):
        for older in sorted(path.parent.glob("*.safetensors"), key=os.path.getmtime, reverse=True):
            used += older.stat().st_size
            if used > CACHE_BYTES:
                older.unlink()
        write_private(path, save(tensors), replace=True)
