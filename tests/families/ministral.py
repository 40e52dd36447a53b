"""Ministral and Mistral Small 3: windows by layer, and queries that are scaled by position."""

from .conversion import interleave_rope, llama_metadata
from .model import BASE, BASE_V5, FULL, SLIDING, TOWER, WINDOW, YARN, Model, Wrapper, named
from .weights import Weights

MINISTRAL = BASE | named("ministral", "MinistralForCausalLM")
MINISTRAL |= {"head_dim": 20, "sliding_window": WINDOW, "layer_types": [FULL, SLIDING, SLIDING]}
MINISTRAL3 = BASE_V5 | named("ministral3", "Ministral3ForCausalLM")
MINISTRAL3 |= {
    "head_dim": 20,
    "sliding_window": None,
    "rope_parameters": YARN
    | {
        "rope_type": "yarn",
        "type": "yarn",
        "rope_theta": 5000.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.3,
    },
}
MISTRAL = BASE | {"model_type": "mistral", "head_dim": 20, "sliding_window": None}
WRAPPER = Wrapper(
    named("mistral3", "Mistral3ForConditionalGeneration")
    | {
        "vision_config": TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 16},
        "image_token_index": 10,
        "multimodal_projector_bias": False,
        "projector_hidden_act": "gelu",
        "spatial_merge_size": 2,
        "vision_feature_layer": -1,
    },
    {"model": "language_model.model", "lm_head": "language_model.lm_head"},
    ["vision_tower.ln_pre.weight", "multi_modal_projector.norm.weight"],
)
MODELS = {
    "ministral": Model(MINISTRAL, in_gguf=False),
    "ministral3": Model(MINISTRAL3),
    "mistral3": Model(MISTRAL, wrapper=WRAPPER),
    "mistral3-ministral3": Model(MINISTRAL3 | {"tie_word_embeddings": True}, wrapper=WRAPPER),
}


def seeded(config):
    weights = Weights(config)
    for _, at in weights.layers():
        weights.layer_norms(at)
        weights.attention(at)
        weights.mlp(f"{at}.mlp")
    return weights


def to_gguf(config, weights):
    interleave_rope(config, weights)
    rope = config.get("rope_parameters", {})
    metadata = llama_metadata(config) | {
        "rope.scaling.yarn_log_multiplier": rope.get("mscale_all_dim"),
        "attention.temperature_scale": rope.get("llama_4_scaling_beta"),
    }
    return "mistral3", metadata, weights
