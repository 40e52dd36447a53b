"""Tests disaggregated serving, with prefill on one worker and decoding on another."""

import json
import os
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from clusters import PATH, await_workers, complete, frozen, metric, post, read_stream, write_llm
from harness import eventually
from llms import user

CASES = [
    {},
    {"n": 3, "logprobs": 2, "temperature": 1.5, "frequency_penalty": 1},
    {"n": 8, "stop": ["a", "\x01", "zz"], "max_tokens": 200},
    {"guided_regex": "(é[a-f]{3}-){6}", "n": 2, "max_tokens": 99},
    {"guided_choice": ["a", "bcd"], "n": 6},
    {"echo": True, "logprobs": 1},
    {"echo": True, "logprobs": 0, "max_tokens": 0},
    {"max_tokens": 1},
    {"min_tokens": 20, "cache_salt": "a", "bad_words": ["e"]},
]


def prompt(seed, length=400):
    return random.Random(seed).choices(range(256), k=length)


def computed(worker):
    hits = metric(worker, "llm_prefix_cache_hit_tokens_total")
    return metric(worker, "llm_prompt_tokens_total") - hits


def test_split_answers_are_those_of_one_process(cluster, repository, start):
    write_llm(repository)
    alone, prefill = start(), cluster.worker("p", role="prefill")
    decode, gateway = cluster.worker("d", role="decode"), cluster.gateway()
    for at, case in enumerate(CASES):
        options = {"seed": at, "max_tokens": 40} | case
        (worker, ours), (_, theirs) = (
            complete(member, prompt(at), **options) for member in (gateway, alone)
        )
        assert (worker, ours["choices"], ours["usage"]) == ("d", theirs["choices"], theirs["usage"])
        body = {"model": "m", "prompt": prompt(100 + at), "stream": True} | options
        ours, theirs = (
            read_stream(post(member, "/v1/completions", body)[2]) for member in (gateway, alone)
        )
        assert ours == theirs
    chat = {"model": "m", "messages": user("a" * 300), "seed": 1, "max_tokens": 50, "n": 2}
    chat |= {"response_format": {"type": "json_object"}, "logprobs": True}
    ours, theirs = (
        member.call("/v1/chat/completions", chat)[1]["choices"] for member in (gateway, alone)
    )
    assert ours == theirs
    assert metric(gateway, "cluster_splits_total") == 2 * len(CASES) + 1
    assert computed(prefill) == 2 * len(CASES) * 400 + 301
    # All that is left is the last prompt's last page, which is not full.
    assert (computed(decode), metric(decode, "llm_kv_transfer_failures_total")) == (301 % 16, 0)


def test_only_what_is_lacking_is_pulled_and_short_prompts_are_not_split(cluster, repository):
    write_llm(repository)
    cluster.worker("p", role="prefill")
    decode, gateway = cluster.worker("d", role="decode"), cluster.gateway()

    def after(length):
        complete(gateway, prompt(0, length), max_tokens=3, ignore_eos=True)
        splits = metric(gateway, "cluster_splits_total")
        return splits, metric(decode, "llm_kv_imported_tokens_total")

    assert [after(length) for length in (100, 400, 400, 500, 1000)] == [
        (0, 0),
        *[(1, 400 - 96)] * 3,
        (2, 400 - 96 + 992 - 496),
    ]


def test_prompts_that_arrive_together_are_computed_and_pulled_once(cluster, repository):
    write_llm(repository, context=8192)
    prefill, decode = (cluster.worker(role[0], role=role) for role in ("prefill", "decode"))
    gateway, prompts = cluster.gateway(), [prompt(0, 6400) + prompt(at, 9) for at in range(1, 5)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda text: complete(gateway, text, max_tokens=3, ignore_eos=True), prompts))
    assert (computed(decode), metric(decode, "llm_kv_imported_tokens_total")) == (4 * 9, 6400)
    assert computed(prefill) < 2 * 6400


@pytest.mark.parametrize("flags", [[], ["--quantize=q8_0"]], ids=["weights", "precision"])
def test_a_mismatch_is_found_before_any_transfer(cluster, repository, tmp_path, flags):
    write_llm(repository)
    write_llm(tmp_path / "other", scale=1 if flags else 2)
    prefill = cluster.worker("p", *flags, role="prefill", repository=tmp_path / "other")
    decode, gateway = cluster.worker("d", role="decode"), cluster.gateway()
    assert complete(gateway, prompt(0), max_tokens=3)[0] == "d"
    assert (computed(prefill), computed(decode)) == (0, 400)
    assert "has other weights, files, tensors, settings or hardware on 'p'" in gateway.log()


def test_the_first_token_does_not_wait_and_a_failed_transfer_is_computed(cluster, repository):
    write_llm(repository)
    prefill, decode = (cluster.worker(role[0], role=role) for role in ("prefill", "decode"))
    gateway = cluster.gateway()
    body = {"model": "m", "prompt": prompt(0), "stream": True, "seed": 1, "logprobs": 0}
    with frozen(decode):
        response = post(gateway, "/v1/completions", body)[2]
        first = response.readline()
        assert len(json.loads(first[6:])["choices"][0]["logprobs"]["tokens"]) == 1
        prefill.close()
    ours = read_stream([first, *response])
    assert (metric(decode, "llm_kv_transfer_failures_total"), computed(decode)) == (1, 400)
    assert ours == read_stream(post(decode, "/v1/completions", body)[2])


def test_cancelling_at_any_stage_frees_both_workers(cluster, repository):
    write_llm(repository, context=8192)
    workers = [cluster.worker(role[0], role=role) for role in ("prefill", "decode")]
    gateway = cluster.gateway()
    body = {"model": "m", "stream": True, "max_tokens": 1000, "n": 32, "ignore_eos": True}
    for stage, lines in enumerate([0, 1, 200]):
        response = post(gateway, "/v1/completions", body | {"prompt": prompt(stage, 7000)})[2]
        if not lines:
            eventually(lambda: metric(workers[0], "llm_requests_running") or computed(workers[0]))
        assert all(response.readline() for _ in range(lines))
        response.close()
        response.hang_up()
        assert complete(gateway, prompt(9 + stage), max_tokens=5, ignore_eos=True)[0] == "d"
        for name in ("llm_kv_cache_usage_ratio", "llm_requests_waiting", "reference_tensors"):
            eventually(lambda name=name: not any(metric(worker, name) for worker in workers), 10)
        assert metric(gateway, "cluster_requests") == 0
    assert metric(workers[1], "llm_generated_tokens_total") < 32 * 1000


@pytest.fixture
def elsewhere():
    """Provides a launcher for another network namespace, and the prefix of a network that joins the
    two.

    The other namespace is host .2 on that network, and this one is host .1.
    """
    ip, network = shutil.which("ip", path=PATH), "192.0.2"
    holder = ["unshare", "--net", "sh", "-c", "echo && exec cat"]
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as far:
        far.stdout.readline()
        launcher = ["nsenter", f"--net=/proc/{far.pid}/ns/net"]
        subprocess.run([ip, *f"link add v type veth peer v netns {far.pid}".split()], check=True)
        for side, host in [([], 1), (launcher, 2)]:
            script = f"link set lo up\naddress add {network}.{host}/30 dev v\nlink set v up\n"
            subprocess.run([*side, ip, "-batch", "-"], input=script, text=True, check=True)
        yield launcher, network


def test_pages_cross_a_network(request, repository):
    # The test runs itself again in a namespace, so that the machine's network is never changed.
    if "IN_NAMESPACE" not in os.environ:
        apart = ["unshare", "--net", "--map-root-user"]
        if subprocess.run([*apart, "true"]).returncode:
            pytest.skip("this user may not make a network namespace")
        again = [sys.executable, "-m", "pytest", f"{__file__}::{request.node.name}"]
        subprocess.run([*apart, *again], env=os.environ | {"IN_NAMESPACE": "1"}, check=True)
        return
    (launcher, network), cluster, start = map(
        request.getfixturevalue, ["elsewhere", "cluster", "start"]
    )
    write_llm(repository)
    cluster.nats = cluster.other_nats(host=f"{network}.1")
    near = f"--data-plane-host={network}.1"
    decode, gateway = cluster.worker("d", near, role="decode"), cluster.gateway(near)
    cluster.worker("p", "--data-plane-host=0.0.0.0", role="prefill", launcher=launcher)
    await_workers(gateway, 2)
    options = {"seed": 1, "max_tokens": 30, "logprobs": 0}
    ours, theirs = (
        complete(member, prompt(0), **options)[1]["choices"] for member in (gateway, start())
    )
    assert (ours, computed(decode)) == (theirs, 0)
    assert metric(decode, "llm_kv_streamed_bytes_total") > 400 * 500
