"""Caches of keys and values for decoding, and the room that they take, by which batches are sized."""

from typing import Any

import torch
from transformers import Cache, DynamicCache, DynamicLayer, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import DynamicSlidingWindowLayer

_CACHE_BYTES = 3 * 2**29


def new_cache(model: PreTrainedModel, tokens: int) -> Cache:
    """For passes without gradients, over at most so many tokens a text."""
    cache = DynamicCache(config=model.config)
    cache.layers = [_ReservedLayer(tokens) if type(one) is DynamicLayer else one for one in cache.layers]
    return cache


def holds_only_keys_and_values(cache: Cache) -> bool:
    return all(type(layer) in (_ReservedLayer, DynamicSlidingWindowLayer) for layer in cache.layers)


class _ReservedLayer(DynamicLayer):
    """Takes all its room at once. The plain one copies itself for each token, which fragments memory."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self._tokens, self._length = tokens, 0
        self._room: list[torch.Tensor] = []

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self._room:
            self.lazy_initialization(keys, values)
            self._room = [one.new_empty(*one.shape[:2], self._tokens, one.shape[3]) for one in (keys, values)]
        start, self._length = self._length, self._length + keys.shape[2]
        for room, new in zip(self._room, (keys, values), strict=True):
            room[:, :, start : self._length] = new
        return self._show()

    def reorder_cache(self, rows: torch.Tensor) -> None:
        if self._room:
            self._room = [room[rows.to(room.device)] for room in self._room]
            self._show()

    def _show(self) -> tuple[torch.Tensor, torch.Tensor]:
        self.keys, self.values = (room[:, :, : self._length] for room in self._room)
        return self.keys, self.values


def cached_width(model: PreTrainedModel) -> int:
    """About how many numbers a token's key and value take in one layer.

    A recurrent layer counts as wide as its convolution. A replay stores that much, and over a text of under
    100 tokens it comes to about the size of the layer's state.
    """
    config = model.config.get_text_config()
    convolved = [one.in_channels for one in model.get_decoder().modules() if isinstance(one, torch.nn.Conv1d)]
    # Layers may differ, as in Gemma 4.
    return max([*map(_width, getattr(config, "per_layer_config", None) or [config]), *convolved])


def cached_tokens_at_once(model: PreTrainedModel) -> int:
    """How many tokens a batch may cache. A model of over 6B parameters is given more room."""
    layers = getattr(model.config.get_text_config(), "num_hidden_layers", 1)
    room = max(_CACHE_BYTES, model.num_parameters() // 4)
    return room // (cached_width(model) * layers * model.dtype.itemsize)


def _width(layer: PreTrainedConfig) -> int:
    heads = getattr(layer, "num_attention_heads", None) or 1
    head_width = getattr(layer, "head_dim", None) or getattr(layer, "hidden_size", heads) // heads
    return 2 * (getattr(layer, "num_key_value_heads", None) or heads) * head_width
