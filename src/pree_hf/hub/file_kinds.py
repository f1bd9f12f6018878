"""What a file in a model folder or repo is for, by its name."""

import posixpath
import re

from pree_hf.models.checkpoints import is_tokenizer_file, is_weights

_SETTINGS = re.compile(
    r"((adapter|generation|quantize|hf_quant|\w*processor|\w*tokenizer)_)?config\.json|.*\.index\.json"
)
_DOCUMENT = re.compile(r"(?i).*\.(md|pdf|png|jpe?g|gif|svg|webp)")

is_licence = re.compile(
    r"(?i)([\w-]*[_-])?(licen[cs]e|notices?|copying|use_policy|terms)([_-][\w-]+|-[\d.]+)*(\.(txt|md|rst|pdf|html))?"
).fullmatch
# `save` writes weights under these names. Only those were asked the keys.
is_saved_checkpoint = re.compile(r"model(-\d+-of-\d+)?\.safetensors").fullmatch
# What a file browser or Jupyter leaves in a folder by itself.
is_litter = re.compile(
    r"(.*/)?(\.DS_Store|\._[^/]+|Thumbs\.db|desktop\.ini|\.ipynb_checkpoints/.+)"
).fullmatch


def affects_loading(name: str) -> bool:
    """Whether this file, left over from another version, would change or compete with the model."""
    folder, base = posixpath.split(name)
    tokenizer = is_tokenizer_file(base) or folder == "additional_chat_templates"
    return tokenizer or is_weights(name) or bool(_SETTINGS.fullmatch(base))


def is_document(name: str) -> bool:
    """A licence, or a page or picture for the card."""
    return bool(is_licence(name) or _DOCUMENT.fullmatch(name))
