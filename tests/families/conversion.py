"""The steps from a checkpoint to a GGUF file that several families share."""

import contextlib
import re

import numpy as np
from llms import add_test_vocabulary, finish_gguf

from .weights import head_size

# tests/gpu writes no GGUF file, and runs on machines that lack this package.
with contextlib.suppress(ModuleNotFoundError):
    import gguf

# Mixtral numbers the matrices of an expert.
EXPERT_ROLES = {"w1": "gate", "w2": "down", "w3": "up"}


def common_metadata(config):
    """Returns the keys that every architecture has, without the architecture's prefix."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope = rope.get("full_attention", rope)
    kind = rope.get("rope_type", rope.get("type"))
    metadata = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config.get("intermediate_size"),
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config.get("head_dim"),
        "attention.value_length": config.get("head_dim"),
        "attention.layer_norm_rms_epsilon": config.get("rms_norm_eps"),
        "rope.freq_base": rope.get("rope_theta", config.get("rope_theta")),
        "expert_count": config.get("num_local_experts", config.get("num_experts")),
        "expert_used_count": config.get("num_experts_per_tok"),
        "expert_feed_forward_length": config.get("moe_intermediate_size"),
    }
    if kind in ("linear", "yarn"):
        metadata |= {
            "rope.scaling.type": kind,
            "rope.scaling.factor": float(rope["factor"]),
            "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
            "rope.scaling.yarn_beta_fast": rope.get("beta_fast"),
            "rope.scaling.yarn_beta_slow": rope.get("beta_slow"),
            "rope.scaling.yarn_truncate": rope.get("truncate"),
        }
    return metadata


def llama_metadata(config):
    """Returns the keys of an architecture whose converter derives from Llama's."""
    own = {"vocab_size": config["vocab_size"], "rope.dimension_count": head_size(config)}
    return common_metadata(config) | own


def take(weights, ending):
    """Removes each tensor whose name ends so, and yields its layer's prefix in GGUF with it."""
    for name in [name for name in weights if name.endswith(ending)]:
        yield f"blk.{name.split('.')[2]}", weights.pop(name)


def rename(weights, ending, new_ending):
    for block, weight in take(weights, ending):
        weights[f"{block}.{new_ending}"] = weight


def stack_experts(weights):
    """Joins the matrices of separate experts into one tensor for each layer and role."""
    stacks = {}
    for name in list(weights):
        if found := re.fullmatch(r"model\.layers\.(\d+)\.\w+\.experts\.\d+\.(\w+)\.weight", name):
            role = EXPERT_ROLES.get(found[2], found[2].removesuffix("_proj"))
            stack = stacks.setdefault(f"blk.{found[1]}.ffn_{role}_exps.weight", [])
            stack.append(weights.pop(name))
    weights.update({name: np.stack(stack) for name, stack in stacks.items()})


def split_gate_and_up(weights, ending):
    for block, weight in take(weights, ending):
        gate, up = np.split(weight, 2, axis=1)
        weights[f"{block}.ffn_gate_exps.weight"] = gate
        weights[f"{block}.ffn_up_exps.weight"] = up


def interleave_rope(config, weights):
    """Reorders the rows of queries and keys, so that RoPE rotates pairs of neighbours."""
    for name, weight in weights.items():
        if ".q_proj" in name or ".k_proj" in name:
            rows = np.arange(len(weight)).reshape(-1, 2, head_size(config) // 2).swapaxes(1, 2)
            weights[name] = weight[rows.ravel()]


def add_one_to_norms(weights):
    """GGUF holds the factor itself where a checkpoint holds its difference from 1."""
    for name, weight in weights.items():
        if name.endswith("norm.weight") and "linear_attn" not in name:
            weights[name] = weight.astype(np.float32) + 1


def write_gguf(path, architecture, metadata, tensors, vocabulary=None):
    """A tensor is an array of floats, or the name of a type and its bytes.

    A key that is None is left out. A tensor that still has its checkpoint's name gets the name
    that the gguf package knows for it.
    """
    writer = gguf.GGUFWriter(path, architecture)
    adders = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
    }
    for key, value in metadata.items():
        if value is not None:
            adders[type(value)](f"{architecture}.{key}", value)
    if vocabulary:
        vocabulary(writer)
    else:
        add_test_vocabulary(writer, len(tensors["model.embed_tokens.weight"]))
    (known,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(known, metadata["block_count"])
    for name, tensor in tensors.items():
        if name.startswith(("model.", "lm_head.")):
            name = names.get_name(name, (".weight", ".bias")) or name
        kind, data = tensor if isinstance(tensor, tuple) else (None, tensor.astype(np.float32))
        raw_dtype = gguf.GGMLQuantizationType[kind] if kind else None
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=raw_dtype)
    finish_gguf(writer)
    return path
