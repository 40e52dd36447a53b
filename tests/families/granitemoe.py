"""Granite MoE: Granite's four multipliers, and experts that share two tensors."""

from llms import MULTIPLIERS

from .conversion import interleave_rope, llama_metadata, split_gate_and_up
from .model import BASE, Model, named
from .weights import Weights

GRANITE_MOE = BASE | named("granitemoe", "GraniteMoeForCausalLM") | MULTIPLIERS
GRANITE_MOE |= {
    "intermediate_size": 44,
    "num_local_experts": 7,
    "num_experts_per_tok": 3,
    "attention_bias": False,
    "rope_scaling": None,
    "tie_word_embeddings": True,
    "output_router_logits": False,
    "router_aux_loss_coef": 0.001,
}
MODELS = {"granitemoe": Model(GRANITE_MOE)}


def seeded(config):
    weights = Weights(config)
    count = config["num_local_experts"]
    names = ("input_linear.weight", "output_linear.weight")
    for _, at in weights.layers():
        weights.layer_norms(at)
        weights.attention(at)
        weights.linear(f"{at}.block_sparse_moe.router.layer", count, weights.hidden)
        weights.stacked_experts(f"{at}.block_sparse_moe", count, config["intermediate_size"], names)
    return weights


def to_gguf(config, weights):
    interleave_rope(config, weights)
    split_gate_and_up(weights, "input_linear.weight")
    metadata = llama_metadata(config) | {
        "embedding_scale": config["embedding_multiplier"],
        "attention.scale": config["attention_multiplier"],
        "residual_scale": config["residual_multiplier"],
        "logit_scale": config["logits_scaling"],
    }
    return "granitemoe", metadata, weights
