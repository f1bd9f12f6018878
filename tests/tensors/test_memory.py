"""Models in memory, wherever their weights lie."""

import pytest
import torch
from accelerate import cpu_offload, disk_offload
from peft import LoraConfig, get_peft_model
from tiny import make_model
from torch import distributed
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from weight_files import assert_holds, matrices_of

from pree_hf.tensors.memory import weights_of


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mixtral"])
def test_a_model_gives_its_parameters(model_type):
    model = make_model(model_type, torch.bfloat16, num_hidden_layers=1, num_local_experts=12)
    assert_holds(weights_of(model), matrices_of(model))


@pytest.mark.parametrize("to_disk", [False, True])
@pytest.mark.parametrize("adapter", [False, True])
def test_offloaded_weights_are_fetched_and_stay_offloaded(tmp_path, to_disk, adapter):
    model = make_model(num_hidden_layers=1)
    if adapter:
        model = get_peft_model(model, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    expected = {name: one.read(0, one.rows) for name, one in weights_of(model).matrices.items()}
    disk_offload(model, tmp_path, "cpu") if to_disk else cpu_offload(model, "cpu")
    assert_holds(weights_of(model), expected, 1e-6)
    assert all(weight.is_meta for weight in model.parameters())


def test_a_model_without_values_says_so():
    weights = weights_of(make_model().to("meta"))
    assert not weights.matrices and "meta device" in weights.unreadable["lm_head.weight"]


def test_a_sharded_model_is_not_read():
    model = make_model(num_hidden_layers=1)
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        sharded = distribute_tensor(model.lm_head.weight.data, init_device_mesh("cpu", (1,)), [Shard(0)])
        model.lm_head.weight = torch.nn.Parameter(sharded)
        weights = weights_of(model)
    finally:
        distributed.destroy_process_group()
    assert not weights.matrices and "sharded across ranks" in weights.unreadable["model.embed_tokens.weight"]
