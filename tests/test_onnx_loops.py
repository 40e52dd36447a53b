"""A `Loop` that a request keeps from ending stops when its caller leaves."""

import signal

import numpy as np
import pytest
from harness import GATED, ONE_INSTANCE, UNBATCHED, WAIT_SECONDS, eventually, floats, write_model
from tritonclient.utils import InferenceServerException

ENDLESS, BRIEF = floats([1]), floats([0])
PAIRS = "dynamic_batching { preferred_batch_size: 2 max_queue_delay_microseconds: 600000000 }"
# This loop's body computes nothing, so an optimiser could leave it with no node to stop at.
IDLE = """(int64[1] X) => (float[1] Y) <float[1] zero = {0}, bool go = {1}> {
    turns = Squeeze(X)
    Y = Loop(turns, go, zero) <body = turn (int64 i, bool on, float[1] v) => (bool b, float[1] w) {
        b = Identity(on)
        w = Identity(v)
    }>
}"""


def populate(repository):
    write_model(repository, "gated", GATED, UNBATCHED + ONE_INSTANCE)
    write_model(repository, "pairs", GATED, f"max_batch_size: 2 {PAIRS} {ONE_INSTANCE}")
    write_model(repository, "idle", IDLE, UNBATCHED + ONE_INSTANCE)


def test_a_loop_ends_when_its_caller_cancels(server):
    server.occupy("gated").call.cancel()
    assert server.grpc.y("gated", BRIEF, client_timeout=WAIT_SECONDS) == 0


def test_a_loop_ends_when_its_caller_hangs_up(server):
    connection = server.connect()
    body = '{"inputs": [{"name": "X", "datatype": "FP32", "shape": [1, 1], "data": [1]}]}'
    before = server.cpu_ticks()
    connection.request("POST", "/v2/models/gated/infer", body)
    eventually(lambda: server.cpu_ticks() > before + 5)
    connection.close()
    assert server.grpc.y("gated", BRIEF, client_timeout=WAIT_SECONDS) == 0


@pytest.mark.parametrize(
    ("model", "endless", "brief"),
    [("gated", ENDLESS, BRIEF), ("idle", np.int64([2**62]), np.int64([1]))],
)
def test_a_loop_ends_at_its_callers_deadline(server, model, endless, brief):
    with pytest.raises(InferenceServerException):
        server.grpc.y(model, endless, client_timeout=0.3)
    assert server.grpc.y(model, brief, client_timeout=WAIT_SECONDS) == 0


def test_a_request_that_was_batched_with_an_endless_one_gets_its_answer(server):
    before = server.cpu_ticks()
    endless, brief = (server.grpc.submit("pairs", {"X": values}) for values in (ENDLESS, BRIEF))
    eventually(lambda: server.cpu_ticks() > before + 5)
    endless.call.cancel()
    assert brief.result(WAIT_SECONDS).as_numpy("Y") == 0


def test_a_loop_does_not_outlast_the_exit_timeout(start, repository):
    write_model(repository, "gated", GATED, UNBATCHED)
    server = start("--exit-timeout-secs=1")
    endless = server.occupy("gated")
    server.process.send_signal(signal.SIGTERM)
    server.process.wait(WAIT_SECONDS)
    assert endless.exception(WAIT_SECONDS)
