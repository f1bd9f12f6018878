"""Which checkpoints of a repo are worth testing, when it holds many."""

from collections.abc import Collection
from contextlib import suppress
from itertools import chain, zip_longest
from typing import Literal

from pree_hf.errors import ModelError
from pree_hf.models.checkpoints import Checkpoint, find_checkpoints, is_weights
from pree_hf.models.forms import forms_of_each, is_companion, without_shard
from pree_hf.models.source import Source


class _Loose(Checkpoint):
    """A safetensors file under a name that transformers does not look for."""

    @property
    def kind(self) -> Literal["weights"]:
        return "weights"


def ranked_checkpoints(source: Source) -> list[Checkpoint]:
    """The best form of each model, then the second best of each, and so on."""
    return list(filter(None, chain.from_iterable(zip_longest(*forms_of_each(_find(source))))))


def unread_files(source: Source, tested: Collection[Checkpoint]) -> list[str]:
    """One name for each other model or format, however many shards it has."""

    stems = {_stem(name): name for name in sorted(source.files, reverse=True) if is_weights(name)}
    read = {_stem(one.path) for one in tested}
    return sorted(name for stem, name in stems.items() if stem not in read)


def _stem(name: str) -> str:
    """The same for a model's shards and their index."""
    return without_shard(name).removesuffix(".index.json").replace(".safetensors" * 2, ".safetensors")


def _find(source: Source) -> list[Checkpoint]:
    found: list[Checkpoint] = []
    with suppress(ModelError):
        found = [one for one in find_checkpoints(source) if not is_companion(one.path)]
    known = {_stem(one.path) for one in found}
    others = (name for name in source.files if name.endswith((".safetensors", ".safetensors.index.json")))
    loose: dict[str, Checkpoint] = {}
    for name in sorted(
        others, key=lambda name: (not name.endswith(".json"), -source.sizes.get(name, 0), name)
    ):
        if _stem(name) not in known:
            loose.setdefault(_stem(name), _Loose(source, name))
    return [*found, *loose.values()]
