"""Writes Llama's published shapes with seeded BF16 weights, which PyTorch draws on the GPU."""

import json
import math
import struct
from dataclasses import dataclass
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

DEVIATION = 0.02
WEIGHT_BYTES = KV_BYTES = 2


@dataclass(frozen=True)
class Shape:
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    vocabulary: int
    is_tied: bool

    @property
    def kv_size(self) -> int:
        return self.hidden // self.heads * self.kv_heads

    def layer_matrices(self) -> dict[str, list[int]]:
        return {
            "self_attn.q_proj": [self.hidden, self.hidden],
            "self_attn.k_proj": [self.kv_size, self.hidden],
            "self_attn.v_proj": [self.kv_size, self.hidden],
            "self_attn.o_proj": [self.hidden, self.hidden],
            "mlp.gate_proj": [self.intermediate, self.hidden],
            "mlp.up_proj": [self.intermediate, self.hidden],
            "mlp.down_proj": [self.hidden, self.intermediate],
        }

    def tensors(self) -> dict[str, list[int]]:
        table = [self.vocabulary, self.hidden]
        layer = self.layer_matrices()
        layer |= {"input_layernorm": [self.hidden], "post_attention_layernorm": [self.hidden]}
        tensors = {"model.embed_tokens": table, "model.norm": [self.hidden]}
        for number in range(self.layers):
            tensors |= {f"model.layers.{number}.{name}": dims for name, dims in layer.items()}
        return tensors if self.is_tied else tensors | {"lm_head": table}

    def layer_weights(self) -> int:
        return sum(map(math.prod, self.layer_matrices().values()))

    def step_weights(self) -> int:
        """Counts the weights that a step multiplies by. Embeddings are only looked up."""
        return self.layers * self.layer_weights() + self.vocabulary * self.hidden

    def step_bytes(self, streams: int, context: float) -> float:
        """Counts what a step must read: each weight once, and each stream's keys and values."""
        keys_and_values = streams * context * self.layers * 2 * self.kv_size
        return WEIGHT_BYTES * self.step_weights() + KV_BYTES * keys_and_values

    def step_operations(self, streams: int, context: float) -> float:
        """A multiply-add counts as two operations, here and for cuBLAS."""
        return 2 * streams * (self.step_weights() + self.layers * 2 * self.hidden * context)

    def prompt_operations(self, tokens: int) -> float:
        """Counts only what a prompt needs. The last layer just makes its keys and values."""
        causal_attention = self.hidden * tokens
        full_layers = (self.layers - 1) * (self.layer_weights() + causal_attention)
        return 2 * tokens * (full_layers + 2 * self.kv_size * self.hidden)


LLAMA_1B = Shape(2048, 8192, 16, 32, 8, 128_256, is_tied=True)
LLAMA_8B = Shape(4096, 14_336, 32, 32, 8, 128_256, is_tied=False)
TINY = Shape(64, 96, 2, 4, 2, 400, is_tied=False)


def word_tokenizer(size: int) -> Tokenizer:
    """The first 256 tokens are bytes. The others are words, so a stream shows each of them."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in visible]
    vocabulary = {chr(byte): byte for byte in visible}
    vocabulary |= {chr(256 + number): byte for number, byte in enumerate(others)}
    space = chr(256 + others.index(ord(" ")))
    vocabulary |= {f"{space}w{token}": token for token in range(256, size - 1)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    return tokenizer


def write(folder: Path, shape: Shape, device: str) -> Path:
    folder.mkdir(parents=True)
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": shape.hidden,
        "intermediate_size": shape.intermediate,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "vocab_size": shape.vocabulary,
        "tie_word_embeddings": shape.is_tied,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500_000.0,
        "bos_token_id": None,
        "eos_token_id": shape.vocabulary - 1,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))
    word_tokenizer(shape.vocabulary).save(str(folder / "tokenizer.json"))
    write_weights(folder / "model.safetensors", shape.tensors(), device)
    return folder


def write_weights(path: Path, tensors: dict[str, list[int]], device: str) -> None:
    """Writes one tensor at a time, so that no memory has to hold the whole model."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, dims in tensors.items():
        end = start + WEIGHT_BYTES * math.prod(dims)
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": dims, "data_offsets": [start, end]}
        start = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    generator = torch.Generator(device).manual_seed(1)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for dims in tensors.values():
            weights = torch.empty(dims, dtype=torch.bfloat16, device=device)
            # A norm's weights lie around 1.
            weights.normal_(float(len(dims) == 1), DEVIATION, generator=generator)
            file.write(weights.view(torch.uint8).cpu().numpy().data)
