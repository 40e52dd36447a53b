"""Tests the server's flags, start-up and shutdown."""

import contextlib
import json
import queue
import socket
import threading
import time

import http2
import numpy as np
import pytest
from harness import (
    GATED,
    ONE_INSTANCE,
    UNBATCHED,
    WAIT_SECONDS,
    despina,
    eventually,
    floats,
    identity,
    json_body,
    write_model,
)
from tritonclient.grpc.service_pb2 import ModelInferRequest

ZERO = {"X": floats([0])}


def test_sigterm_finishes_what_was_accepted_and_tells_latecomers(start, repository):
    write_model(repository, "gated", GATED, ONE_INSTANCE)
    server = start()
    busy = server.occupy("gated")
    queued = [server.grpc.submit("gated", ZERO) for _ in range(3)]
    eventually(lambda: server.pending("gated") == 3)
    server.process.terminate()
    eventually(lambda: not server.http.is_server_ready())
    late = server.grpc.submit("gated", ZERO).exception(WAIT_SECONDS)
    assert (late.status(), "shutting down" in late.message()) == ("StatusCode.UNAVAILABLE", True)
    assert server.post("gated", json_body([0], shape=[1, 1]))[0] == 503
    busy.release()
    assert all(future.exception(WAIT_SECONDS) is None for future in [busy, *queued])
    assert server.process.wait(WAIT_SECONDS) == 0


def test_sigterm_ends_a_hung_model_when_the_exit_timeout_does(start, repository):
    write_model(repository, "gated", GATED, ONE_INSTANCE)
    server = start("--exit-timeout-secs=1")
    server.occupy("gated")
    sent = time.monotonic()
    server.process.terminate()
    assert server.process.wait(20) == 1
    assert time.monotonic() - sent >= 1
    assert "'gated' was still busy" in server.log()


def test_sigterm_waits_for_neither_a_batch_delay_nor_idle_clients(start, repository):
    patient = "dynamic_batching { max_queue_delay_microseconds: 600000000 }"
    write_model(repository, "echo", identity(dims="n, 1"), patient)
    server = start("--exit-timeout-secs=600")
    waiting = server.grpc.submit("echo", ZERO)
    eventually(lambda: server.pending("echo") == 1)
    endings = queue.Queue()
    streaming = server.client("grpc")
    streaming.start_stream(lambda result, error: endings.put(error))
    streaming.async_stream_infer("absent", streaming.tensors(ZERO))
    assert "absent" in endings.get(timeout=WAIT_SECONDS).message()
    for address in server.address.values():
        host, port = address.split(":")
        server.cleanup.enter_context(socket.create_connection((host, port)))
    server.process.terminate()
    assert waiting.exception(WAIT_SECONDS) is None
    assert "shutting down" in endings.get(timeout=WAIT_SECONDS).message()
    assert server.process.wait(WAIT_SECONDS) == 0


def test_sigterm_lets_a_slow_reader_finish_its_response(start, repository):
    write_model(repository, "echo", identity(), UNBATCHED)
    server, x = start(), np.arange(8 << 20, dtype=np.float32).tobytes()
    with contextlib.closing(server.connect()) as connection:
        headers = {"Inference-Header-Content-Length": 0}
        connection.request("POST", "/v2/models/echo/infer", x, headers)
        response = connection.getresponse()
        server.process.terminate()
        time.sleep(3)
        body = response.read()
    assert body.endswith(x)
    assert server.process.wait(WAIT_SECONDS) == 0


def test_a_grpc_call_that_races_with_a_stop_cuts_off_no_other_answer(start, repository):
    write_model(repository, "echo", identity(), UNBATCHED)
    server, x = start(), np.arange(50_000, dtype=np.float32).tobytes()
    inputs = [{"name": "X", "datatype": "FP32", "shape": [50_000]}]
    request = ModelInferRequest(model_name="echo", inputs=inputs, raw_input_contents=[x])
    message = b"\0" + request.ByteSize().to_bytes(4) + request.SerializeToString()
    client, answer = server.socket("gRPC"), b""
    client.sendall(http2.OPENING)
    room = http2.window_update(0, 1 << 20) + http2.window_update(1, 1 << 20)
    # Until this fires, most of the answer waits in the server for room in the client's window.
    make_room = threading.Timer(1, client.sendall, [room])
    with client, client.makefile("rb") as reader:
        for kind, flags, stream, payload in http2.frames(reader):
            if (kind, flags) == (http2.SETTINGS, 0):
                client.sendall(http2.frame(http2.SETTINGS, http2.ACK, 0, b""))
                client.sendall(http2.grpc_call(1, "ModelInfer"))
                client.sendall(http2.frame(http2.DATA, http2.END_STREAM, 1, message))
            elif (kind, stream) == (http2.DATA, 1):
                if not answer:
                    server.process.terminate()
                    make_room.start()
                answer += payload
            elif (kind, stream) == (http2.HEADERS, 1) and flags & http2.END_STREAM:
                break
            elif kind == http2.PING:
                # gRPC's C library answers a ping before it writes the calls that it has begun.
                late = http2.grpc_call(3, "ModelInfer") + http2.window_update(3, 5)
                client.sendall(http2.frame(http2.PING, http2.ACK, 0, payload) + late)
        else:
            make_room.cancel()
            pytest.fail("the connection was closed before the answer's trailers")
    assert answer.endswith(x)
    assert server.process.wait(WAIT_SECONDS) == 0


def test_start_up_prints_each_state_and_listens_on_loopback(start, repository):
    write_model(repository, "good", identity())
    write_model(repository, "broken", b"junk")
    server = start("--exit-on-error=false")
    assert "good    1        READY on ONNX Runtime 1." in server.log()
    assert "broken  1        UNAVAILABLE: " in server.log()
    assert {address.split(":")[0] for address in server.address.values()} == {"127.0.0.1"}
    status, answer = server.post("broken", json_body([1]))
    assert (status, "is not an ONNX model" in answer["error"]) == (404, True)


def test_flags_come_from_the_environment_unless_they_are_given(start, repository):
    for name in "abc":
        write_model(repository, name, identity())
    env = {
        "DESPINA_HOST": "127.0.0.2",
        "DESPINA_ID": "from the environment",
        "DESPINA_MODEL_CONTROL_MODE": "explicit",
        "DESPINA_LOAD_MODEL": "a;c",
    }
    server = start("--id", "given", "--grpc-address=127.0.0.1", env=env)
    assert [address[:9] for address in server.address.values()] == [f"127.0.0.{n}" for n in "212"]
    assert server.http.get_server_metadata()["name"] == "given"
    assert [server.http.is_model_ready(name) for name in "abc"] == [True, False, True]


def test_a_triton_command_line_works_and_hears_what_has_no_effect(start):
    flags = "--log-verbose=1 --strict-model-config=false --allow-grpc=true --grpc-use-ssl=false"
    flags += " --pinned-memory-pool-byte-size=0 --backend-config=tensorflow,version=2 --exit-time 5"
    log = start(*flags.split()).log()
    assert "--pinned-memory-pool-byte-size is not supported" in log
    assert "no backend 'tensorflow'" in log


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        (
            "--backend-config=onnxruntime,default-max-bacth-size=8",
            "'default-max-bacth-size'; did you mean 'default-max-batch-size'?",
        ),
        ("--backend-config=onxruntime,intra_op_thread_count=1", "did you mean 'onnxruntime'?"),
        ("--grpc-use-ssl=true", "--grpc-use-ssl needs --grpc-server-cert"),
        ("--load-model=m", "needs --model-control-mode=explicit"),
        ("--model-repository=/no/such/folder", "/no/such/folder: No such file"),
        ("--model-repository=ftp://bucket/models", "is not a folder, nor s3://"),
    ],
)
def test_a_flag_that_cannot_work_stops_the_start(start, flag, expected):
    server = start(flag, wait=False)
    assert server.process.wait(WAIT_SECONDS) == 1
    assert expected in server.log()


def test_a_port_in_use_names_its_flag(start, repository):
    port = start().address["gRPC"].split(":")[1]
    ports = ["--http-port=0", f"--grpc-port={port}", "--metrics-port=0"]
    result = despina("tritonserver", f"--model-store={repository}", *ports)
    assert (result.returncode, "change --grpc-port" in result.stderr) == (1, True)


def test_the_thread_budget_and_thread_parameters_size_the_pools(start, repository):
    def threads(config, *flags):
        write_model(repository, "m", identity(), ONE_INSTANCE + config)
        server = start(*flags)
        # The loader's thread may still be on its way out.
        return min(time.sleep(0.05) or server.resources()["threads"] for _ in range(6))

    one = threads("", "--threads=1")
    five = 'parameters { key: "intra_op_thread_count" value { string_value: "5" } }'
    assert threads("", "--threads=3") == one + 2
    assert threads(five, "--threads=1") == one + 4
    assert threads("", "--threads=1", "--backend-config=onnxruntime,intra_op_thread_count=2") > one


def test_the_log_follows_its_settings(start, tmp_path):
    server, file = start(f"--log-file={tmp_path / 'log'}"), tmp_path / "log"
    server.request("GET", "/quiet")
    server.request("POST", "/v2/logging", json.dumps({"log_verbose_level": 1}))
    server.request("GET", "/loud")
    assert ("/quiet" in file.read_text(), "/loud" in file.read_text()) == (False, True)
