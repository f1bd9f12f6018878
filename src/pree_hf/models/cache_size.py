"""The room that cached keys and values take, by which batches are sized."""

import torch
from transformers import PreTrainedConfig, PreTrainedModel

_CACHE_BYTES = 3 * 2**29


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
