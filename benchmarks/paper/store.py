"""Results on disk, so that an interrupted run loses only the cell that it was working on."""

import hashlib
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

from pree_hf.audit.bench import paired_weights
from pree_hf.cli.console import note
from pree_hf.storage import write_private

Result = dict[str, Any]


@dataclass(frozen=True)
class Cell:
    """One measurement. Its files are named after all that it depends on, so no other setting reads them."""

    stem: Path

    @classmethod
    def of(cls, folder: Path, name: str, *inputs: object) -> "Cell":
        digest = hashlib.sha256(json.dumps(inputs, default=repr).encode()).hexdigest()
        return cls(folder / "cells" / f"{name}-{digest[:12]}")

    def child(self, name: str, *inputs: object) -> "Cell":
        return Cell.of(self.stem.parents[1], f"{self.stem.name[:-13]}-{name}", self.stem.name, *inputs)

    def result(self, compute: Callable[[], Result] | None) -> Result | None:
        """The stored result. If there is none, it is computed and stored, provided `compute` is given."""
        path = self._file("json")
        if not path.exists():
            if compute is None:
                return None
            note(f"Computing {self.stem.name}")
            started = time.process_time()
            result = compute() | {"cpu_seconds": time.process_time() - started}
            write_private(path, json.dumps(result).encode(), replace=True)
        return json.loads(path.read_bytes())

    def save_weights(self, model: PreTrainedModel, base: PreTrainedModel) -> None:
        """Keep only the tensors that differ from the base."""
        changed = {
            name: weight.contiguous()
            for name, weight, original in paired_weights(model, base)
            if not torch.equal(weight, original)
        }
        self.stem.parent.mkdir(parents=True, exist_ok=True)
        save_file(changed, self._file("safetensors"))

    def load_weights(self, base: PreTrainedModel) -> PreTrainedModel:
        for name, weight in load_file(self._file("safetensors")).items():
            base.get_parameter(name).data.copy_(weight)
        return base

    def _file(self, suffix: str) -> Path:
        return self.stem.with_name(f"{self.stem.name}.{suffix}")
