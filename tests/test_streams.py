"""Nothing on a gRPC stream starves, and a stream that is not read neither hangs nor grows."""

import queue
import threading
import time

import grpc
import numpy as np
import pytest
from harness import UNBATCHED, WAIT_SECONDS, eventually, floats, identity, message, write_model
from limits import exceeds, held_megabytes
from pythons import DECOUPLED, write_python
from tritonclient.grpc import service_pb2_grpc

MEBIBYTE = 1 << 20
# This model returns as many floats as its input says.
EXPAND = """(int64[1] X) => (float[n] Y) { Y = ConstantOfShape<value = float[1] {1}>(X) }"""
# This model answers each step with the number of steps that its sequence has had.
COUNT_STEPS = """
steps = {}
def answer(self, request):
    key = request.correlation_id()
    starts = request.flags() & pb.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START
    if key == 99:
        wait_for(pb.get_model_dir() + "/go")
    self.steps[key] = 1 if starts else self.steps[key] + 1
    return respond(Y=read(request) + self.steps[key])
"""
TWO_SLOTS = """max_batch_size: 2
sequence_batching {
  max_sequence_idle_microseconds: 600000000 oldest { max_candidate_sequences: 2 }
}"""


class Stream:
    """A gRPC stream that writes what the test gives it, and reads only when the test asks."""

    def __init__(self, server, **options):
        settings = [("grpc.max_receive_message_length", -1), ("grpc.http2.bdp_probe", 0)]
        channel = grpc.insecure_channel(server.address["gRPC"], settings)
        server.cleanup.callback(channel.close)
        self.outbox = queue.Queue()
        self.is_written = threading.Event()
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        self.call = stub.ModelStreamInfer(self.requests(), **options)
        server.cleanup.callback(self.outbox.put, None)

    def requests(self):
        for requests in iter(self.outbox.get, None):
            yield from requests
        self.is_written.set()

    def write(self, requests):
        self.outbox.put(requests)

    def write_all(self, requests):
        """Returns once the server has taken all but what fits in its window."""
        self.write(requests)
        self.outbox.put(None)
        assert self.is_written.wait(WAIT_SECONDS)

    def read_all(self):
        """Returns each answer's id with its size or error, and the call's status."""
        answers = []
        try:
            for answer in self.call:
                size = sum(map(len, answer.infer_response.raw_output_contents))
                answers.append((answer.infer_response.id, answer.error_message or size))
        except grpc.RpcError:
            pass
        return answers, self.call.code()


def step(key, at, count, width=1, **fields):
    request = message("ear", {"X": np.zeros((1, width), np.float32)}, **fields)
    request.parameters["sequence_id"].int64_param = key
    request.parameters["sequence_start"].bool_param = at == 0
    request.parameters["sequence_end"].bool_param = at == count - 1
    return request


def value(answer):
    assert not answer.error_message
    return np.frombuffer(answer.infer_response.raw_output_contents[0], np.float32)[0]


@pytest.fixture
def ear(start, repository):
    write_python(repository, "ear", COUNT_STEPS, TWO_SLOTS)
    return start()


@exceeds("A stream's requests that one model has")
def test_a_sequence_without_a_slot_waits_in_order_and_starves_no_other(ear):
    stream, count = Stream(ear), 1300
    stream.write_all(step(key, at, count) for at in range(count) for key in (1, 2, 3))
    assert [value(response) for response in stream.call] == [
        at + 1 for at in range(count) for _ in range(3)
    ]


def test_answers_with_ids_pass_a_sequence_that_waits_for_their_slot(ear):
    stream = Stream(ear, timeout=WAIT_SECONDS)
    stream.write([step(key, 0, 9, id=f"{key}/0") for key in (1, 2, 3)])
    assert [next(stream.call).infer_response.id for _ in range(2)] == ["1/0", "2/0"]
    for at in range(1, 9):
        stream.write([step(key, at, 9, id=f"{key}/{at}") for key in (3, 1)])
        answer = next(stream.call)
        assert (answer.infer_response.id, value(answer)) == (f"1/{at}", at + 1)
    stream.write_all([])
    assert [value(response) for response in stream.call] == list(range(1, 10))


@exceeds("Data that a gRPC stream holds", megabytes=900)
@pytest.mark.parametrize("unread_floats", [1, 2 * MEBIBYTE])
def test_a_sequence_that_fills_the_stream_while_it_has_no_slot_is_refused(ear, unread_floats):
    stream = Stream(ear)
    stream.write([step(key, 0, 2, width=unread_floats) for key in (1, 2)])
    stream.write(step(3, at, 70, width=MEBIBYTE) for at in range(70))
    stream.write_all([step(key, 1, 2) for key in (1, 2)])
    answers = list(stream.call)
    assert [value(answer) for answer in answers[:2] + answers[-2:]] == [1, 1, 2, 2]
    assert "has no slot for the sequence" in answers[2].error_message
    assert all(answer.error_message for answer in answers[2:-2])


def test_a_sequence_that_has_a_slot_and_is_slow_is_only_slowed_down(ear):
    stream = Stream(ear)
    stream.write([step(1, 0, 2)])
    next(stream.call)
    stream.write(step(99, at, 70, width=MEBIBYTE) for at in range(70))
    settled(lambda: held_megabytes(ear.process.pid))
    (ear.repository / "ear/1/go").touch()
    stream.write([step(1, 1, 2)])
    assert [value(next(stream.call)) for _ in range(71)] == [*range(1, 71), 2]


def test_a_reader_gets_a_batch_of_answers_that_is_larger_than_the_limit(start, repository):
    widen = "(float[b, n] X) => (float[b, m] Y) <int64[2] k = {1, 5242880}> { Y = Expand(X, k) }"
    batching = "max_batch_size: 16 dynamic_batching { max_queue_delay_microseconds: 60000000 }"
    write_model(repository, "m", widen, batching)
    stream = Stream(start())
    stream.write_all([message("m", {"X": floats([1])})] * 16)
    assert stream.read_all() == ([("", 20 * MEBIBYTE)] * 16, grpc.StatusCode.OK)


def test_a_model_that_is_loading_holds_up_no_other_on_its_stream(start, repository, tmp_path):
    write_model(repository, "echo", identity(), UNBATCHED)
    gate = tmp_path / "gate"
    slow = f"def initialize(self, args): wait_for('{gate}')\n"
    write_python(repository, "slow", slow + "def answer(self, it): return respond(Y=read(it))")
    server = start("--model-control-mode=on-demand", "--load-model=echo")
    stream = Stream(server)
    stream.write_all([message(name, {"X": floats(1)}, id=name) for name in ("slow", "echo")])
    eventually(lambda: server.metric("request_success", "echo") == 1)
    gate.touch()
    assert stream.read_all() == ([("slow", 4), ("echo", 4)], grpc.StatusCode.OK)


@exceeds("Data that a gRPC stream holds", megabytes=450)
@pytest.mark.parametrize("count", [230, 1000])
def test_a_client_that_writes_before_it_reads_is_answered_or_refused(start, repository, count):
    write_model(repository, "echo", identity(), UNBATCHED)
    server = start()
    stream, x = Stream(server), np.zeros(MEBIBYTE // 4, np.float32)
    stream.write_all(message("echo", {"X": x}, id=str(at)) for at in range(count))
    answers, code = stream.read_all()
    assert answers == [(str(at), MEBIBYTE) for at in range(len(answers))]
    if count < 256:
        assert (len(answers), code) == (count, grpc.StatusCode.OK)
    else:
        assert (250 <= len(answers) <= 260, code) == (True, grpc.StatusCode.RESOURCE_EXHAUSTED)
        assert f"its first {len(answers)} requests; read while" in stream.call.details()


def expand(mebibytes):
    return message("expand", {"X": np.int64([mebibytes * MEBIBYTE // 4])})


def settled(read):
    """Waits until a count has risen and then stayed the same for a while, and returns it."""
    counts = [0]
    eventually(lambda: counts.append(read()) or (counts[-1] and counts[-50:] == counts[-1:] * 50))
    return counts[-1]


@exceeds("Data that a gRPC stream holds", megabytes=450)
def test_requests_wait_while_their_large_answers_would_go_unread(start, repository):
    write_model(repository, "expand", EXPAND, UNBATCHED)
    server = start()
    stream = Stream(server)
    stream.write([expand(16)])
    next(stream.call)
    stream.write_all([expand(16)] * 60)
    assert settled(lambda: server.metric("request_success", "expand")) <= 18
    assert stream.read_all() == ([("", 16 * MEBIBYTE)] * 60, grpc.StatusCode.OK)


@exceeds("Data that a gRPC stream holds", megabytes=500)
def test_answers_that_are_larger_than_expected_and_unread_become_errors(
    start, repository, tmp_path
):
    gate = tmp_path / "gate"
    grow = f"""
    def answer(self, it):
        read(it)[0] and wait_for('{gate}')
        return respond(Y=np.ones(read(it)[0], np.float32))"""
    write_python(repository, "expand", grow, inputs="X:INT64")
    write_model(repository, "other", EXPAND, UNBATCHED)
    server = start()
    stream = Stream(server)
    stream.write([expand(0)])
    next(stream.call)
    # This answer goes unread for over a second before the others come.
    stream.write([message("other", {"X": np.int64([MEBIBYTE])})])
    eventually(lambda: server.metric("request_success", "other"))
    stream.write_all([expand(16)] * 60)
    eventually(lambda: server.pending("expand") == 59)
    time.sleep(1.5)
    gate.touch()
    eventually(lambda: server.metric("request_success", "expand") == 61)
    outcomes = [outcome for _, outcome in stream.read_all()[0][1:]]
    assert (outcomes[:15], len(outcomes)) == ([16 * MEBIBYTE] * 15, 60)
    assert "read while you write" in outcomes[20]


@exceeds("A request's unread responses", megabytes=600)
def test_unread_decoupled_requests_share_their_streams_limit(start, repository):
    endless = """
    def execute(self, requests):
        for request in requests:
            threading.Thread(target=self.send, args=[request.get_response_sender()]).start()
    def send(self, sender):
        for _ in range(4):
            sender.send(respond(Y=np.ones(1 << 18, np.float32)))
        sender.send(flags=FINAL)"""
    write_python(repository, "m", endless, DECOUPLED)
    server = start()
    stream = Stream(server)
    stream.write_all([message("m", {"X": floats(0)})] * 100)
    assert settled(lambda: held_megabytes(server.process.pid)) < 300
    assert stream.read_all() == ([("", MEBIBYTE)] * 400, grpc.StatusCode.OK)


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_a_stream_may_be_compressed_both_ways(start, repository, compression):
    write_model(repository, "echo", identity(), UNBATCHED)
    server = start("--grpc-infer-response-compression-level=low")
    stream = Stream(server, compression=compression)
    inputs = [np.arange(count, dtype=np.float32) for count in (3, 500_000, 5000)]
    stream.write_all([message("echo", {"X": x}) for x in inputs])
    outputs = [answer.infer_response.raw_output_contents[0] for answer in stream.call]
    assert outputs == [x.tobytes() for x in inputs]


def test_a_request_that_its_model_never_gets_is_answered_in_its_turn(start, repository):
    held = """
def answer(self, request):
    wait_for(pb.get_model_dir() + "/go")
    return respond(Y=read(request))
"""
    gates = [repository / name / "1/go" for name in "ab"]
    for name in "ab":
        write_python(repository, name, held)
    requests = [message(name, {"X": floats(1)}, id=str(at)) for at, name in enumerate("aab")]
    requests[1].model_version = "9"
    with grpc.insecure_channel(start().address["gRPC"]) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        responses = stub.ModelStreamInfer(iter(requests), WAIT_SECONDS)
        eventually(gates[1].with_suffix(".waiting").exists)
        for gate in gates:
            gate.touch()
        answers = [
            (response.infer_response.id, bool(response.error_message)) for response in responses
        ]
    assert answers == [("0", False), ("1", True), ("2", False)]
