"""Gemma 2: a cap on attention scores and on logits, and a window in every other layer."""

from .conversion import add_one_to_norms, common_metadata
from .gemma3 import FEED_FORWARD_NORMS
from .model import BASE, FULL, SLIDING, WINDOW, Model, named, without
from .weights import Weights

COMMON = without(BASE, "tie_word_embeddings", "rope_theta") | named("gemma2", "Gemma2ForCausalLM")
COMMON |= {"num_hidden_layers": 3, "head_dim": 20, "sliding_window": WINDOW}
# GGUF keeps neither the base of RoPE nor the scale of the scores. The scores spread about as widely
# as this cap, so it changes nearly all of them.
PUBLISHED = {
    "rope_theta": 10000.0,
    "query_pre_attn_scalar": 20,
    "hidden_act": "gelu_pytorch_tanh",
    "hidden_activation": "gelu_pytorch_tanh",
    "cache_implementation": "hybrid",
    "sliding_window_size": WINDOW,
    "attention_bias": False,
    "attn_logit_softcapping": 1.5,
    "final_logit_softcapping": 6.0,
}
CUSTOM = {
    "rope_theta": 300.0,
    "layer_types": [FULL, SLIDING, SLIDING],
    "query_pre_attn_scalar": 7,
    "hidden_activation": "silu",
    "attention_bias": True,
    "tie_word_embeddings": False,
    "attn_logit_softcapping": 4.0,
    "final_logit_softcapping": None,
}
MODELS = {
    "gemma2": Model(COMMON | PUBLISHED),
    "gemma2-custom": Model(COMMON | CUSTOM, "float32", in_gguf=False),
}


def seeded(config):
    weights = Weights(config, norm_mean=0)
    for _, at in weights.layers():
        weights.layer_norms(at, *FEED_FORWARD_NORMS)
        weights.attention(at, "qkvo" if config["attention_bias"] else "")
        weights.mlp(f"{at}.mlp")
    return weights


def to_gguf(config, weights):
    add_one_to_norms(weights)
    metadata = without(common_metadata(config), "rope.freq_base") | {
        "attention.sliding_window": config["sliding_window"],
        "attn_logit_softcapping": config["attn_logit_softcapping"],
        "final_logit_softcapping": config["final_logit_softcapping"],
    }
    return "gemma2", metadata, weights
