"""Tests the Python backend's API: what a model.py sees and may do."""

import json
import time

import numpy as np
import pytest
from harness import WAIT_SECONDS, eventually, floats, times, write_model
from prometheus_client.parser import text_string_to_metric_families
from pythons import COUNT, DECOUPLED, RUN, reported, streaming, texts, write_python
from tritonclient.utils import InferenceServerException

FLAGS = ["--model-control-mode=explicit", "--load-model=*"]
LARGE = np.arange(100_000, dtype=np.float32)


def populate(repository):
    write_python(repository, "run", RUN, inputs="CODE:STRING X?", outputs="JSON Y Z")
    write_python(repository, "echo")
    write_python(repository, "count", COUNT, DECOUPLED)
    write_model(repository, "double", times(2), "max_batch_size: 0")


def execute(server, code, **inputs):
    return server.grpc.infer("run", {"CODE": texts(code), **inputs})


def run(server, code, **inputs):
    return reported(execute(server, code, **inputs))


def test_a_request_has_what_its_caller_gave(server):
    code = """it = request
return [it.request_id(), json.loads(it.parameters()), it.correlation_id(), it.flags(), it.timeout(),
    sorted(it.requested_output_names()), it.is_cancelled(), it.trace().get_context()]"""
    options = {"request_id": "r", "sequence_id": "é", "sequence_end": True, "timeout": 7}
    options |= {
        "parameters": {"a": 1, "b": 'JSON:{"c": []}'},
        "outputs": server.grpc.wanted("JSON"),
    }
    result = server.grpc.infer("run", {"CODE": texts(code)}, **options)
    assert reported(result) == ["r", {"a": 1, "b": {"c": []}}, "é", 2, 7, ["JSON"], False, None]


@pytest.mark.parametrize("size", [0, 3, 100_000])
def test_views_and_changes_of_an_input_come_back_whole(server, size):
    x = LARGE[:size]
    for code, y, z in [
        ("return respond(Y=x, Z=x[1:])", x, x[1:]),
        ("return respond(Y=x[::-1], Z=x.astype('>f4'))", x[::-1], x),
        ("x += 1\nreturn respond(Y=x, Z=x * 2)", x + 1, 2 * x + 2),
    ]:
        result = execute(server, f"x = read(request)\n{code}", X=x)
        assert np.array_equal(result.as_numpy("Y"), y)
        assert np.array_equal(result.as_numpy("Z"), z)


def test_an_input_that_is_kept_stays_as_it_was_and_a_clients_memory_is_never_written(server):
    region = server.region(LARGE.nbytes)
    inputs = server.grpc.tensors({"CODE": texts("self.kept = read(request)\nself.kept += 1")})
    server.grpc.infer("run", [*inputs, region.input(server.grpc, "X", LARGE)])
    assert np.array_equal(region.read(LARGE.size), LARGE)
    for _ in range(3):
        kept = execute(server, "return respond(Y=self.kept)", X=0 * LARGE).as_numpy("Y")
        assert np.array_equal(kept, LARGE + 1)


def test_outputs_that_differ_from_the_config_pass_with_one_warning(start, repository):
    code = "def answer(self, request): return respond(Y=np.int8([[1]]), OTHER=np.int8([2]))"
    write_python(repository, "m", code, outputs="Y Z")
    server = start()
    for _ in range(2):
        result = server.grpc.infer("m", {"X": floats(1)})
        assert (result.as_numpy("Y").dtype, result.as_numpy("Y").shape) == (np.int8, (1, 1))
        assert len(result.get_response().outputs) == 1
    assert server.log().count("output 'Y' is INT8 [1, 1]") == 1
    assert server.log().count("output 'Z' was left out") == 1


def test_dlpack_takes_arrays_capsules_and_types_that_numpy_lacks(server):
    code = """import ctypes
from despina_worker.dlpack import DLTensor, capsule_pointer
grid = np.arange(6.0).reshape(2, 3)
frozen = grid.copy()
frozen.flags.writeable = False
sources = [grid, frozen, grid.T.__dlpack__(), pb.Tensor("a", grid > 2), pb.Tensor("a", frozen)]
made = [pb.Tensor.from_dlpack("b", source) for source in sources]
capsule = np.uint16([16256]).__dlpack__()
DLTensor.from_address(capsule_pointer(capsule, b"dltensor")).code = 4
half = pb.Tensor.from_dlpack("Y", pb.Tensor.from_dlpack("c", capsule).to_dlpack())
return [[it.as_numpy().tolist() for it in made], half.triton_dtype(),
    np.from_dlpack(made[1]).sum()]"""
    grid = np.arange(6.0).reshape(2, 3)
    assert run(server, code) == [
        [array.tolist() for array in (grid, grid, grid.T, grid > 2, grid)],
        14,
        15,
    ]


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("raise ValueError('a bug')", "ValueError: a bug"),
        ("sys.exit(3)", "SystemExit: 3"),
        ("raise OSError('\\udc80')", "udc80"),
        ("return respond(Y=np.complex64([1]))", "'Y' is complex64"),
        ("return pb.InferenceResponse([1])", "expected a pb_utils.Tensor"),
        ("return pb.InferenceResponse(parameters={'a': float('nan')})", "not plain JSON"),
        ("pb.Tensor.from_dlpack('a', 1)", "from_dlpack takes"),
        ("request.set_release_flags(2)", "iterative_sequence"),
        ("pb.MetricFamily('a b', '', pb.MetricFamily.GAUGE)", "unlike 'a b'"),
        ("pb.MetricFamily('n', '', pb.MetricFamily.COUNTER).Metric().set(1)", "no set()"),
        ("pb.load_model('absent')", "no repository has a folder"),
    ],
)
def test_a_fault_fails_its_request_and_not_its_process(server, code, words):
    before = run(server, "return os.getpid()")
    with pytest.raises(InferenceServerException) as raised:
        run(server, code)
    assert words in raised.value.message()
    assert run(server, "return os.getpid()") == before
    if "bug" in code:
        assert "model.py" not in raised.value.message()
        assert 'run/1/model.py", line' in server.log()


def test_calls_to_other_models(server):
    code = """x = read(request)
first = call(b"double", x).exec().output_tensors()[0].as_numpy()
both = await asyncio.gather(call("echo", first).async_exec(), call("double", first).async_exec())
y, z = (it.output_tensors()[0].as_numpy() for it in both)
return respond(Y=y, Z=z)"""
    for x in (floats(1), LARGE):
        result = execute(server, code, X=x)
        assert np.array_equal([result.as_numpy(name) for name in "YZ"], [2 * x, 4 * x])
    code = """x = np.float32([3])
errors = [call(name, x).exec().error().message() for name in ("absent", "count", "run")]
stream = await call("count", x).async_exec(decoupled=True)
endless = call("count", x * 1e5).exec(decoupled=True)
next(endless)
endless.cancel()
return [errors, [[t.as_numpy().item() for t in it.output_tensors()] for it in stream],
    [it.error().code() == pb.TritonError.CANCELLED for it in endless]]"""
    errors, stream, cancelled = run(server, code)
    for error, words in zip(errors, ["not loaded", "decoupled=True", "call itself"], strict=True):
        assert words in error
    assert (stream, cancelled) == ([[0], [1], [2], []], [True])


def test_a_model_loads_and_unloads_another_from_files(server):
    code = f"""graph = open("{server.repository}/double/1/model.onnx", "rb").read()
files = {{"file:1/model.onnx": graph}}
pb.load_model("made", '{{"max_batch_size": 0}}', files)
y = call("made", np.float32([4])).exec().output_tensors()[0].as_numpy().item()
was_ready = pb.is_model_ready("made", "1")
pb.unload_model("made")
return [y, was_ready, pb.is_model_ready("made")]"""
    assert run(server, code) == [8, True, False]


def test_metrics_are_shared_by_instances_and_go_with_the_model(start, repository):
    code = """
    def initialize(self, args):
        kinds = pb.MetricFamily
        family = kinds("starts_total", "a\\nb", kinds.COUNTER)
        self.starts = family.Metric({"model": 'a"b'})
        self.starts.increment(1)
        for at in range(10_001):
            family.Metric({"dropped": at})
        self.sizes = kinds("sizes", "", kinds.HISTOGRAM).Metric(buckets=[1, 10])
    def answer(self, request):
        self.sizes.observe(read(request)[0])
        return pb.InferenceResponse(parameters={"a": "b"})
    """
    write_python(repository, "m", code, "instance_group { count: 2 kind: KIND_CPU }")
    server = start(*FLAGS)
    assert server.post(
        "m", {"inputs": [{"name": "X", "datatype": "FP32", "shape": [1], "data": [5]}]}
    )[1]["parameters"] == {"a": "b"}
    samples = [
        sample
        for family in text_string_to_metric_families(server.metrics())
        for sample in family.samples
    ]
    assert [
        (sample.labels, sample.value) for sample in samples if sample.name == "starts_total"
    ] == [({"model": 'a"b'}, 2)]
    assert [sample.value for sample in samples if sample.name == "sizes_bucket"] == [0, 1, 1]
    server.grpc.unload_model("m")
    eventually(lambda: "sizes" not in server.metrics())


def test_a_decoupled_model_ends_each_request_however_it_leaves_it(start, repository):
    code = """
    async def execute(self, requests):
        sender, how = requests[0].get_response_sender(), read(requests[0])[0]
        if how > 0:
            sender.send(respond(Y=np.float32([how])))
        if how == 2:
            raise KeyError("late")
        while how == 3 and not sender.is_cancelled():
            await asyncio.sleep(0.01)
        pb.Logger.log_warn(f"left {how}")
    """
    write_python(repository, "m", code, DECOUPLED)
    server = start()
    with streaming(server) as (client, arrival):
        client.async_stream_infer("m", client.tensors({"X": floats(3)}))
        assert arrival().as_numpy("Y") == 3
        assert server.stream("m", {"X": floats(1)}, enable_empty_final_response=True) == [
            {"Y": [1]},
            {},
        ]
        for how, words in [(0, "dropped the request"), (2, "KeyError")]:
            with pytest.raises(InferenceServerException, match=words):
                server.stream("m", {"X": floats(how)})
        assert "left 3" not in server.log()
    eventually(lambda: "left 3" in server.log())


def test_a_slow_reader_holds_back_only_its_own_sender(start, repository, tmp_path):
    code = f"""
    def execute(self, requests):
        work = requests[0].get_response_sender(), int(read(requests[0])[0])
        threading.Thread(target=self.send, args=work).start()
    def send(self, sender, count):
        for at in range(count):
            sender.send(respond(Y=np.array(["a" * 2**20], object)))
            open(f"{tmp_path}/{{count}}", "a").write(".")
        sender.send(flags=FINAL)
    """
    write_python(repository, "m", code, DECOUPLED, outputs="Y:STRING")
    server = start()
    connection = server.connect()
    connection.request("POST", "/v2/models/m/generate_stream", json.dumps({"X": 80}))
    response = connection.getresponse()
    assert len(server.events("/v2/models/m/generate_stream", {"X": 9})) == 9
    time.sleep(1)
    assert len((tmp_path / "80").read_text()) < 40
    assert response.read().count(b"data: ") == 80
    connection.close()


def test_streams_that_share_an_instance_do_not_wait_for_each_other(start, repository):
    frames = """
    def execute(self, requests):
        for at in range(20):
            requests[0].get_response_sender().send(respond(Y=np.zeros(150_000, np.float32)))
        requests[0].get_response_sender().send(flags=FINAL)
    """
    pairs = """
    def answer(self, request):
        streams = [call("frames", read(request)).exec(decoupled=True) for _ in "ab"]
        return respond(Y=np.float32([sum(1 for _ in zip(*streams))]))
    """
    write_python(repository, "frames", frames, DECOUPLED)
    write_python(repository, "pairs", pairs)
    assert start().grpc.y("pairs", floats(0), client_timeout=WAIT_SECONDS) == 21


def test_strings_and_strided_arrays_may_be_reused_once_they_are_tensors(server):
    code = """words, grid = np.array(["a"], object), np.zeros((2, 2), np.float32)
response = respond(Y=words, Z=grid[:, 0])
words[0], grid[:] = "b", 1
return response"""
    result = execute(server, code)
    assert (result.as_numpy("Y").tolist(), result.as_numpy("Z").tolist()) == ([b"a"], [0, 0])


def test_a_finaliser_may_log_in_the_midst_of_another_message(server):
    code = """import c_python_backend_utils as c
class Loud:
    def __del__(self):
        c.Logger.log("collected", c.Logger.LogLevel.VERBOSE)
for at in range(5000):
    loud = Loud()
    loud.own = loud
    pb.Logger.log_verbose(at)
return at"""
    assert run(server, code) == 4999


def test_is_ready_is_heard(start, repository, tmp_path):
    write_python(repository, "m", f"def is_ready(self): return os.path.exists('{tmp_path}/on')")
    server = start()
    assert (server.grpc.is_model_ready("m"), server.grpc.is_server_ready()) == (False, False)
    (tmp_path / "on").touch()
    eventually(lambda: server.http.is_model_ready("m"))
