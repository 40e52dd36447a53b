"""Tests the settings that the server chooses when an ONNX model's config leaves them out."""

import numpy as np
import pytest
from harness import ONE_INSTANCE, WAIT_SECONDS, eventually, write_model

# This model does some milliseconds of work, and answers k times its input.
SLOW = """(float[n, 1] X) => (float[n, 1] Y) <int64[2] size = {900, 900}, float k = {%d}> {
    wide = ConstantOfShape<value = float[1] {0}>(size)
    top = ReduceMax<keepdims = 0>(X)
    filled = Mul(wide, top)
    square = MatMul(filled, filled)
    nothing = ReduceMax<keepdims = 0>(square)
    scaled = Mul(X, k)
    Y = Add(scaled, nothing)
}"""
TENSORS = 'input { name: "X" } output { name: "Y" }'
SETTLED = {
    "counted": ONE_INSTANCE,
    "threads": 'parameters { key: "intra_op_thread_count" value { string_value: "2" } }',
    "ordered": "max_batch_size: 2 dynamic_batching { preserve_ordering: true }",
}


def crowd(server, model):
    inputs = [np.full((1, 1), at, np.float32) for at in range(40)]
    futures = [server.grpc.submit(model, {"X": x}) for x in inputs]
    assert [future.result(WAIT_SECONDS).as_numpy("Y")[0, 0] for future in futures] == [
        *range(0, 80, 2)
    ]
    return server.log()


@pytest.mark.parametrize("config", [None, f"max_batch_size: 4 {TENSORS} instance_group {{}}"])
def test_a_crowded_model_takes_narrow_instances_unless_its_config_has_chosen(
    start, repository, config
):
    write_model(repository, "open", SLOW % 2, config)
    for name, own in SETTLED.items():
        write_model(repository, name, SLOW % 2, own)
    server = start("--threads=2")
    for name in SETTLED:
        crowd(server, name)
    eventually(lambda: "model 'open' takes 2 narrow instances" in crowd(server, "open"))
    assert crowd(server, "open").count("narrow instances") == 1
    sizes = [batch["batch_size"] for batch in server.statistics("open")["batch_stats"]]
    assert sizes == [1] if config else max(sizes) <= 4


def test_files_that_changed_after_the_load_are_never_served(start, repository):
    write_model(repository, "open", SLOW % 2)
    server = start("--threads=2")
    write_model(repository, "open", SLOW % 3)
    eventually(lambda: "its files have changed" in crowd(server, "open"))
    assert "narrow instances" not in crowd(server, "open")
