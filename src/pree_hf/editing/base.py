"""Choosing the public base that a new mark takes as its reference."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml
from huggingface_hub import metadata_load
from transformers import PreTrainedModel

from pree_hf.errors import ModelError, PreeError, warn
from pree_hf.marks.base import open_base
from pree_hf.models.adapters import has_adapters
from pree_hf.models.source import Source, is_repo_id, locate, locate_repo
from pree_hf.storage import Location
from pree_hf.tensors.memory import weights_of

_CARD = "README.md"
# Loading in another dtype changes a weight by no more than this share, or this much.
_ROUNDING, _SMALLEST = 2**-7, 2**-23


class ChosenBase(NamedTuple):
    source: Source | None = None
    # Whether the owner named it. One that was only found must not stop the edit.
    named: bool = False


def named_base(base: Location) -> ChosenBase:
    """A folder, a repo, or REPO@REVISION. Raises unless its weights can be read."""
    name, _, revision = os.fspath(base).partition("@")
    pinned = revision and not Path(base).expanduser().is_dir()
    source = locate(name, revision, cached_will_do=True) if pinned else locate(base, cached_will_do=True)
    with open_base(source):
        return ChosenBase(source, named=True)


def base_of_loaded(model: PreTrainedModel) -> ChosenBase:
    try:
        source = locate(str(model.name_or_path or ""), cached_will_do=True)
    except PreeError:
        return ChosenBase()
    return base_of(source, changed=has_adapters(model) or _differs(model, source))


def base_of(source: Source, changed: bool) -> ChosenBase:
    """For a model that is `source`, or that was `changed` from it by an adapter or by training."""
    if source.public and not changed:
        warn(
            f"{source.name} is public. Anyone can take it without your fingerprint, or compare the two and "
            "remove it. A fingerprint protects only weights that are yours alone.",
            stacklevel=4,
        )
    on_hub = source.commit is not None and source.public is not False
    if on_hub and changed:
        return ChosenBase(source)
    try:
        if name := _named_by_card(source):
            return ChosenBase(locate_repo(name, cached_will_do=True))
    except PreeError as error:
        warn_of_lost_base(error)
    return ChosenBase(source if on_hub or changed else None)


def warn_of_lost_base(error: PreeError) -> None:
    warn(f"The mark gets no base, and is far fainter without one. Name one with --base (base=). {error}", 5)


def _named_by_card(source: Source) -> str | None:
    """The first, of a merge. A path is never followed."""
    if _CARD not in source.files:
        return None
    with suppress(ValueError, OSError, yaml.YAMLError):
        named = (metadata_load(source.fetch([_CARD]) / _CARD) or {}).get("base_model")
        name = named[0] if isinstance(named, list) and named else named
        return name if isinstance(name, str) and is_repo_id(name) else None
    return None


def _differs(model: PreTrainedModel, source: Source) -> bool:
    """By the first row of each matrix. Weights that cannot be compared count as the same."""
    with suppress(ModelError), open_base(source) as reader:
        mine, theirs = weights_of(model).matrices, reader.weights.matrices
        for name in () if reader.weights.remote else mine.keys() & theirs.keys():
            new, old = mine[name].read(0, 1), theirs[name].read(0, 1)
            if new.shape != old.shape or not np.allclose(new, old, _ROUNDING, _SMALLEST):
                return True
    return False
