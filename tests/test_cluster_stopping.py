"""Sequences that have begun outlive a stop signal to any server on their way."""

import re

import pytest
from clusters import await_workers
from harness import WAIT_SECONDS, eventually, floats, json_body
from pythons import parameter, reported, streaming, write_config, write_python
from test_sequence_paths import DECLINE, HISTORY, HOLD, SEQUENCES, populate
from tritonclient.utils import InferenceServerException

PATIENT = "--exit-timeout-secs=600"
MODELS = ["direct", "nested"]


def stop(server):
    server.process.terminate()
    eventually(lambda: server.request("GET", "/v2/health/ready")[0] != 200)


def step(server, model, id, x, **options):
    return reported(server.grpc.infer(model, {"X": floats(x)}, sequence_id=id, **options))


def assert_starts_are_refused(server, model):
    with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*shutting down"):
        step(server, model, 99, 0, sequence_start=True)


def test_a_stopping_worker_keeps_its_sequences_and_new_ones_go_elsewhere(cluster, repository):
    populate(repository)
    old = cluster.worker("old", PATIENT)
    gateway, other_gateway = cluster.gateway(), cluster.gateway()
    for id, model in enumerate(MODELS, 1):
        assert step(gateway, model, id, 0, sequence_start=True) == [0]
    stop(old)
    eventually(lambda: not gateway.grpc.is_model_ready("direct"))
    assert gateway.post("uneven", json_body([2]))[0] == 503
    for id, model in enumerate(MODELS, 1):
        assert_starts_are_refused(gateway, model)
        assert step(gateway, model, id, 2) == [0, 2]

    cluster.worker("new")
    for server in (gateway, other_gateway):
        await_workers(server, 1, "nested")
    for id in range(10, 18):
        assert step(gateway, "direct", id, 0, sequence_start=True) == [0]
    for id, model in enumerate(MODELS, 1):
        assert step(other_gateway, model, id, 4) == [0, 2, 4]
        assert step(gateway, model, id, 6, sequence_end=True) == [0, 2, 4, 6]
    assert old.process.wait(WAIT_SECONDS) == 0
    assert [step(gateway, "direct", id, 2) for id in range(10, 18)] == [[0, 2]] * 8


def test_a_sequence_outlives_a_rollout_of_other_files(cluster, repository, tmp_path):
    tensors = {"inputs": "X:FP32:1", "outputs": "JSON"}
    write_python(repository, "m", HISTORY, SEQUENCES, **tensors)
    changed = HISTORY.replace("append(x)", "append(-x)")
    write_python(tmp_path / "next", "m", changed, SEQUENCES, **tensors)
    old = cluster.worker("old", PATIENT)
    gateway = cluster.gateway()
    assert step(gateway, "m", 1, 2, sequence_start=True) == [2]
    cluster.worker("new", repository=tmp_path / "next")
    eventually(lambda: "so it is not used there" in gateway.log())
    stop(old)
    eventually(lambda: gateway.request("POST", "/v2/models/m/infer", start_body(2))[0] == 200)
    assert step(gateway, "m", 2, 4) == [-2, -4]
    assert step(gateway, "m", 1, 4, sequence_end=True) == [2, 4]
    assert old.process.wait(WAIT_SECONDS) == 0


def pending(server):
    count = r'^nv_inference_pending_request_count{model="direct".*} (\d+)$'
    return int(re.search(count, server.metrics(), re.M)[1])


def test_a_stopping_gateway_waits_for_no_sequence_that_lost_its_worker(cluster, repository):
    populate(repository)
    worker = cluster.worker("w")
    gateway = cluster.gateway(PATIENT)
    assert step(gateway, "direct", 1, 0, sequence_start=True) == [0]
    cluster.worker("other")
    await_workers(gateway, 2, "direct")
    with streaming(gateway) as (stream, receive):
        for x in (HOLD, 2):
            stream.async_stream_infer("direct", stream.tensors({"X": floats(x)}), sequence_id=1)
        # Both steps have left the gateway once the worker runs one and has the other waiting.
        eventually(lambda: pending(worker) == 1 and pending(gateway) == 0)
        worker.process.kill()
        assert all("its worker was lost" in str(receive()) for _ in range(2))
    gateway.process.terminate()
    assert gateway.process.wait(WAIT_SECONDS) == 0


def test_a_stopping_gateway_waits_for_a_sequence_whose_model_declined_a_step(cluster, repository):
    busy = HISTORY.replace('"declined"', '"declined", pb.TritonError.UNAVAILABLE')
    write_python(repository, "m", busy, SEQUENCES, inputs="X:FP32:1", outputs="JSON")
    cluster.worker("w")
    gateway = cluster.gateway(PATIENT)
    assert step(gateway, "m", 1, 0, sequence_start=True) == [0]
    with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*declined"):
        step(gateway, "m", 1, DECLINE)
    stop(gateway)
    assert step(gateway, "m", 1, 2, sequence_end=True) == [0, 2]
    assert gateway.process.wait(WAIT_SECONDS) == 0


def start_body(id):
    return json_body([2], parameters={"sequence_id": id, "sequence_start": True})


@pytest.mark.parametrize("stopped", ["front", "behind", "both"])
@pytest.mark.parametrize("front_is", ["gateway", "remote"])
def test_a_stream_of_sequences_ends_whole(cluster, repository, start, tmp_path, front_is, stopped):
    populate(repository)
    if front_is == "gateway":
        behind = cluster.worker("w", PATIENT)
        front = cluster.gateway(PATIENT)
    else:
        behind = start(PATIENT)
        config = f'backend: "remote" {parameter("url", behind.address["gRPC"])}'
        for model in MODELS:
            write_config(tmp_path / "front", model, config, "", "")
        front = start(PATIENT, repository=tmp_path / "front")
    stopping = {"front": [front], "behind": [behind], "both": [front, behind]}[stopped]
    with streaming(front) as (stream, receive):

        def steps(x, **options):
            for id, model in enumerate(MODELS, 1):
                inputs = stream.tensors({"X": floats(x)})
                stream.async_stream_infer(model, inputs, sequence_id=id, **options)
                yield reported(receive())

        assert list(steps(0, sequence_start=True)) == [[0]] * 2
        for server in stopping:
            stop(server)
        assert_starts_are_refused(front, "direct")
        assert list(steps(2)) == [[0, 2]] * 2
        assert list(steps(4, sequence_end=True)) == [[0, 2, 4]] * 2
        assert [server.process.wait(WAIT_SECONDS) for server in stopping] == [0] * len(stopping)


def test_a_sequence_over_nats_stays_with_a_member_that_stops(cluster, repository, start, tmp_path):
    populate(repository)
    old = cluster.worker("old", PATIENT)
    config = f'backend: "remote" {parameter("url", cluster.nats.url)}'
    write_config(tmp_path / "front", "direct", config, "", "")
    front = start(repository=tmp_path / "front")
    assert step(front, "direct", 1, 0, sequence_start=True) == [0]
    cluster.worker("new")
    stop(old)
    assert step(front, "direct", 1, 2) == [0, 2]
    assert step(front, "direct", 1, 4, sequence_end=True) == [0, 2, 4]
    assert old.process.wait(WAIT_SECONDS) == 0


def test_an_abandoned_sequence_holds_a_gateway_only_until_its_idle_limit(cluster, repository):
    config = "sequence_batching { max_sequence_idle_microseconds: 1000000 }"
    write_python(repository, "m", HISTORY, config, inputs="X:FP32:1", outputs="JSON")
    cluster.worker("w")
    gateway = cluster.gateway(PATIENT)
    step(gateway, "m", 1, 0, sequence_start=True)
    gateway.process.terminate()
    assert gateway.process.wait(WAIT_SECONDS) == 0
