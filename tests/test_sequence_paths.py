"""A sequence's steps run once each and in order, or it ends, on every path to its model."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from clusters import Cluster, await_workers, frozen
from harness import WAIT_SECONDS, Server, eventually, floats, json_body
from pythons import (
    COUNT,
    DECOUPLED,
    parameter,
    reported,
    streaming,
    write_config,
    write_ensemble,
    write_python,
)
from tritonclient.utils import InferenceServerException

HOLD, RAISE, DECLINE = -1, -2, -3
KEYS = ["--api-key=a", "--api-key=b", "--model-control-mode=explicit", "--load-model=*"]
SEQUENCES = """sequence_batching {
    max_sequence_idle_microseconds: 600000000 oldest { max_candidate_sequences: 256 } }"""
# This model answers with every value of its sequence so far.
HISTORY = """
seen = {}
def answer(self, request):
    x, key = read(request).item(), request.correlation_id()
    if request.flags() & 1:
        self.seen[key] = []
    if x == -1:
        wait_for(f"{pb.get_model_dir()}/go-{key}")
    if x == -2:
        raise ValueError("the batch fails")
    if x == -3:
        return pb.InferenceResponse(error=pb.TritonError("declined"))
    self.seen[key].append(x)
    return report(self.seen[key])
"""
# This model's instances overtake each other, since odd values take longer.
UNEVEN = """
def answer(self, request):
    time.sleep(0.01 * (read(request).item() % 2))
    return respond(Y=read(request))
"""
CALLER = """
def answer(self, request):
    time.sleep(0.01 * (read(request).item() % 2))
    options = {"correlation_id": request.correlation_id(), "flags": request.flags()}
    response = call("direct", read(request), **options).exec()
    if response.has_error():
        return pb.InferenceResponse(error=response.error())
    return pb.InferenceResponse(response.output_tensors())
"""
TWO = "instance_group { count: 2 }"
LOCAL = ["direct", "ensemble", "nested", "caller"]
PATHS = [
    *(f"worker/{model}" for model in LOCAL),
    "gateway/direct",
    "gateway/nested",
    "front/direct",
]


def populate(repository):
    tensors = {"inputs": "X:FP32:1", "outputs": "JSON"}
    write_python(repository, "direct", HISTORY, SEQUENCES, **tensors)
    write_python(repository, "uneven", UNEVEN, TWO)
    write_python(repository, "caller", CALLER, TWO, **tensors)
    write_ensemble(repository, "ensemble", ["uneven X > Y", "direct X=Y > JSON"], **tensors)
    write_ensemble(repository, "nested", ["uneven X > Y", "ensemble X=Y > JSON"], **tensors)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paths")
    populate(folder / "models")
    with contextlib.closing(Cluster(folder, folder / "models")) as cluster:
        worker = cluster.worker("w", *KEYS, "--cluster-secret=s", "--max-queue-size=64")
        gateway = cluster.gateway(*KEYS[:2], "--cluster-secret=s")
        await_workers(gateway, 1, "nested")
        (folder / "key").write_text("a")
        remote = parameter("url", worker.address["gRPC"]) + parameter(
            "api_key_file", folder / "key"
        )
        write_config(folder / "front", "direct", f'backend: "remote" {remote}', "", "")
        front = Server(folder, folder / "front", KEYS)
        with contextlib.closing(front):
            yield {"worker": worker, "gateway": gateway, "front": front.wait_until_listening()}


class Sequence:
    ids = iter(range(1, 10**6))

    def __init__(self, servers, path, key="a", id=None):
        name, self.model = path.split("/")
        self.server, self.id = servers[name], id or next(self.ids)
        self.headers = {"authorization": f"Bearer {key}"}
        self.gate = servers["worker"].repository / f"direct/1/go-{self.id}"

    def submit(self, *x, **options):
        options |= {"sequence_id": self.id, "headers": self.headers}
        return self.server.grpc.submit(self.model, {"X": floats(*x)}, **options)

    def step(self, *x, **options):
        return reported(self.submit(*x, **options).result(WAIT_SECONDS))

    def post(self, x, verb="infer"):
        body = {"X": x} if verb == "generate" else {"inputs": [x]}
        body["parameters"] = {"sequence_id": self.id}
        return self.server.call(f"/v2/models/{self.model}/{verb}", body, self.headers)[0]

    def failures(self):
        return self.server.metric("request_failure", self.model)

    def assert_ended(self):
        for _ in range(2):
            with pytest.raises(InferenceServerException, match="sequence"):
                self.step(8)
        assert [self.step(6, sequence_start=True), self.step(4)] == [[6], [6, 4]]


@pytest.fixture(params=PATHS)
def sequence(request, servers):
    sequence = Sequence(servers, request.param)
    assert sequence.step(2, sequence_start=True) == [2]
    return sequence


def test_steps_on_one_stream_keep_their_order(sequence):
    client, answers = sequence.server.client("grpc"), []
    client.start_stream(
        lambda result, error: answers.append(error or result), headers=sequence.headers
    )
    for x in range(3, 23):
        inputs = client.tensors({"X": floats(x)})
        client.async_stream_infer(sequence.model, inputs, sequence_id=sequence.id)
    client.stop_stream()
    assert [reported(answer) for answer in answers] == [list(range(2, end)) for end in range(4, 24)]


@pytest.mark.parametrize("fault", ["shape", "parameter", "json", "generate", "exception"])
def test_a_step_that_fails_ends_its_sequence(sequence, fault):
    if fault == "json":
        assert sequence.post({"name": "X", "datatype": "FP32", "shape": [1], "data": ["x"]}) == 400
    elif fault == "generate":
        assert sequence.post("x", "generate") == 400
    elif fault == "parameter":
        assert sequence.submit(4, parameters={"a": "JSON:{"}).exception(WAIT_SECONDS)
    else:
        assert sequence.submit(*[4, 4] if fault == "shape" else [RAISE]).exception(WAIT_SECONDS)
    sequence.assert_ended()


def test_a_step_that_is_cancelled_on_its_way_ends_its_sequence(sequence):
    client = sequence.server.client("grpc")
    held = sequence.submit(HOLD)
    eventually(lambda: os.path.exists(f"{sequence.gate}.waiting"))
    # The second request of a stream is refused, which shows that the first has been read.
    client.start_stream(lambda *_, **__: None, headers=sequence.headers)
    inputs, before = client.tensors({"X": floats(4)}), sequence.failures()
    client.async_stream_infer(sequence.model, inputs, sequence_id=sequence.id)
    client.async_stream_infer(sequence.model, client.tensors({"X": floats(4, 4)}))
    eventually(lambda: sequence.failures() == before + 1)
    client.stop_stream(cancel_requests=True)
    eventually(lambda: sequence.failures() == before + 2)
    sequence.gate.touch()
    assert reported(held.result(WAIT_SECONDS)) == [2, HOLD]
    sequence.assert_ended()


def test_a_step_that_meets_a_full_queue_ends_its_sequence(servers):
    sequence = Sequence(servers, "worker/direct")
    calls = [sequence.submit(HOLD, sequence_start=True)]
    eventually(lambda: os.path.exists(f"{sequence.gate}.waiting"))
    calls += [sequence.submit(4) for _ in range(65)]
    eventually(lambda: any(call.done() for call in calls))
    sequence.gate.touch()
    wait(calls, WAIT_SECONDS)
    assert ["queue is full" in str(call.exception()) for call in calls if call.exception()] == [
        True
    ]
    sequence.assert_ended()


@pytest.mark.parametrize("path", ["worker/direct", "worker/nested", "gateway/direct"])
def test_a_sequence_goes_on_after_its_model_has_declined_a_step(servers, path):
    sequence = Sequence(servers, path)
    sequence.step(2, sequence_start=True)
    assert "declined" in str(sequence.submit(DECLINE).exception(WAIT_SECONDS))
    assert sequence.step(4) == [2, 4]


def test_another_key_has_its_own_sequence_of_that_id(servers, sequence, request):
    other = Sequence(servers, request.node.callspec.params["sequence"], "b", sequence.id)
    with pytest.raises(InferenceServerException, match="not open"):
        other.step(10)
    assert other.step(12, sequence_start=True) == [12]
    assert [sequence.step(4), other.step(14, sequence_end=True)] == [[2, 4], [12, 14]]
    assert sequence.step(6) == [2, 4, 6]


@pytest.mark.parametrize("path", ["worker/nested", "front/direct"])
def test_a_step_that_finds_its_model_unloaded_ends_its_sequence(servers, path):
    sequence = Sequence(servers, path)
    sequence.step(2, sequence_start=True)
    sequence.server.grpc.unload_model(sequence.model, headers=sequence.headers)
    assert "unloaded" in str(sequence.submit(4).exception(WAIT_SECONDS))
    sequence.server.grpc.load_model(sequence.model, headers=sequence.headers)
    sequence.assert_ended()


@pytest.mark.parametrize("model", ["direct", "nested"])
def test_a_step_that_a_gateway_refuses_during_a_reload_ends_its_sequence(
    cluster, repository, model
):
    """For a moment after a reload, the gateway's steps still reach the model that was replaced."""
    populate(repository)
    # The second worker is not reloaded, so the gateway goes on serving the old edition.
    worker, _ = (cluster.worker(name, *KEYS[2:]) for name in "ab")
    gateway = cluster.gateway()
    await_workers(gateway, 2, model)
    servers = {"worker": worker, "gateway": gateway}
    sequences = [Sequence(servers, f"gateway/{model}") for _ in range(200)]
    for sequence in sequences:
        sequence.step(2, sequence_start=True)
    with (repository / "direct/1/model.py").open("a") as script:
        script.write("\n# Edited.\n")
    with ThreadPoolExecutor(1) as pool:
        reload = pool.submit(worker.grpc.load_model, "direct")
        for sequence in sequences:
            assert sequence.submit(4, 4).exception(WAIT_SECONDS)
            assert sequence.submit(6).exception(WAIT_SECONDS)
            wait([reload], 0.01)
        reload.result(WAIT_SECONDS)
    sequences[0].assert_ended()


@pytest.mark.parametrize("reloads", [False, True])
def test_a_step_that_fails_ends_the_sequence_that_it_would_have_been_moved_to(
    start, repository, reloads
):
    code = """
    def answer(self, request):
        moved = {"sequence_id": request.correlation_id() + 1000}
        moved["sequence_start"] = bool(request.flags() & 1)
        return pb.InferenceResponse([pb.Tensor("Y", read(request))], parameters=moved)
    """
    populate(repository)
    write_python(repository, "mover", code)
    write_ensemble(
        repository, "moved", ["mover X > Y", "direct X=Y > JSON"], "", "X:FP32:1", "JSON"
    )
    server = start(*KEYS[2:])
    sequence = Sequence({"worker": server}, "worker/moved")
    sequence.step(2, sequence_start=True)
    if reloads:
        with (repository / "moved/config.pbtxt").open("a") as config:
            config.write(parameter("edition", 2))
        server.grpc.load_model("moved")
    assert Sequence({"worker": server}, "worker/direct", id=sequence.id + 1000).step(4) == [2, 4]
    assert sequence.submit(4, 4).exception(WAIT_SECONDS)
    sequence.assert_ended()


@pytest.mark.parametrize("way", ["json", "binary", "unary", "stream"])
def test_a_step_that_is_refused_for_its_size_ends_its_sequence(start, repository, way):
    write_python(repository, "direct", HISTORY, SEQUENCES, outputs="JSON")
    server = start("--http-max-input-size=10000", "--grpc-max-message-size=10000")
    sequence, large = Sequence({"worker": server}, "worker/direct"), floats(*range(50_000))
    client = server.client("http" if way == "binary" else "grpc")
    if way == "stream":
        errors = []
        client.start_stream(lambda result, error: errors.append(error))
        for x, starts in [(floats(2), True), (large, False)]:
            inputs, options = client.tensors({"X": x}), {"sequence_start": starts}
            client.async_stream_infer("direct", inputs, sequence_id=sequence.id, **options)
        eventually(lambda: any(errors))
    else:
        sequence.step(2, sequence_start=True)
        if way == "json":
            assert sequence.post(json_body(large.tolist())["inputs"][0]) == 400
        else:
            with pytest.raises(InferenceServerException, match="limit"):
                client.infer("direct", {"X": large}, sequence_id=sequence.id)
    sequence.assert_ended()


def test_a_step_runs_though_its_ensemble_has_no_response_to_give(start, repository):
    populate(repository)
    write_python(repository, "count", COUNT, DECOUPLED)
    join = 'def answer(self, request): return respond(JSON=read(request, "JSON"))'
    write_python(repository, "join", join, "", "X JSON", "JSON")
    steps = ["uneven X > Y", "direct X=Y > JSON=a", "count X > Y=b", "join X=b JSON=a > JSON"]
    write_ensemble(repository, "sparse", steps, "", "X:FP32:1", "JSON")
    server, options = start(), {"sequence_id": 1, "enable_empty_final_response": True}
    assert server.stream("sparse", {"X": floats(0.5)}, sequence_start=True, **options) == [{}]
    assert server.stream("sparse", {"X": floats(1)}, **options)[0] == {"JSON": [b"[0.5, 1.0]"]}


def test_a_step_that_cannot_reach_its_worker_ends_its_sequence(cluster, repository):
    write_python(repository, "direct", HISTORY, SEQUENCES, "X:FP32:1", "JSON")
    workers = {name: cluster.worker(name) for name in "ab"}
    gateway = cluster.gateway()
    await_workers(gateway, 2, "direct")
    sequence = Sequence({"worker": workers["a"], "gateway": gateway}, "gateway/direct")
    sequence.step(2, sequence_start=True)
    (home,) = (worker for worker in workers.values() if worker.metric("request_success", "direct"))
    with frozen(home):
        await_workers(gateway, 1, "direct")
        assert sequence.submit(4).exception(WAIT_SECONDS)
    await_workers(gateway, 2, "direct")
    sequence.assert_ended()


def test_a_step_runs_though_its_output_is_not_asked_for(start, repository):
    populate(repository)
    steps = ["uneven X > Y", "direct X > JSON"]
    write_ensemble(repository, "forked", steps, "", "X:FP32:1", "Y JSON")
    server = start()
    sequence = Sequence({"worker": server}, "worker/forked")
    sequence.step(2, sequence_start=True)
    assert (
        sequence.submit(4, outputs=server.grpc.wanted("Y")).result(WAIT_SECONDS).as_numpy("Y") == 4
    )
    assert sequence.step(6) == [2, 4, 6]


def test_a_correlation_id_on_stateless_models_outlasts_an_error(start, repository, tmp_path):
    code = """
    def answer(self, request):
        x, key = read(request), request.correlation_id()
        assert x >= 0
        return respond(Y=x) if x == 0 else self.ask("count" if x > 1 else "leaf", x - 1, key)
    def ask(self, model, x, key):
        return pb.InferenceResponse(call(model, x, correlation_id=key).exec().output_tensors())
    """
    write_python(repository, "count", code, TWO)
    write_python(repository, "leaf", code)
    back = start()
    remote = f'backend: "remote" {parameter("url", back.address["gRPC"])}'
    write_config(tmp_path / "front", "count", remote, "", "")
    for server in (back, start(repository=tmp_path / "front")):
        server.grpc.y("count", floats(0), sequence_id=1, sequence_start=True)
        for _ in range(2):
            assert server.grpc.y("count", floats(2), sequence_id=2) == 0
            assert server.grpc.submit("count", {"X": floats(-1)}, sequence_id=2).exception(
                WAIT_SECONDS
            )


def test_a_remote_model_may_answer_its_steps_only_once_the_last_has_come(
    start, repository, tmp_path
):
    code = """
    def execute(self, requests):
        for request in requests:
            self.held = [] if request.flags() & 1 else self.held
            self.held.append((request.get_response_sender(), read(request)))
            for at, (sender, _) in enumerate(self.held if request.flags() & 2 else []):
                sender.send(respond(Y=np.concatenate([x for _, x in self.held[: at + 1]])), FINAL)
    """
    write_python(repository, "m", code, DECOUPLED + SEQUENCES, "X:FP32:1")
    remote = f'backend: "remote" {parameter("url", start().address["gRPC"])}'
    write_config(tmp_path / "front", "m", remote, "", "")
    with streaming(start(repository=tmp_path / "front")) as (client, arrival):

        def send(x, **flags):
            client.async_stream_infer("m", client.tensors({"X": x}), sequence_id=1, **flags)

        for _ in range(2):
            for x in range(5):
                send(floats(x), sequence_start=x == 0, sequence_end=x == 4)
            answers = sorted(arrival().as_numpy("Y").tolist() for _ in range(5))
            assert answers == [list(range(count)) for count in range(1, 6)]
        send(floats(0), sequence_start=True)
        send(floats(1, 1))
        send(floats(2), sequence_end=True)
        assert ["shape" in str(arrival()), "not open" in str(arrival())] == [True, True]


def test_steps_that_wait_at_a_gateway_end_when_their_model_has_no_worker(cluster, repository):
    write_python(repository, "direct", HISTORY, SEQUENCES, "X:FP32:1", "JSON")
    worker, gateway = cluster.worker("a"), cluster.gateway()
    sequence = Sequence({"worker": worker, "gateway": gateway}, "gateway/direct")
    sequence.step(2, sequence_start=True)
    with frozen(worker):
        calls = [sequence.submit(4) for _ in range(20)]
        assert not wait(calls, WAIT_SECONDS).not_done
    assert all(call.exception() for call in calls)


def test_a_remote_steps_error_is_its_own_and_spares_the_steps_before_it(
    start, repository, tmp_path
):
    code = """
    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            if request.flags() & 1:
                answer = lambda: sender.send(respond(Y=np.float32([1])), FINAL)
                gate = pb.get_model_dir() + "/go"
                threading.Thread(target=lambda: [wait_for(gate), answer()]).start()
            else:
                error = pb.TritonError("no good", pb.TritonError.INVALID_ARG)
                sender.send(pb.InferenceResponse(error=error), FINAL)
    """
    folder = write_python(repository, "m", code, DECOUPLED + SEQUENCES) / "1"
    remote = f'backend: "remote" {parameter("url", start().address["gRPC"])}'
    write_config(tmp_path / "front", "m", remote, "", "")
    front, path = start(repository=tmp_path / "front"), "/v2/models/m/generate"
    with streaming(front) as (client, arrival):
        inputs = client.tensors({"X": floats(1)})
        client.async_stream_infer("m", inputs, sequence_id=1, sequence_start=True)
        eventually((folder / "go.waiting").exists)
        status, answer = front.call(path, {"X": 1, "sequence_id": 1})
        assert (status, "no good" in answer["error"]) == (400, True)
        assert "not open" in front.call(path, {"X": 1, "sequence_id": 1})[1]["error"]
        (folder / "go").touch()
        assert arrival().as_numpy("Y") == [1]
