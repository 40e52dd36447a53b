"""Tests how language models and encoders share a GPU's memory."""

import os
import re
import shutil

import pytest
import stand_in
from gpus import (
    EXPLICIT,
    MIB,
    ON_CPU,
    SMALL_STEPS,
    begin_stream,
    embed,
    finish_stream,
    generate,
    kv_mebibytes,
    on_gpus,
    placement,
    write_bert,
    write_llama,
)
from harness import despina, eventually
from tritonclient.utils import InferenceServerException

TOTAL = 256


@pytest.fixture
def env(machine):
    return machine(memory_bytes=TOTAL * MIB)


def context_of(server, model="m"):
    return {each.id: each.max_model_len for each in server.openai().models.list()}[model]


def test_a_repository_of_several_models_shares_most_of_the_memory(start, repository, env):
    for name in "abc":
        write_llama(repository, name)
    write_bert(repository)
    server = start(*SMALL_STEPS, env=env)
    assert [placement(server, name) for name in "abce"] == 4 * [on_gpus(0)]
    eventually(lambda: all(0.2 < kv_mebibytes(server, name) / TOTAL < 0.33 for name in "abc"))
    assert generate(server, model="a") == generate(server, model="b") == generate(server, model="c")
    assert embed(server, ["a"])


def test_a_model_gives_way_to_a_load_and_a_reload_in_mid_stream(start, repository, env):
    folder = write_llama(repository)
    write_llama(repository, "other")
    server = start(*SMALL_STEPS, EXPLICIT, "--load-model=m", env=env)
    assert kv_mebibytes(server) > 0.75 * TOTAL

    stream = begin_stream(server, max_tokens=200)
    server.http.load_model("other")
    assert placement(server, "other") == on_gpus(0)
    assert 0.35 * TOTAL < kv_mebibytes(server) < 0.5 * TOTAL
    assert finish_stream(stream) == finish_stream(begin_stream(server, max_tokens=200))
    server.http.unload_model("other")
    eventually(lambda: kv_mebibytes(server) > 0.75 * TOTAL)

    before = generate(server)
    os.utime(folder / "model.safetensors")
    server.http.load_model("m")
    assert server.log().count("loaded model 'm'") == 2
    assert placement(server) == on_gpus(0)
    eventually(lambda: kv_mebibytes(server) > 0.75 * TOTAL)
    assert generate(server) == before


def test_a_size_that_is_set_is_kept(start, repository, env):
    write_llama(repository, "flag")
    write_llama(repository, "half", gpu_memory_utilization=0.5)
    write_llama(repository, "bytes", gpu_memory_utilization=0.5, kv_cache_memory_bytes="8M")
    write_llama(repository, "tiny", gpu_memory_utilization=0.001)
    server = start(*SMALL_STEPS, "--gpu-memory-utilization=0.25", env=env)
    # The weights and the buffers count too.
    eventually(lambda: 0.4 * TOTAL < kv_mebibytes(server, "half") <= 0.5 * TOTAL)
    eventually(lambda: 0.15 * TOTAL < kv_mebibytes(server, "flag") <= 0.25 * TOTAL)
    assert kv_mebibytes(server, "bytes") == 8
    assert placement(server, "tiny") == ON_CPU
    assert "a gpu_memory_utilization of 0.001 allows 0" in server.log()


def test_a_context_that_is_too_long_is_shortened_and_leaves_room(start, repository, env):
    write_llama(repository, context=1 << 21)
    write_llama(repository, "other")
    server = start(*SMALL_STEPS, EXPLICIT, "--load-model=m", env=env)
    assert placement(server) == on_gpus(0)
    room = re.search(r"there is room for (\d+) tokens, so that is the context", server.log())
    assert 4096 < context_of(server) == int(room[1]) < 1 << 21
    server.http.load_model("other")
    assert placement(server, "other") == on_gpus(0)


def test_a_reload_that_has_no_room_fails_and_the_old_copy_goes_on(start, repository, env):
    folder = write_llama(repository, kv_cache_memory_bytes="150M")
    server = start(*SMALL_STEPS, EXPLICIT, "--load-model=m", env=env)
    os.utime(folder / "model.safetensors")
    with pytest.raises(InferenceServerException, match="still being served from the GPU"):
        server.http.load_model("m")
    assert generate(server)
    server.http.unload_model("m")
    server.http.load_model("m")
    assert placement(server) == on_gpus(0)


def test_a_reload_never_shortens_the_context_to_fit_beside_its_old_copy(start, repository, env):
    folder = write_llama(repository, context=500_000, gpu_memory_utilization=0.9)
    server = start(*SMALL_STEPS, EXPLICIT, "--load-model=m", env=env)
    assert context_of(server) == 500_000
    os.utime(folder / "model.safetensors")
    with pytest.raises(InferenceServerException, match="still being served from the GPU"):
        server.http.load_model("m")
    assert context_of(server) == 500_000


def test_a_reload_gives_up_none_of_a_models_gpus(start, repository, machine):
    folder = write_llama(repository, kv_cache_memory_bytes="70M")
    on_second = 'backend: "llm" instance_group [{ kind: KIND_GPU gpus: [1] }]'
    write_llama(repository, "other", on_second, kv_cache_memory_bytes="110M")
    env = machine(devices=2, memory_bytes=TOTAL * MIB)
    server = start(*SMALL_STEPS, EXPLICIT, "--load-model=m", env=env)
    server.http.load_model("other")
    os.utime(folder / "model.safetensors")
    with pytest.raises(InferenceServerException, match="still being served from the GPU"):
        server.http.load_model("m")
    assert placement(server) == on_gpus(0, 1)


def test_a_second_version_that_has_no_room_takes_the_cpu(start, repository, env):
    config = 'backend: "llm" version_policy { all {} }'
    folder = write_llama(repository, config=config, kv_cache_memory_bytes="150M")
    shutil.copytree(folder, folder.with_name("2"))
    server = start(*SMALL_STEPS, env=env)
    assert server.states("m") == {"1": "READY", "2": "READY"}
    assert server.log().count("takes the CUDA engine") == 1
    assert server.log().count("takes the native engine on the CPU") == 1


def test_a_model_takes_the_next_gpu_if_the_best_one_fails(start, repository, machine):
    env = machine(devices=2, memory_bytes=TOTAL * MIB)
    stand_in.fail_launches(env, 0)
    server = start(f"m={write_llama(repository)}", *SMALL_STEPS, env=env, repository=None)
    assert placement(server) == on_gpus(1)
    assert generate(server)


def test_check_refuses_kv_memory_that_is_too_small_for_any_device(repository, env):
    write_llama(repository, kv_cache_memory_bytes=5)
    done = despina("check", repository, env=os.environ | env)
    assert (done.returncode, "there is room for 0 tokens" in done.stdout) == (1, True)


def test_kv_memory_on_a_gpu_is_outside_the_budget_of_loads_on_demand(start, repository, env):
    for name in "ab":
        write_llama(repository, name)
    flags = ["--model-control-mode=on-demand", "--model-memory-budget=8M"]
    server = start(*SMALL_STEPS, *flags, env=env)
    assert generate(server, model="a") == generate(server, model="b")
    assert server.states("a") == server.states("b") == {"1": "READY"}
