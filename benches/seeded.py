"""Writes a Hugging Face folder of Llama-3.2-1B's shape with seeded weights, to measure speed."""

import argparse
import json
import math
import shutil
import struct
from pathlib import Path

import numpy as np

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
    # Only whole words may win, so that each token shows in a stream.
    tokens = json.loads((donor / "tokenizer.json").read_text())["model"]["vocab"]
    loudness = np.full((VOCABULARY, 1), 0.25, np.float32)
    loudness[[at for text, at in tokens.items() if text.isascii() and text.isalpha()]] = 1
    random, text = np.random.default_rng(1), json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name, dims in shapes.items():
            weights = 0.02 * random.standard_normal(dims, np.float32) + (len(dims) == 1)
            weights *= loudness if name == "embed_tokens" else 1
            weights.astype(np.float16).tofile(file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("donor", type=Path, help="a Llama folder, which gives its tokenizer")
    write(**vars(parser.parse_args()))
