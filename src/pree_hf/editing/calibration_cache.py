"""Calibrations on disk, named by the weights and the text. They hold nothing about any key."""

import hashlib
import json
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from pree_hf.editing.calibration import Calibration, Passage
from pree_hf.editing.covariance import InverseMoment, moment_rows
from pree_hf.models.digest import weights_digest
from pree_hf.models.layers import Decoder
from pree_hf.storage import cache_folder, write_private

CACHE_BYTES = 4 * 2**30
# Raised whenever the same inputs come to give another calibration.
_RECIPE = 5


def cache_path(decoder: Decoder, passages: Sequence[Passage]) -> Path:
    inputs = [
        _RECIPE,
        weights_digest(decoder.model),
        [(one.name, moment_rows(one.inputs), moment_rows(one.outputs)) for one in decoder.projections],
        [astuple(passage) for passage in passages],
    ]
    return (
        cache_folder()
        / "calibration"
        / f"{hashlib.sha256(json.dumps(inputs).encode()).hexdigest()}.safetensors"
    )


def load_calibration(path: Path) -> Calibration | None:
    if (groups := load_tensors(path)) is None:
        return None
    activations, gradients = (
        list(map(InverseMoment, groups[f"{side}_matrix"], groups[f"{side}_diagonal"]))
        for side in ("activations", "gradients")
    )
    text, chat = ([tokens.tolist() for tokens in groups[kind]] for kind in ("text", "chat"))
    return Calibration(activations, gradients, text, chat)


def store_calibration(path: Path, calibration: Calibration) -> None:
    groups = {
        "text": list(map(torch.tensor, calibration.held_out_text)),
        "chat": list(map(torch.tensor, calibration.held_out_chat)),
    }
    for side, moments in (("activations", calibration.activations), ("gradients", calibration.gradients)):
        groups[f"{side}_matrix"] = [moment.matrix for moment in moments]
        groups[f"{side}_diagonal"] = [moment.diagonal for moment in moments]
    store_tensors(path, groups)


def load_tensors(path: Path) -> dict[str, list[torch.Tensor]] | None:
    """None if the file is absent or damaged. A group that is not in the file is empty."""
    try:
        tensors = load_file(path)
    except (OSError, SafetensorError):
        return None
    with suppress(OSError):
        os.utime(path)
    sizes = Counter(key.rpartition(".")[0] for key in tensors)
    return defaultdict(list, {name: [tensors[f"{name}.{i}"] for i in range(sizes[name])] for name in sizes})


def store_tensors(path: Path, groups: dict[str, list[torch.Tensor]]) -> None:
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
