"""What a file in a model folder or repo is for, by its name."""

import posixpath
import re

from pree_hf.models.checkpoints import is_tokenizer_file, is_weights

_LICENCE = re.compile(
    r"(?i)([\w-]*[_-])?(licen[cs]e|notices?|copying|use_policy|terms)([_-][\w-]+|-[\d.]+)*(\.(txt|md|rst|pdf|html))?"
)
_CHECKPOINT = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
_SETTINGS = re.compile(
    r"((adapter|generation|quantize|\w*processor|\w*tokenizer)_)?config\.json|.*\.index\.json"
)
_DOCUMENT = re.compile(r"(?i).*\.(md|pdf|png|jpe?g|gif|svg|webp)")
_LITTER = re.compile(r"(.*/)?(\.DS_Store|\._[^/]+|Thumbs\.db|desktop\.ini|\.ipynb_checkpoints/.+)")


def is_saved_checkpoint(name: str) -> bool:
    """Whether `save` writes weights under this name. Only those were asked the keys."""
    return bool(_CHECKPOINT.fullmatch(name))


def affects_loading(name: str) -> bool:
    """Whether this file, left over from another version, would change or compete with the model."""
    folder, base = posixpath.split(name)
    tokenizer = is_tokenizer_file(base) or folder == "additional_chat_templates"
    return tokenizer or is_weights(name) or bool(_SETTINGS.fullmatch(base))


def is_licence(name: str) -> bool:
    return bool(_LICENCE.fullmatch(name))


def is_document(name: str) -> bool:
    """A licence, or a page or picture for the card."""
    return is_licence(name) or bool(_DOCUMENT.fullmatch(name))


def is_litter(name: str) -> bool:
    """What a file browser or Jupyter leaves in a folder by itself."""
    return bool(_LITTER.fullmatch(name))
