"""Tests CUDA regions through cudarc and a stand-in driver. This is no evidence about a real GPU."""

import base64
import contextlib
import ctypes
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import stand_in
from harness import (
    EXAMPLES,
    GATED,
    ONE_INSTANCE,
    ROOT,
    UNBATCHED,
    WAIT_SECONDS,
    Region,
    Server,
    despina,
    eventually,
    floats,
    identity,
    times,
    write_model,
)
from stand_in import opened
from tritonclient.utils import InferenceServerException, serialize_byte_tensor

SUM = """(float[n] A, float[n] B, float[n] C) => (float[n] S, float[n] T) {
    S = Sum(A, B, C)
    T = Neg(A)
}"""


class Allocation(stand_in.Allocation):
    input, output = Region.input, Region.output


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    return stand_in.build(tmp_path_factory.mktemp("driver"))


@pytest.fixture(scope="module")
def server(tmp_path_factory, env):
    folder = tmp_path_factory.mktemp("cuda")
    write_model(folder / "models", "double", times(2), UNBATCHED)
    write_model(folder / "models", "sum", SUM, UNBATCHED)
    write_model(folder / "models", "words", identity("string"), UNBATCHED)
    write_model(
        folder / "models", "gated", GATED, ONE_INSTANCE + "max_batch_size: 8 dynamic_batching {}"
    )
    (folder / "models/add_sub").symlink_to(ROOT / "model_repository/add_sub")
    with contextlib.closing(Server(folder, folder / "models", env=env)) as server:
        yield server.wait_until_listening()
        assert "panicked" not in server.log()


@pytest.fixture
def allocate(server, env):
    yield lambda size, device=0: Allocation(env, size, device)
    server.grpc.unregister_cuda_shared_memory()
    assert opened(server) == 0


@pytest.mark.parametrize("count", [3, 100_000])
def test_one_request_mixes_in_band_system_and_cuda_tensors(server, client, allocate, count):
    size, system = 4 * count, server.region(8 * count)
    first, second = (allocate(size + 7, device).register(client) for device in (0, 1))
    # The second time the outputs' shapes are known, and the third time small ones are staged.
    for turn in range(3):
        a = np.arange(count, dtype=np.float32) + turn
        inputs = [first.input(client, "A", a, 7), system.input(client, "B", 2 * a)]
        outputs = [second.output(client, "S", size, 4), system.output(client, "T", size, size)]
        client.infer("sum", inputs + client.tensors({"C": 4 * a}), outputs=outputs)
        np.testing.assert_array_equal(second.read(count, 4), 7 * a)
        np.testing.assert_array_equal(system.read(count, size), -a)


def test_an_output_may_replace_its_input_and_bytes_work(client, allocate):
    memory = allocate(64).register(client)
    for _ in range(3):
        tensor = memory.input(client, "X", floats(1, 2))
        client.infer("double", [tensor], outputs=[memory.output(client, "Y", 8)])
        assert memory.read(2).tolist() == [2, 4]
    words = np.frombuffer(serialize_byte_tensor(np.array(["a", "bc"], object)).item(), np.uint8)
    memory.write(words)
    tensor = client.module.InferInput("X", [2], "BYTES").set_shared_memory(memory.name, len(words))
    assert client.infer("words", [tensor]).as_numpy("Y").tolist() == [b"a", b"bc"]


def test_requests_join_a_batch_and_unregistering_waits_for_them(server, allocate):
    client, memory = server.grpc, allocate(64).register(server.grpc)
    busy = server.occupy("gated")
    futures = [
        client.submit(
            "gated",
            [memory.input(client, "X", floats([-at]), 4 * at)],
            outputs=[memory.output(client, "Y", 4, 32 + 4 * at)],
        )
        for at in range(4)
    ]
    eventually(lambda: server.pending("gated") == 4)
    with contextlib.closing(server.connect()) as connection:
        connection.request("POST", f"/v2/cudasharedmemory/region/{memory.name}/unregister")
        eventually(lambda: server.http.get_cuda_shared_memory_status() == [])
        assert opened(server) == 1
        busy.release()
        assert connection.getresponse().status == 200
    assert (opened(server), memory.read(4, 32).tolist()) == (0, [0, -1, -2, -3])
    assert all(future.result(WAIT_SECONDS) for future in futures)


def test_status_and_names(server, allocate):
    system, memory = server.region(8), allocate(64, 1)
    # The C++ client breaks its base64 into lines.
    body = {"raw_handle": {"b64": base64.encodebytes(memory.handle.raw).decode()}}
    body |= {"device_id": 1, "byte_size": 40}
    assert server.request("POST", "/v2/cudasharedmemory/region/r/register", body)[0] == 200
    assert server.http.get_cuda_shared_memory_status() == [
        {"name": "r", "device_id": 1, "byte_size": 40}
    ]
    assert server.grpc.get_cuda_shared_memory_status("r").regions["r"].device_id == 1
    assert "r" not in server.grpc.get_system_shared_memory_status().regions
    with pytest.raises(InferenceServerException, match="already registered"):
        memory.register(server.grpc, system.name)
    server.grpc.unregister_system_shared_memory()
    assert opened(server) == 1


def test_a_bad_registration_names_the_cause_and_a_later_one_works(server, client, allocate):
    memory, stale, short = allocate(64), allocate(64), allocate(64)
    stale.free()
    short.handle = ctypes.create_string_buffer(63)
    for one, changes, cause in [
        (memory, {"device": 7}, "CUDA device 7: cuDeviceGet gave CUDA_ERROR_INVALID_DEVICE"),
        (
            memory,
            {"device": 1},
            "CUDA device 1: cuIpcOpenMemHandle_v2 gave CUDA_ERROR_PEER_ACCESS_UNSUPPORTED",
        ),
        (memory, {"size": 65}, "holds 64 bytes, too few for 65"),
        (stale, {}, "CUDA_ERROR_INVALID_HANDLE.*--pid=host"),
        (short, {}, "must have 64 bytes, not 63"),
    ]:
        with pytest.raises(InferenceServerException, match=f"region 'r': .*{cause}") as caught:
            one.register(client, "r", **changes)
        assert (caught.value.status(), opened(server)) in [
            ("400", 0),
            ("StatusCode.INVALID_ARGUMENT", 0),
        ]
    tensor = memory.register(client).input(client, "X", floats(4))
    assert client.infer("double", [tensor]).as_numpy("Y") == [8]
    with pytest.raises(InferenceServerException, match="too few for 8 at offset 60"):
        client.y("double", floats(1, 2), outputs=[memory.output(client, "Y", 8, 60)])


def test_a_copy_that_fails_is_an_error_and_never_zeros(server, env, allocate):
    client, broken = server.grpc, Path(env["STAND_IN_CUDA"], "broken-0-0")
    source, target = (allocate(4).register(client) for _ in range(2))
    tensor = source.input(client, "X", floats(1))
    broken.touch()
    try:
        with pytest.raises(InferenceServerException, match=f"{source.name}.*ILLEGAL_ADDRESS"):
            client.infer("double", [tensor])
        with pytest.raises(InferenceServerException, match=f"{target.name}.*ILLEGAL_ADDRESS"):
            client.y("double", floats(1), outputs=[target.output(client, "Y", 4)])
    finally:
        broken.unlink()
    assert client.y("double", floats(1)) == [2]


def test_nothing_is_left_after_a_thousand_rounds(server, client, allocate):
    def round(value):
        memory = allocate(8).register(client)
        tensor = memory.input(client, "X", floats(value))
        client.infer("double", [tensor], outputs=[memory.output(client, "Y", 4, 4)])
        client.unregister_cuda_shared_memory(memory.name)
        assert memory.read(1, 4) == 2 * value
        memory.free()

    round(0)
    before = server.resources()["descriptors"]
    for value in range(1000):
        round(value)
    assert (opened(server), server.resources()["descriptors"]) <= (0, before)


@pytest.mark.parametrize(("protocol", "port"), [("grpc", "gRPC"), ("http", "HTTP")])
def test_a_killed_clients_regions_go_and_no_others(server, env, allocate, protocol, port):
    ours = allocate(8).register(server.grpc)
    command = [sys.executable, stand_in.__file__, protocol, server.address[port]]
    with subprocess.Popen(command, env=os.environ | env, stdout=subprocess.PIPE) as other:
        try:
            assert (other.stdout.readline(), opened(server)) == (b"registered\n", 2)
        finally:
            other.kill()
    eventually(lambda: opened(server) == 1)
    assert [one["name"] for one in server.http.get_cuda_shared_memory_status()] == [ours.name]


def test_the_rust_clients_region_works_and_unregisters_itself(server, env):
    command = [EXAMPLES / "regions", server.address["gRPC"], "cuda"]
    output = subprocess.check_output(command, env=os.environ | env, text=True, timeout=WAIT_SECONDS)
    assert (output, opened(server)) == ("SUM = [[2, 3, 4, 5]], on GPU Some(0)\n", 0)


def test_a_tensor_on_a_gpu_goes_by_handle_or_else_by_stream(start, repository, env):
    write_model(repository, "double", times(2), UNBATCHED)
    for own_env in [env, {}]:
        server = start("--allow-reference-from=127.0.0.1", env=own_env)
        command = [EXAMPLES / "offer_from_gpu", server.address["gRPC"]]
        output = subprocess.check_output(
            command, env=os.environ | env, text=True, timeout=WAIT_SECONDS
        )
        assert output == "[2, 4]\n"
        has_opened = Path(env["STAND_IN_CUDA"], f"opener-{server.process.pid}-0").exists()
        assert has_opened == (own_env is env)
        eventually(lambda server=server: opened(server) == 0)


@pytest.mark.parametrize("driver", ["absent", "old", "without a GPU"])
def test_without_a_working_driver_only_the_call_fails(start, repository, tmp_path, env, driver):
    write_model(repository, "double", times(2), UNBATCHED)
    own_env, cause = {
        "absent": ({"CUDA_VISIBLE_DEVICES": ""}, "CUDA driver"),
        "old": (stand_in.build(tmp_path, old=True), "too old to have cuIpcOpenMemHandle_v2"),
        "without a GPU": (env | {"STAND_IN_CUDA": None}, "CUDA_ERROR_NO_DEVICE"),
    }[driver]
    server = start(env=own_env)
    assert "cuda_shared_memory" in server.http.get_server_metadata()["extensions"]
    for client in (server.grpc, server.http):
        with pytest.raises(InferenceServerException, match=f"region 'r': CUDA device 0: .*{cause}"):
            Allocation(env, 8).register(client, "r")
        assert client.y("double", floats(1)) == [2]


def test_kind_gpu_says_what_it_lacks(repository, env):
    accelerator = (
        'optimization { execution_accelerators { gpu_execution_accelerator { name: "tensorrt" } } }'
    )
    write_model(repository, "m", times(2), "instance_group { kind: KIND_GPU }" + accelerator)
    assert "install onnxruntime-gpu" in despina("check", repository, env=os.environ | env).stdout
    forced = despina("check", "--force-cpu", repository, env=os.environ | env)
    assert (forced.returncode, "no instance is on a GPU" in forced.stdout) == (0, True)
