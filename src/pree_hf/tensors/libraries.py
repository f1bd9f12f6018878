"""Libraries of single formats, which are imported only when such a file is met."""

import sys
from importlib import import_module
from threading import Lock
from types import ModuleType

from pree_hf.errors import ModelError

_IMPORTING = Lock()


class MissingLibraryError(ModelError):
    """It says nothing about the file."""


def optional_library(name: str) -> ModuleType:
    with _IMPORTING:
        if name == "bitsandbytes" and name not in sys.modules:
            from pree_hf.models.loading import import_bitsandbytes

            import_bitsandbytes()
        try:
            return import_module(name)
        except ImportError:
            raise MissingLibraryError(
                f"These weights need {name}. Run: pip install 'pree-hf[quantized]'"
            ) from None
