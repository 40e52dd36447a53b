"""Safetensors in MXFP4, as gpt-oss is published, and in block-scaled FP8, as DeepSeek is."""

import gguf
import ml_dtypes
import numpy as np

MXFP4 = gguf.GGMLQuantizationType.MXFP4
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
            rows = gguf.dequantize(mxfp4_for_gguf(tensor, stored[f"{plain}_scales"]), MXFP4)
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
    packed = gguf.quantize(rows.astype(np.float32), MXFP4).reshape(*rows.shape[:-1], -1, 17)
    codes = np.concatenate([packed[..., 1:] & 15, packed[..., 1:] >> 4], axis=-1)
    return codes[..., 0::2] | codes[..., 1::2] << 4, packed[..., 0].copy()


def mxfp4_for_gguf(blocks, scales):
    """In GGUF a block begins with its exponent, and its byte n holds weights n and n + 16."""
    codes = np.stack([blocks & 15, blocks >> 4], axis=-1).reshape(*scales.shape, 32)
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
