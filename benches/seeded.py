"""Writes a model of a published shape with seeded weights, to measure speed.

Llama-3.2-1B's shape is written as a Hugging Face folder. The shapes of gemma-3-270m and of
Qwen3.5-0.8B are written as GGUF files in Q8_0.
"""

import argparse
import json
import math
import shutil
import struct
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import numpy.typing as npt

DEVIATION = 0.02
HIDDEN, WIDE, LAYERS, HEADS, KV_HEADS, VOCABULARY = 2048, 8192, 16, 32, 8, 128_256
LAYER = {
    "input_layernorm": [HIDDEN],
    "post_attention_layernorm": [HIDDEN],
    "self_attn.q_proj": [HIDDEN, HIDDEN],
    "self_attn.k_proj": [HIDDEN // HEADS * KV_HEADS, HIDDEN],
    "self_attn.v_proj": [HIDDEN // HEADS * KV_HEADS, HIDDEN],
    "self_attn.o_proj": [HIDDEN, HIDDEN],
    "mlp.gate_proj": [WIDE, HIDDEN],
    "mlp.up_proj": [WIDE, HIDDEN],
    "mlp.down_proj": [HIDDEN, WIDE],
}


def loudness(tokens: dict[str, int], size: int) -> npt.NDArray[np.float32]:
    """Returns a factor for each embedding. Only words may win, so a stream shows each token."""
    factors = np.full((size, 1), 0.25, np.float32)
    factors[[at for text, at in tokens.items() if text.isascii() and text.isalpha()]] = 1
    return factors


def write(folder: Path, donor: Path) -> None:
    """`donor` is a Llama folder, which gives its tokenizer."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(donor / name, folder / name)
    config = json.loads((donor / "config.json").read_text())
    config |= {"hidden_size": HIDDEN, "intermediate_size": WIDE, "num_hidden_layers": LAYERS}
    config |= {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
    config |= {"vocab_size": VOCABULARY, "max_position_embeddings": 16_384, "rope_theta": 500_000}
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {"embed_tokens": [VOCABULARY, HIDDEN], "norm": [HIDDEN]}
    shapes |= {f"layers.{at}.{name}": dims for at in range(LAYERS) for name, dims in LAYER.items()}
    header, end = {}, 0
    for name, dims in shapes.items():
        offsets = [end, end := end + 2 * math.prod(dims)]
        header[f"model.{name}.weight"] = {"dtype": "F16", "shape": dims, "data_offsets": offsets}
    tokens = json.loads((donor / "tokenizer.json").read_text())["model"]["vocab"]
    random, text = np.random.default_rng(1), json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name, dims in shapes.items():
            weights = DEVIATION * random.standard_normal(dims, np.float32) + (len(dims) == 1)
            weights *= loudness(tokens, VOCABULARY) if name == "embed_tokens" else 1
            weights.astype(np.float16).tofile(file)


@dataclass
class Shape:
    """A model in GGUF's terms. Its output shares the weights of its embeddings."""

    vocabulary: int
    hidden: int
    metadata: dict[str, int | float | list[int]]
    layers: list[dict[str, list[int]]]


def mlp(hidden: int, width: int) -> dict[str, list[int]]:
    return {"ffn_gate": [width, hidden], "ffn_up": [width, hidden], "ffn_down": [hidden, width]}


def attention(hidden: int, heads: int, kv_heads: int, size: int) -> dict[str, list[int]]:
    return {
        "attn_q": [heads * size, hidden],
        "attn_k": [kv_heads * size, hidden],
        "attn_v": [kv_heads * size, hidden],
        "attn_output": [hidden, heads * size],
        "attn_q_norm": [size],
        "attn_k_norm": [size],
    }


def gemma3() -> Shape:
    hidden, width, heads, kv_heads, size = 640, 2048, 4, 1, 256
    norms = ["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"]
    layer = {name: [hidden] for name in norms}
    layer |= attention(hidden, heads, kv_heads, size) | mlp(hidden, width)
    metadata: dict[str, int | float | list[int]] = {
        "context_length": 32_768,
        "feed_forward_length": width,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.sliding_window": 512,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
    }
    return Shape(262_144, hidden, metadata, [layer] * 18)


def qwen35() -> Shape:
    hidden, width, heads, kv_heads, size = 1024, 3584, 8, 2, 256
    delta_heads, delta_size, kernel = 16, 128, 4
    inner = delta_heads * delta_size
    common = {"attn_norm": [hidden], "post_attention_norm": [hidden]} | mlp(hidden, width)
    # Each query comes with a gate of its own size.
    full = attention(hidden, heads, kv_heads, size) | {"attn_q": [2 * heads * size, hidden]}
    linear = {
        "attn_qkv_gate": [4 * inner, hidden],
        "ssm_beta_alpha": [2 * delta_heads, hidden],
        "ssm_conv1d": [3 * inner, kernel],
        "ssm_dt.bias": [delta_heads],
        "ssm_a": [delta_heads],
        "ssm_norm": [delta_size],
        "ssm_out": [hidden, inner],
    }
    metadata: dict[str, int | float | list[int]] = {
        "context_length": 262_144,
        "feed_forward_length": width,
        "full_attention_interval": 4,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": size,
        "attention.value_length": size,
        "rope.freq_base": 1e7,
        "rope.dimension_count": size // 4,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": kernel,
        "ssm.state_size": delta_size,
        "ssm.group_count": delta_heads,
        "ssm.time_step_rank": delta_heads,
        "ssm.inner_size": inner,
    }
    return Shape(248_320, hidden, metadata, ([common | linear] * 3 + [common | full]) * 6)


SHAPES = {"gemma3": gemma3(), "qwen35": qwen35()}


def random_q8_0(
    random: np.random.Generator, dims: list[int], factors: npt.NDArray[np.float32] | float
) -> npt.NDArray[np.uint8]:
    """Draws the blocks themselves, which is much quicker than quantising floats."""
    rows, columns = dims
    blocks = np.empty((rows, columns // 32), [("scale", "<f2"), ("values", "i1", 32)])
    blocks["values"] = random.integers(-127, 128, (*blocks.shape, 32), np.int8)
    blocks["scale"] = factors * DEVIATION * math.sqrt(3) / 127
    return blocks.view(np.uint8)


def add_vocabulary(writer: gguf.GGUFWriter, donor: Path, size: int) -> dict[str, int]:
    """Adds the donor's tokenizer, padded with unused tokens, and returns the id of each token."""
    spec = json.loads((donor / "tokenizer.json").read_text())
    ids: dict[str, int] = spec["model"]["vocab"]
    tokens = [f"[PAD{at}]" for at in range(size)]
    kinds = [gguf.TokenType.UNUSED] * size
    for text, at in ids.items():
        tokens[at], kinds[at] = text, gguf.TokenType.NORMAL
    for added in spec["added_tokens"]:
        tokens[added["id"]], kinds[added["id"]] = added["content"], gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    gguf.SpecialVocab(donor, load_merges=True).add_to_gguf(writer, quiet=True)
    return ids


def write_gguf(file: Path, architecture: str, donor: Path) -> None:
    """`donor` is a SmolLM2 folder, which gives its tokenizer and its chat template."""
    shape = SHAPES[architecture]
    file.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(file, architecture)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_block_count(len(shape.layers))
    writer.add_embedding_length(shape.hidden)
    writer.add_layer_norm_rms_eps(1e-6)
    for key, value in shape.metadata.items():
        if isinstance(value, list):
            writer.add_array(f"{architecture}.{key}", value)
        elif isinstance(value, float):
            writer.add_float32(f"{architecture}.{key}", value)
        else:
            writer.add_uint32(f"{architecture}.{key}", value)
    tokens = add_vocabulary(writer, donor, shape.vocabulary)
    tensors = {"token_embd": [shape.vocabulary, shape.hidden], "output_norm": [shape.hidden]}
    for at, layer in enumerate(shape.layers):
        tensors |= {f"blk.{at}.{name}": dims for name, dims in layer.items()}
    random = np.random.default_rng(1)
    for name, dims in tensors.items():
        if name.endswith("ssm_a"):
            # This is the rate at which a head's state decays, so it must be negative.
            writer.add_tensor(name, -random.random(dims, np.float32))
        elif name.endswith(".bias"):
            writer.add_tensor(name, np.zeros(dims, np.float32))
        elif name.endswith("norm"):
            writer.add_tensor(f"{name}.weight", np.ones(dims, np.float32))
        elif name.endswith("conv1d"):
            writer.add_tensor(f"{name}.weight", random.random(dims, np.float32) - 0.5)
        else:
            factors = loudness(tokens, shape.vocabulary) if name == "token_embd" else 1.0
            blocks = random_q8_0(random, dims, factors)
            writer.add_tensor(f"{name}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a folder for llama, and a file for the others")
    parser.add_argument("donor", type=Path, help="a SmolLM2 folder, which gives its tokenizer")
    parser.add_argument("--shape", choices=["llama", *SHAPES], default="llama")
    options = parser.parse_args()
    if options.shape == "llama":
        write(options.output, options.donor)
    else:
        write_gguf(options.output, options.shape, options.donor)
