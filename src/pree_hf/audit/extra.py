"""The libraries of the `audit` extra."""

from importlib import import_module
from typing import Any

from pree_hf.errors import PreeError


class MissingExtra(PreeError):
    """A library of the `audit` extra is not installed."""


def require(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise MissingExtra(
            f"This needs {module.partition('.')[0]}. Install it with: pip install 'pree-hf[audit]'"
        ) from None
