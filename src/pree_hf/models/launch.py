"""Loading a model onto the hardware at hand: devices, offload, or the ranks of a launcher."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pree_hf.errors import InputError
from pree_hf.storage import cache_folder

# What is left on each GPU is the editor's.
_SHARE_FOR_WEIGHTS = 0.7


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


@dataclass(frozen=True)
class Placement:
    device_map: str | None = None
    max_memory: dict[int | str, int | str] | None = None
    dtype: str = "auto"

    @contextmanager
    def loading_options(self) -> Iterator[dict[str, Any]]:
        """Arguments for `from_pretrained`. The model may be used for as long as the block lasts."""
        import torch
        from accelerate.utils import get_max_memory
        from transformers.distributed import DistributedConfig

        if (ranks := int(os.environ.get("WORLD_SIZE", "1"))) > 1:
            if self.device_map or self.max_memory:
                raise InputError(
                    "Under a launcher the model is split across ranks. Drop --device-map and --max-memory."
                )
            try:
                yield {"dtype": self.dtype, "distributed_config": DistributedConfig(tp_size=ranks)}
            finally:
                if torch.distributed.is_initialized():
                    torch.distributed.destroy_process_group()
            return

        limits = self.max_memory or {
            device: int(free * _SHARE_FOR_WEIGHTS) for device, free in get_max_memory().items()
        }
        # Not the system's temporary folder, which is often in memory.
        cache_folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="offload-", dir=cache_folder()) as folder:
            yield {
                "dtype": self.dtype,
                "device_map": self.device_map or "auto",
                "max_memory": limits,
                "offload_folder": folder,
            }
