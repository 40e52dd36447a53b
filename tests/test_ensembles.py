"""Tests ensembles: their graphs, their streams, and steps whose models load and unload."""

import json
import re

import numpy as np
import pytest
from harness import (
    UNBATCHED,
    WAIT_SECONDS,
    despina,
    eventually,
    floats,
    identity,
    times,
    write_model,
)
from pythons import COUNT, DECOUPLED, reported, texts, write_ensemble, write_python
from tritonclient.utils import InferenceServerException

EXPLICIT = "--model-control-mode=explicit"
ADD = "(float[n] A, float[n] B) => (float[n] Y) { Y = Add(A, B) }"
# This model waits until the file that X names exists, or until it is cancelled.
WAIT = """
def answer(self, request):
    path = read(request).item().decode()
    open(f"{path}.waiting", "w").close()
    while not os.path.exists(path) and not request.is_cancelled():
        time.sleep(0.005)
    open(f"{path}.left", "w").close()
    return respond(Y=np.float32([1]))
"""
MAYBE = """
def answer(self, request):
    given = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
    return respond(**{"Y": given["B"]} if "B" in given else {})
"""
SEEN = """
def answer(self, request):
    names = ["request_id", "parameters", "timeout", "correlation_id"]
    return report([getattr(request, name)() for name in names])
"""


def populate(repository):
    for factor in (2, 3, 5):
        write_model(repository, f"x{factor}", times(factor), UNBATCHED)
    write_model(repository, "add", ADD, UNBATCHED)
    write_model(repository, "rows", identity(dims="b, n"), "max_batch_size: 4")
    write_python(repository, "count", COUNT, DECOUPLED)
    write_python(repository, "maybe", MAYBE, inputs="A B?")
    write_python(repository, "seen", SEEN, outputs="JSON")
    for name in "ab":
        write_python(repository, f"wait_{name}", WAIT, inputs="X:STRING")
    fan = ["x2 X > Y=A", "x3 X=A > Y=B", "x5 X > Y=C", "add A=B B=C > Y=D"]
    write_ensemble(repository, "fan", fan, outputs="A B C D")
    write_ensemble(repository, "nested", ["seen X=D > JSON", "fan X > D"], outputs="JSON D")
    both = ["wait_a X=A > Y=a", "wait_b X=B > Y=b", "add A=a B=b > Y"]
    write_ensemble(repository, "both", both, inputs="A:STRING B:STRING")
    write_ensemble(repository, "unbatched", ["rows X > Y=a", "x2 X=a > Y"])
    write_ensemble(repository, "batched", ["x2 X > Y"], "max_batch_size: 2")
    write_ensemble(
        repository, "loose", ["maybe A B > Y", "x2 X=Y > Y=Z"], inputs="A B?", outputs="Y Z"
    )
    stream = ["count X > Y=n", "x2 X=n > Y=even", "add A=even B=n > Y=t", "add A=t B=X > Y"]
    write_ensemble(repository, "stream", stream, outputs="Y n")
    write_ensemble(repository, "twice", ["stream X > n", "count X=n > Y"])
    write_ensemble(repository, "apart", ["count X > Y=A", "count X > Y=B"], outputs="A B")


def test_only_the_steps_that_the_outputs_need_run(server):
    def counts():
        return np.array([server.metric("count", model) for model in ("x2", "x3", "x5", "add")])

    for outputs, ran in [("AC", [1, 0, 1, 0]), ("B", [1, 1, 0, 0]), ("DA", [1, 1, 1, 1])]:
        before = counts()
        result = server.grpc.infer("fan", {"X": floats(1)}, outputs=server.grpc.wanted(*outputs))
        values = {
            output.name: result.as_numpy(output.name).item()
            for output in result.get_response().outputs
        }
        assert values == {name: {"A": 2, "B": 6, "C": 5, "D": 11}[name] for name in outputs}
        assert (counts() - before).tolist() == ran


def test_a_nested_step_gets_what_the_request_carries(client):
    options = {"request_id": "r", "parameters": {"a": 1}, "timeout": 9_000_000, "sequence_id": 4}
    result = client.infer("nested", {"X": floats(1)}, **options)
    assert (reported(result), result.as_numpy("D")) == (["r", '{"a":1}', 9_000_000, 4], 11)


def test_steps_run_together_and_a_cancellation_reaches_each(server, tmp_path):
    before = server.metric("count", "add")
    future = server.grpc.submit("both", {name: texts(tmp_path / name) for name in "AB"})
    eventually(lambda: len(list(tmp_path.glob("*.waiting"))) == 2)
    future.call.cancel()
    eventually(lambda: len(list(tmp_path.glob("*.left"))) == 2)
    assert server.grpc.infer("both", {name: texts(tmp_path) for name in "AB"}).as_numpy("Y") == 2
    assert server.metric("count", "add") == before + 1


def test_priority_and_timeout_reach_a_steps_queue(start, repository, tmp_path):
    policy = "priority_levels: 2 default_priority_level: 2"
    policy += " default_queue_policy { allow_timeout_override: true }"
    write_python(repository, "wait", WAIT, f"dynamic_batching {{ {policy} }}", inputs="X:STRING")
    write_ensemble(repository, "m", ["wait X > Y"], inputs="X:STRING")
    server = start()
    server.grpc.submit("m", {"X": texts(tmp_path / "a")})
    eventually((tmp_path / "a.waiting").exists)
    with pytest.raises(InferenceServerException, match="timeout expired"):
        server.grpc.infer("m", {"X": texts(tmp_path / "b")}, timeout=1000)
    for count, (name, priority) in enumerate([("low", 2), ("high", 1)], 1):
        server.grpc.submit("m", {"X": texts(tmp_path / name)}, priority=priority)
        eventually(lambda count=count: server.pending("wait") == count)
    (tmp_path / "a").touch()
    eventually((tmp_path / "high.waiting").exists)
    assert not (tmp_path / "low.waiting").exists()


def test_a_batch_of_one_comes_and_goes_between_steps(server):
    assert server.grpc.y("unbatched", floats(1, 2)).tolist() == [2, 4]
    assert server.grpc.y("batched", floats([1, 2])).tolist() == [[2, 4]]


def test_what_is_left_out_stays_out_or_is_named(server):
    assert server.grpc.infer("loose", {"A": floats(1), "B": floats(2)}).as_numpy("Z") == 4
    result = server.grpc.infer("loose", {"A": floats(1)}, outputs=server.grpc.wanted("Y"))
    assert not result.get_response().outputs
    with pytest.raises(InferenceServerException, match="'maybe' left out tensor 'Y', which 'x2'"):
        server.grpc.infer("loose", {"A": floats(1)})


def test_streams_keep_their_order_through_forks_joins_and_other_streams(server):
    def responses(model, count):
        return server.stream(model, {"X": floats(count)}, enable_empty_final_response=True)[:-1]

    assert responses("stream", 500) == [{"Y": [3 * n + 500], "n": [n]} for n in range(500)]
    assert responses("stream", 0) == []
    assert responses("twice", 90) == [{"Y": [at]} for n in range(90) for at in range(n)]
    assert sorted(map(json.dumps, responses("apart", 1))) == ['{"A": [0.0]}', '{"B": [0.0]}']


def test_an_output_that_a_model_keeps_and_changes_is_not_changed_for_the_next_step(
    start, repository, tmp_path
):
    keep = """
    def answer(self, request):
        if hasattr(self, "kept"):
            self.kept += 1
        else:
            self.kept = read(request)
        return respond(Y=self.kept)
    """
    write_python(repository, "keep", keep)
    write_python(repository, "wait", WAIT, inputs="X:STRING")
    write_ensemble(
        repository, "m", ["keep X > Y", "wait X=P > Y=W"], inputs="X P:STRING", outputs="Y W"
    )
    server, x = start(), np.zeros(100_000, np.float32)
    future = server.grpc.submit("m", {"X": x, "P": texts(tmp_path / "go")})
    eventually(lambda: server.metric("count", "keep"))
    assert server.grpc.y("keep", x)[0] == 1
    (tmp_path / "go").touch()
    assert not future.result(WAIT_SECONDS).as_numpy("Y").any()


def test_an_ensemble_follows_its_steps(start, repository):
    write_model(repository, "step", times(2), UNBATCHED)
    write_model(repository, "own", times(1), UNBATCHED)
    write_ensemble(repository, "inner", ["step X > Y=a", "own X=a > Y"])
    cached = "response_cache { enable: true }"
    (write_ensemble(repository, "outer", ["inner X > Y"], cached) / "1").rmdir()
    server = start(
        EXPLICIT, "--load-model=own", "--load-model=outer", "--cache-config=local,size=9999"
    )

    def ready():
        return [
            model
            for model in ("step", "own", "inner", "outer")
            if server.grpc.is_model_ready(model)
        ]

    assert server.grpc.y("outer", floats(1)) == 2
    server.grpc.unload_model("outer", unload_dependents=True)
    assert ready() == ["own"]
    server.http.load_model("outer")
    assert server.grpc.y("outer", floats(1)) == 2
    write_model(repository, "step", times(3), UNBATCHED, version=2)
    server.grpc.load_model("step")
    assert server.grpc.y("outer", floats(1)) == 3
    server.grpc.unload_model("step")
    assert ready() == ["own"]
    with pytest.raises(InferenceServerException, match="'step' has been unloaded"):
        server.grpc.y("inner", floats(1))
    server.grpc.load_model("step")
    assert server.grpc.y("outer", floats(1)) == 3
    write_ensemble(repository, "inner", ["outer X > Y"])
    with pytest.raises(InferenceServerException, match="form a cycle"):
        server.grpc.load_model("inner")
    assert server.grpc.y("outer", floats(1)) == 3


FAULTS = {
    "cycle": (
        ["add A=X B=b > Y", "x2 X=Y > Y=b"],
        r":5:\d+: the steps 'add'.*'x2' wait for each other",
    ),
    "absent": (["x22 X > Y"], r"step 'x22' cannot run"),
    "itself": (["itself X > Y"], "form a cycle, 'itself' -> 'itself'"),
    "type": (
        ["wait_a X > Y"],
        "'X' of 'type' is TYPE_FP32, but feeds 'X' of 'wait_a', which is TYPE_STRING",
    ),
    "unfed": (["add A=X > Y"], "'add' needs input 'B'"),
    "unknown": (["x2 X=Z > Y"], "no input and no step gives tensor 'Z'"),
    "name": (["x2 X > Z=Y"], "'x2' has no output 'Z'"),
    "again": (["x2 X > Y", "x3 X > Y"], "tensor 'Y' is an input or another step's output"),
    "paired": (["count X > Y=a", "count X > Y=b", "add A=a B=b > Y"], "cannot be paired"),
}


def test_faults_are_found_by_check_and_at_load(start, repository):
    populate(repository)
    assert despina("check", repository).returncode == 0
    for name, (steps, _) in FAULTS.items():
        write_ensemble(repository, name, steps)
    server = start(EXPLICIT)
    for name, (_, words) in FAULTS.items():
        result = despina("check", repository / name)
        assert (result.returncode, bool(re.search(words, result.stdout))) == (1, True), (
            result.stdout
        )
        with pytest.raises(InferenceServerException, match=words):
            server.grpc.load_model(name)
