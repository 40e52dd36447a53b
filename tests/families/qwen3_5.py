"""Qwen3.5 and Qwen3-Next: the gated delta rule, gated attention, and experts with a shared one."""

from dataclasses import replace

import numpy as np

from .conversion import (
    add_one_to_norms,
    common_metadata,
    rename,
    split_gate_and_up,
    stack_experts,
    take,
)
from .model import BASE, BASE_V5, FULL, TOWER_SIZE, Model, Wrapper, named, without
from .qwen3_moe import EXPERTS, has_experts
from .weights import Weights

LINEAR = "linear_attention"
# Each key head serves three value heads, so that the order of the value heads matters.
DELTA = {
    "num_hidden_layers": 4,
    "full_attention_interval": 3,
    "head_dim": 40,
    "hidden_act": "silu",
    "attention_bias": False,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 20,
}
SHARED = {"shared_expert_intermediate_size": 52}
NEXT = BASE | named("qwen3_next", "Qwen3NextForCausalLM") | DELTA | EXPERTS | SHARED
NEXT |= {"partial_rotary_factor": 0.25, "rope_scaling": None, "use_sliding_window": False}
MIXED = {
    "layer_types": [FULL, LINEAR, LINEAR, FULL],
    "mlp_only_layers": [0, 2],
    "norm_topk_prob": False,
    "attention_bias": True,
    "linear_conv_kernel_dim": 3,
    "linear_value_head_dim": 12,
}
DENSE = BASE_V5 | named("qwen3_5_text", "Qwen3_5ForCausalLM") | DELTA
DENSE |= {
    "layer_types": [LINEAR, LINEAR, FULL, LINEAR],
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 5000.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [4, 3, 3],
        "mrope_interleaved": True,
    },
    "attn_output_gate": True,
    "mlp_only_layers": [],
    "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
}
MOE = without(DENSE, "intermediate_size") | named("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM")
MOE |= without(EXPERTS, "norm_topk_prob", "decoder_sparse_step") | SHARED
TIED = {"tie_word_embeddings": True}
NO_PREDICTOR = {"mtp_num_hidden_layers": 0}
VISION = {
    "vision_config": {
        "depth": 1,
        "hidden_size": TOWER_SIZE,
        "intermediate_size": TOWER_SIZE,
        "num_heads": 2,
        "out_hidden_size": BASE["hidden_size"],
        "patch_size": 4,
    },
    "image_token_id": 248056,
    "video_token_id": 248057,
    "vision_start_token_id": 248053,
    "vision_end_token_id": 248054,
}
WRAPPER = Wrapper(
    named("qwen3_5", "Qwen3_5ForConditionalGeneration") | VISION | TIED,
    {"model": "model.language_model"},
    ["model.visual.blocks.0.norm1.weight", "model.visual.merger.norm.weight"],
)
MOE_WRAPPER = replace(
    WRAPPER, config=named("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration") | VISION
)
MODELS = {
    "qwen3_next": Model(NEXT),
    "qwen3_next-mixed": Model(NEXT | MIXED, "float32", in_gguf=False),
    "qwen3_5": Model(DENSE | TIED, wrapper=WRAPPER),
    "qwen3_5_text": Model(DENSE | NO_PREDICTOR | {"linear_num_value_heads": 2}, "float32"),
    "qwen3_5_moe": Model(MOE, wrapper=MOE_WRAPPER),
    "qwen3_5_moe_text": Model(MOE | NO_PREDICTOR),
}
ARCHITECTURES = {
    "qwen3_next": "qwen3next",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
}
# The GGUF names of the weights that join the layer that predicts further tokens to the others.
PREDICTOR = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}


def is_next(config):
    return config["model_type"] == "qwen3_next"


def is_linear(config, layer):
    if "layer_types" in config:
        return config["layer_types"][layer] == LINEAR
    return (layer + 1) % config["full_attention_interval"] != 0


def predictor_count(config):
    """Qwen3-Next has one layer that predicts further tokens, and no key that says so."""
    return config.get("mtp_num_hidden_layers", 1)


def delta_sizes(config):
    """Returns the size of all key heads together, and that of all value heads."""
    keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    return keys, config["linear_num_value_heads"] * config["linear_value_head_dim"]


def delta_rule(weights, at):
    config, heads = weights.config, weights.config["linear_num_value_heads"]
    keys, values = delta_sizes(config)
    if is_next(config):
        projections = {"qkvz": 2 * keys + 2 * values, "ba": 2 * heads}
    else:
        projections = {"qkv": 2 * keys + values, "z": values, "b": heads, "a": heads}
    for name, rows in projections.items():
        weights.linear(f"{at}.in_proj_{name}", rows, weights.hidden)
    weights.matrix(f"{at}.conv1d.weight", 2 * keys + values, 1, config["linear_conv_kernel_dim"])
    # Some heads forget within a few tokens, and others remember most of the prompt.
    weights[f"{at}.A_log"] = weights.rng.permutation(np.linspace(-5, 0, heads))
    weights.normal(f"{at}.dt_bias", heads)
    weights.norm(f"{at}.norm", config["linear_value_head_dim"], mean=1)
    weights.linear(f"{at}.out_proj", weights.hidden, values)


def feed_forward(weights, layer, at):
    config = weights.config
    if "num_experts" not in config or (is_next(config) and not has_experts(config, layer)):
        weights.mlp(at)
        return
    count, width = config["num_experts"], config["moe_intermediate_size"]
    # Qwen3.5 is published with stacked experts, and transformers saves them apart.
    if not is_next(config) and predictor_count(config) and at.startswith("model."):
        weights.linear(f"{at}.gate", count, weights.hidden)
        weights.stacked_experts(f"{at}.experts", count, width)
    else:
        weights.experts(at, count, width)
    weights.mlp(f"{at}.shared_expert", config["shared_expert_intermediate_size"])
    weights.linear(f"{at}.shared_expert_gate", 1, weights.hidden)


def seeded(config):
    weights = Weights(config, norm_mean=0)
    layers = weights.layers()
    if predictor_count(config):
        layers.append((len(layers), "mtp.layers.0"))
        weights.linear("mtp.fc", weights.hidden, 2 * weights.hidden)
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            weights.norm(f"mtp.{name}")
    for layer, at in layers:
        weights.layer_norms(at)
        if layer < config["num_hidden_layers"] and is_linear(config, layer):
            delta_rule(weights, f"{at}.linear_attn")
        else:
            weights.attention(at, "qkvo" if config["attention_bias"] else "", True, gated=True)
        feed_forward(weights, layer, f"{at}.mlp")
    return weights


def ungroup_projections(config, weights):
    """Qwen3-Next groups the rows of its four projections by key head, and GGUF does not."""
    groups = config["linear_num_key_heads"]
    keys, values = delta_sizes(config)
    ends = np.cumsum([keys, keys, values]) // groups
    for block, weight in take(weights, "in_proj_qkvz.weight"):
        parts = np.split(weight.reshape(groups, -1, weight.shape[1]), ends, axis=1)
        *qkv, gate = (np.concatenate(part) for part in parts)
        weights[f"{block}.attn_qkv.weight"] = np.concatenate(qkv)
        weights[f"{block}.attn_gate.weight"] = gate


def reorder_value_heads(config, weights):
    """In GGUF, Qwen3.5's value head n belongs to key head n modulo their count."""
    groups, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    keys, values = delta_sizes(config)
    by_head = np.arange(heads).reshape(groups, -1).T.ravel()
    by_row = np.arange(values).reshape(heads, -1)[by_head].ravel()
    after_keys = np.concatenate([np.arange(2 * keys), 2 * keys + by_row])
    orders = dict.fromkeys(["A_log", "dt_bias", "in_proj_a", "in_proj_b"], by_head)
    orders |= {"in_proj_qkv": after_keys, "conv1d": after_keys, "in_proj_z": by_row}
    orders |= {"out_proj": np.s_[:, by_row]}
    for name, weight in weights.items():
        part = name.partition(".linear_attn.")[2].removesuffix(".weight")
        if part in orders:
            weights[name] = weight[orders[part]]


def join_projections(weights):
    """Newer converters join the projections of a dense Qwen3.5 in pairs."""
    for joined, parts in {"attn_qkv_gate": ("qkv", "z"), "ssm_beta_alpha": ("b", "a")}.items():
        first, second = (dict(take(weights, f"in_proj_{part}.weight")) for part in parts)
        for block in first:
            weights[f"{block}.{joined}.weight"] = np.concatenate([first[block], second[block]])


def to_gguf(config, weights):
    count, predictors = config["num_hidden_layers"], predictor_count(config)
    last = f"model.layers.{count}"
    weights = {name.replace("mtp.layers.0", last): weight for name, weight in weights.items()}
    if predictors:
        for name, new_name in PREDICTOR.items():
            weights[f"blk.{count}.nextn.{new_name}.weight"] = weights.pop(f"mtp.{name}.weight")
    add_one_to_norms(weights)
    architecture = ARCHITECTURES[config["model_type"]]
    if is_next(config):
        ungroup_projections(config, weights)
    else:
        reorder_value_heads(config, weights)
    # An older converter, for which one dense model stands, neither joins nor lists the layers.
    is_older = architecture == "qwen35" and not predictors
    if architecture == "qwen35" and not is_older:
        join_projections(weights)
    for block, logarithm in take(weights, "A_log"):
        weights[f"{block}.ssm_a"] = -np.exp(logarithm.astype(np.float32))
    for block, kernel in take(weights, "conv1d.weight"):
        weights[f"{block}.ssm_conv1d.weight"] = kernel[:, 0]
    rename(weights, "dt_bias", "ssm_dt.bias")
    stack_experts(weights)
    split_gate_and_up(weights, "experts.gate_up_proj")
    rename(weights, "experts.down_proj", "ffn_down_exps.weight")
    rope = config.get("rope_parameters", config)
    recurrent = [is_linear(config, layer) for layer in range(count)] + [False] * predictors
    metadata = common_metadata(config) | {
        "block_count": count + predictors,
        "nextn_predict_layers": predictors or None,
        "attention.recurrent_layers": None if is_older else recurrent,
        # The converter writes the default for a config without a list. The list above prevails.
        "full_attention_interval": 4 if is_next(config) else config["full_attention_interval"],
        "rope.dimension_count": int(config["head_dim"] * rope["partial_rotary_factor"]),
        "rope.dimension_sections": None if is_next(config) else [*rope["mrope_section"], 0],
        "ssm.conv_kernel": config["linear_conv_kernel_dim"],
        "ssm.state_size": config["linear_key_head_dim"],
        "ssm.group_count": config["linear_num_key_heads"],
        "ssm.time_step_rank": config["linear_num_value_heads"],
        "ssm.inner_size": delta_sizes(config)[1],
        "expert_shared_feed_forward_length": config.get("shared_expert_intermediate_size"),
    }
    return architecture, metadata, weights
