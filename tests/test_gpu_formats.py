"""Each weight format on the CUDA engine, against its dequantised weights on the CPU."""

import contextlib
import json

import gguf
import numpy as np
import pytest
import stand_in
import test_llm_formats as rare
import test_llm_weights as common
from gpu_checks.accuracy import check_close
from gpu_checks.quantizable import LEVELS, write_exactly_quantizable
from harness import Server
from llms import PROMPT, prompt_logprobs, seeded, write_folder, write_gguf

TYPES = [*common.TYPES, *rare.TYPES]
# A row of a K type is made of 256 weights.
WIDE = rare.WIDE | {"intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 1}
# With these types, the projections that share a matrix all have other formats.
MIXED = {
    "q_proj": "Q4_K",
    "k_proj": "Q8_0",
    "v_proj": "Q6_K",
    "gate_proj": "Q5_0",
    "up_proj": "BF16",
}
GGUF_MODELS = {name: (WIDE, name) for name in [*TYPES, "mixed"]}
GGUF_MODELS |= {f"{name}-odd": (rare.ODD, name) for name in ("Q4_0", "MXFP4")}
NAMES = [*GGUF_MODELS, "FP8", *LEVELS]


def stored(name, key, weight, rng):
    if name == "mixed":
        name = MIXED.get(key.split(".")[-2], "Q3_K")
    return (common if name in common.TYPES else rare).stored(name, weight, rng)


def write_pair(packed_folder, plain_folder, name):
    """Writes a model in a format, and the same weights as floats."""
    if name in LEVELS:
        write_exactly_quantizable(plain_folder, name)
        write_exactly_quantizable(packed_folder, name)
        (packed_folder / "model.json").write_text(json.dumps({"quantize": name}))
    elif name == "FP8":
        floats = seeded(rare.RAGGED)
        packed = dict(floats)
        for key, weight in rare.matrices(floats).items():
            if "k_proj" not in key:
                packed[key], packed[f"{key}_scale_inv"], floats[key] = rare.to_fp8(
                    weight, (128, 128)
                )
        settings = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
        write_folder(packed_folder, rare.RAGGED | settings, packed)
        write_folder(plain_folder, rare.RAGGED, floats)
    else:
        config, kind = GGUF_MODELS[name]
        rng, weights = np.random.RandomState(2), seeded(config)
        packed = {
            key: stored(kind, key, weight, rng) for key, weight in rare.matrices(weights).items()
        }
        floats = {key: gguf.dequantize(data, kind) for key, (kind, data) in packed.items()}
        for folder, matrices in [(packed_folder, packed), (plain_folder, floats)]:
            folder.mkdir(parents=True)
            write_gguf(folder / "m.gguf", config, weights | matrices)


def populate(repository):
    for name in NAMES:
        write_pair(repository.with_name("packed") / name / "1", repository / name / "1", name)


@pytest.fixture(scope="module")
def on_gpu(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    flags = ["--engine=cuda", "--kv-cache-memory-bytes=2M", "--max-num-batched-tokens=32"]
    gpu = Server(
        folder, server.repository.with_name("packed"), flags, stand_in.build(folder, devices=1)
    )
    with contextlib.closing(gpu):
        yield gpu.wait_until_listening()
        assert "stand-in CUDA driver:" not in gpu.log()


@pytest.mark.parametrize("name", NAMES)
def test_a_format_gives_what_its_dequantised_weights_give(server, on_gpu, name):
    """Unlike the CPU, a GPU does not round a product's input to 8 bits, so this is close."""
    prompt = PROMPT[:36]
    check_close(prompt_logprobs(on_gpu, name, prompt), prompt_logprobs(server, name, prompt))
