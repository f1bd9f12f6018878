"""The options that say where a model's weights go."""

import re
from typing import Annotated, Literal

import typer

from pree_hf.errors import InputError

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


def parse_max_memory(options: list[str] | None) -> dict[int | str, int | str] | None:
    """A size with no device is the CPU's."""
    limits: dict[int | str, int | str] = {}
    for text in (part.strip() for option in options or () for part in option.split(",")):
        if not (found := _LIMIT.fullmatch(text)):
            raise InputError(
                f"--max-memory {text!r} is not a device and a size, such as 0=20GiB or cpu=500MB."
            )
        device, number, unit = (found[1] or "cpu").lower(), float(found[2]), found[3].lower()
        size = number * (1024 if "i" in unit else 1000) ** ("kmg".index(unit[0]) + 1)
        limits[int(device) if device.isdigit() else device] = int(size)
    return limits or None
