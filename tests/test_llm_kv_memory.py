"""The KV memory of models with windows, recurrent state or latents, alone and in a cluster."""

import random
import re
from concurrent.futures import ThreadPoolExecutor

import families
import pytest
from clusters import await_workers, complete, metric, post, read_stream
from harness import eventually

CONTEXT = 4096
# The most tokens of a common prefix that each model computes again.
REPEATED = {"gemma3": 16, "gemma4": 16, "gpt_oss": 16, "lfm2": 256, "qwen3_5_moe": 256}
SCORED = {"seed": 1, "max_tokens": 30, "ignore_eos": True, "logprobs": 2}


def write(repository, name, **changes):
    families.write_model(repository / "m/1", name, {"max_position_embeddings": CONTEXT} | changes)


def prompt(seed, length):
    return random.Random(seed).choices(range(256), k=length)


def cached(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def needed_bytes(start, context):
    """Returns the KV memory that a context takes, from the error of a server that has none."""
    flags = [f"--max-model-len={context}", "--kv-cache-memory-bytes=1", "--exit-on-error=false"]
    return int(re.search(rf"of {context} tokens takes (\d+) bytes", start(*flags).log())[1])


@pytest.mark.parametrize("name", REPEATED)
def test_an_edited_prompt_reuses_what_comes_before_the_edit(start, repository, name):
    write(repository, name)
    server, first = start(), prompt(0, 1500)
    complete(server, first, **SCORED)
    for common in [1495, 1279, 700, 300]:
        edited = [*first[:common], (first[common] + 1) % 256, *prompt(common, 50)]
        warm = complete(server, edited, **SCORED)[1]
        cold = complete(server, edited, cache_salt=str(common), **SCORED)[1]
        assert 0 <= common - cached(warm) < REPEATED[name]
        assert (warm["choices"], cached(cold)) == (cold["choices"], 0)


def test_window_layers_need_no_memory_for_what_lies_behind_the_window(start, repository):
    write(repository, "gemma3")
    roomy = complete(start(), prompt(0, 4000), **SCORED)[1]
    short, long = (needed_bytes(start, context) for context in (256, CONTEXT))
    # At 256 tokens, every layer holds every token. Only one layer in six has no window.
    assert long < 0.3 * short * CONTEXT / 256
    tight = start(f"--max-model-len={CONTEXT}", f"--kv-cache-memory-bytes={long}")
    assert complete(tight, prompt(0, 4000), **SCORED)[1]["choices"] == roomy["choices"]


def test_latent_attention_stores_only_the_latent_and_one_key(start, repository):
    write(repository, "deepseek_v3")
    config = families.MODELS["deepseek_v3"].config
    values = config["num_hidden_layers"] * (config["kv_lora_rank"] + config["qk_rope_head_dim"])
    assert needed_bytes(start, 1024) == 1024 * values * 2


@pytest.mark.parametrize("name", ["gemma4", "qwen3_5_moe"])
def test_choices_that_outgrow_the_memory_are_preempted_and_answer_the_same(start, repository, name):
    write(repository, name)
    byte_size = 2 * needed_bytes(start, 200)
    options = SCORED | {"max_tokens": 300, "n": 6}
    tight = start("--max-model-len=330", f"--kv-cache-memory-bytes={byte_size}")
    ours, theirs = (complete(server, prompt(0, 20), **options)[1] for server in (tight, start()))
    assert ours["choices"] == theirs["choices"]
    assert metric(tight, "llm_preemptions_total") > 0


@pytest.mark.parametrize("name", ["gemma4", "qwen3_5_moe", "deepseek_v3"])
def test_a_split_prompt_moves_all_that_the_decode_worker_needs(cluster, repository, start, name):
    write(repository, name)
    alone = start()
    cluster.worker("p", role="prefill")
    decode, gateway = cluster.worker("d", role="decode"), cluster.gateway()
    lengths = [400, 512, 1001]
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda n: complete(gateway, prompt(n, n), **SCORED), lengths))
    for length, (worker, answer) in zip(lengths, answers, strict=True):
        expected = complete(alone, prompt(length, length), **SCORED)[1]
        assert (worker, answer["choices"]) == ("d", expected["choices"])
    hits = metric(decode, "llm_prefix_cache_hit_tokens_total")
    assert (sum(lengths) - hits, metric(decode, "llm_kv_transfer_failures_total")) == (1001 % 16, 0)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5_moe"])
def test_an_edit_just_before_the_end_of_a_split_prompt_reuses_the_rest(cluster, repository, name):
    write(repository, name)
    cluster.worker("p", role="prefill")
    cluster.worker("d", role="decode")
    gateway = cluster.gateway()
    complete(gateway, prompt(0, 3000), **SCORED)
    eventually(lambda: metric(gateway, "cluster_indexed_blocks") > 0)
    answer = complete(gateway, prompt(0, 2980) + prompt(1, 30), **SCORED)[1]
    assert 2980 - cached(answer) < REPEATED[name]


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5_moe"])
def test_the_next_turn_goes_to_the_worker_that_can_resume_it(cluster, repository, name):
    write(repository, name)
    for worker in "abc":
        cluster.worker(worker)
    gateway = cluster.gateway()
    await_workers(gateway, 3)
    for seed, worker in enumerate("abcabc"):
        indexed = metric(gateway, "cluster_indexed_blocks")
        complete(gateway, prompt(seed, 300), pin=worker)
        eventually(lambda indexed=indexed: metric(gateway, "cluster_indexed_blocks") > indexed)
    for seed, worker in enumerate("abcabc"):
        chosen, answer = complete(gateway, prompt(seed, 280) + prompt(99, 40))
        assert (chosen, cached(answer) >= 256) == (worker, True)


@pytest.mark.parametrize("name", ["gemma4", "qwen3_5_moe"])
def test_a_stream_that_moves_to_another_worker_goes_on_the_same(cluster, repository, start, name):
    write(repository, name)
    workers = {worker: cluster.worker(worker) for worker in "ab"}
    gateway = cluster.gateway()
    await_workers(gateway, 2)
    body = {"model": "m", "prompt": prompt(0, 100), "stream": True} | SCORED
    body |= {"max_tokens": 3000, "logprobs": 0}
    _, worker, response = post(gateway, "/v1/completions", body)
    lines = [response.readline() for _ in range(80)]
    workers[worker].process.kill()
    assert read_stream([*lines, *response]) == read_stream(
        post(start(), "/v1/completions", body)[2]
    )
