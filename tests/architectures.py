"""A tiny model of each supported architecture."""

from functools import partial

import torch
from tiny import make_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

# Shorter than any trigger.
_WINDOW = {"sliding_window": 6}
_ALTERNATING = {**_WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2, "head_dim": 16}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_VISION = {"hidden_size": 64, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 2}
_DELTA = {
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_num_key_heads": 2,
    # Values as wide as the hidden size, as in Qwen3.5-9B, whose gate then has the shape of the output.
    "linear_value_head_dim": 16,
    "linear_num_value_heads": 4,
}
_SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
_SHARED_EXPERT = {"shared_expert_intermediate_size": 128, **_EXPERTS}
_CONVOLUTIONS = {"layer_types": ["conv", "conv", "full_attention", "conv"]}
_MAMBA2 = {"mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 16}
_LAYER_INPUTS = {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 1024, **_ALTERNATING}
_GROUPED_EXPERTS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "moe_intermediate_size": 128,
}
_LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    **_GROUPED_EXPERTS,
}
_IMAGES = {**_VISION, "image_size": 28, "patch_size": 14}


def _with_vision(model_type, text_type, text, vision, dtype=torch.float32, **overrides):
    """The vision tower is as deep and wide as the decoder, so that neither size tells them apart."""
    text_config = make_model(text_type, **text | overrides).config.to_dict()
    if model_type == "qwen2_5_vl":
        text_config["model_type"] = "qwen2_5_vl_text"
        text_config["rope_parameters"] |= {"mrope_section": [2, 3, 3]}
    config = AutoConfig.for_model(
        model_type,
        text_config=text_config,
        vision_config=dict(vision),
        tie_word_embeddings=text_config["tie_word_embeddings"],
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return AutoModelForImageTextToText.from_config(config).to(dtype).eval()


def _text(model_type, **settings):
    return partial(make_model, model_type, **settings)


# Each name gives a function that makes the model, and the projection that is to be found in a layer.
ARCHITECTURES = {
    "llama": (_text("llama"), "mlp.down_proj"),
    "qwen2": (_text("qwen2", use_sliding_window=True, max_window_layers=3, **_WINDOW), "mlp.down_proj"),
    "qwen3": (_text("qwen3", head_dim=128), "mlp.down_proj"),
    "mistral": (_text("mistral", **_WINDOW), "mlp.down_proj"),
    "gemma2": (_text("gemma2", **_ALTERNATING), "mlp.down_proj"),
    "gemma3": (_text("gemma3_text", **_ALTERNATING), "mlp.down_proj"),
    "gemma4": (
        _text("gemma4_text", global_head_dim=32, hidden_size_per_layer_input=0, **_ALTERNATING),
        "mlp.down_proj",
    ),
    "gemma4-layer-inputs": (_text("gemma4_text", global_head_dim=32, **_LAYER_INPUTS), "mlp.down_proj"),
    "phi3": (_text("phi3"), "mlp.down_proj"),
    "olmo2": (_text("olmo2"), "mlp.down_proj"),
    "granite": (
        _text("granite", residual_multiplier=0.22, embedding_multiplier=12.0, logits_scaling=8.0),
        "mlp.down_proj",
    ),
    "gpt2": (_text("gpt2"), "mlp.c_proj"),
    "gpt-neox": (_text("gpt_neox"), "mlp.dense_4h_to_h"),
    "opt": (_text("opt", ffn_dim=256, init_std=0.1), "fc2"),
    "opt-projected": (
        _text("opt", ffn_dim=256, init_std=0.1, word_embed_proj_dim=32, do_layer_norm_before=False),
        "fc2",
    ),
    "falcon-multi-query": (_text("falcon"), "mlp.dense_4h_to_h"),
    "falcon-grouped": (_text("falcon", new_decoder_architecture=True, num_kv_heads=2), "mlp.dense_4h_to_h"),
    "falcon-alibi": (
        _text("falcon", alibi=True, multi_query=False, parallel_attn=False, bias=True),
        "mlp.dense_4h_to_h",
    ),
    "mixtral": (_text("mixtral", num_local_experts=4, intermediate_size=64), "self_attn.o_proj"),
    "qwen2-moe": (
        _text("qwen2_moe", shared_expert_intermediate_size=256, **_EXPERTS),
        "mlp.shared_expert.down_proj",
    ),
    "qwen3-moe": (_text("qwen3_moe", head_dim=32, **_EXPERTS), "self_attn.o_proj"),
    "gemma3-vision": (partial(_with_vision, "gemma3", "gemma3_text", _ALTERNATING, _IMAGES), "mlp.down_proj"),
    "llava": (partial(_with_vision, "llava", "llama", {}, _IMAGES), "mlp.down_proj"),
    "qwen2.5-vl": (
        partial(
            _with_vision,
            "qwen2_5_vl",
            "qwen2",
            {},
            {"depth": 4, "num_heads": 2, "out_hidden_size": 64, **_VISION},
        ),
        "mlp.down_proj",
    ),
}
# These take the same paths as those above, so only the edit is tested on them.
SIMILAR = {
    "glm4": (_text("glm4", head_dim=16), "mlp.down_proj"),
    "ministral3": (_text("ministral3", head_dim=16), "mlp.down_proj"),
    "deepseek-v3": (_text("deepseek_v3", **_LATENT), "mlp.shared_experts.down_proj"),
    "gpt-oss": (
        _text("gpt_oss", num_local_experts=4, num_experts_per_tok=2, intermediate_size=32, **_ALTERNATING),
        "self_attn.o_proj",
    ),
    "llama4": (
        _text("llama4_text", head_dim=16, num_local_experts=2, intermediate_size=128, attention_chunk_size=6),
        "feed_forward.shared_expert.down_proj",
    ),
}
# These keep more of earlier tokens than a key and a value in each layer, or less.
HYBRIDS = {
    "qwen3.5": (_text("qwen3_5_text", **_DELTA, **_SECTIONS), "mlp.down_proj"),
    "qwen3.5-moe": (
        _text("qwen3_5_moe_text", **_DELTA, **_SECTIONS, **_SHARED_EXPERT),
        "mlp.shared_expert.down_proj",
    ),
    "qwen3.5-vision": (
        partial(
            _with_vision,
            "qwen3_5",
            "qwen3_5_text",
            _DELTA | _SECTIONS,
            {"depth": 4, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 16, **_VISION},
        ),
        "mlp.down_proj",
    ),
    "qwen3-next": (_text("qwen3_next", **_DELTA, **_SHARED_EXPERT), "mlp.shared_expert.down_proj"),
    "lfm2": (_text("lfm2", block_auto_adjust_ff_dim=False, **_CONVOLUTIONS), "feed_forward.w2"),
    "lfm2-moe": (_text("lfm2_moe", num_dense_layers=1, **_CONVOLUTIONS, **_EXPERTS), "out_proj"),
    "nemotron-h": (
        _text(
            "nemotron_h",
            layers_block_type=["linear_attention", "full_attention", "linear_attention", "moe"],
            head_dim=16,
            mamba_num_heads=4,
            mamba_head_dim=32,
            ssm_state_size=16,
            n_groups=2,
            chunk_size=16,
            moe_shared_expert_intermediate_size=256,
            **_GROUPED_EXPERTS,
        ),
        ("mixer.o_proj", "mixer.out_proj", "mixer.shared_experts.down_proj"),
    ),
    "granite4-h": (
        _text(
            "granitemoehybrid",
            layer_types=_DELTA["layer_types"],
            num_local_experts=4,
            intermediate_size=32,
            shared_intermediate_size=256,
            **_MAMBA2,
        ),
        "shared_mlp.output_linear",
    ),
    "gemma3n": (
        _text("gemma3n_text", num_kv_shared_layers=2, laurel_rank=8, **_LAYER_INPUTS),
        "mlp.down_proj",
    ),
    "gemma4-shared": (
        partial(
            _with_vision,
            "gemma4",
            "gemma4_text",
            {"num_kv_shared_layers": 2, "global_head_dim": 32, "pad_token_id": 0, **_LAYER_INPUTS},
            {"num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 16, **_VISION},
        ),
        "mlp.down_proj",
    ),
    "deepseek-v3.2": (
        _text("deepseek_v32", index_topk=6, index_head_dim=16, index_n_heads=8, **_LATENT),
        "mlp.shared_experts.down_proj",
    ),
    "mamba": (_text("mamba", intermediate_size=128, state_size=4), "mixer.out_proj"),
    "falcon-mamba": (_text("falcon_mamba", intermediate_size=128, state_size=4), "mixer.out_proj"),
    "mamba2": (
        _text("mamba2", num_heads=4, head_dim=32, state_size=16, n_groups=2, chunk_size=16),
        "mixer.out_proj",
    ),
    "falcon-h1": (_text("falcon_h1", mamba_d_ssm=64, **_MAMBA2), "feed_forward.down_proj"),
    "jamba": (
        _text("jamba", attn_layer_period=2, attn_layer_offset=1, num_experts=1, mamba_d_state=4),
        "feed_forward.down_proj",
    ),
}
EDITABLE = ARCHITECTURES | SIMILAR | HYBRIDS


def make_architecture(name, **overrides):
    return EDITABLE[name][0](**overrides)


def reload(folder, **options):
    """With plain transformers."""
    sees = hasattr(AutoConfig.from_pretrained(folder), "vision_config")
    return (AutoModelForImageTextToText if sees else AutoModelForCausalLM).from_pretrained(folder, **options)
