"""What a file in a model folder or repo is for, by its name."""

import posixpath
import re

from pree_hf.hub.origin import LICENCE
from pree_hf.models.download_plan import TOKENIZER_FILES

_WEIGHTS = re.compile(
    r"(?i).*\.(safetensors|bin|pt|pth|pte|ckpt|distcp|gguf|ggml|llamafile|onnx|onnx[_.]data(_\d+)?|h5|keras|"
    r"msgpack|tflite|pb|ot|npz|pkl|mlmodel|nemo|engine|zip|tar|tgz|gz|zst|7z)"
)
_TRAINER_STATE = re.compile(r"training_args\.bin|rng_state(_\d+)?\.pth|(scheduler|scaler)\.pt")
# Whatever it is called, a file this large could be a model.
_LARGE = 100 * 2**20
_CHECKPOINT = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
_SETTINGS = re.compile(r".*config\.json|.*\.index\.json|chat_template\.json|.*\.jinja|params\.json")
_DOCUMENT = re.compile(r"(?i).*\.(md|pdf|png|jpe?g|gif|svg|webp)")


def is_weights(name: str, size: int) -> bool:
    return size >= _LARGE or bool(
        _WEIGHTS.fullmatch(name) and not _TRAINER_STATE.fullmatch(posixpath.basename(name))
    )


def is_saved_checkpoint(name: str) -> bool:
    """Whether `save` writes weights under this name. Only those were asked the keys."""
    return bool(_CHECKPOINT.fullmatch(name))


def affects_loading(name: str, size: int) -> bool:
    """Whether this file, left over from another version, would change or compete with the model."""
    base = posixpath.basename(name)
    return is_weights(name, size) or base in TOKENIZER_FILES or bool(_SETTINGS.fullmatch(base))


def is_document(name: str) -> bool:
    """A licence, or a page or picture for the card."""
    return bool(LICENCE.fullmatch(name) or _DOCUMENT.fullmatch(name))
