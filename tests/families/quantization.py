"""Safetensors in MXFP4, as gpt-oss is published, and in block-scaled FP8, as DeepSeek is."""

import ml_dtypes
import numpy as np

# The value of each code of MXFP4.
FP4_VALUES = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
# The largest value of FP8 with four bits of exponent.
FP8_MAX = 448


def quantize(config, weights):
    """Returns the tensors that a checkpoint with the config's `quantization_config` holds."""
    settings = config.get("quantization_config", {})
    method = settings.get("quant_method")
    stored = {}
    for name, weight in weights.items():
        if method == "mxfp4" and name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            stored[f"{name}_blocks"], stored[f"{name}_scales"] = to_mxfp4(weight.swapaxes(1, 2))
        elif method == "fp8" and "_proj" in name and "eh_proj" not in name:
            block = settings["weight_block_size"]
            stored[name], stored[f"{name}_scale_inv"] = to_fp8(weight.astype(np.float32), block)
        else:
            stored[name] = weight
    return stored


def dequantize(config, stored):
    """Returns the exact values of the tensors that `quantize` made."""
    weights = {}
    for name, tensor in stored.items():
        if name.endswith("_blocks"):
            plain = name.removesuffix("_blocks")
            rows = from_mxfp4(tensor, stored[f"{plain}_scales"])
            weights[plain] = np.ascontiguousarray(rows.swapaxes(1, 2))
        elif f"{name}_scale_inv" in stored:
            block = config["quantization_config"]["weight_block_size"]
            scales = scale_of_each_weight(stored[f"{name}_scale_inv"], block, tensor.shape)
            weights[name] = tensor.astype(np.float32) * scales
        elif not name.endswith(("_scales", "_scale_inv")):
            weights[name] = tensor
    return weights


def to_mxfp4(rows):
    """Returns blocks of 16 bytes, which each hold two neighbouring weights, and their exponents."""
    blocks = rows.astype(np.float32).reshape(*rows.shape[:-1], -1, 32)
    # A block's largest weight is scaled to between 4 and 8, and each takes the nearest value.
    exponents = np.floor(np.log2(abs(blocks).max(axis=-1))).astype(int) - 2
    scaled = np.ldexp(blocks, -exponents[..., None])
    codes = abs(scaled[..., None] - FP4_VALUES).argmin(axis=-1).astype(np.uint8)
    packed = codes[..., 0::2] | codes[..., 1::2] << 4
    return np.ascontiguousarray(packed), (exponents + 127).astype(np.uint8, order="C")


def from_mxfp4(blocks, scales):
    values = np.ldexp(FP4_VALUES[mxfp4_codes(blocks)], scales[..., None].astype(int) - 127)
    return values.reshape(*scales.shape[:-1], -1)


def mxfp4_codes(blocks):
    return np.stack([blocks & 15, blocks >> 4], axis=-1).reshape(*blocks.shape[:-1], 32)


def mxfp4_for_gguf(blocks, scales):
    """In GGUF a block begins with its exponent, and its byte n holds weights n and n + 16."""
    codes = mxfp4_codes(blocks)
    packed = np.concatenate([scales[..., None], codes[..., :16] | codes[..., 16:] << 4], axis=-1)
    return packed.reshape(*scales.shape[:-1], -1)


def to_fp8(weight, block):
    """Returns the FP8 values and the scale of each block. Blocks at the edges may be smaller."""
    largest = abs(weight)
    for axis, size in enumerate(block):
        largest = np.maximum.reduceat(largest, range(0, weight.shape[axis], size), axis)
    scales = largest / np.float32(FP8_MAX)
    values = weight / scale_of_each_weight(scales, block, weight.shape)
    return values.astype(ml_dtypes.float8_e4m3fn), scales


def scale_of_each_weight(scales, block, shape):
    return scales.repeat(block[0], axis=0).repeat(block[1], axis=1)[: shape[0], : shape[1]]
