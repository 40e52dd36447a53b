"""Describes a seeded model, and holds the settings that the families share."""

from dataclasses import dataclass

import numpy as np
from llms import BOS, EOS, SMALL

SLIDING, FULL = "sliding_attention", "full_attention"
# The prompt is eight windows long, and a window ends in the middle of a page.
WINDOW = 37
# Published configs hold these keys, which change no answer.
BOOKKEEPING = {
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
    "attention_dropout": 0.0,
    "initializer_range": 0.02,
    "use_cache": True,
}
BASE = SMALL | BOOKKEEPING
# In the configs of transformers 5, `rope_theta` is inside `rope_parameters`.
BASE_V5 = {key: value for key, value in BASE.items() if key != "rope_theta"}
YARN = {"factor": 8.0, "original_max_position_embeddings": 64, "beta_fast": 32.0, "beta_slow": 1.0}
# A vision tower is never run, so it is as small as transformers allows.
TOWER_SIZE = 16
TOWER = {
    "hidden_size": TOWER_SIZE,
    "intermediate_size": TOWER_SIZE,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "patch_size": 4,
}


def named(model_type, architecture):
    return {"model_type": model_type, "architectures": [architecture]}


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


@dataclass(frozen=True)
class Wrapper:
    """What a checkpoint with a vision tower puts around its text model."""

    config: dict
    # What replaces the first part of a weight's name, such as "model".
    prefixes: dict
    # A few of the tower's vectors stand for all of its weights.
    tower: list


@dataclass(frozen=True)
class Model:
    config: dict
    dtype: str = "bfloat16"
    wrapper: Wrapper | None = None
    # This is false if llama.cpp's converter would drop a setting that changes the answers.
    in_gguf: bool = True

    def wrap(self, config, weights):
        """Returns a text model's config and weights as its folder holds them."""
        if not self.wrapper:
            return config, weights
        wrapped = {name: np.ones(TOWER_SIZE, np.float32) for name in self.wrapper.tower}
        for name, weight in weights.items():
            first, _, rest = name.partition(".")
            wrapped[f"{self.wrapper.prefixes.get(first, first)}.{rest}"] = weight
        return self.wrapper.config | {"text_config": without(config, "architectures")}, wrapped
