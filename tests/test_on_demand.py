"""Tests models that load at their first request, within a memory budget."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from encoders import write_encoder
from harness import GATED, UNBATCHED, eventually, floats, graph, json_body, write_model
from limits import exceeds
from llms import write_reciter
from pythons import ECHO, streaming, write_ensemble, write_python
from tritonclient.utils import InferenceServerException

MODE = "--model-control-mode=on-demand"
MIB = 1 << 20


def write_heavy(repository, number, megabytes=1, name=None, config=UNBATCHED):
    """Writes a model that answers Y = X + number, and holds a table of the given size."""
    text = "(float[n] X) => (float[n] Y) { i = Cast<to = 6>(X) t = Gather(W, i) Y = Add(X, t) }"
    model = onnx.load_from_string(graph(text))
    table = np.full(megabytes * MIB // 4, number, np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "W"))
    return write_model(repository, name or f"m{number}", model.SerializeToString(), config)


def room_for(count, megabytes=1):
    return f"--model-memory-budget={int((count + 0.5) * (megabytes + 0.25) * MIB)}"


def loaded(server):
    index = server.http.get_model_repository_index()
    return {entry["name"] for entry in index if entry.get("state") == "READY"}


def gauge(server, name):
    return float(re.search(rf"^despina_model_{name} (\S+)$", server.metrics(), re.M)[1])


def ask(server, *numbers):
    for number in numbers:
        status, answer = server.post(f"m{number}", json_body([1]))
        assert (status, answer.get("outputs", [answer])[0].get("data")) == (200, [number + 1]), (
            answer
        )


def test_a_hundred_models_are_served_in_the_memory_of_ten(start, repository):
    for number in range(100):
        write_heavy(repository, number, 4)
    server = start(MODE, room_for(10, 4))
    assert (loaded(server), server.http.is_server_ready()) == (set(), True)
    ask(server, *range(10))
    before = server.resources()

    def caller(seed):
        for number in random.Random(seed).sample(range(100), 40):
            ask(server, number)
            assert server.grpc.y(f"m{number}", floats(2)) == [number + 2]
            assert gauge(server, "memory_bytes") <= gauge(server, "memory_budget_bytes")

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(caller, range(16)))
    ask(server, *range(100))
    assert loaded(server) == {f"m{number}" for number in range(90, 100)}
    assert gauge(server, "evictions_total") >= 90
    eventually(lambda: server.resources()["megabytes"] < before["megabytes"] + 40, 15)


def test_the_idle_model_that_was_used_longest_ago_goes(start, repository):
    for number in range(6):
        write_heavy(repository, number)
    write_model(repository, "busy", GATED, UNBATCHED)
    server = start(MODE, room_for(3), "--load-model=m0")
    server.grpc.get_model_config("busy")
    holder = server.occupy("busy")
    ask(server, 1, 2, 1, 3)
    assert loaded(server) == {"busy", "m0", "m1", "m3"}
    holder.release()
    holder.result(60)
    server.grpc.load_model("m4")
    server.grpc.unload_model("m0")
    ask(server, 1, 2, 3, 5)
    assert loaded(server) == {"m4", "m3", "m5"}


def test_callers_share_one_load_and_a_stream_keeps_its_order(start, repository):
    write_heavy(repository, 1)
    slow = "def initialize(self, _): wait_for(pb.get_model_dir() + '/go')\n"
    folder = write_python(
        repository, "slow", slow + "def answer(self, it): return respond(Y=read(it))"
    )
    server = start(MODE, "--max-queue-size=4")
    client, arrivals = server.cleanup.enter_context(streaming(server))
    for name in ("slow", "m1"):
        client.async_stream_infer(name, client.tensors({"X": floats(1)}))
    eventually((folder / "1/go.waiting").exists)
    ask(server, 1)
    calls = [server.grpc.submit("slow", {"X": floats(at)}) for at in range(5)]
    eventually(lambda: sum(call.done() for call in calls) == 2)
    (folder / "1/go").touch()
    errors = [str(error) for call in calls if (error := call.exception(60))]
    assert ["queue is full" in error for error in errors] == [True] * 2, errors
    assert [arrivals().get_response().model_name for _ in range(2)] == ["slow", "m1"]
    assert server.log().count("loaded model 'slow'") == 1


@exceeds("Memory of on-demand models")
def test_what_cannot_load_says_why_and_harms_no_other(start, repository):
    write_heavy(repository, 1)
    write_heavy(repository, 2, 8)
    write_model(repository, "m3", b"broken")
    write_python(repository, "python")
    server = start(MODE, room_for(2))
    for name, status, reason in [
        ("python", 404, "raise --model-memory-budget"),
        ("m2", 404, "raise --model-memory-budget"),
        ("m3", 404, "failed to load"),
        ("m11", 404, "did you mean"),
    ] * 2:
        ask(server, 1)
        answer = server.post(name, json_body([1]))
        assert (answer[0], reason in answer[1]["error"], loaded(server)) == (
            status,
            True,
            {"m1"},
        ), answer
    assert server.log().count("cannot load model 'm3'") == 1
    write_heavy(repository, 3)
    ask(server, 3)


def test_ensembles_and_python_bring_the_models_that_they_call(start, repository):
    for number in range(4):
        write_heavy(repository, number, 32)
    write_ensemble(repository, "both", ["m1 X > Y=T", "m2 X=T > Y"])
    write_python(repository, "py", "def answer(self, it): return call('m3', read(it)).exec()")
    server = start(MODE, room_for(2, 32))
    for _ in range(2):
        assert server.grpc.y("both", floats(1)) == [4]
        assert loaded(server) == {"both", "m1", "m2"}
        assert server.grpc.y("py", floats(1)) == [4]
        ask(server, 0)


def test_an_open_sequence_keeps_its_model(start, repository):
    sequences = "max_batch_size: 0 sequence_batching { max_sequence_idle_microseconds: 600000000 }"
    for number in range(3):
        write_heavy(repository, number, config=UNBATCHED if number else sequences)
    server = start(MODE, room_for(2))
    server.grpc.y("m0", floats(1), sequence_id=1, sequence_start=True)
    ask(server, 1, 2, 1)
    assert server.grpc.y("m0", floats(1), sequence_id=1, sequence_end=True) == [1]


def test_openais_routes_list_and_load_models(start, repository, tmp_path):
    write_heavy(repository, 1)
    write_encoder(repository / "embed/1", "bert")
    write_reciter(tmp_path / "loose", "1abc</s>")
    server = start(MODE, f"chat={tmp_path}/loose")
    client = server.openai()
    assert ([model.id for model in client.models.list()], loaded(server)) == (
        ["chat", "embed"],
        set(),
    )
    assert client.completions.create(model="chat", prompt="1").choices[0].text == "abc"
    assert client.embeddings.create(model="embed", input="a").data[0].embedding
    missing = json.loads(
        server.request("POST", "/v1/completions", {"model": "x", "prompt": "1"})[1]
    )
    assert missing["error"]["code"] == "model_not_found"


def test_the_last_of_repeated_keys_names_the_model_to_load(start, repository):
    write_reciter(repository / "chat/1", "1abc</s>")
    connection = start(MODE).connect()
    body = '{"model": [1], "model": "x", "prompt": "1", "model": "chat"}'
    connection.request("POST", "/v1/completions", body)
    assert json.load(connection.getresponse())["choices"][0]["text"] == "abc"


@pytest.mark.parametrize("engine", ["onnxruntime", "built in", "llm", "encoder"])
def test_unloading_returns_memory_to_the_system(start, repository, without_onnxruntime, engine):
    hub = {
        "llm": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "encoder": "sentence-transformers/all-MiniLM-L6-v2",
    }
    loose = [f"m={hub[engine]}"] if engine in hub else []
    if not loose:
        write_heavy(repository, 1, 100, "m")
    server = start(MODE, *loose, env=without_onnxruntime if engine == "built in" else None)
    idle = server.resources()["megabytes"]
    for _ in range(2):
        server.grpc.load_model("m")
        if not loose:
            server.grpc.y("m", floats(1))
        grown, reported = (
            server.resources()["megabytes"] - idle,
            gauge(server, "memory_bytes") / MIB,
        )
        assert reported > 0.4 * grown
        server.grpc.unload_model("m")
        eventually(lambda: server.resources()["megabytes"] < idle + 25, 15)


def test_unloading_returns_what_the_runs_took_however_often(start, repository):
    text = """(float[1] X) => (float[1] Y) <int64[1] one = {1}> {
        size = Cast<to = 7>(X) wide = Expand(X, size) top = ReduceMax(wide)
        Y = Reshape(top, one) }"""
    write_model(repository, "m", text, f"{UNBATCHED} instance_group {{ count: 4 kind: KIND_CPU }}")
    server, left = start("--model-control-mode=explicit"), []
    for _ in range(12):
        server.grpc.load_model("m")
        sizes = [MIB // 2, MIB, 2 * MIB, 3 * MIB] * 4 if left else [1]
        calls = [server.grpc.submit("m", {"X": floats(size)}) for size in sizes]
        assert [call.result().as_numpy("Y")[0] for call in calls] == sizes
        server.grpc.unload_model("m")
        left.append(server.resources()["megabytes"])
    eventually(lambda: server.resources()["megabytes"] < left[0] + 10, 15)


def test_a_reload_that_does_not_fit_leaves_the_model_serving(start, repository):
    grow = "def initialize(self, it): self.held = b'1' * str(it).count('LARGE') * (90 << 20)\n"
    write_python(repository, "m", grow + ECHO)
    server = start(MODE, "--model-memory-budget=80M")
    assert server.grpc.y("m", floats(1)) == [1]
    config = server.http.get_model_config("m") | {"metric_tags": {"size": "LARGE"}}
    with pytest.raises(InferenceServerException, match="more than all"):
        server.grpc.load_model("m", config=json.dumps(config))
    assert loaded(server) == {"m"}
    server.grpc.unload_model("m")
    assert server.grpc.y("m", floats(1)) == [1]


def test_models_that_outgrow_the_budget_while_busy_are_trimmed_afterwards(start, repository):
    grow = "def initialize(self, _): self.held = b'1' * (60 << 20)\n"
    wait = "def answer(self, it): wait_for(pb.get_model_dir() + '/go'); return respond(Y=read(it))"
    folders = [write_python(repository, name, grow + wait) / "1" for name in "ab"]
    server = start(MODE, "--model-memory-budget=130M")
    calls = [server.grpc.submit(name, {"X": floats(1)}) for name in "ab"]
    eventually(lambda: all((folder / "go.waiting").exists() for folder in folders))
    for folder, call in zip(folders, calls, strict=True):
        (folder / "go").touch()
        call.result(60)
    eventually(lambda: len(loaded(server)) == 1)


def test_models_that_need_each_other_to_load_fail_and_do_not_hang(start, repository):
    for name, other in ("ab", "ba"):
        ask = f"def initialize(self, _): 1 / (not call('{other}', np.ones(1)).exec().error())\n"
        write_python(repository, name, ask + ECHO)
    assert start(MODE).post("a", json_body([1]))[0] == 404


def test_a_stopping_server_loads_for_its_models_and_sends_clients_elsewhere(start, repository):
    write_heavy(repository, 1)
    hold = "wait_for(pb.get_model_dir() + '/../../go')"
    write_python(
        repository, "caller", f"def answer(self, it): {hold}; return call('m1', read(it)).exec()"
    )
    server = start(MODE, "--model-load-thread-count=1")
    running = server.grpc.submit("caller", {"X": floats(1)})
    eventually((repository / "go.waiting").exists)
    (repository / "go.waiting").unlink()
    write_python(repository, "slow", f"def initialize(self, _): {hold}\n{ECHO}")
    waiting = server.grpc.submit("slow", {"X": floats(1)})
    eventually((repository / "go.waiting").exists)
    server.process.terminate()
    eventually(lambda: "stopping" in server.log())
    (repository / "go").touch()
    assert running.result(60).as_numpy("Y") == [2]
    assert "UNAVAILABLE" in str(waiting.exception(60))
    assert server.process.wait(60) == 0


@exceeds("Requests and bytes waiting for")
@pytest.mark.parametrize("flag", ["--max-queue-size=2", "--max-queue-bytes=1000000"])
def test_a_flood_for_one_load_refuses_only_its_own_requests(start, repository, tmp_path, flag):
    for name in ("flooded", "other"):
        write_python(
            repository, name, f"def initialize(self, _): wait_for('{tmp_path}/go')\n{ECHO}"
        )
    server, inputs = start(MODE, flag), {"X": np.zeros(100_000, np.float32)}
    flood = [server.grpc.submit("flooded", inputs) for _ in range(5)]
    eventually(lambda: sum(call.done() for call in flood) == 3)
    assert all(flag.split("=")[0] in str(call.exception()) for call in flood if call.done())
    other = server.grpc.submit("other", inputs)
    eventually(lambda: other.done() or server.states("other") == {None: "LOADING"})
    (tmp_path / "go").touch()
    assert other.exception(60) is None
    assert sum(call.exception(60) is None for call in flood) == 2


@pytest.mark.parametrize("parts", ["steps", "versions"])
def test_two_loads_that_each_fit_do_not_hold_each_others_room(start, repository, parts):
    for name in "ab":
        if parts == "versions":
            folder = write_heavy(repository, 6, 4, name, UNBATCHED + "version_policy { all {} }")
            for version in range(2, 7):
                (folder / str(version)).symlink_to("1")
        else:
            wires = ["X", *"tuvwx", "Y"]
            steps = [f"{name}{at} X={wires[at]} > Y={wires[at + 1]}" for at in range(6)]
            write_ensemble(repository, name, steps)
            for at in range(6):
                write_heavy(repository, 1, 4, f"{name}{at}")
    for _ in range(2):
        server = start(MODE, room_for(6, 4))
        calls = [server.grpc.submit(name, {"X": floats(1)}) for name in "ab"]
        assert [call.result(60).as_numpy("Y") for call in calls] == [7, 7]


@pytest.mark.parametrize(
    "ensembles",
    [
        {"a": "a0 a1 a2 s0 s1 s2", "b": "b0 b1 b2 s0 s1 s2"},
        {"a": "a0 a1 a2 s0 s1 s2", "b": "b0 b1 b2 s2 s1 s0", "c": "c0 s1 c1 c2 s0 s2"},
        {"a": "a0 a1 a2 inner", "b": "b0 b1 b2 inner", "c": "c0 c1 c2 s2 s1 s0"},
    ],
    ids=["two", "three", "nested"],
)
def test_loads_that_share_steps_do_not_hold_each_others_room(start, repository, ensembles):
    for name, steps in (ensembles | {"inner": "s0 s1 s2"}).items():
        steps = steps.split()
        wires = ["X", *"tuvwx"[: len(steps) - 1], "Y"]
        wired = [f"{step} X={wires[at]} > Y={wires[at + 1]}" for at, step in enumerate(steps)]
        write_ensemble(repository, name, wired)
        for step in set(steps) - {"inner"}:
            write_heavy(repository, 1, 4, step)
    for _ in range(3):
        server = start(MODE, room_for(7, 4))
        calls = [server.grpc.submit(name, {"X": floats(1)}) for name in ensembles]
        assert {call.result(60).as_numpy("Y").item() for call in calls} == {7}
