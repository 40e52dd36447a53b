"""Gemma 3: windows, two bases of RoPE, norms on both sides of a block, and GeGLU."""

from .conversion import add_one_to_norms, common_metadata
from .model import BASE, FULL, SLIDING, TOWER, WINDOW, Model, Wrapper, named, without
from .weights import Weights

# In GGUF every sixth layer is global, and the scores are scaled by the size of a head.
GEMMA3 = without(BASE, "tie_word_embeddings") | named("gemma3_text", "Gemma3ForCausalLM")
GEMMA3 |= {
    "num_hidden_layers": 7,
    "head_dim": 20,
    "query_pre_attn_scalar": 20,
    "hidden_activation": "gelu_pytorch_tanh",
    "sliding_window": WINDOW,
    "rope_local_base_freq": 300.0,
    "rope_scaling": None,
    "attention_bias": False,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
}
ALONE = {
    "num_key_value_heads": 1,
    "sliding_window_pattern": 6,
    "cache_implementation": "hybrid",
    "final_logit_softcapping": 6.0,
}
CUSTOM = {
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, FULL, SLIDING],
    "query_pre_attn_scalar": 33,
    "attention_bias": True,
    "tie_word_embeddings": False,
}
WRAPPER = Wrapper(
    named("gemma3", "Gemma3ForConditionalGeneration")
    | {
        "vision_config": TOWER | {"model_type": "siglip_vision_model", "image_size": 16},
        "mm_tokens_per_image": 4,
        "boi_token_index": 255999,
        "eoi_token_index": 256000,
        "image_token_index": 262144,
    },
    {"model": "language_model.model", "lm_head": "language_model.lm_head"},
    [
        "vision_tower.vision_model.post_layernorm.weight",
        "multi_modal_projector.mm_soft_emb_norm.weight",
    ],
)
# Only the global layers scale RoPE.
STRETCHED = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
MODELS = {
    "gemma3": Model(GEMMA3 | STRETCHED, wrapper=WRAPPER),
    "gemma3_text": Model(GEMMA3 | ALONE),
    "gemma3_text-custom": Model(GEMMA3 | CUSTOM, "float32", in_gguf=False),
}
FEED_FORWARD_NORMS = ["pre_feedforward_layernorm", "post_feedforward_layernorm"]


def seeded(config):
    weights = Weights(config, norm_mean=0)
    for _, at in weights.layers():
        weights.layer_norms(at, *FEED_FORWARD_NORMS)
        weights.attention(at, "qkvo" if config["attention_bias"] else "", norms=True)
        weights.mlp(f"{at}.mlp")
    return weights


def to_gguf(config, weights):
    add_one_to_norms(weights)
    metadata = common_metadata(config) | {
        "attention.sliding_window": config["sliding_window"],
        "rope.freq_base_swa": config["rope_local_base_freq"],
        "final_logit_softcapping": config["final_logit_softcapping"],
    }
    return "gemma3", metadata, weights
