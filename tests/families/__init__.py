"""Seeded models of the families with experts, windows or recurrent state.

`write_model` writes any of them, or any of `llms.ARCHITECTURES`, with the tests' tokenizer and chat
template. Each family's module has three things:

- `MODELS` holds its models by name, with configs in the style of the published ones.
- `seeded(config)` makes the weights, with the names and layouts of the published checkpoints.
- `to_gguf(config, weights)` gives the architecture, metadata and tensors that llama.cpp's converter
  would write.
"""

import llms
import ml_dtypes

from . import (
    deepseek,
    gemma2,
    gemma3,
    gemma4,
    glm4_moe,
    gpt_oss,
    granitemoe,
    lfm2,
    ministral,
    mixtral,
    quantization,
    qwen3_5,
    qwen3_moe,
)
from .conversion import write_gguf

EXPERTS = [mixtral, qwen3_moe, granitemoe, glm4_moe, gpt_oss, deepseek]
WINDOWS = [gemma2, gemma3, gemma4, ministral]
HYBRIDS = [lfm2, qwen3_5]
FAMILIES = {name: family for family in EXPERTS + WINDOWS + HYBRIDS for name in family.MODELS}
MODELS = {name: family.MODELS[name] for name, family in FAMILIES.items()}
IN_GGUF = [name for name, model in MODELS.items() if model.in_gguf]


def text_model(name, changes=None):
    """Returns the config and the stored weights of a model, without its wrapper."""
    config = MODELS[name].config | (changes or {})
    dtype = ml_dtypes.bfloat16 if MODELS[name].dtype == "bfloat16" else MODELS[name].dtype
    weights = FAMILIES[name].seeded(config)
    weights = {key: weight.astype(dtype, order="C") for key, weight in weights.items()}
    return config, quantization.quantize(config, weights)


def write_model(path, name, changes=None, **options):
    """Writes a GGUF file if `path` ends in .gguf, and a Hugging Face folder otherwise.

    `changes` are made to the text model's config before the weights are drawn. A folder's `options`
    are those of `llms.write_folder`. A GGUF file's are `vocabulary`, as in `llms.write_gguf`.
    """
    is_gguf = path.suffix == ".gguf"
    path.parent.mkdir(parents=True, exist_ok=True)
    if name in llms.ARCHITECTURES:
        write = llms.write_gguf if is_gguf else llms.write_folder
        return write(path, *llms.architecture(name, changes), **options)
    config, weights = text_model(name, changes)
    if is_gguf:
        assert name in IN_GGUF, f"GGUF has no place for some settings of {name}"
        return write_gguf(path, *FAMILIES[name].to_gguf(config, weights), **options)
    return llms.write_folder(path, *MODELS[name].wrap(config, weights), **options)


def changed_prompt(positions):
    """Returns `llms.PROMPT`, with a token's id raised by one each time that its position is listed.

    A golden lists the positions at which a router was nearly tied between two experts.
    """
    size = llms.SMALL["vocab_size"]
    return [(token + positions.count(at)) % size for at, token in enumerate(llms.PROMPT)]
