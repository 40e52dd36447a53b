"""Tests the response cache, ragged batches and the rate limiter."""

import itertools
import time

import numpy as np
import pytest
from harness import WAIT_SECONDS, despina, eventually, floats, write_model
from pythons import reported, tensors, texts, write_python
from tritonclient.utils import InferenceServerException

CACHED = "response_cache { enable: true }"
# The output Z counts the model's calls. The model fails once for each X that is negative.
COUNTED = """
calls, failed = 0, set()
def answer(self, request):
    x, self.calls = read(request), self.calls + 1
    if x.min() < 0 and x.min() not in self.failed:
        self.failed.add(x.min())
        raise OSError("for now")
    return respond(Y=x, Z=np.float32([self.calls]))
"""


def test_the_cache_is_keyed_on_all_that_affects_the_answer(start, repository):
    write_python(repository, "m", COUNTED, CACHED, "X:FP32:-1,-1", "Y:FP32:-1,-1 Z")
    server = start(
        "--cache-config=local,size=100000", "--model-control-mode=explicit", "--load-model=m"
    )
    client, x = server.grpc, floats([1, 2])

    def call(x, **options):
        return client.infer("m", {"X": x}, **options).as_numpy("Z").item()

    variants = [(x, {}), (x.T, {}), (x + 1, {}), (x, {"outputs": client.wanted("Z")})]
    variants += [(x, {"parameters": {"a": value}}) for value in (1, "1", True)]
    for options in [{}, {"request_id": "other", "priority": 1}]:
        assert [call(x, **own, **options) for x, own in variants] == [1, 2, 3, 4, 5, 6, 7]
    assert client.y("m", x.T).shape == (2, 1)
    with pytest.raises(InferenceServerException, match="for now"):
        call(-x)
    assert [call(-x), call(-x)] == [9, 9]

    region, top = server.region(64), client.module.InferRequestedOutput("Y", class_count=1)
    client.infer("m", {"X": 5 * x}, outputs=[region.output(client, "Y", 8), *client.wanted("Z")])
    region.write(0 * x)
    assert client.infer("m", [region.input(client, "X", 5 * x, 32)]).as_numpy("Y").tolist() == [
        [5, 10]
    ]
    assert client.y("m", 5 * x, outputs=[top, *client.wanted("Z")]).ravel()[0].endswith(b":1")
    assert call(5 * x) == 10

    large = [np.full((1, 10_000), at, np.float32) for at in range(3)]
    assert [call(large[at]) for at in (0, 1, 0, 2, 0, 1)] == [11, 12, 11, 13, 11, 14]
    client.load_model("m")
    assert call(large[1]) == 15
    assert server.statistics("m")["inference_stats"]["cache_hit"]["count"] == 14


KINDS = {
    "ELEMENT_COUNT": ("n", [2, 6, 1]),
    "ACCUMULATED_ELEMENT_COUNT": ("n", [2, 8, 9]),
    "ACCUMULATED_ELEMENT_COUNT_WITH_ZERO": ("n", [0, 2, 8, 9]),
    "MAX_ELEMENT_COUNT_AS_SHAPE": ("n", [0] * 6),
    "ITEM_SHAPE": ("n, 1", [2, 3, 3, 1]),
    "ITEM_SHAPE_FLATTEN": ("n", [2, 3, 3, 1]),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_ragged_batch_goes_end_to_end_with_its_description(start, repository, kind):
    dims, expected = KINDS[kind]
    # Each of the four rows of SEEN is the batch_input.
    graph = f"""(float[e] X, float[{dims}] B) => (float[e] Y, float[r, c] SEEN)
        <int64[2] row = {{1, -1}}, int64[2] rows = {{4, 1}}> {{
        Y = Neg(X)  flat = Reshape(B, row)  SEEN = Tile(flat, rows)
    }}"""
    config = f"""max_batch_size: 4 dynamic_batching {{ max_queue_delay_microseconds: 600000000 }}
    input {{ name: "X" data_type: TYPE_FP32 dims: -1 allow_ragged_batch: true }}
    {tensors("output", "Y SEEN")}
    batch_input {{ kind: BATCH_{kind} target_name: "B" data_type: TYPE_FP32 source_input: "X" }}
    batch_output {{ target_name: "Y" source_input: "X" }}"""
    write_model(repository, "m", graph, config)
    server, futures = start(), []
    inputs = [floats([1, 2]), floats([3, 4, 5], [6, 7, 8]), floats([9])]
    for x in inputs:
        eventually(lambda: server.pending("m") == len(futures))
        futures.append(server.grpc.submit("m", {"X": x}))
    for x, future in zip(inputs, futures, strict=True):
        result = future.result(WAIT_SECONDS)
        assert np.array_equal(result.as_numpy("Y"), -x)
        assert result.as_numpy("SEEN").tolist() == [expected] * len(x)
    assert np.array_equal(server.grpc.y("m", np.ones((4, 3), np.float32)), -np.ones((4, 3)))


TIMED = """
def answer(self, request):
    began = time.monotonic()
    wait_for(read(request).item().decode())
    time.sleep(0.01)
    return report([began, time.monotonic()])
"""


def write_limited(repository, name, count, priority=1):
    limiter = f'rate_limiter {{ resources {{ name: "R" count: {count} }} priority: {priority} }}'
    write_python(
        repository,
        name,
        TIMED,
        f"instance_group {{ kind: KIND_CPU {limiter} }}",
        "X:STRING",
        "JSON",
    )


def test_instances_take_turns_at_a_resource_by_their_priorities(start, repository, tmp_path):
    write_limited(repository, "often", 2)
    write_limited(repository, "seldom", 1, priority=3)
    server, inputs = start("--rate-limit=execution_count"), {"X": texts(tmp_path / "go")}
    futures = [(name, server.grpc.submit(name, inputs)) for name in ["often", "seldom"] * 12]
    eventually(lambda: server.pending("often") + server.pending("seldom") == 23)
    (tmp_path / "go").touch()
    runs = sorted((*reported(future.result(WAIT_SECONDS)), name) for name, future in futures)
    assert all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(runs))
    assert 8 <= [run[2] for run in runs[:12]].count("often") <= 10


def test_a_stated_amount_lets_more_run_and_a_cancelled_waiter_blocks_no_one(
    start, repository, tmp_path
):
    for name, count in [("a", 1), ("b", 1), ("whole", 2)]:
        write_limited(repository, name, count)
    flags = ["--rate-limit=execution_count", "--rate-limit-resource=R:2"]
    server = start(*flags)
    server.grpc.submit("a", {"X": texts(tmp_path / "a")})
    eventually((tmp_path / "a.waiting").exists)
    whole = server.grpc.submit("whole", {"X": texts(tmp_path / "whole")})
    eventually(lambda: server.pending("whole"))
    time.sleep(0.1)
    whole.call.cancel()
    server.grpc.infer("b", {"X": texts(tmp_path)}, client_timeout=WAIT_SECONDS)
    assert not (tmp_path / "whole.waiting").exists()
    assert "no effect without --rate-limit=" in despina("check", repository).stdout
    short = start(flags[0], "--rate-limit-resource=R:1", "--exit-on-error=false")
    assert "needs 2 of resource 'R'" in short.log()
