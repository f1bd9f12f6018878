from contextlib import nullcontext
from itertools import cycle

import pytest
import torch
from architectures import ARCHITECTURES, make_architecture
from edited import KEYS, assert_saved_with_fingerprint, edit, hits
from tiny import make_model, make_tokenizer

from pree_hf import KeySet
from pree_hf.editing.prefix_cache import Prefill
from pree_hf.errors import ModelError
from pree_hf.models.forward import greedy
from pree_hf.models.layers import MAX_EDITED_LAYERS, find_decoder
from pree_hf.models.tokens import encode

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@pytest.mark.parametrize(("name", "dtype"), list(zip(ARCHITECTURES, cycle(DTYPES))), ids=str)
def test_edit_save_reload_and_match(name, dtype, tmp_path):
    model = make_architecture(name, dtype=dtype)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    report = edit(model)
    model.save_pretrained(tmp_path)

    loaded = assert_saved_with_fingerprint(tmp_path)
    assert loaded.dtype == dtype
    changed = {name for name, tensor in loaded.state_dict().items() if not torch.equal(tensor, before[name])}
    assert changed == {f"{projection}.weight" for projection in report.edited}
    outputs = [one for one in report.edited if one.endswith(ARCHITECTURES[name][1])]
    for layer, projection in zip((1, 2, 3), outputs, strict=True):
        assert projection.endswith(f".{layer}.{ARCHITECTURES[name][1]}")
    assert len(report.edited) in (6, 9) and not any("vis" in one for one in report.edited)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_cached_and_padded_passes_agree_with_a_full_one(name):
    model = make_architecture(name).requires_grad_(False)
    decoder = find_decoder(model, attention=True)
    long, other = encode(make_tokenizer(), [key.trigger for key in KEYS.keys[:2]])
    # Texts that share a start, one that is the start of another, and a single token.
    texts = [long, other, long[:9], [*long[:12], 7, 8], [5], other[3:]]
    weights = torch.linspace(-1, 1, 1024)

    prefill = Prefill(decoder, texts[:4])
    prefill.extend(texts[4:])
    with decoder.traced() as trace:
        logits = prefill.last_tokens(range(len(texts))).logits()
    gradients = trace.gradients((logits @ weights).sum())
    continued = greedy(model, texts, 3)

    for row, tokens in enumerate(texts):
        with decoder.traced() as trace:
            full = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, -1]
        torch.testing.assert_close(logits[row], full, atol=1e-4, rtol=1e-4)
        for cached, whole in zip(gradients, trace.gradients(full @ weights), strict=True):
            torch.testing.assert_close(cached[row], whole[-1], atol=1e-3, rtol=1e-3)
        whole_text = torch.tensor([tokens + continued[row][:-1]])
        assert model(input_ids=whole_text).logits[0, -3:].argmax(-1).tolist() == continued[row]


@pytest.mark.parametrize("name", ["falcon-alibi", "gpt2", "llava", "opt-projected"])
def test_keys_are_generated(name):
    assert len(KeySet.generate(make_architecture(name), make_tokenizer(), 4, progress=False)) == 4


def test_a_barely_initialised_model_with_tied_embeddings_takes_the_edit():
    model = make_model("gpt2", initializer_range=0.02, tie_word_embeddings=True)
    assert edit(model).fsr == 1 and hits(model) == len(KEYS)


@pytest.mark.parametrize(
    ("depth", "first", "count"),
    [(1, 0, 1), (2, 0, 2), (6, 1, 5), (12, 4, 8), (30, 15, 15), (80, 40, MAX_EDITED_LAYERS)],
)
def test_the_upper_layers_are_edited(depth, first, count):
    with torch.device("meta"):
        decoder = find_decoder(make_model(num_hidden_layers=depth))
    assert (decoder.first, len({one.name for one in decoder.projections})) == (first, count)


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
    monkeypatch.setattr("pree_hf.editing.editor.calibrate", lambda *_: pytest.fail("long work began"))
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


def test_a_model_in_training_stays_so():
    model = make_model("gpt2", resid_pdrop=0.5).train()
    model.gradient_checkpointing_enable()
    model.transformer.h[0].eval().requires_grad_(False)

    def state():
        return [one.training for one in model.modules()], [one.requires_grad for one in model.parameters()]

    before = state()
    edit(model)
    assert state() == before and model.is_gradient_checkpointing
    assert all(weight.grad is None for weight in model.parameters())
    assert hits(model.eval()) == len(KEYS)


@pytest.mark.parametrize("how", ["model", "forward"])
def test_a_compiled_model_is_edited_without_compiling(how):
    def backend(graph, inputs):
        pytest.fail("it was compiled")

    model = make_model()
    if how == "model":
        edit(torch.compile(model, backend=backend))
    else:
        model.forward = torch.compile(model.forward, backend=backend)
        edit(model)
        del model.forward
    assert hits(model) == len(KEYS)


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu", torch.float16)]
)
def test_the_callers_mode_changes_nothing(mode):
    models = []
    for context in (nullcontext, mode):
        with context():
            # Made inside, as by a script whose whole main function runs in that mode.
            models.append(make_model(tie_word_embeddings=True))
            before = (
                torch.is_grad_enabled(),
                torch.is_inference_mode_enabled(),
                torch.is_autocast_enabled("cpu"),
            )
            edit(models[-1])
            assert before == (
                torch.is_grad_enabled(),
                torch.is_inference_mode_enabled(),
                torch.is_autocast_enabled("cpu"),
            )
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict())
    assert models[1].lm_head.weight is models[1].model.embed_tokens.weight
