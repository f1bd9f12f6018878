import pytest
import torch
from edited import KEYS, edit, forbid_calibration, hits
from tiny import make_model

from pree_hf.errors import ModelError
from pree_hf.models.layers import decoder_layers


def _without_a_layer_list():
    model = make_model()
    model.model.layers = torch.nn.Sequential(*model.model.layers)
    return model


def _with_an_idle_layer():
    model = make_model()
    for layer in model.model.layers:
        layer.spare = torch.nn.Linear(512, 64)
    return model


def _ignoring_the_cache():
    model = make_model()
    for layer in model.model.layers:
        layer.self_attn.register_forward_pre_hook(
            lambda module, args, kwargs: (args, kwargs | {"cache": None}), with_kwargs=True
        )
    return model


_HYBRID = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
_SHARING = {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": 1024, "hidden_size_per_layer_input": 8}
UNSUPPORTED = {
    "mamba": (lambda: make_model("mamba"), "recurrent"),
    "qwen3-next": (lambda: make_model("qwen3_next", **_HYBRID), "recurrent"),
    "lfm2": (lambda: make_model("lfm2", full_attn_idxs=[1, 3]), "recurrent"),
    "rwkv": (lambda: make_model("rwkv"), "cannot be edited"),
    "shared keys and values": (
        lambda: make_model(
            "gemma3n_text", layer_types=["sliding_attention", "full_attention"] * 2, **_SHARING
        ),
        "of their own",
    ),
    "no layer list": (_without_a_layer_list, "Cannot find the decoder layers"),
    "idle layer": (_with_an_idle_layer, "not every token passes"),
    "no cache": (_ignoring_the_cache, "from a cache"),
}


def refusal(model, monkeypatch, **options):
    forbid_calibration(monkeypatch)
    with pytest.raises(ModelError) as raised:
        edit(model, **options)
    message = str(raised.value)
    assert "projection=" in message and "--projection" in message and "\n" not in message
    return message


@pytest.mark.parametrize(("make", "cause"), UNSUPPORTED.values(), ids=UNSUPPORTED)
def test_an_unsupported_model_is_refused_at_once(make, cause, monkeypatch):
    assert cause in refusal(make(), monkeypatch)


@pytest.mark.parametrize(
    "projection",
    [
        "",
        "lm_head",
        "model.*.mlp",
        "model.blocks.*.mlp.down_proj",
        "model.layers.3.mlp.down_proj",
        "model.layers.*.mlp",
        "model.layers.*.input_layernorm",
        "model.layers.*.mlp.down_proj.weight",
    ],
)
def test_a_bad_override_is_refused_at_once(projection, monkeypatch):
    assert "LlamaForCausalLM" in refusal(make_model(), monkeypatch, projection=projection)


@pytest.mark.parametrize("projection", ["model.layers.*.mlp.down_proj", "self_attn.o_proj"])
def test_an_override_makes_a_refused_model_editable(projection):
    model = _with_an_idle_layer()
    report = edit(model, projection=projection)
    assert report.edited == tuple(f"model.layers.{i}.{projection.split('*.')[-1]}" for i in (1, 2, 3))
    assert hits(model) == len(KEYS)


@pytest.mark.parametrize("kind", ["llama", "mamba", "rwkv"])
def test_the_layers_are_found_in_a_model_that_cannot_be_edited_too(kind):
    model = make_model(kind)
    assert decoder_layers(model) is getattr(model.base_model, "blocks" if kind == "rwkv" else "layers")
