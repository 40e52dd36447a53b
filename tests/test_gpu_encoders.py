"""Tests the encoders on the stand-in driver's GPU, against the same models on the CPU."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import stand_in
from encoders import ENCODERS, QUERY, TEXTS, write_encoder
from gpus import ON_CPU, configure, on_gpus, placement
from harness import Server

# Each is a seeded encoder and its settings. The second budget is shorter than the longest text.
MODELS = {name: (name, {"max_num_batched_tokens": 512}) for name in ENCODERS}
MODELS["narrow"] = ("mpnet", {"max_num_batched_tokens": 16})
MODELS["quantised"] = ("bert-relu", {"max_num_batched_tokens": 512, "quantize": "q8_0"})


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")
    for name, (kind, settings) in MODELS.items():
        for engine in ("cuda", "cpu"):
            version = write_encoder(folder / f"models/{name}-{engine}/1", kind)
            configure(version, None, settings | {"engine": engine})
    env = stand_in.build(folder, devices=1)
    with contextlib.closing(Server(folder, folder / "models", ["--threads=1"], env)) as server:
        yield server.wait_until_listening()


def outputs(server, model, texts):
    if "cross" in model:
        body = {"model": model, "query": QUERY, "documents": texts, "truncate": True}
        status, answer = server.call("/v1/beta/relevance", body)
        assert status == 200, answer
        return answer["data"]
    status, answer = server.call("/v1/embeddings", {"model": model, "input": texts})
    assert status == 200, answer
    return [item["embedding"] for item in answer["data"]]


@pytest.mark.parametrize("name", MODELS)
def test_an_encoder_agrees_with_the_cpu_and_is_batch_invariant(server, name):
    assert placement(server, f"{name}-cuda") == on_gpus(0)
    assert placement(server, f"{name}-cpu") == ON_CPU
    together = outputs(server, f"{name}-cuda", TEXTS)
    on_cpu = np.array(outputs(server, f"{name}-cpu", TEXTS))
    # The CPU also rounds the inputs of quantised products, to 8 bits.
    tolerance = 0.03 if name == "quantised" else 0.004
    np.testing.assert_allclose(together, on_cpu, atol=tolerance * max(1, abs(on_cpu).max()))
    with ThreadPoolExecutor() as pool:
        alone = pool.map(lambda text: outputs(server, f"{name}-cuda", [text])[0], TEXTS[::-1])
    assert list(alone)[::-1] == together
