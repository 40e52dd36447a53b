"""DeepSeek V3 and GLM-4.7-Flash: latent attention, with GLM-4.5's routing."""

import numpy as np

from .conversion import take
from .glm4_moe import ROUTING, UNGROUPED, routing_to_gguf, seeded_around
from .model import BASE, YARN, Model, named
from .quantization import dequantize

LATENT = BASE | ROUTING
LATENT |= {
    "num_key_value_heads": 6,
    "q_lora_rank": 52,
    "kv_lora_rank": 36,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 12,
    "v_head_dim": 28,
    "attention_bias": False,
    "rope_scaling": None,
    "topk_method": "noaux_tc",
}
DEEPSEEK = LATENT | named("deepseek_v3", "DeepseekV3ForCausalLM")
DEEPSEEK |= {
    "scoring_func": "sigmoid",
    "moe_layer_freq": 1,
    "ep_size": 1,
    "rope_scaling": YARN | {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0},
    "auto_map": {
        "AutoConfig": "configuration_deepseek.DeepseekV3Config",
        "AutoModel": "modeling_deepseek.DeepseekV3Model",
        "AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM",
    },
}
# The queries have no latent, as in Moonlight.
DIRECT = UNGROUPED | {"q_lora_rank": None, "rope_scaling": None, "num_nextn_predict_layers": 0}
# RoPE rotates the two halves of a head, and YaRN scales both the rotation and the scores.
HALVES = {
    "rope_interleave": False,
    "rope_scaling": YARN | {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.6},
    "attention_bias": True,
    "norm_topk_prob": False,
}
# These sizes make some matrices span several blocks each way, of which the last is not whole.
FP8 = {
    "num_hidden_layers": 2,
    "hidden_size": 160,
    "intermediate_size": 288,
    "quantization_config": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
}
GLM_LITE = LATENT | named("glm4_moe_lite", "Glm4MoeLiteForCausalLM") | UNGROUPED
GLM_LITE |= {"partial_rotary_factor": 1.0}
MODELS = {
    "deepseek_v3": Model(DEEPSEEK),
    "deepseek_v3-direct": Model(DEEPSEEK | DIRECT, "float16"),
    "deepseek_v3-halves": Model(DEEPSEEK | HALVES, "float32", in_gguf=False),
    "deepseek_v3-fp8": Model(DEEPSEEK | FP8),
    "glm4_moe_lite": Model(GLM_LITE),
}


def latent_attention(weights, layer):
    config, hidden = weights.config, weights.hidden
    at = f"{layer}.self_attn"
    heads, bias = config["num_attention_heads"], config["attention_bias"]
    plain, rotated = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    if rank := config["q_lora_rank"]:
        weights.linear(f"{at}.q_a_proj", rank, hidden, bias)
        weights.norm(f"{at}.q_a_layernorm", rank)
        weights.linear(f"{at}.q_b_proj", heads * (plain + rotated), rank)
    else:
        weights.linear(f"{at}.q_proj", heads * (plain + rotated), hidden)
    rank = config["kv_lora_rank"]
    weights.linear(f"{at}.kv_a_proj_with_mqa", rank + rotated, hidden, bias)
    weights.norm(f"{at}.kv_a_layernorm", rank)
    weights.linear(f"{at}.kv_b_proj", heads * (plain + config["v_head_dim"]), rank)
    weights.linear(f"{at}.o_proj", hidden, heads * config["v_head_dim"], bias)


def seeded(config):
    return seeded_around(config, latent_attention)


def to_gguf(config, weights):
    weights = dequantize(config, weights)
    if config["model_type"] == "deepseek_v3":
        # The converter keeps the layers that predict further tokens only for GLM.
        unused = f"model.layers.{config['num_hidden_layers']}."
        weights = {name: weights[name] for name in weights if not name.startswith(unused)}
        config = config | {"num_nextn_predict_layers": 0}
    rank, heads = config["kv_lora_rank"], config["num_attention_heads"]
    plain, rotated = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    for block, weight in take(weights, "kv_b_proj.weight"):
        keys, values = np.split(weight.reshape(heads, -1, rank), [plain], axis=1)
        weights[f"{block}.attn_k_b.weight"] = keys.swapaxes(1, 2)
        weights[f"{block}.attn_v_b.weight"] = values
    # The converter names the sigmoid only if the config has `scoring_func`, which GLM's lacks.
    # llama.cpp recognises the published GLM by its sizes instead, so this small one needs the key.
    metadata = routing_to_gguf(config, weights) | {
        "vocab_size": config["vocab_size"],
        "nextn_predict_layers": config["num_nextn_predict_layers"] or None,
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": config["q_lora_rank"],
        "attention.kv_lora_rank": rank,
        "attention.key_length": rank + rotated,
        "attention.value_length": rank,
        "attention.key_length_mla": plain + rotated,
        "attention.value_length_mla": config["v_head_dim"],
        "rope.dimension_count": rotated,
    }
    if scaling := config["rope_scaling"]:
        metadata["rope.scaling.yarn_log_multiplier"] = 0.1 * scaling["mscale_all_dim"]
    return "deepseek2", metadata, weights
