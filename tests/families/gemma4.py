"""Gemma 4: global layers with their own head size, shared KV, per-layer embeddings and experts."""

import numpy as np

from .conversion import common_metadata, rename
from .gemma3 import FEED_FORWARD_NORMS
from .model import BASE_V5, FULL, SLIDING, TOWER, WINDOW, Model, Wrapper, named
from .weights import Weights

GEMMA4 = BASE_V5 | named("gemma4_text", "Gemma4ForCausalLM")
GEMMA4 |= {
    "head_dim": 20,
    "global_head_dim": 40,
    "hidden_activation": "gelu_pytorch_tanh",
    "sliding_window": WINDOW,
    "layer_types": [SLIDING, SLIDING, FULL],
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 5000.0},
        SLIDING: {"rope_type": "default", "rope_theta": 300.0},
    },
    "final_logit_softcapping": 6.0,
    "tie_word_embeddings": True,
    "attention_bias": False,
    "use_bidirectional_attention": None,
    "attention_k_eq_v": False,
    "num_global_key_value_heads": None,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": BASE_V5["vocab_size"],
    "enable_moe_block": False,
    "num_experts": None,
    "top_k_experts": None,
    "moe_intermediate_size": None,
}
# These are the blocks of the small published models.
SHARED = {
    "num_hidden_layers": 6,
    "layer_types": [SLIDING, SLIDING, FULL] * 2,
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 12,
}
# These are the blocks of the large ones.
EXPERTS = {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
    "enable_moe_block": True,
    "num_experts": 7,
    "top_k_experts": 3,
    "moe_intermediate_size": 44,
}
WRAPPER = Wrapper(
    named("gemma4", "Gemma4ForConditionalGeneration")
    | {
        "vision_config": TOWER
        | {"model_type": "gemma4_vision", "num_key_value_heads": 2, "position_embedding_size": 4},
        "audio_config": None,
        "image_token_id": 258880,
        "audio_token_id": 258881,
        "video_token_id": 258884,
        "tie_word_embeddings": True,
    },
    {"model": "model.language_model"},
    ["model.vision_tower.encoder.layers.0.input_layernorm.weight"],
)
MODELS = {
    "gemma4": Model(GEMMA4 | SHARED | {"pad_token_id": 0}, wrapper=WRAPPER),
    "gemma4_text": Model(GEMMA4 | EXPERTS),
}
# GGUF divides a frequency by this to leave its dimensions unrotated.
UNROTATED = 1e30


def shares_kv(config, layer):
    return layer >= config["num_hidden_layers"] - config["num_kv_shared_layers"]


def kv_heads(config, layer):
    own = config["num_global_key_value_heads"] if config["layer_types"][layer] == FULL else None
    return own or config["num_key_value_heads"]


def mlp_width(config, layer):
    is_double = config["use_double_wide_mlp"] and shares_kv(config, layer)
    return config["intermediate_size"] * (2 if is_double else 1)


def attention(weights, layer, at):
    config, hidden = weights.config, weights.hidden
    is_global = config["layer_types"][layer] == FULL
    size = config["global_head_dim" if is_global else "head_dim"]
    # Nothing else scales the scores, so these norms keep them as small as in other families.
    norm_mean = size**-0.25
    weights.linear(f"{at}.q_proj", config["num_attention_heads"] * size, hidden)
    weights.norm(f"{at}.q_norm", size, norm_mean)
    weights.linear(f"{at}.o_proj", hidden, config["num_attention_heads"] * size)
    if shares_kv(config, layer):
        return
    weights.linear(f"{at}.k_proj", kv_heads(config, layer) * size, hidden)
    weights.norm(f"{at}.k_norm", size, norm_mean)
    if not (is_global and config["attention_k_eq_v"]):
        weights.linear(f"{at}.v_proj", kv_heads(config, layer) * size, hidden)


def experts(weights, at):
    count = weights.config["num_experts"]
    weights.linear(f"{at}.router.proj", count, weights.hidden)
    weights.normal(f"{at}.router.scale", weights.hidden, weights.hidden**0.5, 2)
    weights.normal(f"{at}.router.per_expert_scale", count, 1)
    weights.stacked_experts(f"{at}.experts", count, weights.config["moe_intermediate_size"])
    weights.norm(f"{at}.post_feedforward_layernorm_1")
    weights.norm(f"{at}.pre_feedforward_layernorm_2")
    weights.norm(f"{at}.post_feedforward_layernorm_2")


def seeded(config):
    weights = Weights(config)
    per_layer = config["hidden_size_per_layer_input"]
    if per_layer:
        width = per_layer * config["num_hidden_layers"]
        weights.table("model.embed_tokens_per_layer", width)
        weights.linear("model.per_layer_model_projection", width, weights.hidden)
        weights.norm("model.per_layer_projection_norm", per_layer)
    for layer, at in weights.layers():
        weights.layer_norms(at, *FEED_FORWARD_NORMS)
        weights.normal(f"{at}.layer_scalar", 1, 0.9, 0.1)
        attention(weights, layer, f"{at}.self_attn")
        weights.mlp(f"{at}.mlp", mlp_width(config, layer))
        if config["enable_moe_block"]:
            experts(weights, at)
        if per_layer:
            weights.linear(f"{at}.per_layer_input_gate", per_layer, weights.hidden)
            weights.linear(f"{at}.per_layer_projection", weights.hidden, per_layer)
            weights.norm(f"{at}.post_per_layer_input_norm")
    return weights


def to_gguf(config, weights):
    rename(weights, "layer_scalar", "layer_output_scale.weight")
    rename(weights, "router.scale", "ffn_gate_inp.scale")
    rename(weights, "router.per_expert_scale", "ffn_down_exps.scale")
    rename(weights, "experts.gate_up_proj", "ffn_gate_up_exps.weight")
    rename(weights, "experts.down_proj", "ffn_down_exps.weight")
    rope, size = config["rope_parameters"], config["global_head_dim"]
    rotated_pairs = int(size * rope[FULL]["partial_rotary_factor"] / 2)
    weights["rope_freqs.weight"] = np.where(np.arange(size // 2) < rotated_pairs, 1, UNROTATED)
    metadata = common_metadata(config) | {
        "attention.key_length": size,
        "attention.value_length": size,
        "rope.dimension_count": size,
        "attention.key_length_swa": config["head_dim"],
        "attention.value_length_swa": config["head_dim"],
        "rope.dimension_count_swa": config["head_dim"],
        "rope.freq_base_swa": rope[SLIDING]["rope_theta"],
        "attention.sliding_window": config["sliding_window"],
        "attention.sliding_window_pattern": [kind == SLIDING for kind in config["layer_types"]],
        "attention.shared_kv_layers": config["num_kv_shared_layers"],
        "embedding_length_per_layer_input": config["hidden_size_per_layer_input"],
        "final_logit_softcapping": config["final_logit_softcapping"],
        "expert_used_count": config["top_k_experts"],
    }
    layers = range(config["num_hidden_layers"])
    if config["use_double_wide_mlp"]:
        metadata["feed_forward_length"] = [mlp_width(config, layer) for layer in layers]
    if config["num_global_key_value_heads"]:
        metadata["attention.head_count_kv"] = [kv_heads(config, layer) for layer in layers]
    return "gemma4", metadata, weights
