"""A saved PEFT adapter on the matrices of its base."""

import re
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import regex

from pree_hf.errors import ModelError
from pree_hf.tensors.base import Matrix, Weights
from pree_hf.tensors.lora import with_lora
from pree_hf.tensors.matrices import Plain
from pree_hf.tensors.tensor import Tensor

_OF_LORA = re.compile(
    r"(?s)(.+?)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(\.default)?(\.weight)?"
)
_WRAPPERS = re.compile(r"^base_model\.model\.|(?<=\.)(base_layer|modules_to_save(\.default)?)\.")
_PLAIN_NAME = re.compile(r"[\w.]+")
_LONGEST_NAME = 256
_MOST_NAMESAKES = 64
_MOST_EXPRESSIONS, _MATCHING_SECONDS = 256, 5.0


def check_kind(settings: dict[str, Any]) -> None:
    if (kind := settings.get("peft_type")) != "LORA":
        raise ModelError(f"It is an adapter of the kind {kind!r:.40}, which is not read. Check its base.")
    if settings.get("layer_replication"):
        raise ModelError("It is an adapter that repeats layers, which is not read. Check its base.")


def adapted(base: Weights, tensors: Mapping[str, Tensor], settings: dict[str, Any]) -> Weights:
    matrices, unreadable = dict(base.matrices), dict(base.unreadable)
    names, scales = _Names([*matrices, *unreadable]), _Scales(settings)
    updates: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for stored, tensor in tensors.items():
        if len(stored) > _LONGEST_NAME:
            raise tensor.file.damaged("a tensor has a name of absurd length")
        name = _WRAPPERS.sub("", stored)
        if match := _OF_LORA.fullmatch(name):
            updates[match[1]][match[2]] = tensor
        elif len(tensor.shape) > 1 and tensor.count and tensor.is_float and (own := names.find(name)):
            matrices[own] = Plain(tensor)
            unreadable.pop(own, None)
    placed = {module: names.find(f"{module}.weight") for module in updates}
    if placed and not any(placed.values()) and not settings.get("target_parameters"):
        raise ModelError("The adapter changes no matrix that its base has. Name another with --base.")
    for module, found in placed.items():
        if not found:
            unreadable[module] = "The adapter changes it, but the base has no matrix of this name."
        elif any(len(one.shape) > 2 for one in updates[module].values()):
            matrices.pop(found, None)
            unreadable[found] = "An adapter of a convolution is not read."
        elif found in matrices:
            matrices[found] = _updated(matrices[found], module, updates[module], scales, settings)
    return replace(base, matrices=matrices, unreadable=unreadable)


def _updated(
    base: Matrix, module: str, parts: dict[str, Tensor], scales: "_Scales", settings: dict[str, Any]
) -> Matrix:
    prefix = "embedding_" if "embedding_A" in parts else ""
    a, b = parts.get(f"{prefix}A"), parts.get(f"{prefix}B")
    if not (a and b):
        raise ModelError(f"The adapter is incomplete: {module!r:.100} lacks one of its two matrices.")
    # PEFT corrects this setting for each layer, and saves the last value. So the shapes come first.
    transposed = bool(settings.get("fan_in_fan_out")) if base.rows == base.columns else b.rows != base.rows
    scale = scales.of(module, max(1, a.rows))
    return with_lora(base, a, b, scale, transposed or bool(prefix), parts.get("magnitude_vector"))


class _Names:
    """A base's names. Those in its files may start otherwise than those that an adapter saw in memory."""

    def __init__(self, names: list[str]) -> None:
        self._by_end: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
        for name in names:
            self._by_end[self._end(name)].append(name)

    def find(self, name: str) -> str | None:
        alike, words = self._by_end.get(self._end(name), [])[:_MOST_NAMESAKES], set(name.split("."))
        return min(alike, key=lambda one: (one != name, len(words ^ set(one.split(".")))), default=None)

    @staticmethod
    def _end(name: str) -> tuple[str, ...]:
        """From the list of layers on, or else the module and its parameter."""
        words = name.split(".")
        start = next((max(0, place - 1) for place, word in enumerate(words) if word.isdigit()), -2)
        return tuple(words[start:])


class _Scales:
    """The factor of each module's update. The ranks are those of the tensors, whatever the settings say."""

    def __init__(self, settings: dict[str, Any]) -> None:
        patterns = settings.get("alpha_pattern") or {}
        self._default, self._power = settings.get("lora_alpha", 8), 0.5 if settings.get("use_rslora") else 1
        if not isinstance(patterns, dict) or not all(map(_is_alpha, [self._default, *patterns.values()])):
            raise ModelError("The adapter's lora_alpha or alpha_pattern is not made of numbers.")
        self._alphas = list(patterns.values())
        self._plain = {key: order for order, key in enumerate(patterns) if _PLAIN_NAME.fullmatch(key)}
        others = [(order, key) for order, key in enumerate(patterns) if key not in self._plain]
        # A counted repeat is unrolled when it is compiled, which no time-out covers.
        if len(others) > _MOST_EXPRESSIONS or any(
            len(key) > _LONGEST_NAME or "{" in key for _, key in others
        ):
            raise self._refusal()
        self._expressions, self._deadline = others, time.monotonic() + _MATCHING_SECONDS

    def of(self, module: str, rank: int) -> float:
        """The first pattern that matches the end of the name counts."""
        words = module.split(".")
        ends = (".".join(words[start:]) for start in range(len(words)))
        orders = [self._plain[end] for end in ends if end in self._plain]
        orders += [order for order, key in self._expressions if self._matches(key, module)]
        return float(self._alphas[min(orders)] if orders else self._default) / rank**self._power

    def _matches(self, key: str, module: str) -> bool:
        """A stranger's expression could backtrack for years, and `re` has no time-out."""
        try:
            if (left := self._deadline - time.monotonic()) > 0:
                return bool(regex.match(rf"(.*\.)?({key})$", module, timeout=left))
        except (regex.error, TimeoutError, MemoryError, RecursionError):
            pass
        raise self._refusal()

    @staticmethod
    def _refusal() -> ModelError:
        return ModelError("The adapter's alpha_pattern is malformed, or too costly to match.")


def _is_alpha(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e30
