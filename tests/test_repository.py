"""Tests loading, reloading and unloading models, and the auto-completion of their configs."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from harness import UNBATCHED, despina, eventually, floats, graph, identity, times, write_model
from tritonclient.utils import InferenceServerException

EXPLICIT = "--model-control-mode=explicit"
POLL = ["--model-control-mode=poll", "--repository-poll-secs=1"]
FLAGS = [EXPLICIT]
WIDE = identity(dims="n, 3")


def populate(repository):
    repository.mkdir()


@pytest.fixture
def load(server, request):
    """load(graph, config) loads a model, and returns the name that it was given."""

    def load(text, config=None, files=()):
        name = request.node.originalname
        shutil.rmtree(server.repository / name, ignore_errors=True)
        folder = write_model(server.repository, name, text, config)
        for path, content in dict(files).items():
            (folder / path).parent.mkdir(exist_ok=True)
            (folder / path).write_bytes(content)
        server.http.load_model(name)
        return name

    return load


def test_a_new_version_takes_over_without_failing_a_request(start, repository, tmp_path):
    write_model(repository, "m", times(1), UNBATCHED)
    server, seen = start(*POLL), []
    write_model(tmp_path, "m", times(2), version=2)
    (tmp_path / "m/2").rename(repository / "m/2")
    eventually(lambda: seen.append(server.grpc.y("m", floats(1))[0]) or seen.count(2) == 20)
    assert seen == sorted(seen)
    eventually(lambda: server.states("m") == {"1": "UNAVAILABLE", "2": "READY"})


def test_reloads_under_load_lose_no_request_and_no_count(start, repository):
    write_model(repository, "m", times(1), UNBATCHED)
    server, done = start(EXPLICIT, "--load-model=m"), threading.Event()

    def call():
        count = 0
        while not done.is_set():
            assert server.grpc.y("m", floats(1))[0] in range(1, 31)
            count += 1
        return count

    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(call) for _ in range(4)]
        try:
            for factor in range(2, 31):
                write_model(repository, "m", times(factor))
                server.grpc.load_model("m")
                assert server.grpc.y("m", floats(1))[0] == factor
        finally:
            done.set()
    assert server.statistics("m")["inference_count"] == 29 + sum(c.result() for c in callers)


def test_polling_outlives_a_broken_config_and_picks_up_its_repair(start, repository):
    folder = write_model(repository, "m", times(2), UNBATCHED)
    server = start(*POLL)
    (folder / "config.pbtxt").write_text("max_batch_size: {")
    eventually(lambda: "cannot load model 'm'" in server.log())
    assert server.grpc.y("m", floats(1)) == 2
    assert server.grpc.is_server_ready()
    write_model(repository, "m", times(3), UNBATCHED)
    eventually(lambda: server.grpc.y("m", floats(1)) == 3)


def test_loading_and_unloading_leaks_nothing(start, repository):
    model = onnx.load_from_string(graph("(int64[n] X) => (float[n] Y) { Y = Gather(weights, X) }"))
    weights = np.arange(1 << 19, dtype=np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    timed = "dynamic_batching { default_queue_policy { allow_timeout_override: true } }"
    write_model(repository, "m", model.SerializeToString(), UNBATCHED + timed)
    server = start(EXPLICIT)

    def cycle(count):
        for _ in range(count):
            server.grpc.load_model("m")
            assert server.grpc.y("m", np.int64([7])) == 7
            server.grpc.unload_model("m")
        eventually(lambda: server.states("m") == {"1": "UNAVAILABLE"})
        return server.resources()

    early, late = cycle(40), cycle(160)
    # Each leaked copy of the weights would add 2 MB.
    assert late["megabytes"] < early["megabytes"] + 30
    assert late["threads"] <= early["threads"] + 2
    assert late["descriptors"] <= early["descriptors"]


def test_a_missing_config_is_completed_as_triton_completes_it(server, load):
    config = server.http.get_model_config(load(WIDE))
    assert (config["platform"], config["max_batch_size"]) == ("onnxruntime_onnx", 4)
    assert config["dynamic_batching"]["preferred_batch_size"] == [4]
    assert (config["input"][0]["data_type"], config["input"][0]["dims"]) == ("TYPE_FP32", [3])


def test_a_written_zero_keeps_batching_off_in_a_file_and_in_an_override(server, load):
    name = load(WIDE, UNBATCHED)
    assert server.http.get_model_config(name)["max_batch_size"] == 0
    server.http.load_model(name, config='{"maxBatchSize": 0}')
    assert server.http.get_model_config(name)["max_batch_size"] == 0


def test_an_output_of_unstated_shape_is_served(server, load):
    name = load("(float[n, 2] X) => (float[] Y) { Y = Neg(X) }")
    assert server.http.y(name, floats([1, 2])).tolist() == [[-1, -2]]


def test_a_scalar_input_loads_and_its_completed_config_is_valid(server, load, tmp_path):
    name = load("(float K, float[2] X) => (float[2] Y, float S) { Y = Mul(X, K) S = Neg(K) }")
    result = server.http.infer(name, {"K": floats(3), "X": floats(1, 2)})
    assert (result.as_numpy("Y").tolist(), result.as_numpy("S").tolist()) == ([3, 6], [-3])

    server.http.load_model(name, config=json.dumps(server.http.get_model_config(name)))
    folder = shutil.copytree(server.repository / name, tmp_path / name)
    (folder / "config.pbtxt").write_text(str(server.grpc.get_model_config(name).config))
    assert despina("check", "--disable-auto-complete-config=true", folder).returncode == 0


@pytest.mark.parametrize(
    ("config", "max_batch_size", "batches"),
    [
        ("max_batch_size: 16", 16, True),
        ('input { name: "X" dims: [-1, 3] }', 0, False),
        ('max_batch_size: 2 input { name: "X" } output { name: "Y" dims: 3 }', 2, False),
    ],
)
def test_a_partial_config_keeps_what_it_says(server, load, config, max_batch_size, batches):
    name = load(WIDE, config)
    completed = server.http.get_model_config(name)
    assert completed["max_batch_size"] == max_batch_size
    assert ("dynamic_batching" in completed) == batches
    assert server.http.y(name, floats([1, 2, 3])).tolist() == [[1, 2, 3]]


@pytest.mark.parametrize(
    ("text", "config", "expected"),
    [
        (WIDE, 'input { name: "X" data_type: TYPE_INT32 }', r"TYPE_INT32 in the config.*TYPE_FP32"),
        (WIDE, 'max_batch_size: 2 input { name: "X" dims: 5 }', r"\[-1, 5\] in the.*\[-1, 3\]"),
        (WIDE, 'output { name: "y" }', r"output 'y', but the graph's outputs are 'Y'"),
        (identity(dims="2"), "max_batch_size: 4", r"is 4 in the config.*\[2\] in the graph"),
        (WIDE, 'platform: "tensorrt_plan"', r"'tensorrt_plan'\) is not supported; serve the ONNX"),
        (WIDE, "instance_group { kind: KIND_GPU }", "--force-cpu"),
        (WIDE, 'runtime: "a.so"', "'runtime' is not supported"),
        (WIDE, 'default_model_filename: "../../x"', "leaves the model's folder"),
        (WIDE, 'output { name: "Y" label_filename: "absent" }', "absent: No such file"),
        (b"version https://git-lfs.github.com/spec/v1", None, "git lfs pull"),
        (graph(WIDE)[:40], None, "is not an ONNX model"),
        ("(float[1] X) => (float[1] Y) { Y = Invented(X) }", None, "Invented"),
    ],
    ids=range(12),
)
def test_a_model_that_cannot_work_fails_with_its_cause(server, load, text, config, expected):
    with pytest.raises(InferenceServerException, match=expected):
        load(text, config)
    assert server.http.is_server_ready()


def test_a_misspelt_field_reaches_the_client_and_the_log_with_its_line(server, load):
    expected = "config.pbtxt:2:1: ModelConfig has no field 'max_bacth_size'; did you mean 'max_b"
    with pytest.raises(InferenceServerException, match=expected):
        load(WIDE, "\nmax_bacth_size: 4")
    assert expected in server.log()


def test_a_misspelt_field_in_an_override_is_named_too(server, load):
    expected = "line 2: ModelInput has no field 'dimz'; did you mean 'dims'"
    with pytest.raises(InferenceServerException, match=expected):
        server.grpc.load_model(load(WIDE), config='{"input": [\n{"dimz": [3]}]}')
    assert expected in server.log()


def test_warm_up_runs_before_ready_and_is_not_counted(server, load):
    text = "(int64[n, 1] X) => (float[n, 1] Y) <float[2] t = {10, 20}> { Y = Gather(t, X) }"

    def warmed(source, index=0):
        tensor = f'inputs {{ key: "X" value {{ data_type: TYPE_INT64 dims: 1 {source} }} }}'
        config = f'model_warmup {{ name: "first" batch_size: 2 count: 2 {tensor} }}'
        return load(text, config, {"warmup/x": np.int64(index).tobytes()})

    for source in ("zero_data: true", "random_data: true", 'input_data_file: "x"'):
        assert server.statistics(warmed(source))["execution_count"] == 0
    with pytest.raises(InferenceServerException, match=r"model_warmup 'first'.*out of data bounds"):
        warmed('input_data_file: "x"', 9)


def test_weights_may_be_in_a_file_of_their_own(server, load, tmp_path):
    model = onnx.load_from_string(graph("(float[3] X) => (float[3] Y) { Y = Add(X, w) }"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(floats(1, 2, 3), "w"))
    file = tmp_path / "model.onnx"
    onnx.save(model, file, save_as_external_data=True, location="w.bin", size_threshold=0)
    name = load(file.read_bytes(), files={"1/w.bin": (tmp_path / "w.bin").read_bytes()})
    assert server.http.y(name, floats(1, 1, 1)).tolist() == [2, 3, 4]


def test_uploaded_files_stay_in_their_folder_and_go_with_the_model(start, tmp_path):
    (tmp_path / "tmp").mkdir()
    server = start(EXPLICIT, env={"TMPDIR": str(tmp_path / "tmp")})
    for name, path in [("m", "../escaped"), ("m", str(tmp_path / "escaped")), ("../m", "1/x")]:
        with pytest.raises(InferenceServerException, match="folder"):
            server.grpc.load_model(name, config="{}", files={f"file:{path}": b"x"})
    server.grpc.load_model("m", config="{}", files={"file:1/model.onnx": graph(WIDE)})
    assert server.grpc.y("m", floats([1, 2, 3])).tolist() == [[1, 2, 3]]
    server.grpc.unload_model("m")
    eventually(lambda: not list((tmp_path / "tmp").glob("despina-*")))
    assert not list(tmp_path.rglob("escaped"))


def test_a_name_in_two_repositories_is_refused(start, repository, tmp_path):
    for root in (repository, tmp_path / "other"):
        write_model(root, "twice", WIDE)
    server = start(f"--model-repository={tmp_path / 'other'}", wait=False)
    assert server.process.wait(60) == 1
    assert "more than one repository" in server.log()


def test_force_cpu_and_a_named_config(start, repository):
    folder = write_model(repository, "m", WIDE, "max_batch_size: 2")
    (folder / "configs").mkdir()
    gpu = "max_batch_size: 7 instance_group { kind: KIND_GPU count: 2 gpus: [0, 1] }"
    (folder / "configs/big.pbtxt").write_text(gpu)
    config = start("--force-cpu", "--model-config-name=big").http.get_model_config("m")
    group = config["instance_group"][0]
    assert (config["max_batch_size"], group["kind"], group["count"]) == (7, "KIND_CPU", 2)
