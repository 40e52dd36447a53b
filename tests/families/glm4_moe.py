"""GLM-4.5: partial RoPE, sigmoid routing with a bias and groups, and shared experts."""

from .conversion import common_metadata, rename, stack_experts
from .model import BASE, Model, named
from .weights import Weights

ROUTING = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 3,
    "topk_group": 2,
    "n_shared_experts": 2,
    "moe_intermediate_size": 28,
    "routed_scaling_factor": 1.7,
    "norm_topk_prob": True,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 1,
}
UNGROUPED = {"n_group": 1, "topk_group": 1}
GLM4_MOE = BASE | named("glm4_moe", "Glm4MoeForCausalLM") | ROUTING
GLM4_MOE |= {
    "head_dim": 24,
    "partial_rotary_factor": 0.5,
    "rope_scaling": None,
    "attention_bias": True,
    "use_qk_norm": True,
}
PLAIN = UNGROUPED | {
    "num_hidden_layers": 2,
    "first_k_dense_replace": 0,
    "num_nextn_predict_layers": 0,
    "partial_rotary_factor": 0.25,
    "norm_topk_prob": False,
    "attention_bias": False,
    "use_qk_norm": False,
}
MODELS = {"glm4_moe": Model(GLM4_MOE), "glm4_moe-plain": Model(GLM4_MOE | PLAIN, "float16")}
SIGMOID_IN_GGUF = 2
# A layer that predicts further tokens has these weights besides those of any other layer.
PREDICTOR = ["eh_proj", "enorm", "hnorm", "embed_tokens", "shared_head.norm", "shared_head.head"]


def seeded_around(config, attention):
    """Draws a model with this routing. `attention(weights, at)` draws a layer's attention.

    As in the published checkpoints, the layers that predict further tokens follow the others.
    """
    weights = Weights(config)
    count, width = config["n_routed_experts"], config["moe_intermediate_size"]
    for layer, at in weights.layers(extra=config["num_nextn_predict_layers"]):
        weights.layer_norms(at)
        attention(weights, at)
        if layer < config["first_k_dense_replace"]:
            weights.mlp(f"{at}.mlp")
        else:
            weights.experts(f"{at}.mlp", count, width)
            weights.normal(f"{at}.mlp.gate.e_score_correction_bias", count, 0, 0.1)
            weights.mlp(f"{at}.mlp.shared_experts", width * config["n_shared_experts"])
        if layer >= config["num_hidden_layers"]:
            weights.linear(f"{at}.eh_proj", weights.hidden, 2 * weights.hidden)
            for name in ("enorm", "hnorm", "shared_head.norm"):
                weights.norm(f"{at}.{name}")
            for name in ("embed_tokens", "shared_head.head"):
                weights.table(f"{at}.{name}")
    return weights


def seeded(config):
    biased = "qkv" if config["attention_bias"] else ""
    return seeded_around(
        config, lambda weights, at: weights.attention(at, biased, config["use_qk_norm"])
    )


def routing_to_gguf(config, weights):
    """Converts the experts' weights, and returns the metadata of a model with this routing."""
    stack_experts(weights)
    rename(weights, "e_score_correction_bias", "exp_probs_b.bias")
    last = config["num_hidden_layers"]
    for name in PREDICTOR if config["num_nextn_predict_layers"] else []:
        weight = weights.pop(f"model.layers.{last}.{name}.weight")
        weights[f"blk.{last}.nextn.{name.replace('.', '_')}.weight"] = weight
    return common_metadata(config) | {
        "block_count": config["num_hidden_layers"] + config["num_nextn_predict_layers"],
        "nextn_predict_layers": config["num_nextn_predict_layers"],
        "leading_dense_block_count": config["first_k_dense_replace"],
        "expert_count": config["n_routed_experts"],
        "expert_shared_count": config["n_shared_experts"],
        "expert_group_count": config["n_group"],
        "expert_group_used_count": config["topk_group"],
        "expert_gating_func": SIGMOID_IN_GGUF,
        "expert_weights_scale": config["routed_scaling_factor"],
        "expert_weights_norm": config["norm_topk_prob"],
    }


def to_gguf(config, weights):
    metadata = routing_to_gguf(config, weights)
    metadata["rope.dimension_count"] = int(config["head_dim"] * config["partial_rotary_factor"])
    return "glm4moe", metadata, weights
