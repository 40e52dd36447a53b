"""Ten times as large a graph costs about ten times as much. The margins are for noise."""

import resource

import numpy as np
import pytest
from harness import UNBATCHED, despina, write_model
from onnx import helper, numpy_helper


def wide(count):
    """Returns a graph with many of everything. Its initializers are inputs too, as in old files."""

    def ports(prefix, shape):
        return [helper.make_tensor_value_info(f"{prefix}{at}", 1, shape) for at in range(count)]

    nodes = [helper.make_node("Add", [f"x{at}", f"w{at}"], [f"y{at}"]) for at in range(count)]
    weights = [numpy_helper.from_array(np.float32([at]), f"w{at}") for at in range(count)]
    inputs = ports("x", ["n", 1]) + ports("w", [1])
    return serialized(helper.make_graph(nodes, "wide", inputs, ports("y", ["n", 1]), weights))


def deep(count):
    """Returns a long chain of nodes, in a model that has as many functions as nodes."""
    ends = [helper.make_tensor_value_info(f"t{at}", 1, ["n", 2]) for at in (0, count)]
    nodes = [
        helper.make_node("MatMul", [f"t{at}", f"w{at}"], [f"t{at + 1}"]) for at in range(count)
    ]
    weights = [numpy_helper.from_array(np.eye(2, dtype="f"), f"w{at}") for at in range(count)]
    functions = [helper.make_function("", f"Own{at}", [], [], [], []) for at in range(count)]
    graph = helper.make_graph(nodes, "deep", ends[:1], ends[1:], weights)
    return serialized(graph, functions=functions)


def serialized(graph, **fields):
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(
        graph, opset_imports=opsets, ir_version=8, **fields
    ).SerializeToString()


def children_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


@pytest.mark.parametrize("shape", [wide, deep])
def test_reading_a_graph_and_completing_its_config(repository, shape):
    costs = []
    for count in (2000, 20_000):
        folder = write_model(repository, f"m{count}", shape(count))
        before = children_seconds()
        assert despina("check", folder).returncode == 0
        costs.append(children_seconds() - before)
    assert costs[1] < 30 * costs[0]


@pytest.mark.parametrize("engine", ["onnxruntime", "rten"])
def test_a_request_with_many_tensors(start, repository, without_onnxruntime, engine):
    counts = (500, 5000)
    for count in counts:
        write_model(repository, f"m{count}", wide(count), UNBATCHED)
    server = start(env=without_onnxruntime if engine == "rten" else None)
    costs = []
    for count in counts:
        inputs = server.grpc.tensors({f"x{at}": np.float32([[1]]) for at in range(count)})
        # An engine plans its work at the first request.
        assert server.grpc.infer(f"m{count}", inputs).as_numpy(f"y{count - 1}") == count
        before = server.cpu_ticks()
        for _ in range(20_000 // count):
            server.grpc.infer(f"m{count}", inputs)
        costs.append(server.cpu_ticks() - before)
    assert costs[1] < 3 * costs[0] + 10
