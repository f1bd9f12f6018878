"""Which files may hold a model's weights."""

import posixpath
import re

_WEIGHTS = re.compile(
    r"(?i).*\.(safetensors|bin|pt|pth|pte|ckpt|distcp|gguf|ggml|llamafile|onnx|onnx[_.]data(_\d+)?|h5|keras|"
    r"msgpack|tflite|pb|ot|npz|mlmodel|nemo|engine)"
)
_TRAINER_STATE = re.compile(r"training_args\.bin|rng_state(_\d+)?\.pth|(scheduler|scaler)\.pt")
_LARGE = 100 * 2**20


def is_weights(name: str) -> bool:
    return bool(_WEIGHTS.fullmatch(name)) and not _TRAINER_STATE.fullmatch(posixpath.basename(name))


def may_hold_weights(name: str, size: int) -> bool:
    """A large file could be a model under any name, such as that of an archive."""
    return is_weights(name) or size >= _LARGE
