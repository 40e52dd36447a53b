"""LFM2: a gated short convolution in the place of most layers' attention."""

from .conversion import common_metadata, take
from .model import BASE, FULL, Model, named, without
from .weights import Weights, head_size

LFM2 = without(BASE, "rms_norm_eps", "intermediate_size", "tie_word_embeddings")
LFM2 |= named("lfm2", "Lfm2ForCausalLM") | {
    "num_hidden_layers": 4,
    "norm_eps": 1e-5,
    "conv_L_cache": 3,
    "conv_bias": False,
    "block_ff_dim": 130,
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.1,
    "block_multiple_of": 20,
}
# The published configs hold these keys too, which transformers does not read.
UNREAD = {
    "block_dim": BASE["hidden_size"],
    "block_norm_eps": 1e-5,
    "block_use_swiglu": True,
    "block_use_xavier_init": True,
    "block_mlp_init_scale": 1.0,
    "block_out_init_scale": 1.0,
    "conv_dim": BASE["hidden_size"],
    "conv_dim_out": BASE["hidden_size"],
    "conv_use_xavier_init": True,
    "num_heads": BASE["num_attention_heads"],
    "use_pos_enc": True,
}
CUSTOM = {
    "layer_types": [FULL, "conv", "conv", FULL],
    "conv_L_cache": 4,
    "conv_bias": True,
    "block_auto_adjust_ff_dim": False,
    "tie_word_embeddings": False,
}
MODELS = {
    "lfm2": Model(LFM2 | UNREAD | {"full_attn_idxs": [2]}),
    "lfm2-custom": Model(LFM2 | CUSTOM, "float32", in_gguf=False),
}


def attends(config, layer):
    if "layer_types" in config:
        return config["layer_types"][layer] == FULL
    return layer in config["full_attn_idxs"]


def mlp_width(config):
    if not config["block_auto_adjust_ff_dim"]:
        return config["block_ff_dim"]
    width = int(2 * config["block_ff_dim"] // 3 * config["block_ffn_dim_multiplier"])
    return width + -width % config["block_multiple_of"]


def seeded(config):
    weights = Weights(config, final_norm="model.embedding_norm")
    hidden, bias = weights.hidden, config["conv_bias"]
    for layer, at in weights.layers():
        weights.norm(f"{at}.operator_norm")
        weights.norm(f"{at}.ffn_norm")
        weights.mlp(f"{at}.feed_forward", mlp_width(config), ("w1", "w3", "w2"))
        if attends(config, layer):
            weights.attention(at)
            weights[f"{at}.self_attn.out_proj.weight"] = weights.pop(
                f"{at}.self_attn.o_proj.weight"
            )
            weights.norm(f"{at}.self_attn.q_layernorm", head_size(config))
            weights.norm(f"{at}.self_attn.k_layernorm", head_size(config))
        else:
            weights.linear(f"{at}.conv.in_proj", 3 * hidden, hidden, bias)
            weights.linear(f"{at}.conv.out_proj", hidden, hidden, bias)
            weights.matrix(f"{at}.conv.conv.weight", hidden, 1, config["conv_L_cache"], gain=0.5)
            if bias:
                weights.normal(f"{at}.conv.conv.bias", hidden)
    return weights


def to_gguf(config, weights):
    for block, kernel in take(weights, "conv.conv.weight"):
        weights[f"{block}.shortconv.conv.weight"] = kernel[:, 0]
    layers = range(config["num_hidden_layers"])
    metadata = common_metadata(config) | {
        "vocab_size": config["vocab_size"],
        "feed_forward_length": mlp_width(config),
        "attention.head_count_kv": [
            config["num_key_value_heads"] if attends(config, layer) else 0 for layer in layers
        ],
        "attention.layer_norm_rms_epsilon": config["norm_eps"],
        "shortconv.l_cache": config["conv_L_cache"],
    }
    return "lfm2", metadata, weights
