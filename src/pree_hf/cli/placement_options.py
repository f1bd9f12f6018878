"""The options of every command that loads a model to work on: which weights, and where they go."""

import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import typer

from pree_hf.errors import InputError
from pree_hf.models.placement import Placement, is_first_rank, launched

RevisionOption = Annotated[
    str | None, typer.Option("--revision", metavar="REV", help="A branch, tag or commit.")
]
DeviceMapOption = Annotated[
    str | None,
    typer.Option(
        "--device-map", metavar="MAP", help="auto (the default), balanced, sequential, cpu, cuda:1..."
    ),
]
MaxMemoryOption = Annotated[
    list[str] | None,
    typer.Option(
        "--max-memory", metavar="LIMITS", help="For weights, as in 0=20GiB,cpu=60GiB. The rest goes to disk."
    ),
]
DtypeOption = Annotated[
    Literal["auto", "float32", "bfloat16", "float16"],
    typer.Option("--dtype", help="To load and save in. auto is the checkpoint's own."),
]

_LIMIT = re.compile(r"(?:(?:cuda:)?(\d+|cpu|mps)\s*[=:]\s*)?(\d+(?:\.\d+)?)\s*([kmg]i?b)", re.IGNORECASE)


@contextmanager
def placed(device_map: str | None, max_memory: list[str] | None, dtype: str) -> Iterator[Placement]:
    """A command's whole run. Under a launcher, only the first rank's result is printed."""
    if not is_first_rank():
        # For good, since an error's JSON object is printed after this block.
        sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115
    # Launchers and schedulers stop a job this way, and its offloaded weights must not stay on the disk.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with launched():
            yield Placement(device_map, parse_max_memory(max_memory), dtype)
    finally:
        signal.signal(signal.SIGTERM, before)


def parse_max_memory(options: list[str] | None) -> dict[int | str, int] | None:
    """A size with no device is the CPU's."""
    limits: dict[int | str, int] = {}
    for text in (part.strip() for option in options or () for part in option.split(",")):
        if not (found := _LIMIT.fullmatch(text)):
            raise InputError(
                f"--max-memory {text!r} is not a device and a size, such as 0=20GiB or cpu=500MB."
            )
        device, number, unit = (found[1] or "cpu").lower(), float(found[2]), found[3].lower()
        size = number * (1024 if "i" in unit else 1000) ** ("kmg".index(unit[0]) + 1)
        limits[int(device) if device.isdigit() else device] = int(size)
    return limits or None
