"""How much main memory this process can still take. Imports no torch."""

import psutil

from pree_hf.models.container import memory_left


def free_main_memory() -> int:
    return int(min(psutil.virtual_memory().available, memory_left()))
