"""Tests that a cluster's streams survive the failure of their workers, and of NATS."""

import contextlib
import random
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from clusters import await_workers, complete, frozen, metric, post, read_stream, write_llm
from harness import WAIT_SECONDS, eventually, json_body
from pythons import write_python

STREAMS = 500
KINDS = [{}, {"n": 2}, {"guided_regex": "(é[a-f]{3}-)+"}, {"stop": ["abc", "\x01\x02"]}]


def body(seed, max_tokens=300):
    rng = random.Random(seed)
    prompt = rng.choices(range(256), k=rng.choice([20, 200]))
    options = {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}
    options |= {"seed": seed, "logprobs": 0, "max_tokens": max_tokens, **KINDS[seed % len(KINDS)]}
    return {"model": "m", "prompt": prompt, **options}


def stream(server, request):
    # The last in a queue waits for all the others, which takes over a minute on two slow cores.
    status, _, response = post(server, "/v1/completions", request, seconds=5 * WAIT_SECONDS)
    with contextlib.closing(response):
        lines = response.read().splitlines()
    response.hang_up()
    assert status == 200, lines
    return read_stream(lines)


def test_no_stream_is_lost_repeated_or_changed_whatever_fails(cluster, repository, start):
    write_llm(repository)
    alone = start()
    with ThreadPoolExecutor(STREAMS) as pool:
        expected = list(pool.map(lambda seed: stream(alone, body(seed)), range(STREAMS)))
    roles = {"w": "worker", "p": "prefill", "d": "decode", "e": "decode"}
    workers = {name: cluster.worker(name, role=role) for name, role in roles.items()}
    gateway, enough, moved = cluster.gateway(), threading.Event(), {}

    def keep_streaming(seed):
        count = 0
        while not enough.is_set():
            # A salt of its own makes each turn a prompt that must be computed.
            assert stream(gateway, body(seed) | {"cache_salt": f"{count}"}) == expected[seed]
            count += 1
        return count

    def busy(name):
        names = ("llm_requests_running", "llm_requests_waiting")
        eventually(lambda: sum(metric(workers[name], metric_name) for metric_name in names))

    def kill(name):
        workers[name].close()
        await_workers(gateway, len(roles) - 1)
        workers[name] = cluster.worker(name, role=roles[name])

    def freeze(name):
        with frozen(workers[name]):
            await_workers(gateway, len(roles) - 1)

    def restart(name):
        workers[name].process.terminate()
        assert workers[name].process.wait(60) == 0
        workers[name] = cluster.worker(name, role=roles[name])

    with ThreadPoolExecutor(STREAMS) as pool:
        streams = [pool.submit(keep_streaming, seed) for seed in range(STREAMS)]
        try:
            for fault in (kill, freeze, restart):
                before = metric(gateway, "cluster_migrations_total")
                for name in "wpd":
                    busy(name)
                    fault(name)
                    await_workers(gateway, len(roles))
                moved[fault] = metric(gateway, "cluster_migrations_total") - before
            with frozen(cluster.nats):
                time.sleep(3)
            cluster.nats.close()
            workers["d"].close()
            await_workers(gateway, len(roles) - 1)
            cluster.nats.start()
            workers["d"] = cluster.worker("d", role="decode")
            await_workers(gateway, len(roles))
            busy("d")
        finally:
            enough.set()
        assert min(one.result() for one in streams) >= 1
    assert moved[kill] > 0 < moved[freeze]
    assert metric(gateway, "cluster_splits_total") > 100
    for worker in workers.values():
        eventually(lambda worker=worker: metric(worker, "llm_kv_cache_usage_ratio") == 0)


def test_a_stream_waits_for_a_worker_and_gives_up_after_30_seconds(cluster, repository):
    write_llm(repository, context=65536)
    worker, gateway = cluster.worker("a"), cluster.gateway()
    # The request has no seed, and would run for minutes.
    request = body(2, 60_000) | {"seed": None, "logprobs": None}
    response = post(gateway, "/v1/completions", request)[2]
    lines = [response.readline()]
    with ThreadPoolExecutor() as pool:
        rest = pool.submit(list, response)
        worker.close()
        await_workers(gateway, 0)
        worker = cluster.worker("b")
        eventually(lambda: metric(worker, "llm_generated_tokens_total") > 20)
        worker.close()
        began = time.monotonic()
        lines += rest.result()
    assert time.monotonic() - began > 29
    assert b"no worker took the request in 30s" in lines[-4]
    text = read_stream(lines[:-4] + lines[-2:])[0][0][0]
    assert {(part[0], len(part)) for part in text.split("-")[:-1]} == {("é", 4)}


def test_a_stream_moves_only_to_a_worker_with_room_for_it(cluster, repository):
    write_llm(repository, context=8192)
    first, gateway = cluster.worker("a"), cluster.gateway()
    response = post(gateway, "/v1/completions", body(0, 8000 - 200))[2]
    with frozen(first):
        cluster.worker("small", "--max-model-len=4096")
        await_workers(gateway, 2)
        first.close()
    last = cluster.worker("b")
    assert read_stream(response)[1][1] == 7800
    assert metric(last, "llm_generated_tokens_total")


def test_a_stream_moves_only_to_a_worker_with_the_same_weights(cluster, repository, tmp_path):
    write_llm(repository, context=8192)
    write_llm(tmp_path / "other", context=8192, scale=2)
    first, gateway, request = cluster.worker("a"), cluster.gateway(), body(0, 8000 - 200)
    response = post(gateway, "/v1/completions", request)[2]
    with frozen(first):
        other = cluster.worker("other", repository=tmp_path / "other")
        first.close()
    # New requests go to the only worker that is left, while the stream waits.
    eventually(lambda: post(gateway, "/v1/completions", body(0, 1), "other")[0] == 200)
    last = cluster.worker("b")
    answer = read_stream(response)
    assert metric(other, "llm_generated_tokens_total") == 1
    assert metric(last, "llm_generated_tokens_total")
    assert answer == stream(last, request)


def test_a_model_whose_last_worker_has_left_or_is_down_is_unavailable(cluster, repository):
    code = """
    def is_ready(self): return not os.path.exists(pb.get_model_dir() + "/off")
    def answer(self, request): return respond(Y=read(request))
    """
    off = write_python(repository, "m", code) / "1/off"
    worker, gateway = cluster.worker("a"), cluster.gateway()
    for change, status in [(off.touch, 503), (off.unlink, 200), (worker.process.terminate, 503)]:
        change()
        eventually(lambda status=status: gateway.grpc.is_model_ready("m") == (status == 200))
        assert gateway.post("m", json_body([1]))[0] == status


def test_traffic_goes_on_without_nats_and_members_meet_again_on_an_empty_one(cluster, repository):
    write_llm(repository)
    worker, gateway = cluster.worker("a"), cluster.gateway()
    cluster.nats.close()
    late = cluster.worker("b", wait=False)
    # The worker stays frozen for longer than its announcement lasts.
    with frozen(worker):
        await_workers(gateway, 0)
        time.sleep(4)
    await_workers(gateway, 1)
    assert complete(gateway, "a")[0] == "a"
    assert "cannot connect to NATS" in late.log()
    shutil.rmtree(cluster.nats.store)
    cluster.nats.start()
    await_workers(gateway, 2)
    await_workers(cluster.gateway(), 2)
    assert complete(gateway, "a", "b")[0] == "b"


def test_a_gateway_that_dies_leaves_no_work_and_one_that_stops_finishes_it(cluster, repository):
    write_llm(repository, context=65536)
    worker, gateways = cluster.worker("a"), [cluster.gateway() for _ in range(2)]
    assert post(gateways[0], "/v1/completions", body(0, 60_000))[2].readline()
    gateways[0].process.kill()
    eventually(lambda: metric(worker, "llm_requests_running") == 0, 10)
    response = post(gateways[1], "/v1/completions", body(0, 3000))[2]
    for member in (gateways[1], worker):
        member.process.terminate()
    assert read_stream(response)[1][1] == 3000
    assert [member.process.wait(20) for member in (gateways[1], worker)] == [0, 0]
