"""Writes models that lose nothing when they are quantised as they load."""

import llms
import numpy as np

# The lowest and the highest whole number in a block of each format of `quantize`.
LEVELS = {"q8_0": (-127, 127), "q4_0": (-8, 7)}
WHOLE_BLOCKS = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 32}


def write_exactly_quantizable(folder, quantize):
    """Writes a Llama whose weights the setting `quantize` does not change."""
    config, weights = llms.architecture("llama", WHOLE_BLOCKS)
    for name, weight in weights.items():
        if weight.ndim == 2:
            # The embeddings and the head always get 8 bits.
            lowest, highest = LEVELS[quantize if ".layers." in name else "q8_0"]
            scale = 2 ** np.round(np.log2(3 * weight.std() / highest))
            blocks = np.round(weight / scale).clip(lowest, highest).reshape(len(weight), -1, 32)
            # The weight that is furthest from zero sets its block's scale.
            blocks[..., 5] = lowest
            weights[name] = (scale * blocks).reshape(weight.shape).astype(np.float32)
    llms.write_folder(folder, config, weights)
