"""Tests which device a model takes, and what it says when it cannot have a GPU."""

import os
import subprocess
import sys

import pytest
import stand_in
from families import write_model
from gpus import (
    EXPLICIT,
    MIB,
    ON_CPU,
    SMALL_STEPS,
    busy,
    configure,
    embed,
    generate,
    on_gpus,
    placement,
    reasons,
    write_bert,
    write_llama,
)
from harness import EXAMPLES, ROOT, despina, eventually
from limits import exceeds

KIND_GPU = "instance_group { kind: KIND_GPU }"
# Each is how a machine differs, and words of the cause that a user is then told.
UNUSABLE = {
    "hidden": ({}, "CUDA_VISIBLE_DEVICES"),
    "old driver": ({"driver_version": 11080}, "driver"),
    "old card": ({"compute_capability": "7.5"}, "7.5"),
    "little memory": ({"memory_bytes": MIB // 8}, "MiB of GPU memory"),
    "wrong sums": ({"wrong": "sums"}, "self-check failed"),
}


def test_auto_takes_a_gpu_unless_a_setting_says_otherwise(start, repository, machine):
    write_llama(repository)
    write_bert(repository)
    write_llama(repository, "cpu", engine="cpu")
    write_bert(repository, "native", engine="native")
    write_llama(repository, "kind", "instance_group { kind: KIND_CPU }")
    write_llama(repository, "both", KIND_GPU, engine="native")
    server = start(*SMALL_STEPS, env=machine())
    for name in ("m", "e"):
        assert placement(server, name) == on_gpus(0)
        assert f"model '{name}' takes the CUDA engine on " in server.log()
    for name in ("cpu", "native", "kind", "both"):
        assert placement(server, name) == ON_CPU
    assert "'kind' takes the native engine on the CPU, because its instance group" in server.log()
    assert "KIND_GPU has no effect: 'engine' is cpu or native" in server.log()


@pytest.mark.parametrize("name", UNUSABLE)
def test_auto_says_why_it_takes_the_cpu_and_cuda_fails_for_that(start, repository, machine, name):
    settings, cause = UNUSABLE[name]
    env = machine(**settings) | ({"CUDA_VISIBLE_DEVICES": ""} if name == "hidden" else {})
    write_llama(repository)
    write_bert(repository)
    write_llama(repository, "cuda", engine="cuda")
    write_bert(repository, "cuda_encoder", engine="cuda")
    write_llama(repository, "kind", KIND_GPU)
    server = start(*SMALL_STEPS, "--exit-on-error=false", env=env)
    for model in ("m", "e"):
        assert placement(server, model) == ON_CPU
        choice = server.log().partition(f"model '{model}' takes the native engine on the CPU")[2]
        assert cause in choice.splitlines()[0]
    assert generate(server)
    assert embed(server, ["a"])
    failed = reasons(server)
    assert set(failed) == {"cuda", "cuda_encoder", "kind"}
    assert [reason for reason in failed.values() if cause not in reason] == []


def test_a_model_that_the_engine_refuses_takes_the_cpu(start, repository, machine):
    for name, engine in [("m", "auto"), ("cuda", "cuda")]:
        folder = write_model(repository / name / "1", "qwen3_5_text", {"linear_key_head_dim": 144})
        configure(folder, None, {"engine": engine})
    server = start("--exit-on-error=false", env=machine())
    assert placement(server) == ON_CPU
    assert "because it cannot have a GPU: a key of linear attention" in server.log()
    assert "a key of linear attention" in reasons(server)["cuda"]


def test_engine_cuda_names_the_driver_that_is_missing(tmp_path):
    folder = write_llama(tmp_path)
    ports = [f"--{service}-port=0" for service in ("http", "grpc", "metrics")]
    run = despina("serve", folder, "--engine=cuda", *ports)
    assert run.returncode != 0
    assert "engine 'cuda' needs a GPU" in run.stderr
    assert "CUDA driver" in run.stderr


def test_a_load_that_runs_out_of_memory_after_all_takes_the_cpu(start, repository, machine):
    write_llama(repository)
    env = machine()
    server = start(*SMALL_STEPS, EXPLICIT, env=env)
    stand_in.switch(env, "fail-allocations").touch()
    server.http.load_model("m")
    assert placement(server) == ON_CPU
    assert "OUT_OF_MEMORY" in server.log()
    # A config that comes to need a GPU is a change, though it completes to the same one.
    stand_in.switch(env, "fail-allocations").unlink()
    (repository / "m/config.pbtxt").write_text('instance_group { name: "m" kind: KIND_GPU }')
    server.http.load_model("m")
    assert placement(server) == on_gpus(0)


def test_force_cpu_and_check_leave_the_gpu_alone(start, repository, machine):
    write_llama(repository, config=KIND_GPU)
    write_llama(repository, "model", "instance_group { kind: KIND_MODEL }")
    write_bert(repository)
    env = machine()
    server = start("--force-cpu", "--engine=cuda", env=env)
    assert placement(server) == placement(server, "e") == ON_CPU
    assert "engine 'cuda' has no effect: --force-cpu is set" in server.log()
    assert despina("check", repository, "--engine=cuda", env=os.environ | env).returncode == 0
    counters = stand_in.counters(env)
    assert (counters["launch"], counters["allocate"]) == (0, 0)
    old = os.environ | machine(compute_capability="7.5")
    assert "7.5" in despina("check", repository, "--engine=cuda", env=old).stdout


@exceeds("Instances of a language model or an encoder on GPUs")
def test_instance_groups_have_tritons_meaning(start, repository, machine):
    write_llama(repository, "every")
    write_llama(repository, "listed", "instance_group { kind: KIND_GPU gpus: [1] count: 2 }")
    write_bert(repository, "chosen", "instance_group { kind: KIND_MODEL }")
    write_bert(repository, "mixed", "instance_group [{ gpus: [0] }, { kind: KIND_CPU }]")
    write_llama(repository, "absent", "instance_group { kind: KIND_GPU gpus: [3] }")
    write_llama(repository, "unlike", "instance_group { kind: KIND_GPU gpus: [0, 2] }")
    write_llama(repository, "many", "instance_group { kind: KIND_GPU gpus: [0] count: 65 }")
    env = machine(devices=3, compute_capability="9.0,9.0,8.0")
    server = start(*SMALL_STEPS, "--exit-on-error=false", env=env)
    assert placement(server, "every") == on_gpus(0, 1)
    assert "model 'every' has no instance on GPU 2" in server.log()
    assert placement(server, "listed") == on_gpus(1, count=2)
    assert placement(server, "chosen") in [on_gpus(gpu) for gpu in range(3)]
    assert placement(server, "mixed") == on_gpus(0)
    assert "KIND_CPU has no effect beside a group on a GPU" in server.log()
    failed = reasons(server)
    assert "'gpus' names 3" in failed.pop("absent")
    assert "another architecture" in failed.pop("unlike")
    assert "at most 64 instances" in failed.pop("many")
    assert failed == {}


def test_each_source_takes_one_of_the_visible_gpus(start, tmp_path, machine):
    folder = write_llama(tmp_path)
    env = machine(devices=3) | {"CUDA_VISIBLE_DEVICES": "2,1"}
    server = start(f"a={folder}", f"b={folder}", *SMALL_STEPS, env=env, repository=None)
    assert sorted(placement(server, name) for name in "ab") == [on_gpus(0), on_gpus(1)]
    counters = stand_in.counters(env)
    assert [counters[f"device:{device}"] > 0 for device in range(3)] == [False, True, True]


def test_instances_share_the_requests_and_answer_alike(start, repository, machine):
    write_llama(repository, context=8192)
    env = machine(devices=2)
    server = start(*SMALL_STEPS, EXPLICIT, "--load-model=m", env=env)

    def devices_used(work):
        before = stand_in.counters(env)
        outcome = work()
        used = stand_in.counters(env) - before
        return [device for device in range(2) if used[f"device:{device}"]], outcome

    # A prompt that fills no page goes to the instances in turn.
    first, second = (devices_used(lambda: generate(server)) for _ in range(2))
    assert first[1] == second[1]
    assert sorted(first[0] + second[0]) == [0, 1]
    # A longer one returns to the instance that has it cached.
    assert len(devices_used(lambda: [generate(server, "x" * 300) for _ in range(3)])[0]) == 1
    assert server.llm_metric("prefix_cache_hit_tokens_total", "m") == 2 * 288
    assert server.llm_metric("generated_tokens_total", "m") == 5 * 6
    with busy(server, 2):
        assert server.llm_metric("requests_running", "m") == 2

    # The config that is reported changes nothing when it is sent back.
    config = server.request("GET", "/v2/models/m/config")[1].decode()
    server.http.load_model("m", config=config)
    assert server.log().count("loaded model 'm'") == 1
    server.http.unload_model("m")
    eventually(lambda: (now := stand_in.counters(env))["free"] == now["allocate"])


@pytest.mark.parametrize(("device", "used"), [("cpu", []), ("auto", [0]), ("cuda:1", [1])])
def test_the_c_api_honours_its_device(tmp_path, machine, device, used):
    program = """
import json, sys
from chat import OnChunks, open_library
library, callback = open_library(sys.argv[1]), OnChunks(lambda text, _: None)
engine = library.despina_engine_new(callback, None)
config = {"model": sys.argv[2], "device": sys.argv[3], "max_num_batched_tokens": 64}
assert library.despina_engine_reload(engine, json.dumps(config).encode())
library.despina_engine_free(engine)
"""
    env = machine(devices=2)
    command = [sys.executable, "-B", "-c", program, EXAMPLES.parent / "libdespina.so"]
    command += [write_llama(tmp_path), device]
    examples = ROOT / "server/capi/examples"
    subprocess.run(command, env=os.environ | env, cwd=examples, check=True, timeout=200)
    counters = stand_in.counters(env)
    assert [gpu for gpu in range(2) if counters[f"device:{gpu}"]] == used
    assert counters["free"] == counters["allocate"]


def test_doctor_reports_an_old_card_and_fails_for_a_wrong_one(machine):
    env = machine(devices=2, compute_capability="7.5,9.0", wrong="sums")
    run = despina("doctor", env=os.environ | env)
    old, wrong = (line for line in run.stdout.splitlines() if line.startswith("GPU "))
    assert "cannot use it" in old
    assert "7.5" in old
    assert "GiB free; the self-check failed" in wrong
    assert run.returncode != 0
