"""Edit a secret fingerprint into a language model's weights, and recognise its copies later."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pree_hf.errors import PreeError

if TYPE_CHECKING:
    from pree_hf.keys.keyset import Key, KeySet
    from pree_hf.keys.readers import read_prefixes, read_prompts

# Imported on first use, so that `pree-hf --help` does not wait for torch.
_MODULES = {
    "Key": "keys.keyset",
    "KeySet": "keys.keyset",
    "read_prefixes": "keys.readers",
    "read_prompts": "keys.readers",
}

__all__ = ["Key", "KeySet", "PreeError", "read_prefixes", "read_prompts"]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
