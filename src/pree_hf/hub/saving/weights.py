"""Writing a model, wherever its weights live, without changing the model."""

import copy
import json
from collections.abc import Iterable
from pathlib import Path

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors.torch import save_file
from transformers import GenerationConfig, PreTrainedModel
from transformers.modeling_utils import load_state_dict

from pree_hf.models.loading import without_transformers_bars
from pree_hf.models.offload import prepare_to_save

# Offloaded weights are read back into memory a shard at a time.
_SHARD_SIZE, _OFFLOADED_SHARD_SIZE = "50GB", "5GB"


def write_weights(model: PreTrainedModel, folder: Path, max_shard_size: int | str | None = None) -> None:
    """Write the weights and both configs. Of a model sharded across ranks, every rank must call this."""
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
