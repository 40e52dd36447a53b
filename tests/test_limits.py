"""Each limit refuses quickly and by name, on a server whose memory is capped."""

import contextlib
import gzip
import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import http2
import numpy as np
import pytest
from harness import (
    UNBATCHED,
    WAIT_SECONDS,
    eventually,
    floats,
    identity,
    json_body,
    message,
    write_model,
)
from http2 import DATA, OPENING, frame, grpc_call
from limits import exceeds
from llms import user, write_reciter
from pythons import streaming, write_python
from tritonclient.utils import InferenceServerException

# The allocator's usual first reservation would use up the cap, and hold nothing.
CAPPED = {"launcher": ["prlimit", f"--data={1 << 30}"], "env": {"MIMALLOC_ARENA_RESERVE": "32MiB"}}
INFER, CHAT = "/v2/models/echo/infer", "/v1/chat/completions"


@pytest.fixture
def capped(start, repository):
    write_model(repository, "echo", identity(), UNBATCHED)
    write_reciter(repository / "m/1", "1abc</s>")
    return lambda *flags: start("--threads=2", *flags, **CAPPED)


def head(length, path=INFER):
    return f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {length}\r\n\r\n".encode()


def rest(connection):
    """Returns all that a connection receives before the server closes it."""
    parts = []
    with contextlib.suppress(ConnectionError):
        while part := connection.recv(1 << 20):
            parts.append(part)
    return b"".join(parts)


@exceeds(
    "An HTTP body, also",
    "An HTTP body other than",
    "Dimensions of a tensor",
    "Nesting of JSON",
    "Tensors, or parameters",
    megabytes=900,
)
def test_requests_that_are_too_much_in_any_way(capped):
    server = capped("--trust-request-chat-template", "--grpc-max-message-size=1000000")
    chat = {"model": "m", "messages": user("1")}
    tensor = json_body([1])["inputs"][0]
    bomb = gzip.compress(bytes(64 << 20)) * 64
    schema = {"properties": {str(at): {} for at in range(10_001)}}
    loop = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}"
    for path, body, expected in [
        (INFER, bomb, "once decompressed"),
        (CHAT, bomb, "once decompressed"),
        (CHAT, bytes(17 << 20), "limit of 16777216"),
        ("/v2/logging", bytes(70_000), "at most 65536"),
        (INFER, b'{"x":' + b"[" * 1_000_000, "100"),
        (CHAT, b'{"x":' + b"[" * 1_000_000, "recursion limit"),
        (INFER, json_body([1], shape=[1 << 40]), "1099511627776"),
        (INFER, json_body([1], shape=[1 << 40] * 2), "more elements than"),
        (INFER, json_body([1], shape=[1] * 65), "64"),
        (INFER, {"inputs": [tensor] * 65_537}, "65536"),
        (INFER, json_body([1], parameters=dict.fromkeys(map(str, range(65_537)), 1)), "65536"),
        (INFER, bytes((256 << 20) + 1), "limit of 268435456"),
        (CHAT, chat | {"n": 129}, "128"),
        (CHAT, chat | {"stop": ["a"] * 65}, "64"),
        (CHAT, chat | {"messages": user("1" * 5_000_000)}, "512"),
        (CHAT, chat | {"guided_json": schema}, "10000"),
        (CHAT, chat | {"guided_regex": "a" * (2 << 20)}, "1048576"),
        (CHAT, chat | {"chat_template": loop}, "template"),
        (CHAT, chat | {"chat_template": "{{ 'a' * 2000000000 }}"}, "template"),
    ]:
        status, answer = server.request(
            "POST", path, body, {"Content-Encoding": "gzip"} if body is bomb else {}
        )
        assert (status, expected in answer.decode()) == (400, True), (expected, answer[:300])
    with pytest.raises(InferenceServerException, match="1000000"):
        server.grpc.y("echo", np.zeros(300_000, np.float32))
    claim = server.socket()
    claim.sendall(head(1 << 40)[:-2] + b"Expect: 100-continue\r\n\r\n")
    assert b"--http-max-input-size" in claim.recv(4096)
    region = server.region(8, register=False)
    for at in range(4096):
        server.grpc.register_system_shared_memory(str(at), region.key, 8)
    with pytest.raises(InferenceServerException, match="4096"):
        server.grpc.register_system_shared_memory("more", region.key, 8)
    assert server.post("echo", json_body([1]))[0] == 200


@exceeds("Requests that no model has yet")
def test_bodies_that_never_end_cannot_fill_memory(capped):
    server = capped(f"--max-incoming-bytes={64 << 20}")
    part, senders = bytes(30 << 20), [server.socket() for _ in range(50)]
    for sender in senders:
        sender.sendall(head(len(part) + 1) + part)
    assert server.resources()["megabytes"] < 250
    assert server.post("echo", json_body([1]))[0] == 200
    with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*--max-incoming-bytes"):
        server.grpc.y("echo", np.zeros(5_000_000, np.float32))
    answers = [sender.sendall(b" ") or sender.recv(4096) for sender in senders]
    assert sum(b" 503 " in answer and b"--max-incoming-bytes" in answer for answer in answers) == 48
    assert server.grpc.y("echo", np.ones(20_000_000, np.float32))[-1] == 1


@exceeds("Connections to a port")
def test_connections_beyond_the_limit_are_told(capped):
    server = capped("--max-connections=2")
    held = [server.socket(service) for service in ("HTTP", "gRPC") for _ in range(2)]
    status, answer = server.post("echo", json_body([1]))
    assert (status, "--max-connections" in answer["error"]) == (503, True)
    with pytest.raises(InferenceServerException, match="--max-connections"):
        server.grpc.y("echo", floats(1))
    # The connections that are being refused send nothing, so each keeps its place for a while.
    crowd = [server.socket() for _ in range(300)]
    assert rest(crowd[-1]) == b""
    held[0].close()

    def is_served():
        # Until the server has seen that one close, a new connection is dropped like the last.
        with contextlib.suppress(ConnectionError):
            return server.post("echo", json_body([1]))[0] == 200

    eventually(is_served)


@exceeds("Time for a handshake", "Time to send", "Time to read", "Time with no call")
def test_slow_and_idle_clients_are_let_go_and_a_slow_model_is_not(capped):
    server = capped("--client-timeout-secs=1", "--idle-timeout-secs=2")
    idle = server.resources()["descriptors"]
    silent = [server.socket(service) for service in ("HTTP", "gRPC", "Metrics")]
    headers, body, deaf, done = (server.socket() for _ in range(4))
    body.sendall(head(100) + b"{")
    done.sendall(b"GET /v2 HTTP/1.1\r\n\r\n")
    deaf.sendall(
        head(40_000_000)[:-2] + b"Inference-Header-Content-Length: 0\r\n\r\n" + bytes(40_000_000)
    )
    headers.sendall(b"GET /v2 HTTP/1.1\r\n\r\n")

    def trickle():
        while True:
            headers.sendall(b"G")
            time.sleep(0.1)

    with pytest.raises(ConnectionError):
        trickle()
    assert b"--client-timeout-secs" in rest(body)
    assert b" 200 " in rest(done)
    assert all(len(rest(connection)) < 200 for connection in silent)
    eventually(lambda: server.resources()["descriptors"] <= idle)
    assert 0 < len(rest(deaf)) < 40_000_000


def grpc_refusal(server, wire, method="ModelInfer", **options):
    with grpc.insecure_channel(server.address["gRPC"]) as channel:
        call = channel.unary_unary(f"/inference.GRPCInferenceService/{method}")
        error = call.future(wire, WAIT_SECONDS, **options).exception()
        return f"{error.code().name} {error.details()}"


def field(number, value):
    """Encodes a protobuf field that holds bytes, with its length in four bytes."""
    length = [len(value) >> shift & 0x7F | 0x80 * (shift < 21) for shift in (0, 7, 14, 21)]
    return bytes([number << 3 | 2, *length]) + value


@exceeds("A gRPC message, also", "A gRPC message other than")
def test_grpc_messages_that_are_too_large(capped):
    server = capped("--grpc-max-message-size=1000000")
    large = message("echo", {"X": np.zeros(300_000, np.float32)}).SerializeToString()
    for method in ("ModelInfer", "ModelStreamInfer", "RepositoryModelLoad"):
        for compression, code in [(None, "OUT_OF_RANGE"), (grpc.Compression.Gzip, "EXHAUSTED")]:
            refusal = grpc_refusal(server, large, method, compression=compression)
            assert code in refusal
            assert "--grpc-max-message-size" in refusal
    assert "65536" in grpc_refusal(server, field(1, bytes(70_000)), "ModelMetadata")


@exceeds("A gRPC message's bytes outside")
def test_small_grpc_fields_that_would_decode_to_much_are_refused_first(capped):
    server = capped()
    for wire, expected in [
        (field(3, bytes(129 << 20)), "134217728 bytes outside"),
        (b"\x2a\x00" * 131_073, "at most 131072"),
        (field(5, field(5, b"\x42\x00" * 9_000_000)), "once decoded"),
        (field(5, field(3, bytes(34_000_000))), "once decoded"),
        (field(5, b"\x22\x00" * 2_000_000), "once decoded"),
    ]:
        refusal = grpc_refusal(server, wire)
        assert refusal.startswith("INVALID_ARGUMENT")
        assert expected in refusal


@exceeds("Requests that no model has yet", megabytes=300)
@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_what_compressed_requests_grow_to_is_counted(start, repository, protocol):
    write_model(repository, "sum", "(float[n] X) => (float[1] Y) { Y = ReduceSum(X) }", UNBATCHED)
    server = start(
        "--threads=1", *(f"--max-{budget}-bytes={32 << 20}" for budget in ("incoming", "queue"))
    )
    # Each request has 16 MB, of which the server must look at every byte.
    body = gzip.compress(b'{"inputs": [' + b" " * 16_000_000 + b"]}")
    wire = field(5, field(5, field(6, bytes(16_000_000))))

    def send(_):
        if protocol == "grpc":
            return grpc_refusal(server, wire, compression=grpc.Compression.Gzip)
        return server.post("sum", body, {"Content-Encoding": "gzip"})[1]["error"]

    with ThreadPoolExecutor(32) as pool:
        answers = list(pool.map(send, range(32)))
    assert "--max-incoming-bytes" not in send(0)
    assert all("--max-incoming-bytes" in answer or answer == send(0) for answer in set(answers))


@exceeds("Requests of up to 64 KiB", megabytes=700)
def test_small_messages_that_never_end_cannot_fill_memory(capped):
    server = capped()
    client = server.socket("gRPC")
    part = frame(DATA, 0, 0, b"\0" + (61_000).to_bytes(4) + bytes(60_000))
    frames = http2.handshake(client)
    for first in range(1, 10_000, 200):
        for stream in range(first, first + 200, 2):
            client.sendall(
                grpc_call(stream, "ModelInfer") + part[:5] + stream.to_bytes(4) + part[9:]
            )
        # Waiting for each answer keeps this client within its window.
        client.sendall(frame(http2.PING, 0, 0, bytes(8)))
        kinds = list(iter(lambda: next(frames)[0], http2.PING))
        if http2.HEADERS in kinds:
            break
    assert 8000 < first < 9900
    assert server.post("echo", json_body([1]))[0] == 200


@exceeds("Connections to all ports")
def test_a_crowd_at_one_port_leaves_descriptors_for_the_others(start, repository):
    write_model(repository, "echo", identity(), UNBATCHED)
    server = start("--model-control-mode=explicit", launcher=["prlimit", "--nofile=256:256"])
    for _ in range(400):
        server.socket("gRPC")
    eventually(lambda: "ulimit -n" in server.log())
    server.http.load_model("echo")
    assert server.post("echo", json_body([1]))[0] == 200
    assert server.metric("request_success", "echo") == 1
    crowd = [server.socket() for _ in range(12)]
    crowd[8].sendall(b"GET /v2 HTTP/1.1\r\n\r\n")
    assert b"ulimit -n" in rest(crowd[8])


def ask_without_reading(server, size):
    """Returns a connection on which an unread answer of about the given size is waiting."""
    reader = server.cleanup.enter_context(socket.socket())
    reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    host, port = server.address["HTTP"].split(":")
    reader.connect((host, int(port)))
    headers = b"Inference-Header-Content-Length: 0\r\nConnection: close\r\n\r\n"
    reader.sendall(head(size)[:-2] + headers + bytes(size))
    assert select.select([reader], [], [], WAIT_SECONDS)[0]
    return reader


@exceeds("Answers that wait to be read", "Unread answers")
@pytest.mark.parametrize(("limit", "kept"), [(10 << 20, 1), (320 << 20, 2)])
def test_connections_that_leave_too_much_unread_are_closed(capped, limit, kept):
    server = capped(f"--max-outgoing-bytes={limit}")
    size = 16_000_000
    readers = [ask_without_reading(server, size) for _ in range(8)]
    eventually(lambda: server.log().count("--max-outgoing-bytes") == 8 - kept)
    assert server.post("echo", json_body([1]))[0] == 200
    assert sum(len(rest(reader)) > size for reader in readers) == kept


@exceeds("Answers that wait to be read")
@pytest.mark.parametrize("method", ["ModelInfer", "ModelStreamInfer"])
def test_unread_grpc_answers_count_too_even_on_one_connection(capped, method):
    server = capped(f"--max-outgoing-bytes={16 << 20}")
    wire = message("echo", {"X": np.zeros(50_000, np.float32)}).SerializeToString()
    wire = b"\0" + len(wire).to_bytes(4) + wire
    client = server.socket("gRPC")
    http2.handshake(client)
    for stream in range(1, 40, 2):
        client.sendall(grpc_call(stream, method) + frame(DATA, http2.END_STREAM, stream, wire))
    eventually(lambda: "--max-outgoing-bytes" in server.log())


def test_answers_that_are_held_for_their_order_do_not_make_a_client_slow(capped, repository):
    wait = "def answer(self, it): wait_for(pb.get_model_dir() + '/go'); return respond(Y=read(it))"
    folder = write_python(repository, "slow", wait)
    server = capped(f"--max-outgoing-bytes={16 << 20}")
    with streaming(server) as one, streaming(server) as other:
        for client, _ in (one, other):
            for model, count in [("slow", 1), ("echo", 1 << 20)]:
                client.async_stream_infer(model, client.tensors({"X": np.ones(count, np.float32)}))
        eventually(lambda: server.metric("request_success", "echo") == 2)
        time.sleep(3)
        (folder / "1/go").touch()
        for _, arrivals in (one, other):
            assert [arrivals().as_numpy("Y").size for _ in range(2)] == [1, 1 << 20]


@exceeds("An HTTP request's headers")
def test_too_many_headers_or_too_long_ones(capped):
    server = capped()
    for headers in (b"a: b\r\n" * 101, b"a: " + b"b" * 600_000 + b"\r\n"):
        client = server.socket()
        with contextlib.suppress(ConnectionError):
            client.sendall(b"GET /v2 HTTP/1.1\r\n" + headers + b"\r\n")
        assert b" 431 " in client.recv(100)
    with pytest.raises(InferenceServerException, match=r"431|metadata"):
        server.grpc.is_server_live(headers={"a": "b" * 17_000})
    assert server.grpc.is_server_live(headers={"a": "b" * 7000})


@exceeds("Calls on a gRPC connection")
def test_a_client_is_told_how_many_calls_it_may_have_and_held_to_that(capped):
    client = capped().socket("gRPC")
    client.sendall(OPENING + b"".join(grpc_call(at, "ModelInfer") for at in range(1, 2 * 8193, 2)))
    frames = http2.frames(client.makefile("rb"))
    settings = next(payload for kind, _, _, payload in frames if kind == http2.SETTINGS)
    assert b"\0\x03" + (8192).to_bytes(4) in settings
    reset = next((stream, payload) for kind, _, stream, payload in frames if kind == http2.RESET)
    refused_stream = (7).to_bytes(4)
    assert reset == (2 * 8193 - 1, refused_stream)


@exceeds("Classes in an output", "Files in a load call")
def test_too_many_classes_or_files(capped):
    server = capped("--model-control-mode=explicit", "--load-model=echo")
    top = [server.grpc.module.InferRequestedOutput("Y", class_count=1_000_001)]
    with pytest.raises(InferenceServerException, match="at most 1000000"):
        server.grpc.y("echo", np.zeros(1_000_001, np.float32), outputs=top)
    files = {f"file:1/{at}": b"x" for at in range(4097)}
    for client in (server.grpc, server.http):
        with pytest.raises(InferenceServerException, match="at most 4096"):
            client.load_model("other", config="{}", files=files)
    numbers = b'{"parameters": {"config": [' + b"0," * 8_000_000 + b"0]}}"
    assert "must be a string" in server.call("/v2/repository/models/x/load", numbers)[1]["error"]


def test_a_call_outlasts_the_time_limits_and_an_idle_channel_comes_back(start, repository):
    write_python(
        repository,
        "slow",
        "def answer(self, it): time.sleep(read(it).item()); return respond(Y=read(it))",
    )
    server = start("--client-timeout-secs=1", "--idle-timeout-secs=1")
    call = server.grpc.submit("slow", {"X": floats(3)})
    assert server.post("slow", json_body([0]))[0] == 200
    assert call.result(60).as_numpy("Y") == [3]
    busy = server.resources()["descriptors"]
    eventually(lambda: server.resources()["descriptors"] < busy)
    assert server.grpc.y("slow", floats(0)) == [0]


def test_a_slow_reader_that_keeps_reading_gets_its_whole_answer(capped):
    reader, size = capped("--client-timeout-secs=1").socket(), 12_000_000
    reader.sendall(
        head(size)[:-2]
        + b"Inference-Header-Content-Length: 0\r\nConnection: close\r\n\r\n"
        + bytes(size)
    )
    begun = [time.sleep(0.1) or len(reader.recv(50_000)) for _ in range(25)]
    assert sum(begun) + len(rest(reader)) > size


def test_a_stream_may_rest_between_messages_but_not_inside_one(capped):
    server = capped("--client-timeout-secs=1")
    opening = OPENING + grpc_call(1, "ModelStreamInfer")
    stuck = server.socket("gRPC")
    with streaming(server) as (client, arrivals):
        client.async_stream_infer("echo", client.tensors({"X": floats(1)}))
        assert arrivals().as_numpy("Y") == [1]
        stuck.sendall(opening + frame(DATA, 0, 1, b"\0\0\0\0\x09a"))
        received = b""
        # This is a HEADERS frame that ends stream 1.
        while b"\x01\x05\0\0\0\x01" not in received:
            received += stuck.recv(4096) or pytest.fail("it was closed")
        client.async_stream_infer("echo", client.tensors({"X": floats(2)}))
        assert arrivals().as_numpy("Y") == [2]


def test_once_callers_give_up_as_their_turn_comes_the_newest_are_served_first(start, repository):
    gated = "def answer(self, it):\n wait_for(f'{pb.get_model_dir()}/{read(it)[0]:.0f}')\n"
    gated += " return report(0)"
    folder = write_python(repository, "m", gated, outputs="JSON") / "1"
    server, calls = start(), []

    def submit():
        calls.append(server.grpc.submit("m", {"X": floats(len(calls))}))

    def running(others):
        [path] = eventually(lambda: {path.stem for path in folder.glob("*.waiting")} - others)
        return path

    for count in range(6):
        submit()
        eventually(
            lambda count=count: server.pending("m") == count and any(folder.glob("*.waiting"))
        )
    time.sleep(2)
    (folder / "0").touch()
    for number in (1, 2, 3):
        assert running(set(map(str, range(number)))) == str(number)
        calls[number].call.cancel()
        if number == 3:
            submit()
            eventually(lambda: server.pending("m") == 3)
        # This call uses the same connection, so the cancellation has arrived by its end.
        server.grpc.is_server_live()
        (folder / str(number)).touch()
    assert running(set("0123")) == "6"
    for number in (6, 4, 5):
        (folder / str(number)).touch()
        calls[number].result(60)
