"""Split prefill between workers on stand-in GPUs: CUDA IPC, its fallbacks and its faults."""

import contextlib
import random
import uuid

import families
import pytest
import stand_in
from clusters import await_workers, complete, metric, post, read_stream
from harness import eventually

LENGTH = 70
# Only whole pages are moved.
MOVED = 64
SCORED = {"seed": 1, "max_tokens": 3, "ignore_eos": True, "logprobs": 2}
FLAGS = ["--engine=cuda", "--kv-cache-memory-bytes=16M"]
IPC, STREAMED = "llm_kv_cuda_ipc_bytes_total", "llm_kv_streamed_bytes_total"
IMPORTED, FAILED = "llm_kv_imported_tokens_total", "llm_kv_transfer_failures_total"
PREFILL_GPU, DECODE_GPU = 0, 1
STAGING_BYTES = 66 << 20


def prompt(seed):
    return random.Random(seed).choices(range(256), k=LENGTH)


class Split:
    """A prefill worker and a decode worker, each of which sees only its own GPU, and a gateway."""

    def __init__(self, cluster, name="llama", prefill_gpus=PREFILL_GPU, **machine):
        families.write_model(cluster.repository / "m/1", name)
        self.cluster = cluster
        self.env = stand_in.build(cluster.folder, **{"log": 1, "peer_access": 1} | machine)
        self.prefill = self.worker("p", "prefill", prefill_gpus)
        self.decode = self.worker("d", "decode", DECODE_GPU)
        self.prefill.wait_until_listening()
        self.decode.wait_until_listening()
        self.gateway = cluster.gateway("--prefill-threshold=32")
        await_workers(self.gateway, 2)

    def worker(self, name, role, gpus):
        env = self.env | {"CUDA_VISIBLE_DEVICES": str(gpus)}
        return self.cluster.worker(name, *FLAGS, role=role, env=env, wait=False)

    def alone(self, seed):
        """Returns the choices for a prompt that one worker computes, with nothing to reuse."""
        options = SCORED | {"cache_salt": uuid.uuid4().hex}
        return complete(self.decode, prompt(seed), **options)[1]["choices"]

    def check(self, seed):
        """Checks a split answer. Returns the metrics of transfer that grew, and by how much."""
        names = (IPC, STREAMED, IMPORTED, FAILED, "llm_prefix_cache_hit_tokens_total")
        before = {name: metric(self.decode, name) for name in names}
        worker, answer = complete(self.gateway, prompt(seed), pin="d", **SCORED)
        growth = {name: metric(self.decode, name) - before[name] for name in names}
        assert (worker, answer["choices"]) == ("d", self.alone(seed))
        # The answer was made from the pages that came.
        assert growth.pop(names[-1]) == growth[IMPORTED]
        return {name: grown for name, grown in growth.items() if grown}

    def counters(self, worker):
        return stand_in.counters(self.env, worker.process.pid)

    @contextlib.contextmanager
    def switched_on(self, fault, worker):
        switch = stand_in.switch(self.env, fault, worker.process.pid)
        switch.touch()
        try:
            yield
        finally:
            switch.unlink()

    @contextlib.contextmanager
    def paused_import(self, seed):
        """Yields the response to a stream, while the decode worker is about to copy its pages."""
        body = {"model": "m", "prompt": prompt(seed), "stream": True} | SCORED
        with self.switched_on("hold-device-copies", self.decode):
            response = post(self.gateway, "/v1/completions", body, pin="d")[2]
            eventually(stand_in.switch(self.env, f"held-{self.decode.process.pid}-0").exists)
            yield response


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_5"])
def test_pages_go_by_cuda_ipc_and_give_the_same_answer(cluster, name):
    split = Split(cluster, name)
    before = [split.counters(worker) for worker in (split.prefill, split.decode)]
    growth = split.check(0)
    assert (set(growth), growth[IMPORTED]) == ({IPC, IMPORTED}, MOVED)
    sent = split.counters(split.prefill) - before[0]
    received = split.counters(split.decode) - before[1]
    assert sent["on_device"] == received["on_device"] == growth[IPC]
    # Only the staging buffer is shared, and not KV memory.
    assert received["import"] == STAGING_BYTES


def test_each_batch_comes_from_the_instance_that_computed_the_prompt(cluster, repository):
    (repository / "m").mkdir()
    config = 'backend: "llm" instance_group [{ kind: KIND_GPU count: 2 }]'
    (repository / "m/config.pbtxt").write_text(config)
    split = Split(cluster, "qwen3_5", prefill_gpus="0,2", devices=3)
    # The decode worker then lacks only a checkpoint, whose key must lead to the right instance.
    complete(split.decode, prompt(0) + prompt(1))
    answer = complete(split.gateway, prompt(0), **SCORED)[1]
    assert answer["choices"] == split.alone(0)
    assert metric(split.decode, FAILED) == 0
    assert metric(split.decode, IPC) > 0


def test_without_peer_access_pages_are_streamed_once_and_then_mapped(cluster):
    split = Split(cluster, "qwen3_5", peer_access=0)
    assert set(split.check(0)) == {STREAMED, IMPORTED}
    assert split.check(1) == {IMPORTED: MOVED}
    assert split.decode.log().count("go through host memory, because CUDA IPC failed") == 1


def test_pages_go_through_the_host_if_the_gpu_cannot_spare_a_staging_buffer(cluster):
    split = Split(cluster, "gemma2", memory_bytes=320 << 20)
    assert split.check(0) == {IMPORTED: MOVED}
    assert split.counters(split.decode)["import"] == 0


def test_a_failed_copy_on_either_side_is_computed_instead(cluster):
    split = Split(cluster)
    with split.switched_on("fail-device-copies", split.prefill):
        assert split.check(0) == {FAILED: 1}
    assert set(split.check(1)) == {IPC, IMPORTED}
    with split.switched_on("fail-device-copies", split.decode):
        assert split.check(2) == {FAILED: 1}
    assert split.check(3) == {IMPORTED: MOVED}


def test_a_sender_that_is_killed_during_a_copy_is_survived(cluster):
    split = Split(cluster)
    with split.paused_import(0) as response:
        split.prefill.close()
    body = {"model": "m", "prompt": prompt(0), "stream": True, "cache_salt": "alone"} | SCORED
    assert read_stream(response) == read_stream(post(split.decode, "/v1/completions", body)[2])
    # An open buffer outlives its owner, and its seal shows that it is intact.
    assert metric(split.decode, IMPORTED) == MOVED


def test_a_buffer_that_is_reused_during_a_copy_puts_nothing_in_the_cache(cluster):
    split = Split(cluster)
    other = split.worker("e", "decode", PREFILL_GPU).wait_until_listening()
    await_workers(split.gateway, 3)
    with split.paused_import(0) as response:
        # The sender takes its buffer back, since nobody waits for these pages any more.
        response.close()
        response.hang_up()
        eventually(lambda: metric(split.prefill, "reference_tensors") == 0)
        complete(split.gateway, prompt(1), pin="e", **SCORED)
        assert metric(other, IPC) > 0
        assert stand_in.opened(split.prefill) == 1
    answer = complete(split.decode, prompt(0), **SCORED)[1]
    assert answer["choices"] == split.alone(0)
    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


def test_a_staging_buffer_is_reused_and_then_freed(cluster):
    split = Split(cluster)
    before = split.counters(split.prefill)
    for seed in range(4):
        complete(split.gateway, prompt(seed), **SCORED)
    assert metric(split.decode, IMPORTED) == 4 * MOVED
    assert STAGING_BYTES <= split.counters(split.decode)["import"] < 4 * STAGING_BYTES

    def is_freed():
        since = split.counters(split.prefill) - before
        return since["free"] == since["allocate"]

    assert not is_freed()
    eventually(is_freed)
    assert stand_in.opened(split.decode) == 0
