"""Which checkpoints of a repo are worth testing, when it holds many."""

import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from itertools import chain, zip_longest
from typing import Literal

from pree_hf.errors import ModelError
from pree_hf.models.checkpoints import Checkpoint, find_checkpoints, is_weights
from pree_hf.models.source import Source

_QUANTISATION = re.compile(r"(?i)(?<![a-z0-9])(?:UD-)?(?:[IT]?Q|BF|FP?|MXFP)([0-9]{1,2})(?:_[a-z0-9]{1,3})*")
_SHARD = re.compile(r"[-_][0-9]{1,9}(-of-[0-9]{1,9})?(?=\.(safetensors|bin)$)|-[0-9]{5}-of-[0-9]{5}")
_STEP = re.compile(r"(?i)(?:^|/)(?:checkpoint|global_step|step|epoch)[-_]?([0-9]{1,12})(?=/)")
# Eight bits keep the mark about as well as sixteen, in half the bytes.
_BITS = (8, 16, 6, 5, 32, 4, 3, 2, 1)


class _Loose(Checkpoint):
    """A safetensors file under a name that transformers does not look for."""

    @property
    def kind(self) -> Literal["weights"]:
        return "weights"


def ranked_checkpoints(source: Source) -> list[Checkpoint]:
    """The best form of each model, then the second best of each, and so on."""
    forms: defaultdict[str, list[Checkpoint]] = defaultdict(list)
    for one in _find(source):
        forms[model_of(one)].append(one)
    turns = zip_longest(*(sorted(some, key=_rank) for some in forms.values()))
    return list(filter(None, chain.from_iterable(turns)))


def model_of(checkpoint: Checkpoint) -> str:
    """The same for the formats, quantisations and training steps of one model, as far as names tell."""
    path = _STEP.sub("", checkpoint.path).lstrip("/")
    if checkpoint.kind == "gguf":
        return re.sub(r"[\W_]+", "", _QUANTISATION.sub("", _SHARD.sub("", path))).lower()
    if isinstance(checkpoint, _Loose):
        return path
    return f"{checkpoint.kind} {path.removesuffix(checkpoint.filename)}"


def unread_files(source: Source, tested: Collection[Checkpoint]) -> list[str]:
    """One name for each other model or format, however many shards it has."""

    stems = {_stem(name): name for name in sorted(source.files, reverse=True) if is_weights(name)}
    read = {_stem(one.path) for one in tested}
    return sorted(name for stem, name in stems.items() if stem not in read)


def _stem(name: str) -> str:
    """The same for a model's shards and their index."""
    return _SHARD.sub("", name).removesuffix(".index.json").replace(".safetensors" * 2, ".safetensors")


def _find(source: Source) -> list[Checkpoint]:
    found: list[Checkpoint] = []
    with suppress(ModelError):
        # llama.cpp keeps a vision tower in a file of its own.
        found = [one for one in find_checkpoints(source) if "mmproj" not in one.filename.lower()]
    known = {_stem(one.path) for one in found}
    others = (name for name in source.files if name.endswith((".safetensors", ".safetensors.index.json")))
    loose: dict[str, Checkpoint] = {}
    for name in sorted(
        others, key=lambda name: (not name.endswith(".json"), -source.sizes.get(name, 0), name)
    ):
        if _stem(name) not in known:
            loose.setdefault(_stem(name), _Loose(source, name))
    return [*found, *loose.values()]


def _rank(checkpoint: Checkpoint) -> tuple[float, int]:
    """The finished model before a training step, and a late step before an early one."""
    step, bits = _STEP.search(checkpoint.path), _QUANTISATION.findall(checkpoint.filename)
    known = checkpoint.kind == "gguf" and bits and int(bits[-1]) in _BITS
    return -int(step[1]) if step else -float("inf"), _BITS.index(int(bits[-1])) if known else 0
