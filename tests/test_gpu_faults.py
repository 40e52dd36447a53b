"""Tests what happens when a GPU fails under the models that it runs."""

import json
from concurrent.futures import ThreadPoolExecutor

import stand_in
from clusters import await_workers, complete, metric
from gpus import (
    EXPLICIT,
    ON_CPU,
    SCORED,
    SMALL_STEPS,
    begin_stream,
    embed,
    generate,
    on_gpus,
    placement,
    reasons,
    write_bert,
    write_llama,
)
from harness import eventually

CAUSE = "CUDA_ERROR_ILLEGAL_ADDRESS"
COMPLETION = {"model": "m", "prompt": "Hi", "max_tokens": 2}
EMBEDDING = {"model": "e", "input": "Hi"}


def is_refused(outcome):
    status, answer = outcome
    message = answer["error"]["message"]
    return status == 503 and CAUSE in message and "restart the server" in message


def test_a_fault_ends_every_request_and_every_model_on_the_gpu(start, repository, machine):
    write_llama(repository, context=8192, max_num_seqs=1)
    write_llama(repository, "idle")
    write_llama(repository, "cpu", engine="cpu")
    write_bert(repository)
    env = machine()
    server = start(*SMALL_STEPS, EXPLICIT, "--load-model=*", env=env)
    right = generate(server, max_tokens=200)[0]["logprobs"]["token_logprobs"]
    stream = begin_stream(server, max_tokens=8000)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(server.call, "/v1/completions", COMPLETION)
        eventually(lambda: server.llm_metric("requests_waiting", "m") == 1)
        stand_in.fail_launches(env)
        assert is_refused(waiting.result())
    lines = [line[6:] for line in [stream.first_line, *stream] if line.startswith(b"data: {")]
    *chunks, last = map(json.loads, lines)
    assert CAUSE in last["error"]["message"]
    scores = [
        score for each in chunks for score in each["choices"][0]["logprobs"]["token_logprobs"]
    ]
    assert scores[:200] == right[: len(scores)]

    assert is_refused(server.call("/v1/completions", COMPLETION))
    assert is_refused(server.call("/v1/completions", COMPLETION | {"model": "idle"}))
    assert is_refused(server.call("/v1/embeddings", EMBEDDING))
    assert {name for name, reason in reasons(server).items() if CAUSE in reason} == {
        "m",
        "idle",
        "e",
    }
    assert server.http.is_server_live()
    assert not server.http.is_server_ready()
    assert not server.http.is_model_ready("m")
    assert server.llm_metric("requests_running", "m") == 0
    assert generate(server, model="cpu")

    # A load call does not keep a model that has failed, and finds that its GPU is gone.
    server.http.load_model("m")
    assert placement(server) == ON_CPU
    assert server.http.is_model_ready("m")
    assert generate(server)
    assert "panicked" not in server.log()


def test_an_encoders_fault_makes_it_not_ready(start, repository, machine):
    write_bert(repository)
    env = machine()
    server = start(env=env)
    assert embed(server, ["Hi"])
    stand_in.fail_launches(env)
    for _ in range(2):
        assert is_refused(server.call("/v1/embeddings", EMBEDDING))
    assert CAUSE in reasons(server)["e"]
    assert not server.http.is_server_ready()


def test_the_instances_on_other_gpus_go_on(start, repository, machine):
    write_llama(repository)
    write_bert(repository)
    env = machine(devices=2)
    server = start(*SMALL_STEPS, env=env)
    assert placement(server) == placement(server, "e") == on_gpus(0, 1)
    before = generate(server), embed(server, ["Hi"])
    stand_in.fail_launches(env, 0)
    eventually(lambda: server.call("/v1/completions", COMPLETION)[0] == 503)
    assert [(generate(server), embed(server, ["Hi"])) for _ in range(3)] == 3 * [before]
    assert not server.http.is_model_ready("m")
    assert server.http.is_server_ready()


def test_a_cpu_worker_stands_by_and_takes_over_from_a_gpu_that_fails(cluster, repository, machine):
    write_llama(repository)
    env = machine()
    decoder = cluster.worker("decode", *SMALL_STEPS[:2], role="decode", env=env)
    cluster.worker("prefill", *SMALL_STEPS[:2], role="prefill", env=machine(devices=2))
    cpu_prefill = cluster.worker("cpu-prefill", role="prefill")
    gateway = cluster.gateway("--prefill-threshold=16")
    await_workers(gateway, 2)
    eventually(lambda: "so it is not used there" in gateway.log())
    # Each prompt's pages come from the instance that has computed them, and never from a CPU.
    for letter in "abc":
        worker, answer = complete(gateway, letter * 40, **SCORED)
        assert worker == "decode"
        assert answer["choices"] == generate(decoder, letter * 40, cache_salt="alone")
    assert metric(decoder, "llm_kv_imported_tokens_total") == 3 * 32
    assert metric(cpu_prefill, "llm_prompt_tokens_total") == 0

    cluster.worker("cpu")
    stand_in.fail_launches(env)
    assert is_refused(decoder.call("/v1/completions", COMPLETION))
    eventually(lambda: complete(gateway, "Hi")[0] == "cpu")
