import pytest
import torch
from architectures import make_architecture
from edited import KEYS, default_decoder, edit, forbid_calibration, hits
from tiny import make_model
from transformers import AutoConfig, AutoModelForCausalLM, Cache

from pree_hf.editing.preflight import refuse_unfit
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
            lambda module, args, kwargs: (
                args,
                kwargs | {name: None for name in kwargs if isinstance(kwargs[name], Cache)},
            ),
            with_kwargs=True,
        )
    return model


UNSUPPORTED = {
    "no layer list": (_without_a_layer_list, "Cannot find the decoder layers"),
    "idle layer": (_with_an_idle_layer, "not every token passes"),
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


@pytest.mark.parametrize("make", [lambda: make_model("rwkv"), _ignoring_the_cache], ids=["rwkv", "patched"])
def test_a_model_that_cannot_continue_from_a_cache_is_refused_at_once(make, monkeypatch):
    forbid_calibration(monkeypatch)
    with pytest.raises(ModelError, match=r"ForCausalLM .* cache"):
        edit(make())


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


@pytest.mark.parametrize("kind", ["llama", "rwkv"])
def test_the_layers_are_found_in_a_model_that_cannot_be_edited_too(kind):
    model = make_model(kind)
    assert decoder_layers(model) is getattr(model.base_model, "blocks" if kind == "rwkv" else "layers")


_NEMOTRON = {"layers_block_type": ["linear_attention", "mlp", "full_attention", "moe"] * 13}
_DELTA = {"linear_attn.out_proj", "self_attn.q_proj", "self_attn.o_proj"}
_ATTENTION = {"self_attn.q_proj", "self_attn.o_proj"}
# Each has the sizes of a published model, or near them.
FULL_SIZED = {
    "qwen3_5_text": ({"hidden_size": 2048, "linear_num_value_heads": 16}, {"mlp.down_proj", *_DELTA}),
    "qwen3_5_moe_text": ({}, {"mlp.shared_expert.down_proj", *_DELTA}),
    "qwen3_next": ({}, {"mlp.shared_expert.down_proj", *_DELTA}),
    "lfm2": (
        {"num_hidden_layers": 16, "full_attn_idxs": [2, 5, 8, 10, 12, 14]},
        {"feed_forward.w2", "conv.out_proj", "self_attn.q_proj", "self_attn.out_proj"},
    ),
    "nemotron_h": (
        _NEMOTRON,
        {f"mixer.{name}_proj" for name in ("out", "down", "q", "o", "shared_experts.down")},
    ),
    "granitemoehybrid": (
        {"layer_types": ["linear_attention", "full_attention"] * 16},
        {"shared_mlp.output_linear", "mamba.out_proj", *_ATTENTION},
    ),
    "gemma3n_text": ({}, {"mlp.down_proj", *_ATTENTION}),
    "deepseek_v32": ({}, {"mlp.shared_experts.down_proj", "self_attn.q_b_proj", "self_attn.o_proj"}),
    "gpt_oss": ({}, _ATTENTION),
    "llama4_text": ({}, {"feed_forward.shared_expert.down_proj", *_ATTENTION}),
}


@pytest.mark.parametrize("kind", FULL_SIZED)
def test_the_matrices_of_a_full_sized_model_are_its_outputs_and_queries(kind):
    settings, expected = FULL_SIZED[kind]
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings))
    assert {one.name.split(".", 3)[3] for one in default_decoder(model).projections} == expected


def test_an_override_edits_the_layers_that_have_it():
    decoder = default_decoder(make_architecture("nemotron-h"), "model.layers.*.mixer.out_proj")
    assert decoder.first == 2 and [one.name for one in decoder.projections] == [
        "model.layers.2.mixer.out_proj"
    ]


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_no_positions_are_given_as_a_tensor_that_accelerate_would_move_to_the_first_device(name):
    model, given = make_architecture(name), []
    model.register_forward_hook(
        lambda module, inputs, options, output: given.append(options.get("logits_to_keep")), with_kwargs=True
    )
    refuse_unfit(default_decoder(model))
    assert any(one is not None for one in given) and not any(map(torch.is_tensor, given))
