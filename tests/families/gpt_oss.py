"""gpt-oss: attention sinks, windows, and experts with biases and a clamped gate."""

from .conversion import common_metadata, rename, take
from .model import BASE, FULL, SLIDING, WINDOW, YARN, Model, named
from .quantization import mxfp4_for_gguf
from .weights import Weights

GPT_OSS = BASE | named("gpt_oss", "GptOssForCausalLM")
GPT_OSS |= {
    "head_dim": 20,
    "intermediate_size": 44,
    "num_local_experts": 7,
    "num_experts_per_tok": 3,
    "experts_per_token": 3,
    "swiglu_limit": 7.0,
    "attention_bias": True,
    "sliding_window": WINDOW,
    "layer_types": [SLIDING, FULL, SLIDING],
    "rope_scaling": YARN | {"rope_type": "yarn", "truncate": False},
    "initial_context_length": YARN["original_max_position_embeddings"],
    "output_router_logits": False,
    "router_aux_loss_coef": 0.9,
}
# The ramp of YaRN ends on whole dimensions, which is the only way that llama.cpp computes it.
TRUNCATED = {"rope_scaling": YARN | {"rope_type": "yarn", "truncate": True}}
CUSTOM = {"layer_types": [FULL, SLIDING, SLIDING], "swiglu_limit": 3.0}
# A row of MXFP4 is made of blocks of 32.
QUANTIZED = {
    "num_hidden_layers": 2,
    "layer_types": [SLIDING, FULL],
    "hidden_size": 96,
    "intermediate_size": 160,
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ],
    },
}
MODELS = {
    "gpt_oss": Model(GPT_OSS | TRUNCATED),
    "gpt_oss-custom": Model(GPT_OSS | CUSTOM, "float32", in_gguf=False),
    "gpt_oss-mxfp4": Model(GPT_OSS | QUANTIZED),
}
# The rows of an expert's gate and of its up projection alternate.
GATE_AND_UP = {"gate": slice(0, None, 2), "up": slice(1, None, 2)}


def seeded(config):
    weights = Weights(config)
    count, width, hidden = config["num_local_experts"], config["intermediate_size"], weights.hidden
    # A product with MXFP4 rounds its input to 8 bits, which adds about 1% of what the experts add.
    # These experts are quiet enough for that to stay within the tolerance.
    gain = 0.015 if "quantization_config" in config else 0.1
    for _, at in weights.layers():
        weights.layer_norms(at)
        weights.attention(at, "qkvo")
        weights.normal(f"{at}.self_attn.sinks", config["num_attention_heads"], 2, 1.5)
        weights.linear(f"{at}.mlp.router", count, hidden, bias=True)
        # The inputs come first in these matrices. The first is large enough to reach the clamp.
        experts = f"{at}.mlp.experts"
        weights.normal(f"{experts}.gate_up_proj", (count, hidden, 2 * width), 0, 3.5 / hidden**0.5)
        weights.normal(f"{experts}.gate_up_proj_bias", (count, 2 * width))
        weights.normal(f"{experts}.down_proj", (count, width, hidden), 0, gain / width**0.5)
        weights.normal(f"{experts}.down_proj_bias", (count, hidden))
    return weights


def expert_rows(weights, name):
    """Removes each layer's matrices of that name, and yields their GGUF type and their rows."""
    for block, weight in take(weights, name):
        yield block, None, weight.astype("float32").swapaxes(1, 2)
    scales = dict(take(weights, f"{name}_scales"))
    for block, codes in take(weights, f"{name}_blocks"):
        yield block, "MXFP4", mxfp4_for_gguf(codes, scales[block])


def to_gguf(config, weights):
    for block, kind, rows in expert_rows(weights, "gate_up_proj"):
        for role, own in GATE_AND_UP.items():
            weights[f"{block}.ffn_{role}_exps.weight"] = kind, rows[:, own]
    for block, bias in take(weights, "gate_up_proj_bias"):
        for role, own in GATE_AND_UP.items():
            weights[f"{block}.ffn_{role}_exps.bias"] = bias[:, own]
    for block, kind, rows in expert_rows(weights, "down_proj"):
        weights[f"{block}.ffn_down_exps.weight"] = kind, rows
    rename(weights, "down_proj_bias", "ffn_down_exps.bias")
    rename(weights, "sinks", "attn_sinks.weight")
    metadata = common_metadata(config) | {
        "attention.sliding_window": config["sliding_window"],
        "expert_feed_forward_length": config["intermediate_size"],
    }
    return "gpt-oss", metadata, weights
