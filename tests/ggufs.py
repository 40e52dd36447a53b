"""Seeded GGUF files of architectures that only llama.cpp runs."""

import gguf
import numpy as np
from llms import BOS, EOS, TEMPLATE, byte_level_vocabulary, byte_tokenizer, finish_gguf

VOCABULARY, HIDDEN, WIDE, HEAD, WINDOW = 270, 64, 96, 16, 32
ATTENTION = {
    "attn_norm.weight": [HIDDEN],
    "attn_q.weight": [HIDDEN, HIDDEN],
    "attn_k.weight": [2 * HEAD, HIDDEN],
    "attn_v.weight": [2 * HEAD, HIDDEN],
    "attn_output.weight": [HIDDEN, HIDDEN],
}
# With a KV head for each query head, one layer takes as much KV memory as two of the others.
UNGROUPED = {"attn_k.weight": [HIDDEN, HIDDEN], "attn_v.weight": [HIDDEN, HIDDEN]}
FEED = {
    "ffn_norm.weight": [HIDDEN],
    "ffn_gate.weight": [WIDE, HIDDEN],
    "ffn_up.weight": [WIDE, HIDDEN],
    "ffn_down.weight": [HIDDEN, WIDE],
}
AFTER = {"post_attention_norm.weight": [HIDDEN], "post_ffw_norm.weight": [HIDDEN]}
STATE_SPACE = {
    "attn_norm.weight": [HIDDEN],
    "ssm_in.weight": [4 * HIDDEN, HIDDEN],
    "ssm_conv1d.weight": [2 * HIDDEN, 4],
    "ssm_conv1d.bias": [2 * HIDDEN],
    "ssm_x.weight": [8 + 2 * 16, 2 * HIDDEN],
    "ssm_dt.weight": [2 * HIDDEN, 8],
    "ssm_dt.bias": [2 * HIDDEN],
    "ssm_a": [2 * HIDDEN, 16],
    "ssm_d": [2 * HIDDEN],
    "ssm_out.weight": [HIDDEN, 2 * HIDDEN],
}
STATE_NORMS = {"ssm_dt_norm.weight": [8], "ssm_b_norm.weight": [16], "ssm_c_norm.weight": [16]}
HEADS = {"attention.head_count": 4, "attention.head_count_kv": 2, "feed_forward_length": WIDE}
SSM = {"conv_kernel": 4, "inner_size": 2 * HIDDEN, "state_size": 16, "time_step_rank": 8}
SSM = {f"ssm.{key}": size for key, size in SSM.items()}

# Each is an architecture, its metadata, and the tensors of each layer.
MODELS = {
    "full": ("gemma", HEADS, [ATTENTION | FEED] * 2),
    "sliding": (
        "gemma2",
        HEADS | {"attention.sliding_window": WINDOW, "attention.sliding_window_pattern": 2},
        [ATTENTION | FEED | AFTER] * 2,
    ),
    "recurrent": ("mamba", SSM, [STATE_SPACE] * 2),
    "hybrid": (
        "jamba",
        HEADS | SSM | {"attention.head_count_kv": [0, 4]},
        [STATE_SPACE | STATE_NORMS | FEED, ATTENTION | UNGROUPED | FEED],
    ),
}


def write_model(path, name, changes=None, tokenizer=None, pre="gpt-2", **options):
    """`changes` are to the metadata, and `options` are GGUFWriter's."""
    architecture, metadata, layers = MODELS[name]
    path.parent.mkdir(parents=True, exist_ok=True)
    writer, rng = gguf.GGUFWriter(path, architecture, **options), np.random.RandomState(1)
    common = {"context_length": 512, "embedding_length": HIDDEN, "block_count": len(layers)}
    for key, value in (common | metadata | (changes or {})).items():
        add = writer.add_array if isinstance(value, list) else writer.add_uint32
        add(f"{architecture}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    size = tokenizer.get_vocab_size() if tokenizer else VOCABULARY
    byte_level_vocabulary(writer, tokenizer or byte_tokenizer(), pre, size)
    writer.add_bos_token_id(BOS)
    writer.add_eos_token_id(EOS)
    writer.add_chat_template(TEMPLATE)
    shapes = {"token_embd.weight": [size, HIDDEN], "output_norm.weight": [HIDDEN]}
    for at, layer in enumerate(layers):
        shapes |= {f"blk.{at}.{key}": shape for key, shape in layer.items()}
    for key, shape in shapes.items():
        if key.endswith("ssm_a"):
            # A slow decay, so that the state remembers a whole prompt.
            weight = -rng.uniform(0.001, 0.02, shape)
        elif len(shape) == 1:
            weight = rng.normal(1, 0.2, shape)
        else:
            weight = rng.normal(0, 1.3 / shape[1] ** 0.5, shape)
        writer.add_tensor(key, weight.astype(np.float32))
    finish_gguf(writer)
    return path
