"""After a stop signal, a sequence that has begun may go on to its end, and nothing else may."""

import signal

import pytest
from harness import WAIT_SECONDS, eventually, floats, json_body
from pythons import reported, streaming, write_python
from test_sequence_paths import HISTORY, LOCAL, populate
from tritonclient.utils import InferenceServerException


def stop(server):
    server.process.send_signal(signal.SIGTERM)
    eventually(lambda: server.request("GET", "/v2/health/ready")[0] != 200)


def step(client, model, id, x, **options):
    return reported(client.infer(model, {"X": floats(x)}, sequence_id=id, **options))


@pytest.mark.parametrize("mode", ["none", "on-demand"])
def test_sequences_go_on_over_every_path_and_the_server_exits_with_the_last(
    repository, start, mode
):
    populate(repository)
    server = start(f"--model-control-mode={mode}", "--exit-timeout-secs=600")
    sequences = list(enumerate(LOCAL, 1))
    for id, model in sequences:
        assert step(server.grpc, model, id, 0, sequence_start=True) == [0]
    with streaming(server) as (stream, receive):

        def streamed(model, id, x):
            stream.async_stream_infer(model, stream.tensors({"X": floats(x)}), sequence_id=id)
            return reported(receive())

        for id, model in sequences:
            assert streamed(model, id, 2) == [0, 2]
        stop(server)
        for id, model in sequences:
            assert streamed(model, id, 4) == [0, 2, 4]
            assert step(server.grpc, model, id, 6) == [0, 2, 4, 6]
            assert step(server.client("grpc"), model, id, 8)[4:] == [8]
            assert step(server.client("http"), model, id, 10)[4:] == [8, 10]
            with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*shutting down"):
                step(server.grpc, model, 99, 0, sequence_start=True)
            assert not server.grpc.is_model_ready(model)
        assert server.post("uneven", json_body([2]))[0] == 503
        assert server.post("uneven", json_body([2], parameters={"sequence_id": 98}))[0] == 503
        for id, model in sequences:
            assert step(server.http, model, id, 12, sequence_end=True)[4:] == [8, 10, 12]
        assert server.process.wait(WAIT_SECONDS) == 0


def write_history(repository, idle_seconds):
    config = f"sequence_batching {{ max_sequence_idle_microseconds: {idle_seconds * 10**6} }}"
    write_python(repository, "m", HISTORY, config, inputs="X:FP32:1", outputs="JSON")


def test_an_abandoned_sequence_holds_the_server_only_until_its_idle_limit(repository, start):
    write_history(repository, idle_seconds=1)
    server = start("--exit-timeout-secs=600")
    step(server.grpc, "m", 1, 0, sequence_start=True)
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(WAIT_SECONDS) == 0


def test_an_open_sequence_holds_the_server_only_until_the_exit_timeout(repository, start):
    write_history(repository, idle_seconds=600)
    server = start("--exit-timeout-secs=1")
    step(server.grpc, "m", 1, 0, sequence_start=True)
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(WAIT_SECONDS) != 0
    assert "model 'm' was still busy" in server.log()
