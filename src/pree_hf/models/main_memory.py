"""How much main memory this process can still take. Imports no torch."""

import psutil


def free_main_memory() -> int:
    return int(psutil.virtual_memory().available)
