"""Tests batching, queue limits, timeouts and callers that leave."""

import json
import time

import numpy as np
import pytest
from harness import GATED, ONE_INSTANCE, WAIT_SECONDS, eventually, floats, write_model
from limits import exceeds

ZERO = {"X": floats([0])}
PAIRS = "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 600000000 }"


def gated(start, repository, batching, *flags):
    scheduler = "" if batching is None else f"dynamic_batching {{ {batching} }}"
    tensors = 'max_batch_size: 1 input { name: "X" } output { name: "Y" }'
    write_model(repository, "gated", GATED, f"{ONE_INSTANCE} {tensors} {scheduler}")
    server = start(*flags)
    return server, server.occupy("gated")


def is_unavailable(future):
    return future.exception(WAIT_SECONDS).status() == "StatusCode.UNAVAILABLE"


def test_a_queue_timeout_fires_while_the_instance_is_still_busy(start, repository):
    policy = "default_queue_policy { default_timeout_microseconds: 100000 timeout_action: REJECT }"
    server, busy = gated(start, repository, policy)
    sent = time.monotonic()
    assert is_unavailable(server.grpc.submit("gated", ZERO))
    assert time.monotonic() - sent >= 0.1
    assert not busy.done()


@exceeds("Requests waiting for a model")
def test_exactly_max_queue_size_requests_wait(start, repository):
    server, busy = gated(start, repository, "default_queue_policy { max_queue_size: 2 }")
    futures = [server.grpc.submit("gated", ZERO) for _ in range(5)]
    eventually(lambda: sum(future.done() for future in futures) == 3)
    assert all(is_unavailable(future) for future in futures if future.done())
    assert server.pending("gated") == 2
    busy.release()
    assert sum(future.exception(WAIT_SECONDS) is None for future in futures) == 2
    assert server.metric("request_failure", "gated", 'reason="REJECTED"') == 3


@exceeds("Requests waiting for a model", "Bytes waiting for a model")
@pytest.mark.parametrize("flag", ["--max-queue-size=2", "--max-queue-bytes=1000000"])
def test_a_model_with_no_policy_still_has_a_bounded_queue(start, repository, flag):
    server, _ = gated(start, repository, None, flag)
    large = {"X": np.zeros((1, 100_000), np.float32)}
    for count in (1, 2):
        server.grpc.submit("gated", large)
        eventually(lambda count=count: server.pending("gated") == count)
    refused = server.grpc.submit("gated", large)
    assert is_unavailable(refused)
    assert flag.split("=")[0] in str(refused.exception())


def test_requests_in_one_batch_each_get_the_outputs_that_they_named(start, repository):
    text = "(float[n, 1] X) => (float[n, 1] A, float[n, 1] B) { A = Neg(X) B = Add(X, X) }"
    write_model(repository, "two", text, PAIRS)
    server = start()
    a = server.grpc.submit("two", {"X": floats([1])}, outputs=server.grpc.wanted("A"))
    b = server.grpc.submit("two", {"X": floats([5])}, outputs=server.grpc.wanted("B"))
    for future, name, value in [(a, "A", -1), (b, "B", 10)]:
        result = future.result(WAIT_SECONDS)
        assert [output.name for output in result.get_response().outputs] == [name]
        assert result.as_numpy(name).tolist() == [[value]]
    assert server.statistics("two")["execution_count"] == 1


def test_an_output_with_the_wrong_number_of_rows_fails_its_whole_batch(start, repository):
    """Alone, each request would get one row back, and nothing would look wrong."""
    text = "(float[n, 1] X) => (float[m, 1] Y) { Y = ReduceMax<axes = [0]>(X) }"
    write_model(repository, "squash", text, PAIRS)
    server = start()
    futures = [server.grpc.submit("squash", {"X": floats([value])}) for value in (1, 2)]
    for future in futures:
        assert "has shape [1, 1] for a batch of 2" in str(future.exception(WAIT_SECONDS))


def test_values_that_fail_the_model_do_not_fail_the_rest_of_their_batch(start, repository):
    text = "(int64[n, 1] X) => (float[n, 1] Y) <float[2] t = {10, 20}> { Y = Gather(t, X) }"
    write_model(repository, "lookup", text, PAIRS)
    server = start()
    bad, good = (server.grpc.submit("lookup", {"X": np.int64([[at]])}) for at in (9, 1))
    assert "out of data bounds" in str(bad.exception(WAIT_SECONDS))
    assert good.result(WAIT_SECONDS).as_numpy("Y").tolist() == [[20]]


def abandon_by_deadline(server, x):
    futures = [server.grpc.submit("gated", {"X": x}, client_timeout=0.3) for _ in range(100)]
    assert {f.exception(WAIT_SECONDS).status() for f in futures} == {"StatusCode.DEADLINE_EXCEEDED"}


def abandon_by_hanging_up(server, x):
    tensor = {"name": "X", "datatype": "FP32", "shape": x.shape}
    head = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": x.nbytes}}]})
    body, headers = head.encode() + x.tobytes(), {"Inference-Header-Content-Length": len(head)}
    connections = [server.connect() for _ in range(100)]
    for connection in connections:
        connection.request("POST", "/v2/models/gated/infer", body, headers)
    eventually(lambda: server.pending("gated") == 100)
    for connection in connections:
        connection.close()


@pytest.mark.parametrize("batching", [None, ""], ids=["no-batcher", "batcher"])
@pytest.mark.parametrize("abandon", [abandon_by_deadline, abandon_by_hanging_up])
def test_abandoned_requests_never_run_and_hold_no_memory(start, repository, batching, abandon):
    server, busy = gated(start, repository, batching)
    half_a_megabyte = np.zeros((1, 1 << 17), np.float32)
    for _ in range(15):
        abandon(server, half_a_megabyte)
        eventually(lambda: server.pending("gated") == 0)
        assert server.resources()["megabytes"] < 300
    busy.release()
    busy.result(WAIT_SECONDS)
    assert server.grpc.y("gated", floats([-1])).tolist() == [[-1]]
    assert server.statistics("gated")["execution_count"] == 2
    assert server.metric("request_failure", "gated", 'reason="CANCELED"') > 0


def test_cancelling_a_stream_withdraws_its_requests(start, repository):
    server, _ = gated(start, repository, "")
    client = server.client("grpc")
    client.start_stream(lambda result, error: None)
    for _ in range(10):
        client.async_stream_infer("gated", client.tensors(ZERO))
    eventually(lambda: server.pending("gated") == 10)
    client.stop_stream(cancel_requests=True)
    eventually(lambda: server.pending("gated") == 0)


def test_a_model_that_was_quick_cannot_block_the_server_when_it_turns_slow(start, repository):
    write_model(repository, "gated", GATED, ONE_INSTANCE)
    server = start("--threads=1")
    for _ in range(50):
        server.grpc.infer("gated", ZERO)
    server.occupy("gated")
    assert server.http.is_server_live()


def test_instances_run_side_by_side(start, repository):
    write_model(repository, "gated", GATED, "instance_group [{ count: 1 }, { count: 1 }]")
    server = start()
    busy = server.occupy("gated")
    assert server.grpc.y("gated", floats([-2]), client_timeout=WAIT_SECONDS).tolist() == [[-2]]
    assert not busy.done()
