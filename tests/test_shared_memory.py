"""Tests system shared memory, which its owner can change or take away at any moment."""

import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import grpc
import numpy as np
import pytest
from harness import (
    GATED,
    ONE_INSTANCE,
    UNBATCHED,
    WAIT_SECONDS,
    eventually,
    floats,
    identity,
    message,
    write_model,
)
from limits import exceeds
from tritonclient.grpc import service_pb2_grpc
from tritonclient.utils import InferenceServerException

LARGE = 1 << 16
REVERSE = """(float[n] X) => (float[n] Y) <int64[1] from = {-1}, int64[1] to = {-9999999},
    int64[1] axis = {0}> { Y = Slice(X, from, to, axis, from) }"""


def populate(repository):
    write_model(repository, "echo", identity(), UNBATCHED + ONE_INSTANCE)
    write_model(repository, "reverse", REVERSE, UNBATCHED + ONE_INSTANCE)
    write_model(repository, "gated", GATED, ONE_INSTANCE)
    write_model(repository, "sum", "(float[1] A, float[1] B) => (float[1] Y) { Y = Add(A, B) }")
    lookup = "(int64[n] X) => (float[n] Y) <float[2] t = {10, 20}> { Y = Gather(t, X) }"
    write_model(repository, "lookup", lookup, UNBATCHED)
    write_model(repository, "misdeclared", "(float[n] X) => (float[1] Y) { Y = Neg(X) }", UNBATCHED)


def test_a_regions_offset_and_a_tensors_offset_each_apply_once(server, client):
    region = server.region(8192, register=False)
    client.register_system_shared_memory(region.name, region.key, 256, offset=4096)
    x = region.input(client, "X", floats(-1, -1), 64)
    region.write(floats(1, 2), 4096 + 64)
    client.infer("echo", [x], outputs=[region.output(client, "Y", 8, 128)])
    assert region.read(2, 4096 + 128).tolist() == [1, 2]


def test_a_key_that_cannot_be_seen_is_named_and_nothing_stays_registered(server, client):
    with pytest.raises(InferenceServerException, match=r"'/despina_absent'.*No such file.*--ipc"):
        client.register_system_shared_memory("unseen", "/despina_absent", 64)
    assert "unseen" not in str(server.http.get_system_shared_memory_status())


def test_a_key_cannot_name_a_file_outside_shared_memory(client, tmp_path):
    (tmp_path / "secret").write_bytes(bytes(64))
    with pytest.raises(InferenceServerException, match="no slash"):
        client.register_system_shared_memory("outside", f"/../..{tmp_path}/secret", 64)


@pytest.mark.parametrize(
    ("source", "target"),
    [(0, 4 * LARGE), (1, 4 * LARGE + 2), (0, 0), (0, 64)],
    ids=["apart", "misaligned", "same", "overlapping"],
)
def test_an_output_is_right_wherever_it_lies(server, client, source, target):
    region = server.region(8 * LARGE + 8)
    for turn, count in enumerate([LARGE] * 3 + [LARGE - 5] * 2 + [4] * 4):
        x = np.arange(count, dtype=np.float32) + turn
        output = region.output(client, "Y", 4 * LARGE, target)
        client.infer("reverse", [region.input(client, "X", x, source)], outputs=[output])
        np.testing.assert_array_equal(region.read(count, target), x[::-1])


@pytest.mark.parametrize("count", [3, LARGE])
def test_a_graph_that_misdeclares_its_output_is_served_every_time(server, count):
    client, region = server.grpc, server.region(4 * LARGE)
    for turn in range(5):
        x = np.full(count, turn + 1, np.float32)
        client.infer("misdeclared", {"X": x}, outputs=[region.output(client, "Y", 4 * LARGE)])
        np.testing.assert_array_equal(region.read(count), -x)


def test_an_output_that_does_not_fit_states_both_sizes_and_writes_nothing(server, client):
    region = server.region(64)
    with pytest.raises(InferenceServerException, match=r"takes 12 bytes.*offers 8"):
        client.y("echo", floats(1, 2, 3), outputs=[region.output(client, "Y", 8)])
    assert not region.read(16).any()


@pytest.mark.parametrize("size", [0, 16])
def test_a_region_that_has_shrunk_fails_its_request(server, client, size):
    region = server.region(64)
    x = region.input(client, "X", np.ones(16, np.float32))
    region.truncate(size)
    with pytest.raises(InferenceServerException, match=f"has shrunk to {size} bytes"):
        client.infer("echo", [x])
    with pytest.raises(InferenceServerException, match="has shrunk"):
        client.y("echo", floats(1), outputs=[region.output(client, "Y", 64)])
    assert client.y("echo", floats(1)).tolist() == [1]


def test_a_region_that_shrinks_under_a_running_model_fails_only_its_request(server):
    client, busy = server.grpc, server.occupy("gated")
    source, target, zeros = server.region(LARGE), server.region(LARGE), np.zeros((1, 9000), "f4")
    futures = [
        client.submit("gated", [source.input(client, "X", zeros)]),
        client.submit("gated", {"X": zeros}, outputs=[target.output(client, "Y", LARGE)]),
        client.submit("gated", {"X": zeros - 1}),
    ]
    eventually(lambda: server.pending("gated") == 3)
    source.truncate(0)
    target.truncate(0)
    busy.release()
    assert all("has shrunk" in str(future.exception(WAIT_SECONDS)) for future in futures[:2])
    np.testing.assert_array_equal(futures[2].result(WAIT_SECONDS).as_numpy("Y"), zeros - 1)


def test_a_region_can_be_unregistered_the_moment_its_response_arrives(server, client):
    region, before = server.region(64, register=False), server.resources()["descriptors"]
    for _ in range(100):
        client.register_system_shared_memory(region.name, region.key, 64)
        x, y = region.input(client, "X", floats(1)), region.output(client, "Y", 4, 32)
        client.infer("echo", [x], outputs=[y])
        client.unregister_system_shared_memory(region.name)
    eventually(lambda: server.resources()["descriptors"] <= before + 2)


def test_unregistering_waits_for_the_requests_that_use_the_region(server):
    client, busy, region = server.grpc, server.occupy("gated"), server.region(64)
    x, y = region.input(client, "X", floats([-7])), region.output(client, "Y", 4, 32)
    future = client.submit("gated", [x], outputs=[y])
    eventually(lambda: server.pending("gated") == 1)
    with ThreadPoolExecutor() as pool:
        unregistering = pool.submit(client.unregister_system_shared_memory, region.name)
        eventually(lambda: region.name not in str(server.http.get_system_shared_memory_status()))
        repeated = pool.submit(client.unregister_system_shared_memory, region.name)
        assert not wait([unregistering, repeated], 0.2).done
        busy.release()
        unregistering.result(), repeated.result()
    assert region.read(1, 32).tolist() == [-7]
    assert future.exception(WAIT_SECONDS) is None


def test_an_input_that_is_passed_on_survives_an_output_that_overwrites_it(start, repository):
    both = "(float[n] X) => (float[n] Y, float[n] X) { Y = Neg(X) }"
    write_model(repository, "both", both, "max_batch_size: 0")
    server = start()
    client, region = server.grpc, server.region(8)
    outputs = [region.output(client, "Y", 8), *client.wanted("X")]
    result = client.infer("both", [region.input(client, "X", floats(1, 2))], outputs=outputs)
    assert (result.as_numpy("X").tolist(), region.read(2).tolist()) == ([1, 2], [-1, -2])


def test_indices_that_change_during_a_run_cannot_crash_the_engine(server):
    client, region, indices = server.grpc, server.region(8 * LARGE), np.zeros(LARGE, np.int64)
    x = region.input(client, "X", indices)
    for _ in range(100):
        future = client.submit("lookup", [x])
        while not future.done():
            for index in (1 << 40, 0):
                region.write(np.int64(index), 8 * (LARGE - 1))
            time.sleep(0)
        assert future.exception() is None or "out of data bounds" in str(future.exception())


def test_an_input_in_shared_memory_may_have_an_empty_raw_entry(server):
    region, request = server.region(4), message("sum", {"A": floats(0), "B": floats(2)})
    region.write(floats(40))
    request.raw_input_contents[0] = b""
    request.inputs[0].parameters["shared_memory_region"].string_param = region.name
    request.inputs[0].parameters["shared_memory_byte_size"].int64_param = 4
    with grpc.insecure_channel(server.address["gRPC"]) as channel:
        response = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request)
    assert response.raw_output_contents == [floats(42).tobytes()]


def test_shared_memory_can_be_switched_off(start):
    server = start("--allow-client-shm=false")
    assert "system_shared_memory" not in server.http.get_server_metadata()["extensions"]
    with pytest.raises(InferenceServerException, match="--allow-client-shm"):
        server.region(64)


def test_a_sigbus_from_elsewhere_leaves_regions_protected(start, repository):
    write_model(repository, "gated", GATED, UNBATCHED)
    server = start()
    region = server.region(4096)
    tensor = region.input(server.grpc, "X", floats([1]))
    for _ in range(2):
        server.process.send_signal(signal.SIGBUS)
        status = Path(f"/proc/{server.process.pid}/status")
        eventually(lambda: re.search(r"ShdPnd:\s0+$", status.read_text(), re.MULTILINE))  # noqa: B023
        assert server.grpc.is_server_live()
    before = server.cpu_ticks()
    running = server.grpc.submit("gated", [tensor])
    eventually(lambda: server.cpu_ticks() > before + 5)
    region.truncate(0)
    assert "register it again" in str(running.exception())
    assert server.grpc.y("gated", floats([0])) == 0


@exceeds("Shared-memory regions", megabytes=256)
def test_regions_and_their_names_are_limited(start):
    server = start()
    key = server.region(4, register=False).key
    with pytest.raises(InferenceServerException, match="1 to 1024 bytes"):
        server.grpc.register_system_shared_memory("n" * 1025, key, 4)
    for at in range(4096):
        server.grpc.register_system_shared_memory(f"{at:n>1024}", key, 4)
    with pytest.raises(InferenceServerException, match="4096") as refusal:
        server.grpc.register_system_shared_memory("more", key, 4)
    assert refusal.value.status() == "StatusCode.UNAVAILABLE"
    server.grpc.unregister_system_shared_memory(f"{0:n>1024}")
    server.grpc.register_system_shared_memory("more", key, 4)
