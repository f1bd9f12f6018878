"""Which models of a folder or repo are asked, and which of its weights never were."""

import posixpath
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pree_hf.errors import ModelError, PreeError, listing
from pree_hf.models.checkpoints import WEIGHTS, Checkpoint, find_checkpoints, gguf_parts, may_hold_weights
from pree_hf.models.forms import forms_of_each, is_companion
from pree_hf.models.source import Source
from pree_hf.storage import Location
from pree_hf.suspects.local.staging import locate_anywhere
from pree_hf.tensors.gguf import read_headers

# The header of each is read. Any more count as models.
_MOST_COMPANIONS = 8
# transformers puts the name of a variant before the last suffix. A shard has its number there too.
_VARIANT = re.compile(r".+\.(?![^.]*-of-\d)[^.]+\.\w+")
# A small model fits into these without making a large file.
_ARCHIVE = re.compile(
    r"(?i).*\.(zip|tar|tgz|gz|bz2|xz|zst|7z|rar|pkl|pickle|npy)|.*\.(safetensors|gguf|bin)\.part.*"
)
# The names that transformers gives to weights. Any other file is an export, or a trainer's state, or data.
_OWN_NAME = re.compile(r"(pytorch_)?model([-.].*)?\.(safetensors|bin)(\.part.*)?")


@dataclass(frozen=True)
class Variant(Checkpoint):
    """Weights such as `pytorch_model.fp16.bin`, which `from_pretrained` reads when given `variant`."""

    @property
    def variant(self) -> str:
        return self.path.split(".")[-2]

    @property
    def filename(self) -> str:
        """The usual name, which tells the format."""
        *stem, _, suffix = posixpath.basename(self.path).split(".")
        return ".".join([*stem, suffix])

    @property
    def kind(self) -> Literal["weights"]:
        return "weights"

    def read_json(self, name: str) -> dict[str, Any]:
        return super().read_json(self._stored(name))

    def weight_files(self) -> list[str]:
        return list(map(self._stored, super().weight_files()))

    def _stored(self, name: str) -> str:
        return posixpath.basename(self.path) if name == self.filename else name


def choose_checkpoints(
    suspect: Location, revision: str | None, subfolder: str | None, gguf_file: str | None
) -> list[Checkpoint]:
    path = Path(suspect).expanduser()
    if path.suffix.lower() == ".gguf" and path.is_file():
        parts = frozenset(one for one in gguf_parts(path.name) if path.with_name(one).is_file())
        source = Source(str(path.parent), parts, path.absolute().parent)
    else:
        source = locate_anywhere(suspect, revision)
    chosen = found = _find(source)
    if gguf_file is not None:
        # Any part of a split model names all of it.
        named = posixpath.normpath(posixpath.join(subfolder or "", gguf_file))
        chosen = [one for one in found if one.path == named] or [
            one for one in found if one.path == gguf_parts(named)[0]
        ]
    elif subfolder is not None:
        chosen = [one for one in found if (one.subfolder or ".") == posixpath.normpath(subfolder)]
        chosen = [one for one in chosen if one.kind != "gguf"] or chosen
    if not chosen:
        raise ModelError(f"{source.name} has no such model. It holds {listing([one.path for one in found])}.")
    named_so = [one for one in chosen if is_companion(one.path)][:_MOST_COMPANIONS]
    companions = {one.path for one in named_so if not _is_language_model(one)}
    return [one for one in chosen if one.path not in companions] or chosen


def set_aside(checkpoints: list[Checkpoint]) -> tuple[list[Checkpoint], list[Checkpoint]]:
    """These with only the best quantisation of each GGUF model, and the other quantisations."""
    forms = forms_of_each(one for one in checkpoints if one.kind == "gguf")
    lesser = [one for some in forms for one in some[1:]]
    paths = {one.path for one in lesser}
    return [one for one in checkpoints if one.path not in paths], lesser


def unread_weights(source: Source) -> list[str]:
    """The files that were never fetched, and may hold a language model."""
    left = source.files - source.fetched
    return sorted(
        name for name in left if may_hold_weights(name, source.size_of(name)) or _ARCHIVE.fullmatch(name)
    )


def may_be_the_model(unread: str) -> bool:
    """Whether a file that was not read, such as a shard without its index, rivals those that were."""
    return bool(_OWN_NAME.fullmatch(posixpath.basename(unread)))


def _is_language_model(gguf: Checkpoint) -> bool:
    """By its header, whatever its name. A vision tower says "clip", and an importance matrix nothing."""
    with suppress(PreeError):
        return read_headers(gguf)[0].settings.get("general.architecture") not in (None, "clip")
    return False


def _find(source: Source) -> list[Checkpoint]:
    named = (
        Variant(source, path) for path in sorted(source.files) if _VARIANT.fullmatch(posixpath.basename(path))
    )
    variants: list[Checkpoint] = [one for one in named if one.filename in WEIGHTS]
    try:
        return find_checkpoints(source) + variants
    except ModelError:
        if variants:
            return variants
        raise
