"""Tests how the server finds ONNX Runtime, and what the built-in engine, rten, does without it."""

import os
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from harness import UNBATCHED, despina, floats, graph, identity, times, write_model
from onnx_models import resnet
from tritonclient.utils import InferenceServerException

FIX = "despina install onnxruntime"


def test_rten_serves_what_it_can_run_exactly(start, repository, without_onnxruntime):
    write_model(repository, "triple", times(3), UNBATCHED)
    for kind in ("int64", "bool", "uint8"):
        write_model(repository, kind, identity(kind), UNBATCHED)
    server = start(env=without_onnxruntime)
    assert "READY on rten" in server.log()
    assert server.grpc.y("triple", floats(1, 2)).tolist() == [3, 6]
    for x in (np.int64([-(2**31), 5]), np.array([True, False]), np.uint8([255])):
        np.testing.assert_array_equal(server.grpc.y(x.dtype.name, x), x, strict=True)
    with pytest.raises(InferenceServerException, match=f"2147483648 does not fit.*{FIX}"):
        server.grpc.y("int64", np.int64([2**31]))


def test_rten_refuses_what_it_would_get_wrong(start, repository, without_onnxruntime):
    cases = {
        "uses FP64": identity("double"),
        "attribute 'to'": "(float X) => (float Y) { h = Cast<to=10>(X) Y = Cast<to=1>(h) }",
        "uses BYTES": identity("string"),
        "constant, 'k'": "(int64[1] X) => (bool[1] Y) <int64 k = {5000000000}> { Y = Less(X, k) }",
        "ArgMax": "(float[4] X) => (int64[1] Y) { Y = ArgMax(X) }",
        "Sign": "(float[4] X) => (float[4] Y) { Y = Sign(X) }",
        "SAME_LOWER": """(float[1, 1, 4] X) => (float[1, 1, 4] Y) {
            Y = MaxPool<auto_pad = "SAME_LOWER", kernel_shape = [2], strides = [1]>(X) }""",
        "cubic": """(float[2, 2] X) => (float[4, 4] Y) <float[2] by = {2, 2}> {
            Y = Resize<mode = "cubic">(X, "", by) }""",
        "Add with UINT8": "(uint8[4] X) => (uint8[4] Y) { Y = Add(X, X) }",
        "Range with FP32": """(float[1] X) => (float[n] Y) <float a = {0}, float b = {9}> {
            Y = Range(a, b, b) }""",
        "LSTM with INT32 as input 5": """(float[2,1,1] X, float[1,4,1] W, int32[1] L)
            => (float[2,1,1,1] Y) { Y = LSTM<hidden_size = 1>(X, W, W, "", L) }""",
        "opset 6": graph("(float[1] X) => (float[1] Y) { Y = Neg(X) }", 6),
        "domain": "(float[1] X) => (float[1] Y) { Y = com.example.Neg(X) }",
        "nearest pixel": """(float[1,1,2] X) => (float[1,1,6] Y) <float[3] by = {1, 1, 3}> {
            Y = Resize(X, "", by) }""",
        "more than two axes": """(float[1,1,2,2,2] X) => (float[1,1,1,1,1] Y) {
            Y = MaxPool<kernel_shape = [2, 2, 2]>(X) }""",
        "Det": "(float[1, 2, 2] X) => (float[1] Y) { Y = Det(X) }",
    }
    server = start("--model-control-mode=explicit", env=without_onnxruntime)
    for reason, text in cases.items():
        write_model(repository, "m", text)
        with pytest.raises(InferenceServerException, match=f"{reason}.*{FIX}"):
            server.grpc.load_model("m")


def test_rten_refuses_a_request_that_it_would_get_wrong(start, repository, without_onnxruntime):
    write_model(repository, "square", "(int64[1] X) => (int64[1] Y) { Y = Mul(X, X) }")
    write_model(repository, "relu", "(float[1] X) => (float[1] Y) { Y = Relu(X) }")
    server = start(env=without_onnxruntime)
    assert server.grpc.y("square", np.int64([40000])) == 40000**2
    with pytest.raises(InferenceServerException, match=f"Mul with a result.*32 bits.*{FIX}"):
        server.grpc.y("square", np.int64([70000]))
    with pytest.raises(InferenceServerException, match=f"Relu of NaN.*{FIX}"):
        server.grpc.y("relu", floats(np.nan))


def test_rten_divides_exactly(start, repository, without_onnxruntime):
    text = "(float[n] X) => (float[n] Y) <float k = {41}> { q = Div(X, k) Y = Floor(q) }"
    write_model(repository, "m", text, UNBATCHED)
    server = start(env=without_onnxruntime)
    assert server.grpc.y("m", floats(41)).tolist() == [1]
    assert server.grpc.y("m", floats(41, 82)).tolist() == [1, 2]


@pytest.mark.parametrize("opset", [7, 17])
def test_rten_serves_a_resnet(start, repository, without_onnxruntime, opset):
    write_model(repository, "m", resnet(opset))
    images = np.float32(np.random.default_rng(0).standard_normal((2, 3, 64, 48)))
    expected = onnxruntime.InferenceSession(resnet(opset)).run(None, {"X": images})[0]
    answer = start(env=without_onnxruntime).grpc.y("m", images)
    np.testing.assert_allclose(answer, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("variable", ["VIRTUAL_ENV", "PATH"])
def test_the_active_python_environment_supplies_the_library(
    start, repository, without_onnxruntime, variable
):
    write_model(repository, "m", identity("double"))
    found_by = {"VIRTUAL_ENV": sys.prefix, "PATH": str(Path(sys.executable).parent)}
    server = start(env=without_onnxruntime | {variable: found_by[variable]})
    assert f"from {sys.prefix}" in server.log()


def test_a_wrong_ort_dylib_path_is_an_error_and_not_a_fallback(start, repository, tmp_path):
    write_model(repository, "m", identity())
    (tmp_path / "junk.so").write_text("junk")
    server = start(env={"ORT_DYLIB_PATH": str(tmp_path / "junk.so")}, wait=False)
    assert server.process.wait(60) == 1
    assert f"ORT_DYLIB_PATH is {tmp_path}/junk.so, which is not a usable" in server.log()


def test_installing_the_library_needs_no_restart(start, repository, without_onnxruntime):
    write_model(repository, "m", identity("double"), UNBATCHED)
    server = start("--model-control-mode=explicit", env=without_onnxruntime)
    with pytest.raises(InferenceServerException, match=FIX):
        server.grpc.load_model("m")
    cache = {"XDG_CACHE_HOME": without_onnxruntime["XDG_CACHE_HOME"]}
    assert (
        "install pip or uv"
        in despina("install", "onnxruntime", env=cache | {"PATH": "/none"}).stderr
    )
    installed = despina("install", "onnxruntime", env=os.environ | cache)
    assert installed.returncode == 0, installed.stderr
    server.grpc.load_model("m")
    assert server.grpc.y("m", np.float64([1e300])) == 1e300


def test_each_session_parameter_is_accepted_and_an_unknown_one_is_named(start, repository):
    values = {
        "execution_mode": "1",
        "inter_op_thread_count": "2",
        "enable_mem_arena": "1",
        "enable_mem_pattern": "0",
        "memory.enable_memory_arena_shrinkage": "cpu:0;gpu:0",
        "session.use_device_allocator_for_initializers": "1",
        "intra_op_thread_cont": "1",
    }
    lines = [
        f'parameters {{ key: "{k}" value {{ string_value: "{v}" }} }}' for k, v in values.items()
    ]
    write_model(repository, "m", times(2), UNBATCHED + "\n".join(lines))
    pool = "--backend-config=onnxruntime,enable-global-threadpool=1"
    for flags in ([], [pool]):
        server = start(*flags)
        assert server.grpc.y("m", floats(4)) == 8
        assert server.log().count("has no effect") == 2 + len(flags)
        assert "has no effect on 'gpu:0', because no instance is on that GPU" in server.log()
        assert ("'inter_op_thread_count' has no effect" in server.log()) == (pool in flags)
        assert "did you mean 'intra_op_thread_count'?" in server.log()
