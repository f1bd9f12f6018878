"""What a format is given: the tensors that share a name's stem, and the model's settings."""

import re
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from pree_hf.errors import ModelError
from pree_hf.tensors.tensor import STORAGE, Tensor

FLOATS = ("F32", "F16", "BF16", "F64")
_LONGEST_NOTE = 4096
_MOST_NOTES = 256


class UnsupportedError(Exception):
    """A matrix may be sound, but its format is not read."""


class Quantization:
    """What the quantised matrices of one model share. `config` is called only if a format needs it."""

    def __init__(self, tensors: Mapping[str, Tensor], config: Callable[[], dict[str, Any]]) -> None:
        self.tensors, self._config = tensors, config
        self.taken: set[str] = set()
        self._notes: dict[object, Tensor] = {}

    @cached_property
    def settings(self) -> dict[str, Any]:
        config = self._config()
        text = config.get("text_config")
        inner = text.get("quantization_config") if isinstance(text, dict) else None
        # The first is MLX's.
        places = config.get("quantization"), config.get("quantization_config"), inner
        return next((one for one in places if isinstance(one, dict)), {})

    def first_like(self, note: Tensor, *alike: Tensor) -> Tensor:
        """A small tensor that tells a shape, from the first layer whose other tensors are of these shapes.

        Reading each layer's own would take hundreds of requests before the first weight.
        """
        key = re.sub("[0-9]+", "", note.name), *(one.shape for one in alike)
        if key not in self._notes and len(self._notes) == _MOST_NOTES:
            raise note.file.damaged(f"it has over {_MOST_NOTES} kinds of quantised matrix")
        return self._notes.setdefault(key, note)


class Parts:
    def __init__(self, stem: str, model: Quantization) -> None:
        self.stem, self.model = stem, model
        self.found: list[Tensor] = []

    def take(self, suffix: str, *dtypes: str) -> Tensor:
        if found := self.find(suffix, *dtypes):
            return found
        raise self.inconsistent(f"it has no {suffix.lstrip('._') or 'codes'}")

    def find(self, suffix: str, *dtypes: str) -> Tensor | None:
        if not (tensor := self.model.tensors.get(self.stem + suffix)):
            return None
        self.model.taken.add(tensor.name)
        if tensor.dtype not in (dtypes or STORAGE):
            raise UnsupportedError(f"{tensor.name!r:.100} is of the type {tensor.dtype!r:.20}.")
        self.require(tensor.count > 0, "one of its tensors is empty")
        self.found.append(tensor)
        return tensor

    def take_note(self, suffix: str, *dtypes: str) -> Tensor:
        """A tensor of a few settings."""
        note = self.take(suffix, *dtypes)
        self.require(note.size <= _LONGEST_NOTE, f"its {suffix.lstrip('.')} is too long")
        return note.shaped(1, note.count).kept()

    def require(self, holds: object, fault: str = "the shapes of its tensors do not fit each other") -> None:
        if not holds:
            raise self.inconsistent(fault)

    def inconsistent(self, fault: str) -> ModelError:
        return ModelError(f"The quantised matrix {self.stem!r:.100} is damaged: {fault}.")
