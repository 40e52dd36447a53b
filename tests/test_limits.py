"""Each limit refuses quickly and by name, on a server whose memory is capped."""

import contextlib
import gzip
import time

import numpy as np
import pytest
from harness import UNBATCHED, eventually, floats, identity, json_body, write_model
from http2 import DATA, OPENING, frame, grpc_call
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
    """All that comes before the server closes it."""
    parts = []
    with contextlib.suppress(ConnectionError):
        while part := connection.recv(1 << 20):
            parts.append(part)
    return b"".join(parts)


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
    assert sum(b" 503 " in it and b"--max-incoming-bytes" in it for it in answers) == 48
    assert server.grpc.y("echo", np.ones(20_000_000, np.float32))[-1] == 1


def test_connections_beyond_the_limit_are_told(capped):
    server = capped("--max-connections=2")
    held = [server.socket(service) for service in ("HTTP", "gRPC") for _ in range(2)]
    status, answer = server.post("echo", json_body([1]))
    assert (status, "--max-connections" in answer["error"]) == (503, True)
    with pytest.raises(InferenceServerException, match="--max-connections"):
        server.grpc.y("echo", floats(1))
    held[0].close()
    eventually(lambda: server.post("echo", json_body([1]))[0] == 200)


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
    assert all(len(rest(it)) < 200 for it in silent)
    eventually(lambda: server.resources()["descriptors"] <= idle)
    assert 0 < len(rest(deaf)) < 40_000_000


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
        # A HEADERS frame that ends stream 1.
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
        [path] = eventually(lambda: {it.stem for it in folder.glob("*.waiting")} - others)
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
        # On the same connection, so the cancellation has arrived by its end.
        server.grpc.is_server_live()
        (folder / str(number)).touch()
    assert running(set("0123")) == "6"
    for number in (6, 4, 5):
        (folder / str(number)).touch()
        calls[number].result(60)
