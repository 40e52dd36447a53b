"""The memory that a request can make an ONNX model use is counted and bounded, on both engines."""

import os
import struct

import numpy as np
import pytest
from harness import (
    ONE_INSTANCE,
    UNBATCHED,
    despina,
    eventually,
    floats,
    identity,
    message,
    write_model,
)
from limits import exceeds, status_kilobytes
from tritonclient.utils import InferenceServerException

WORKING = "Working memory of ONNX models"
LIMIT = f"--backend-config=onnxruntime,max-working-bytes={64 << 20}"
ONE = "<float[1] one = {1}, int64 zero = {0}, int64 step = {1}, int64[1] first = {0}>"
LONG = 1 << 28


def by_value(nodes):
    """Returns a model that makes a tensor `t` with X elements, and answers with that number."""
    text = f"(int64[1] X) => (int64[1] Y) {ONE} {{ {nodes} n = Size(t) Y = Unsqueeze(n, first) }}"
    return text, np.int64([1000]), np.int64([LONG]), [1000]


def by_shape(nodes):
    """Returns a model whose result has the square of its input's size."""
    text = f"(float[n, m] X) => (float[a, b] Y) {{ row = Transpose(X) {nodes} }}"
    return text, np.ones((1, 1), np.float32), np.ones((1 << 14, 1), np.float32), [[1]]


CASES = {
    "expand": by_value("t = Expand(one, X)"),
    "constant": by_value("t = ConstantOfShape(X)"),
    "range": by_value("end = Squeeze(X) t = Range(zero, end, step)"),
    "tile": by_value("t = Tile(one, X)"),
    "pad": by_value("more = Sub(X, step) pads = Concat<axis = 0>(first, more) t = Pad(one, pads)"),
    "one_hot": by_value("v = Concat<axis = 0>(one, one) t = OneHot(first, X, v)"),
    "broadcast": by_shape("Y = Mul(X, row)"),
    "matmul": by_shape("Y = MatMul(X, row)"),
    "gemm": by_shape("Y = Gemm<transB = 1>(X, X)"),
    "gather": by_shape(
        "z = Sub(X, X) f = ReduceMax<axes = [1], keepdims = 0>(z) i = Cast<to = 7>(f) "
        "Y = Gather(row, i)"
    ),
}


@pytest.fixture(params=["onnxruntime", "rten"])
def env(request, without_onnxruntime):
    return without_onnxruntime if request.param == "rten" else None


def refusal(call, *arguments):
    with pytest.raises(InferenceServerException) as error:
        call(*arguments)
    assert error.value.status() == "StatusCode.INVALID_ARGUMENT", error.value
    return str(error.value)


@exceeds(WORKING, megabytes=256)
def test_a_request_that_would_allocate_too_much_is_refused(start, repository, env):
    for name, (text, *_) in CASES.items():
        write_model(repository, name, text, UNBATCHED)
    total = """(float[n, m] X) => (float[m] Y) <int64[1] axes = {0}> {
        Y = ReduceSum<keepdims = 0>(X, axes)
    }"""
    write_model(repository, "top", by_value("t, places = TopK(one, X)")[0], UNBATCHED)
    write_model(repository, "total", total, UNBATCHED)
    server = start(LIMIT, env=env)
    for name, (_, small, large, expected) in CASES.items():
        assert "max-working-bytes" in refusal(server.grpc.y, name, large), name
        assert server.grpc.y(name, small).tolist() == expected
    with pytest.raises(InferenceServerException, match=r"max-working-bytes|k argument"):
        server.grpc.y("top", np.int64([LONG]))
    empty = np.zeros((0, LONG), np.float32)
    assert "max-working-bytes" in refusal(server.grpc.y, "total", empty)


@exceeds(WORKING, megabytes=256)
def test_a_loop_that_piles_up_results_is_refused(start, repository):
    text = """(int64[1] X) => (float[n, 256] Y) <int64[1] width = {256}> {
        turns = Squeeze(X)
        Y = Loop(turns, "") <body = turn (int64 i, bool on) => (bool more, float[256] row) {
            more = Identity(on)
            value = Cast<to = 1>(i)
            row = Expand(value, width)
        }>
    }"""
    write_model(repository, "m", text, UNBATCHED)
    parallel = 'parameters { key: "execution_mode" value { string_value: "1" } }'
    write_model(repository, "parallel", text, UNBATCHED + parallel)
    server = start(LIMIT)
    for name in ("m", "parallel"):
        with pytest.raises(InferenceServerException, match="max-working-bytes"):
            server.grpc.y(name, np.int64([LONG]))
        assert server.grpc.y(name, np.int64([3]))[:, 0].tolist() == [0, 1, 2]


@exceeds(WORKING, megabytes=256)
def test_idle_models_do_not_each_keep_the_memory_of_their_largest_run(start, repository):
    names = [f"m{at}" for at in range(12)]
    for name in names:
        write_model(repository, name, CASES["expand"][0], UNBATCHED)
    server = start(LIMIT)
    for name in names:
        assert server.grpc.y(name, np.int64([10 << 20])) == 10 << 20


@pytest.mark.parametrize("mode", ["0", "1"], ids=["sequential", "parallel"])
def test_answers_that_are_not_read_take_no_working_memory(start, repository, mode):
    text = f"""(int64[1] X) => (float[n] Y, float[n] Z) {ONE} {{
        Y = Expand(one, X)
        Z = ConstantOfShape(X)
    }}"""
    execution = f'parameters {{ key: "execution_mode" value {{ string_value: "{mode}" }} }}'
    write_model(repository, "m", text, f"{UNBATCHED} {ONE_INSTANCE} {execution}")
    server = start(LIMIT)
    requests = [message("m", {"X": np.int64([1 << 19])})] * 40
    call = server.client("grpc").inner._client_stub.ModelStreamInfer(iter(requests))
    eventually(lambda: server.metric("request_success", "m") >= 24)
    assert server.grpc.y("m", np.int64([5 << 20])).shape == (5 << 20,)
    assert [answer.error_message for answer in call] == [""] * 40


@exceeds("Strings in a request to an ONNX model", megabytes=256)
def test_millions_of_empty_strings_are_refused_before_they_are_expanded(start, repository):
    write_model(repository, "m", identity("string"), UNBATCHED)
    server = start()
    count = 7_500_000
    request = message("m", {})
    request.inputs.add(name="X", datatype="BYTES", shape=[count])
    request.raw_input_contents.append(struct.pack("<I", 0) * count)
    with pytest.raises(Exception, match=r"7500000 strings.*max-string-count"):
        server.grpc._client_stub.ModelInfer(request)
    assert status_kilobytes(server.process.pid, "VmHWM") < 250 << 10
    texts = np.array([b"", b"a\0b", b"\xff" * 100], object)
    assert server.grpc.y("m", texts).tolist() == texts.tolist()


@exceeds(WORKING, megabytes=256)
@pytest.mark.parametrize(
    "nodes",
    ["Y = Expand(X, N)", "Y = Tile(X, N)", "i = Expand(zero, N) Y = Gather(X, i)"],
    ids=["expand", "tile", "gather"],
)
def test_copies_of_strings_are_counted(start, repository, nodes):
    text = f"(string[1] X, int64[1] N) => (string[n] Y) <int64 zero = {{0}}> {{ {nodes} }}"
    write_model(repository, "m", text, UNBATCHED)
    server = start(LIMIT)

    def copy(text, count):
        inputs = {"X": np.array([text], object), "N": np.int64([count])}
        return server.grpc.infer("m", inputs).as_numpy("Y").tolist()

    assert "max-working-bytes" in refusal(copy, b"a" * (1 << 20), 1000)
    assert "max-working-bytes" in refusal(copy, b"", 4 << 20)
    assert copy(b"abc", 2) == [b"abc"] * 2


@exceeds("An ONNX file without its external weights", megabytes=256)
def test_a_graph_or_a_warm_up_input_over_2_gib_fails_the_load(start, repository):
    folder = write_model(repository, "file", identity(), UNBATCHED)
    os.truncate(folder / "1/model.onnx", (2 << 30) + 1)
    sample = f"data_type: TYPE_FP32 dims: [{(2 << 28) + 1}] zero_data: true"
    warm_up = f'model_warmup {{ batch_size: 1 inputs {{ key: "X" value {{ {sample} }} }} }}'
    write_model(repository, "warm", identity(), UNBATCHED + warm_up)
    write_model(repository, "fine", identity(), UNBATCHED)
    assert "at most 2 GiB; save larger weights" in despina("check", folder).stdout
    server = start("--model-control-mode=explicit", "--load-model=fine")
    with pytest.raises(InferenceServerException, match=r"2 GiB|2147483648"):
        server.grpc.load_model("warm")
    assert server.grpc.y("fine", floats(1)) == 1
