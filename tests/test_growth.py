"""Ten times the tensors in a request cost about ten times as much."""

import numpy as np
import pytest
from harness import UNBATCHED, write_model

CACHED = "response_cache { enable: true }"


def ticks_for(start, repository, count, ask):
    inputs = ", ".join(f"float[1] x{at}" for at in range(count))
    outputs = inputs.replace(" x", " y")
    nodes = "\n".join(f"y{at} = Neg(x{at})" for at in range(count))
    write_model(repository, "m", f"({inputs}) => ({outputs}) {{ {nodes} }}", UNBATCHED + CACHED)
    server = start("--cache-config=local,size=100000000")
    before = server.cpu_ticks()
    for value in range(20_000 // count):
        ask(server, count, value)
    return server.cpu_ticks() - before


def infer(server, count, value):
    tensor = {"datatype": "FP32", "shape": [1], "data": [value]}
    inputs = [{"name": f"x{at}"} | tensor for at in range(count)]
    wanted = [{"name": f"y{at}", "parameters": {"binary_data": False}} for at in range(count)]
    status, answer = server.post("m", {"inputs": inputs, "outputs": wanted[::-1]})
    assert (status, answer["outputs"][-1]["name"]) == (200, "y0")


def generate(server, count, value):
    body = {f"x{at}": value for at in range(count)}
    assert server.call("/v2/models/m/generate", body)[1]["y0"] == -value


def over_grpc(server, count, value):
    inputs = {f"x{at}": np.float32([value]) for at in range(count)}
    assert server.grpc.infer("m", inputs).as_numpy("y0") == [-value]


@pytest.mark.parametrize("ask", [infer, generate, over_grpc])
def test_a_tensor_costs_the_same_among_many_as_among_few(start, repository, ask):
    few, many = (ticks_for(start, repository, count, ask) for count in (500, 10_000))
    assert many < 4 * max(few, 10)
