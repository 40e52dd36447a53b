"""Tests the sequence batcher, on one server and in a cluster."""

import json
import os
import signal

import pytest
from clusters import await_workers
from harness import WAIT_SECONDS, despina, eventually, floats, write_model
from limits import exceeds
from pythons import DECOUPLED, reported, streaming, workers, write_ensemble, write_python

START, END = {"sequence_start": True}, {"sequence_end": True}
CONTROLS = """
control_input { name: "START" control { kind: CONTROL_SEQUENCE_START bool_false_true: [0, 1] } }
control_input { name: "READY" control { kind: CONTROL_SEQUENCE_READY fp32_false_true: [-1, 1] } }
control_input { name: "ID" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_STRING } }
"""
# This model sums X for each sequence, and reports its batch. A negative X waits for a file.
SUM = """
totals = {}
def execute(self, requests):
    rows = [[read(it, name).item() for name in ("X", "START", "READY", "ID")] for it in requests]
    for x, starts, ready, key in rows:
        if x < 0:
            wait_for(pb.get_model_dir() + "/go")
        self.totals[key] = x + (0 if starts or ready < 0 else self.totals[key])
    batch = [row[3].decode() for row in rows]
    return [report([self.totals[row[3]], batch, os.getpid()]) for row in rows]
"""


def write_sum(repository, scheduling="", rows=2, idle=60, more=""):
    idle = f"max_sequence_idle_microseconds: {int(idle * 1e6)}"
    config = f"max_batch_size: {rows} sequence_batching {{ {idle} {CONTROLS} {scheduling} }} {more}"
    return write_python(repository, "m", SUM, config, outputs="JSON") / "1"


def submit(server, key, x, **flags):
    return server.grpc.submit("m", {"X": floats([x])}, sequence_id=key, **flags)


def add(server, key, x, **flags):
    return reported(submit(server, key, x, **flags).result(WAIT_SECONDS))


def refusal(server, key, x=1, **flags):
    return str(submit(server, key, x, **flags).exception(WAIT_SECONDS))


def test_direct_keeps_each_sequence_in_its_row(start, repository):
    write_sum(repository, rows=3)
    server = start()
    batches = [add(server, key, 1, **START)[1] for key in ("a", 7, "c")]
    assert batches == [["a"], ["", "7"], ["", "", "c"]]
    assert add(server, 7, 2, **END)[:2] == [3, ["", "7"]]
    assert add(server, "d", 5, **START)[:2] == [5, ["", "d"]]
    assert server.metric("request_success", "m") == 5


@pytest.mark.parametrize(
    "strategy", ["direct { minimum_slot_utilization: 1", "oldest { max_candidate_sequences: 3"]
)
def test_a_batch_waits_for_other_sequences_and_never_has_two_of_one(start, repository, strategy):
    write_sum(repository, f"{strategy} max_queue_delay_microseconds: 600000000 }}")
    server = start()
    with streaming(server) as (client, arrival):
        for key, flags in [("a", START), ("a", {}), ("b", START), ("b", {})]:
            client.async_stream_infer(
                "m", client.tensors({"X": floats([1])}), sequence_id=key, **flags
            )
        assert [reported(arrival())[:2] for _ in range(4)] == [
            [step, ["a", "b"]] for step in (1, 2, 1, 2)
        ]


def test_an_idle_sequence_frees_its_slot_and_its_end_gets_an_error(start, repository):
    write_sum(repository, rows=1, idle=0.3)
    server = start()
    with streaming(server) as (client, arrival):
        inputs = client.tensors({"X": floats([1])})
        client.async_stream_infer("m", inputs, sequence_id=1, **START)
        assert reported(arrival())[0] == 1
        assert add(server, 2, 5, **START, **END)[0] == 5
        client.async_stream_infer("m", inputs, sequence_id=1, **END)
        assert "sequence 1 is not open" in str(arrival())
        client.stop_stream()


@exceeds("Steps waiting for a model that takes sequences")
def test_the_backlog_is_bounded_and_never_keeps_out_an_end(start, repository):
    write_sum(repository, rows=1)
    server = start("--max-queue-size=2")
    add(server, "first", 1, **START)
    assert "timeout expired" in refusal(server, "hurried", timeout=1000, **START)
    waiting = []
    for key in "ab":
        waiting.append(submit(server, key, 2, **START, **END))
        eventually(lambda: server.pending("m") == len(waiting))
    assert "UNAVAILABLE" in refusal(server, "c", **START)
    waiting[0].call.cancel()
    eventually(lambda: server.pending("m") == 1)
    assert add(server, "first", 1, **END)[0] == 2
    assert reported(waiting[1].result(WAIT_SECONDS))[0] == 2
    assert "sequence_id" in refusal(server, 0)


@exceeds("Steps waiting for a model that takes sequences")
@pytest.mark.parametrize("model", ["m", "all"])
@pytest.mark.parametrize("flooder", ["backlogged", "seated"])
@pytest.mark.parametrize("flag", ["--max-queue-size=4", "--max-queue-bytes=16"])
def test_a_sequence_that_fills_the_queue_keeps_out_no_other(
    start, repository, model, flooder, flag
):
    folder = write_sum(repository, rows=1, more="instance_group { count: 2 }")
    write_ensemble(repository, "all", ["m X > JSON"], "max_batch_size: 1", outputs="JSON")
    server = start(flag)

    def step(key, x=1, **flags):
        return server.grpc.submit(model, {"X": floats([x])}, sequence_id=key, **flags)

    for key in ("calm", "seated"):
        step(key, **START).result(WAIT_SECONDS)
    flood = [step(flooder, **START) if flooder == "backlogged" else step(flooder, -1)]
    eventually(lambda: server.pending("m") == 1 or (folder / "go.waiting").exists())
    while not any(call.done() for call in flood):
        before = server.pending("m")
        flood.append(step(flooder))
        eventually(lambda before=before: flood[-1].done() or server.pending("m") > before)
    assert "queue is full" in str(flood[-1].exception())
    assert reported(step("calm").result(WAIT_SECONDS))[0] == 2


def test_a_sequence_is_not_idle_while_its_step_is_on_its_way(start, repository, tmp_path):
    write_sum(repository, rows=2, idle=0.2)
    code = f"""
    def answer(self, request):
        if not request.flags() & 1:
            wait_for("{tmp_path}/go")
        return respond(Y=read(request))
    """
    write_python(repository, "slow", code, "max_batch_size: 1")
    steps = ["slow X > Y", "m X=Y > JSON"]
    write_ensemble(repository, "all", steps, "max_batch_size: 1", outputs="JSON")
    server = start()
    with streaming(server) as (client, arrival):
        for flags in (START, END):
            inputs = client.tensors({"X": floats([1])})
            client.async_stream_infer("all", inputs, sequence_id=1, **flags)
        eventually(lambda: server.metric("request_success", "m") == 1)
        # The third begins only once the second has been idle for the limit, and the first longer.
        add(server, 2, 1, **START)
        add(server, 3, 1, **START)
        (tmp_path / "go").touch()
        assert [reported(arrival())[0] for _ in range(2)] == [1, 2]


def test_a_sequence_that_would_miss_a_step_or_its_state_is_ended(start, repository):
    folder = write_sum(repository)
    server = start()
    running = submit(server, "a", -1, **START)
    eventually((folder / "go.waiting").exists)
    queued = []
    for _ in range(2):
        queued.append(submit(server, "a", 1))
        eventually(lambda: server.pending("m") == len(queued))
    queued[0].call.cancel()
    assert "earlier request of the sequence was cancelled" in str(queued[1].exception(WAIT_SECONDS))
    (folder / "go").touch()
    assert (reported(running.result(WAIT_SECONDS))[0], "not open" in refusal(server, "a")) == (
        -1,
        True,
    )

    add(server, "b", 1, **START)
    os.kill(*workers(server), signal.SIGKILL)
    eventually(lambda: "has a new Python process" in server.log())
    assert "was restarted" in refusal(server, "b")
    assert [add(server, "b", 4, **flags)[0] for flags in (START, END)] == [4, 8]


@pytest.mark.parametrize("engine", ["onnxruntime", "rten"])
def test_implicit_state_begins_from_a_file_and_may_grow(
    start, repository, without_onnxruntime, engine
):
    graph = """(float[b, 1] X, float[b, n] PAST, float[b, 1] SUM)
        => (float[b, m] Y, float[b, m] NEXT, float[b, 1] TOTAL) {
        NEXT = Concat<axis = 1>(PAST, X)  TOTAL = Add(SUM, X)  Y = Mul(NEXT, TOTAL)
    }"""
    config = """max_batch_size: 4 sequence_batching { max_sequence_idle_microseconds: 60000000
        state { input_name: "PAST" output_name: "NEXT" data_type: TYPE_FP32 dims: -1
                initial_state { data_type: TYPE_FP32 dims: 2 data_file: "past" } }
        state { input_name: "SUM" output_name: "TOTAL" data_type: TYPE_FP32 dims: 1 } }
    model_warmup { inputs { key: "X" value { data_type: TYPE_FP32 dims: 1 zero_data: true } } }"""
    folder = write_model(repository, "m", graph, config)
    (folder / "initial_state").mkdir()
    floats(7, 8).tofile(folder / "initial_state/past")
    server = start(env=without_onnxruntime if engine == "rten" else {})
    metadata = server.http.get_model_metadata("m")
    assert [tensor["name"] for tensor in metadata["inputs"] + metadata["outputs"]] == ["X", "Y"]
    with streaming(server) as (client, arrival):
        turns = [(key, step) for step in range(6) for key in range(1, 4) if step >= key - 1]
        for key, step in turns:
            inputs = client.tensors({"X": floats([key])})
            client.async_stream_infer("m", inputs, sequence_id=key, sequence_start=step == key - 1)
        for key, step in turns:
            count = step - key + 2
            assert arrival().as_numpy("Y").tolist() == [
                [factor * key * count for factor in [7, 8, *[key] * count]]
            ]
    assert submit(server, 1, 1, **START).result(WAIT_SECONDS).as_numpy("Y").tolist() == [[7, 8, 1]]


def test_an_iterative_request_comes_again_until_the_model_has_done(start, repository):
    code = """
    left = {}
    def execute(self, requests):
        for request in requests:
            key = request.correlation_id()
            self.left[key] = (read(request).item() if request.flags() & 1 else self.left[key]) - 1
            response = respond(Y=np.float32([self.left[key]]))
            request.get_response_sender().send(response, not self.left[key])
            if self.left[key]:
                request.set_release_flags(pb.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
    """
    write_python(
        repository,
        "m",
        code,
        DECOUPLED + "sequence_batching { iterative_sequence: true "
        "max_sequence_idle_microseconds: 600000000 }",
    )
    server = start()
    for _ in range(2):
        assert server.stream("m", {"X": floats(3)}) == [{"Y": [2]}, {"Y": [1]}, {"Y": [0]}]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('control_input { name: "X" control { int32_false_true: [0, 1] } }', "no other input has"),
        ('control_input { name: "S" control { int32_false_true: [0] } }', "needs two values"),
        ('control_input { name: "S" control { kind: CONTROL_SEQUENCE_CORRID } }', "a data_type"),
        ('state { input_name: "S" data_type: TYPE_FP32 }', "needs an output_name"),
        ("oldest { preferred_batch_size: 9 }", "from 1 to max_batch_size"),
    ],
)
def test_a_faulty_config_is_refused(repository, text, words):
    write_python(repository, "m", config=f"sequence_batching {{ {text} }}")
    result = despina("check", repository)
    assert (result.returncode, words in result.stdout) == (1, True), result.stdout


def test_a_sequence_sticks_to_its_worker_as_workers_and_gateways_come(cluster, repository):
    write_sum(repository, "oldest { max_candidate_sequences: 32 }")
    write_ensemble(repository, "outer", ["m X > JSON"], "max_batch_size: 1", outputs="JSON")
    for name in "ab":
        cluster.worker(name)
    gateway, keys = cluster.gateway(), range(1, 25)
    homes = {key: add(gateway, key, key, **START)[2] for key in keys}
    assert len(set(homes.values())) == 2
    cluster.worker("c")
    other = cluster.gateway()
    await_workers(gateway, 3)
    with streaming(other) as (client, arrival):
        for key in [*keys] * 5:
            client.async_stream_infer("m", client.tensors({"X": floats([1])}), sequence_id=key)
        seen = [reported(arrival())[::2] for _ in range(5 * len(keys))]
    assert seen == [[key + turn, homes[key]] for turn in range(1, 6) for key in keys]
    assert "not open" in refusal(gateway, 99)
    for turn in range(1, 4):
        result = gateway.grpc.infer(
            "outer", {"X": floats([1])}, sequence_id=50, sequence_start=turn == 1
        )
        assert reported(result)[0] == turn


def test_a_sequence_over_nats_keeps_its_worker_without_a_gateway(cluster, repository):
    write_sum(repository)
    for name in "abc":
        cluster.worker(name)
    for turn in range(1, 7):
        parameters = [
            "--parameter=sequence_id=5",
            f"--parameter=sequence_start={json.dumps(turn == 1)}",
        ]
        result = despina("infer", f"--url={cluster.nats.url}", "m", "X=[[1]]", *parameters)
        assert json.loads(json.loads(result.stdout)["outputs"][0]["data"][0])[0] == turn
