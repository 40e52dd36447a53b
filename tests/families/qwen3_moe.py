"""Qwen3 MoE: Qwen3's attention, and experts in some or all of the layers."""

from .conversion import common_metadata, stack_experts
from .model import BASE, WINDOW, Model, named
from .weights import Weights

EXPERTS = {
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 44,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "output_router_logits": False,
    "router_aux_loss_coef": 0.001,
}
QWEN3_MOE = BASE | named("qwen3_moe", "Qwen3MoeForCausalLM") | EXPERTS
QWEN3_MOE |= {
    "head_dim": 20,
    "attention_bias": False,
    "rope_scaling": None,
    "use_sliding_window": False,
    "sliding_window": None,
    "max_window_layers": 3,
}
# Only layer 1 has experts, and every layer has a window.
MIXED = {
    "num_hidden_layers": 4,
    "decoder_sparse_step": 2,
    "mlp_only_layers": [3],
    "norm_topk_prob": False,
    "attention_bias": True,
    "use_sliding_window": True,
    "sliding_window": WINDOW,
}
MODELS = {
    "qwen3_moe": Model(QWEN3_MOE),
    "qwen3_moe-mixed": Model(QWEN3_MOE | MIXED, "float32", in_gguf=False),
}


def has_experts(config, layer):
    is_listed = layer in config["mlp_only_layers"]
    return not is_listed and (layer + 1) % config["decoder_sparse_step"] == 0


def seeded(config):
    weights = Weights(config)
    for layer, at in weights.layers():
        weights.layer_norms(at)
        weights.attention(at, "qkvo" if config["attention_bias"] else "", norms=True)
        if has_experts(config, layer):
            weights.experts(f"{at}.mlp", config["num_experts"], config["moe_intermediate_size"])
        else:
            weights.mlp(f"{at}.mlp")
    return weights


def to_gguf(config, weights):
    stack_experts(weights)
    return "qwen3moe", common_metadata(config), weights
