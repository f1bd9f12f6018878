"""Writing a model's weights, and comparing them with the source's: was it trained, and what was not loaded?

Both checkpoints are read from their files, where the layout is the same wherever the weights lived.
"""

import copy
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from pathlib import Path

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.modeling_utils import load_state_dict

from pree_hf.errors import ModelError, warn
from pree_hf.models.checkpoints import Checkpoint, find_checkpoints
from pree_hf.models.digest import HALF_PRECISIONS, edits_of
from pree_hf.models.loading import explain_loading, without_transformers_bars
from pree_hf.models.offload import prepare_to_save
from pree_hf.models.quantization import declared_quantization, finish_dequantizing, is_obsolete, is_scale
from pree_hf.models.source import locate
from pree_hf.models.stored_names import weight_finder, with_stacked_experts
from pree_hf.tensors.dequantizing import dequantize

# Offloaded weights are read back into memory a shard at a time.
_SHARD_SIZE, _OFFLOADED_SHARD_SIZE = "50GB", "5GB"

# Some repos keep their multi-token-prediction weights in a file that the index does not list.
_PREDICTION_HEAD = re.compile(r"(model[._-])?mtp[\w.-]*\.safetensors")
_SIZES = ("num_hidden_layers", "hidden_size")
_IN_A_LAYER = re.compile(r"\.\d+\.")


def write_weights(model: PreTrainedModel, folder: Path, max_shard_size: int | str | None = None) -> None:
    """Write the weights and both configs. Of a model sharded across ranks, every rank must call this."""
    finish_dequantizing(model)
    prepare_to_save(model)
    stand_in = copy.copy(model)
    offloaded = any(weight.is_meta for weight in model.parameters())
    # Saving validates more strictly than loading, and would refuse settings that the model came with.
    stand_in.generation_config = GenerationConfig()
    shard_size = max_shard_size or (_OFFLOADED_SHARD_SIZE if offloaded else _SHARD_SIZE)
    with without_transformers_bars():
        stand_in.save_pretrained(folder, max_shard_size=shard_size)
    model.generation_config.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])


def add_tensors(
    folder: Path, batches: Iterable[dict[str, torch.Tensor]], max_shard_size: int | str | None = None
) -> None:
    """Add tensors to a written checkpoint, as further shards. One batch is in memory at a time."""
    shards = sorted(folder.glob("model*.safetensors"))
    written = len(shards)
    for batch in batches:
        split = split_torch_state_dict_into_shards(batch, max_shard_size=max_shard_size or _SHARD_SIZE)
        for names in split.filename_to_tensors.values():
            shards.append(folder / f"added-{len(shards)}.safetensors")
            save_file({name: batch[name] for name in names}, shards[-1], metadata={"format": "pt"})
    if len(shards) == written:
        return
    places, size = {}, 0
    for number, shard in enumerate(shards, 1):
        path = shard.rename(folder / f"model-{number:05}-of-{len(shards):05}.safetensors")
        for name, tensor in load_state_dict(path, map_location="meta").items():
            places[name], size = path.name, size + tensor.nbytes
    index = {"metadata": {"total_size": size}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


class _Tensors:
    """A checkpoint's tensors by name. A shard that is not on the disk is fetched when one of them is read."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._unpickle = checkpoint, lru_cache(maxsize=1)(load_state_dict)
        files, self.places = checkpoint.weight_files(), {}
        if len(files) > 1:
            index, *shards = files
            self.places = checkpoint.read_json(index)["weight_map"]
            files = list(filter(checkpoint.source.has_on_disk, shards))
        for file in [*filter(_PREDICTION_HEAD.fullmatch, checkpoint.neighbours), *files]:
            self.places |= dict.fromkeys(self._names_in(self._path(file)), file)

    def read(self, name: str) -> torch.Tensor:
        path = self._path(self.places[name])
        if path.suffix != ".safetensors":
            return self._unpickle(path)[name].clone(memory_format=torch.contiguous_format)
        with safe_open(path, "pt") as file:
            return file.get_tensor(name)

    def _names_in(self, path: Path) -> list[str]:
        if path.suffix != ".safetensors":
            return [name for name, value in self._unpickle(path).items() if torch.is_tensor(value)]
        with safe_open(path, "pt") as file:
            return file.keys()

    def _path(self, file: str) -> Path:
        return self._checkpoint.fetch(file) / file


class _DequantizedTensors:
    """The same for a quantised checkpoint, as they would be if it were not."""

    def __init__(self, checkpoint: Checkpoint, model: PreTrainedModel) -> None:
        heads = list(filter(_PREDICTION_HEAD.fullmatch, checkpoint.neighbours))
        weights = dequantize(checkpoint, model.dtype, heads)
        if weights.fault:
            raise ModelError(weights.fault)
        tensors = with_stacked_experts(weights.tensors, model)
        self._tensors = {name: one for name, one in tensors.items() if not is_scale(name)}
        self.places = {name: one.file for name, one in self._tensors.items()}

    def read(self, name: str) -> torch.Tensor:
        return self._tensors[name][...]


class SourceWeights:
    def __init__(self, source: Checkpoint, model: PreTrainedModel, folder: Path) -> None:
        """`folder` is where the model was just saved."""
        self._checkpoint, self._model, self._edits = source, model, edits_of(model)
        self._saved = _Tensors(find_checkpoints(locate(folder))[0])
        self._saved_names = self._by_weight(self._saved)

    def were_only_edited(self) -> bool:
        """Whether the saved weights are the source's own, but for the fingerprint."""
        with self._costing("The model is saved as a fine-tune, without the source's card"):
            return self._has_same_layers() and all(map(self._is_untrained, self._saved_names))
        return False

    def unloaded(self) -> Iterator[dict[str, torch.Tensor]]:
        """The tensors that the model has no place for, those of one file at a time."""
        with self._costing("Any tensors of it that transformers does not load are not saved"):
            # Otherwise they are what the user cut away, or the model's own weights under other names.
            if not self._has_same_layers():
                return
            names = self._source_names.get(None, [])
            copies = self._prefixes_of_copies(names)
            names = [name for name in names if not (name.startswith(copies) or is_obsolete(name))]
            for file in sorted({self._source.places[name] for name in names}):
                yield {name: self._source.read(name) for name in names if self._source.places[name] == file}

    @cached_property
    def _original(self) -> PreTrainedConfig | None:
        """The source's config, if it is that of the same kind of model."""
        stored, config = self._checkpoint.read_json("config.json"), self._model.config
        return type(config).from_dict(stored) if stored.get("model_type") == config.model_type else None

    @cached_property
    def _source(self) -> _Tensors | _DequantizedTensors:
        if self._original and declared_quantization(self._original, self._checkpoint):
            return _DequantizedTensors(self._checkpoint, self._model)
        return _Tensors(self._checkpoint)

    @cached_property
    def _source_names(self) -> dict[str | None, list[str]]:
        return self._by_weight(self._source)

    def _by_weight(self, tensors: _Tensors | _DequantizedTensors) -> dict[str | None, list[str]]:
        """Stored names by the weight that loading makes of them, which for experts is one of many."""
        find, grouped = weight_finder(self._model), dict[str | None, list[str]]()
        for name in sorted(tensors.places):
            grouped.setdefault(find(name), []).append(name)
        return grouped

    def _has_same_layers(self) -> bool:
        if not self._original:
            return False
        in_layers = [weight for weight in self._saved_names if weight and _IN_A_LAYER.search(weight)]
        old, new = self._original.get_text_config(), self._model.config.get_text_config()
        same_sizes = all(getattr(old, name, None) == getattr(new, name, None) for name in _SIZES)
        return same_sizes and all(weight in self._source_names for weight in in_layers)

    def _prefixes_of_copies(self, unloaded: list[str]) -> tuple[str, ...]:
        """Those under which the checkpoint holds the model again, as a moving average: unedited weights."""
        loaded = [
            name for weight in self._saved_names if weight for name in self._source_names.get(weight, ())
        ]
        prefixes = [name.removesuffix(loaded[0]) for name in unloaded if name.endswith(loaded[0])]
        return tuple(one for one in prefixes if all(one + name in self._source.places for name in loaded))

    def _is_untrained(self, weight: str | None) -> bool:
        saved, stored = self._saved_names[weight], self._source_names.get(weight, [])
        if weight is None or len(saved) != len(stored):
            return False
        olds, news = map(self._source.read, stored), map(self._saved.read, saved)
        if weight in self._edits:
            return self._edits[weight].explains(olds, news)
        return all(
            any(torch.equal(old.to(dtype).to(new.dtype), new) for dtype in (new.dtype, *HALF_PRECISIONS))
            for old, new in zip(olds, news, strict=True)
        )

    @contextmanager
    def _costing(self, loss: str) -> Iterator[None]:
        """A source that can no longer be read must not cost the edit."""
        try:
            with explain_loading(self._checkpoint):
                yield
        except ModelError as error:
            warn(f"The source's weights could not be read. {loss}. {error}")
