"""A worker that is stuck harms only itself, and one that is slow loses no request."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from clusters import await_workers, metric, post
from harness import WAIT_SECONDS, eventually, floats, json_body
from limits import exceeds
from pythons import parameter, write_config, write_ensemble, write_python

# A negative input holds the model's only instance until the test lets it go.
HOLDS = """
def answer(self, request):
    if read(request)[0] < 0:
        wait_for(pb.get_model_dir() + f"/../../go{read(request)[0]:.0f}")
    return respond(Y=read(request))
"""


def hold(gateway, repository, model, worker, number=1):
    """Starts a call that blocks on the worker, and returns it with a function that lets it end."""
    go = repository / f"go-{number}"
    call = gateway.grpc.submit(model, {"X": floats(-number)}, headers={"x-despina-worker": worker})
    eventually(go.with_name(f"{go.name}.waiting").exists)
    return call, go.touch


def ask(gateway, model, pin=None, **fields):
    """Sends a request, and returns the name of the worker that answers."""
    body = json_body([1], **fields)
    status, worker, response = post(gateway, f"/v2/models/{model}/infer", body, pin)
    assert (status, json.load(response)["outputs"][0]["data"]) == (200, [1])
    return worker


@pytest.mark.parametrize(
    ("model", "router"), [("m", "kv"), ("ensemble", "round-robin"), ("remote", "random")]
)
def test_a_worker_that_left_a_caller_unanswered_is_avoided_until_it_answers(
    cluster, repository, start, tmp_path, model, router
):
    write_python(repository, "m", HOLDS)
    write_ensemble(repository, "ensemble", ["m X > Y"])
    served = repository
    if model == "remote":
        served = tmp_path / "front"
        url = parameter("url", start().address["gRPC"])
        config = f'backend: "remote" {url} {parameter("model", "m")}'
        write_config(served, "remote", config)
    cluster.worker("stuck", repository=served)
    cluster.worker("good", repository=served)
    gateway = cluster.gateway(f"--router={router}")
    await_workers(gateway, 2, model)
    call, release = hold(gateway, repository, model, "stuck")
    if model == "remote":
        # No trial is made while a request waits.
        waiting = gateway.grpc.submit(
            model, {"X": floats(1)}, headers={"x-despina-worker": "stuck"}
        )
    call.call.cancel()
    eventually(lambda: metric(gateway, "cluster_unresponsive_workers", model) == 1)
    if model == "remote":
        # Both workers call one server. Only a trial can tell the first that it goes on.
        waiting.call.cancel()
    else:
        assert {ask(gateway, model) for _ in range(12)} == {"good"}
    release()
    eventually(lambda: ask(gateway, model) == "stuck")
    eventually(lambda: metric(gateway, "cluster_unresponsive_workers", model) == 0)


@exceeds("Time for which a worker's model may answer nothing")
@pytest.mark.parametrize("model", ["m", "ensemble"])
def test_queued_requests_leave_a_stalled_worker_and_running_ones_finish(cluster, repository, model):
    write_python(repository, "m", HOLDS)
    write_ensemble(repository, "ensemble", ["m X > Y"])
    slow = cluster.worker("slow", "--stall-timeout-secs=1")
    gateway = cluster.gateway("--router=round-robin")
    running, release = hold(gateway, repository, model, "slow")
    eventually(lambda: "has answered nothing on worker 'slow'" in gateway.log())
    with ThreadPoolExecutor() as pool:
        # The only worker is still used, however slow it is.
        queued = pool.submit(ask, gateway, model)
        eventually(lambda: slow.pending("m") == 1)
        assert gateway.grpc.is_model_ready(model)
        cluster.worker("good")
        assert queued.result(WAIT_SECONDS) == "good"
    assert {ask(gateway, model) for _ in range(4)} == {"good"}
    release()
    assert running.result(WAIT_SECONDS).as_numpy("Y") == -1
    eventually(lambda: ask(gateway, model) == "slow")


def test_of_two_workers_that_differ_the_one_that_has_not_stalled_is_used(cluster, repository):
    write_python(repository, "m", HOLDS)
    cluster.worker("stuck", "--stall-timeout-secs=1")
    gateway = cluster.gateway()
    call, release = hold(gateway, repository, "m", "stuck")
    other = repository.parent / "other"
    write_python(other, "m")
    cluster.worker("good", repository=other)
    eventually(lambda: "so it is not used there" in gateway.log())
    call.call.cancel()
    eventually(lambda: "settings or hardware on 'stuck'" in gateway.log())
    assert ask(gateway, "m") == "good"
    release()
