"""Which models a folder or repo holds, and which files each of them needs."""

import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pree_hf.errors import ModelError
from pree_hf.models.source import Source, is_repo_id, locate, locate_repo
from pree_hf.storage import Location

ADAPTER_CONFIG = "adapter_config.json"
# Both in the order in which transformers and peft look for them.
WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "spiece.model", "tekken.json")
TOKENIZER_FILES = (
    *VOCABULARIES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_MORE_TOKENIZER_FILES = re.compile(
    r"additional_chat_templates/[^/]+\.jinja|chat_template\.json|tokenizer\.model\.v\w+|tokenizer\.[\d.]+\.json"
    r"|vocab\.txt|sentencepiece\.bpe\.model|tiktoken\.model|[\w.-]+\.tiktoken"
)

_WEIGHTS = re.compile(
    r"(?is).*\.(safetensors|bin|pt|pth|pte|ckpt|distcp|gguf|ggml|llamafile|onnx|onnx[_.]data(_\d+)?|h5|keras|"
    r"msgpack|tflite|pb|ot|npz|mlmodel|nemo|engine)"
)
_TRAINER_STATE = re.compile(r"training_args\.bin|rng_state(_\d+)?\.pth|(scheduler|scaler)\.pt")
_LARGE = 100 * 2**20
_GGUF_PART = re.compile(r"(?is)(.*)-[0-9]{5}-of-(0[0-9]{4})(\.gguf)")


def is_tokenizer_file(name: str) -> bool:
    """Whether transformers or a server reads this file, named from the model's folder, for its tokenizer."""
    return name in TOKENIZER_FILES or bool(_MORE_TOKENIZER_FILES.fullmatch(name))


def gguf_parts(name: str) -> list[str]:
    """All parts of the split GGUF model that this file belongs to, or else the file alone."""
    return list(each_gguf_part(name))


def each_gguf_part(name: str) -> Iterator[str]:
    if not (match := _GGUF_PART.fullmatch(name)) or not int(match[2]):
        return iter([name])
    return (f"{match[1]}-{part:05}-of-{match[2]}{match[3]}" for part in range(1, int(match[2]) + 1))


@dataclass(frozen=True)
class Checkpoint:
    """One model in a source, known by its file of weights, its index of shards or its first GGUF part."""

    source: Source
    path: str

    def __str__(self) -> str:
        return self.source.name if self.path in WEIGHTS[:2] else f"{self.source.name} ({self.path})"

    @property
    def subfolder(self) -> str:
        return posixpath.dirname(self.path)

    @property
    def filename(self) -> str:
        return posixpath.basename(self.path)

    @property
    def kind(self) -> Literal["weights", "adapter", "gguf"]:
        if self.filename in WEIGHTS:
            return "weights"
        return "adapter" if self.filename in ADAPTER_WEIGHTS else "gguf"

    @property
    def neighbours(self) -> list[str]:
        """The files in its folder and below, named from there."""
        prefix = posixpath.join(self.subfolder, "")
        return sorted(name.removeprefix(prefix) for name in self.source.files if name.startswith(prefix))

    def has(self, name: str) -> bool:
        return posixpath.join(self.subfolder, name) in self.source.files

    def read_json(self, name: str) -> dict[str, Any]:
        return self.source.read_json(posixpath.join(self.subfolder, name))

    def fetch(self, *names: str) -> Path:
        """Fetch files from beside the weights, and return their folder."""
        return self.source.fetch(posixpath.join(self.subfolder, name) for name in names) / self.subfolder

    def weight_files(self) -> list[str]:
        if not self.filename.endswith(".index.json"):
            return gguf_parts(self.filename)
        return [self.filename, *self.shards_in(self.read_json(self.filename))]

    def shards_in(self, index: dict[str, Any]) -> list[str]:
        shards = index.get("weight_map")
        if not isinstance(shards, dict) or not shards:
            raise ModelError(f"The shard index of {self} lists no weights.")
        suffix = Path(self.filename.removesuffix(".index.json")).suffix
        for name in shards.values():
            if not isinstance(name, str) or "/" in name or "\\" in name or not name.endswith(suffix):
                raise ModelError(
                    f"The shard index of {self} names {name!r:.100}, not a {suffix} file in its folder."
                )
        return sorted(set(shards.values()))


def find_checkpoints(source: Source) -> list[Checkpoint]:
    """Every model in the source, starting with the one that `from_pretrained` would load."""
    order = {name: rank for rank, name in enumerate(ADAPTER_WEIGHTS + WEIGHTS)}
    found = [
        Checkpoint(source, path)
        for path in source.files
        if posixpath.basename(path) in order
        or (path.lower().endswith(".gguf") and not _continues(path, source))
    ]
    if not found:
        raise ModelError(
            f"{source.name} holds no model: no model.safetensors, pytorch_model.bin, adapter or GGUF file."
        )
    return sorted(found, key=lambda one: (one.subfolder, order.get(one.filename, len(order)), one.path))


def _continues(path: str, source: Source) -> bool:
    """Whether this is a later part of a GGUF model whose first part is there."""
    if not (match := _GGUF_PART.fullmatch(path)):
        return False
    first, last = (f"{match[1]}-{part}-of-{match[2]}{match[3]}" for part in ("00001", match[2]))
    return first < path <= last and first in source.files


def locate_base(
    adapter: Checkpoint, remedy: str, settings: dict[str, Any] | None = None, **options: Any
) -> Source:
    """The base that an adapter names in its `settings`. `options` are those of `locate_repo`."""
    settings = adapter.read_json(ADAPTER_CONFIG) if settings is None else settings
    name = settings.get("base_model_name_or_path")
    if not name or not isinstance(name, str):
        raise ModelError(f"The adapter names no base. {remedy}")
    # A stranger's path could lead to the owner's own copy of the model, or to a private one.
    if not adapter.source.from_hub and os.path.isfile(Path(name, "config.json")):  # noqa: PTH113 (never raises)
        return locate(name)
    if is_repo_id(name):
        return locate_repo(name, settings.get("revision"), **options)
    fault = "is neither a model folder nor a repo id"
    if adapter.source.from_hub:
        fault = "is a path, which is never followed for an adapter from the Hub"
    raise ModelError(f"The adapter's base, {name!r:.200}, {fault}. {remedy}")


def full_weights_under(
    adapter: Checkpoint, given: Location | None, settings: dict[str, Any] | None = None, **options: Any
) -> Checkpoint:
    """Those of the base that the user gave, or that lies beside the adapter, or that it names."""
    beside = next(filter(adapter.has, WEIGHTS), None)
    if given is not None:
        source = locate(given, **options)
    elif beside and adapter.source.folder:
        return Checkpoint(adapter.source, posixpath.join(adapter.subfolder, beside))
    else:
        source = locate_base(adapter, "Name the base with --base.", settings, **options)
    found = [one for one in find_checkpoints(source) if one.kind == "weights" and not one.subfolder]
    if not found:
        raise ModelError(f"Its base {source.name} holds no full weights. Name another with --base.")
    return found[0]


def is_weights(name: str) -> bool:
    return bool(_WEIGHTS.fullmatch(name)) and not _TRAINER_STATE.fullmatch(posixpath.basename(name))


def may_hold_weights(name: str, size: int) -> bool:
    """A large file could be a model under any name, such as that of an archive."""
    return is_weights(name) or size >= _LARGE
