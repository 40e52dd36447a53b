"""Mixtral: Llama's attention, and the top experts by softmax."""

from .conversion import interleave_rope, llama_metadata, stack_experts
from .model import BASE, WINDOW, Model, named
from .weights import Weights

MIXTRAL = BASE | named("mixtral", "MixtralForCausalLM")
MIXTRAL |= {
    "hidden_act": "silu",
    "intermediate_size": 44,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "sliding_window": None,
    "output_router_logits": False,
    "router_aux_loss_coef": 0.02,
}
MODELS = {
    "mixtral": Model(MIXTRAL),
    "mixtral-sliding": Model(
        MIXTRAL | {"sliding_window": WINDOW, "head_dim": 20}, "float16", in_gguf=False
    ),
}


def seeded(config):
    weights = Weights(config)
    for _, at in weights.layers():
        weights.layer_norms(at)
        weights.attention(at)
        count, width = config["num_local_experts"], config["intermediate_size"]
        weights.experts(f"{at}.block_sparse_moe", count, width, ("w1", "w3", "w2"))
    return weights


def to_gguf(config, weights):
    interleave_rope(config, weights)
    stack_experts(weights)
    return "llama", llama_metadata(config), weights
