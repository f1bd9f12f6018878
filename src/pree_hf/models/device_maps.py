"""The values of `device_map` that spread a model, and how much they may fill. Imports no torch."""

from pree_hf.models.main_memory import free_main_memory

STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


def default_limits() -> dict[int | str, int]:
    """Nine tenths of each device, as transformers takes. By itself it would ignore a container's limit."""
    from transformers.integrations.accelerate import get_max_memory

    free = {name: free_main_memory() if name == "cpu" else size for name, size in get_max_memory().items()}
    return {name: size * 9 // 10 for name, size in free.items()}
