"""Finding ONNX Runtime, and what the built-in rten does without it."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import UNBATCHED, despina, floats, graph, identity, times, write_model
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
        "uses FP16": "(float[1] X) => (float[1] Y) { h = Cast<to = 10>(X) Y = Cast<to = 1>(h) }",
        "uses BYTES": identity("string"),
        "applies Mul": "(int64[1] X) => (int64[1] Y) { Y = Mul(X, X) }",
        "applies Cast": "(float[1] X) => (int64[1] Y) { Y = Cast<to = 7>(X) }",
        "casts FP32 to BOOL": "(float[1] X) => (bool[1] Y) { Y = Cast<to = 9>(X) }",
        "constant, 'k'": "(int64[1] X) => (bool[1] Y) <int64 k = {5000000000}> { Y = Less(X, k) }",
        "applies Mul to values": "(int64[1] X) => (int64 Y) <int64 k = {99999}> { Y = Mul(k, k) }",
        "applies Cast to": "(int64[1] X) => (int64 Y) <float k = {1e10}> { Y = Cast<to = 7>(k) }",
        "ArgMax": "(float[4] X) => (int64[1] Y) { Y = ArgMax(X) }",
        "Sign": "(float[4] X) => (float[4] Y) { Y = Sign(X) }",
        "SAME_LOWER": """(float[1, 1, 4] X) => (float[1, 1, 4] Y) {
            Y = MaxPool<auto_pad = "SAME_LOWER", kernel_shape = [2], strides = [1]>(X) }""",
        "cubic": """(float[2, 2] X) => (float[4, 4] Y) <float[2] by = {2, 2}> {
            Y = Resize<mode = "cubic">(X, "", by) }""",
        "before 13": graph("(float[1, 2, 2] X) => (float[1, 2, 2] Y) { Y = Softmax(X) }", 11),
        "on a vector": "(float[1, 2] X, float[2] V) => (float[1] Y) { Y = MatMul(X, V) }",
        "strides": "(float[1,1,4] X) => (float[1,1,3] Y) { Y = MaxPool<kernel_shape = [2]>(X) }",
        "unsupported": "(uint8[4] X) => (uint8[4] Y) { Y = Add(X, X) }",
        "Det": "(float[1, 2, 2] X) => (float[1] Y) { Y = Det(X) }",
    }
    server = start("--model-control-mode=explicit", env=without_onnxruntime)
    for reason, text in cases.items():
        write_model(repository, "m", text)
        with pytest.raises(InferenceServerException, match=f"{reason}.*{FIX}"):
            server.grpc.load_model("m")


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
    for flags in ([], ["--backend-config=onnxruntime,enable-global-threadpool=1"]):
        server = start(*flags)
        assert server.grpc.y("m", floats(4)) == 8
        assert server.log().count("has no effect") == 1
        assert "did you mean 'intra_op_thread_count'?" in server.log()
