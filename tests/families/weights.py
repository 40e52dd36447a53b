"""Draws the weights of the blocks that several families share."""

import numpy as np

GATED = ("gate_proj", "up_proj", "down_proj")


def head_size(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


class Weights(dict):
    """Tensors by name, all random, so that a block that is skipped or misread changes the answer.

    RandomState's numbers never change, so neither do the goldens. `norm_mean` is 0 for a family
    that adds 1 to the weights of its norms.
    """

    def __init__(self, config, norm_mean=1, final_norm="model.norm"):
        super().__init__()
        self.config = config
        self.hidden = config["hidden_size"]
        self.norm_mean = norm_mean
        self.rng = np.random.RandomState(1)
        self.table("model.embed_tokens")
        self.norm(final_norm)
        if not config.get("tie_word_embeddings", True):
            self.table("lm_head")

    def layers(self, extra=0):
        """Returns the number and the prefix of each layer, and of `extra` more."""
        count = self.config["num_hidden_layers"] + extra
        return [(layer, f"model.layers.{layer}") for layer in range(count)]

    def normal(self, name, shape, mean=0, deviation=0.3):
        self[name] = self.rng.normal(mean, deviation, shape)

    def table(self, name, width=None):
        self.normal(f"{name}.weight", (self.config["vocab_size"], width or self.hidden), 0, 0.2)

    def norm(self, name, size=None, mean=None):
        mean = self.norm_mean if mean is None else mean
        self.normal(f"{name}.weight", size or self.hidden, mean, 0.2)

    def matrix(self, name, *shape, gain=1.2):
        """The last dimension is the input's."""
        self.normal(name, shape, 0, gain / shape[-1] ** 0.5)

    def linear(self, name, outputs, inputs, bias=False):
        self.matrix(f"{name}.weight", outputs, inputs)
        if bias:
            self.normal(f"{name}.bias", outputs)

    def layer_norms(self, at, *more):
        for name in ("input_layernorm", "post_attention_layernorm", *more):
            self.norm(f"{at}.{name}")

    def attention(self, at, biased="", norms=False, gated=False):
        """`biased` holds the first letters of the projections that have a bias."""
        size = head_size(self.config)
        queries = size * self.config["num_attention_heads"]
        keys = size * self.config["num_key_value_heads"]
        shapes = {
            "q": (queries * (2 if gated else 1), self.hidden),
            "k": (keys, self.hidden),
            "v": (keys, self.hidden),
            "o": (self.hidden, queries),
        }
        for letter, shape in shapes.items():
            self.linear(f"{at}.self_attn.{letter}_proj", *shape, bias=letter in biased)
        if norms:
            self.norm(f"{at}.self_attn.q_norm", size)
            self.norm(f"{at}.self_attn.k_norm", size)

    def mlp(self, at, width=None, names=GATED):
        width = width or self.config["intermediate_size"]
        gate, up, down = names
        self.linear(f"{at}.{gate}", width, self.hidden)
        self.linear(f"{at}.{up}", width, self.hidden)
        self.linear(f"{at}.{down}", self.hidden, width)

    def experts(self, at, count, width, names=GATED):
        """Draws a router, and experts that each have tensors of their own."""
        self.linear(f"{at}.gate", count, self.hidden)
        for expert in range(count):
            self.mlp(f"{at}.experts.{expert}", width, names)

    def stacked_experts(self, at, count, width, names=("gate_up_proj", "down_proj")):
        """Draws experts that share two tensors. An expert's gate rows come before its up rows."""
        gate_up, down = names
        self.matrix(f"{at}.{gate_up}", count, 2 * width, self.hidden)
        self.matrix(f"{at}.{down}", count, self.hidden, width)
