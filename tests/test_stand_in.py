"""The stand-in driver must be as strict as CUDA, or the tests that rely on it would prove little.
Its interpreter has tests of its own, in tests/driver."""

import ctypes
import struct
import subprocess
import sys
from ctypes import byref, c_uint64

import numpy as np
import pytest
import stand_in
from harness import ROOT
from stand_in import DriverError, Gpu

# Each block takes a ticket from word 0, and stores its own number in the word after the last one.
TICKETS = """.version 8.0 .target sm_80 .address_size 64
.visible .entry tickets(.param .u64 words) .maxntid 64, 1, 1 {
    .reg .b32 %r<2>; .reg .b64 %rd<2>;
    ld.param.u64 %rd0, [words];
    atom.global.add.u32 %r0, [%rd0], 1;
    mul.wide.u32 %rd1, %r0, 4; add.s64 %rd1, %rd1, %rd0;
    mov.u32 %r1, %ctaid.x; st.global.u32 [%rd1+4], %r1;
}"""
POISON = 0xFFFFFFFF
NON_BLOCKING = 1
MAX_DYNAMIC_SHARED_BYTES = 8


class Machine(Gpu):
    def __init__(self, env, ordinal=0):
        super().__init__(env, ordinal)
        self.env = env
        self.stream = self.get("cuStreamCreate", NON_BLOCKING)
        self.tickets = self.function(TICKETS, "tickets")
        self.words = self.upload(np.zeros(64, np.uint32))

    def start(self, **shape):
        self.launch(self.tickets, self.words, **{"threads": 1, "stream": self.stream} | shape)

    def wait(self):
        self.call("cuStreamSynchronize", self.stream)

    def count(self):
        return self.download(self.words, 1)[0]

    def pinned(self, count):
        address = self.get("cuMemAllocHost_v2", 4 * count)
        return np.ctypeslib.as_array((ctypes.c_uint32 * count).from_address(address))

    def add_node(self, graph, blocks, dependencies):
        words = np.array([self.words], np.uint64)
        arguments = np.array([words.ctypes.data], np.uint64)
        node = struct.pack(
            "P7I2P", self.tickets, blocks, 1, 1, 1, 1, 1, 0, arguments.ctypes.data, 0
        )
        dependencies = np.array(dependencies, np.uint64)
        return self.get("cuGraphAddKernelNode", graph, dependencies, len(dependencies), node)

    def free_bytes(self):
        return self.get("cuMemGetInfo_v2", byref(c_uint64()))


@pytest.fixture
def gpu(tmp_path):
    return Machine(stand_in.build(tmp_path, log=1, compute_capability="8.6,9.0"))


def refused(error):
    return pytest.raises(DriverError, match=f"^{error}$")


def test_work_runs_only_when_its_own_stream_is_waited_for(gpu):
    gpu.start()
    gpu.call("cuStreamSynchronize", None)
    assert gpu.count() == 0
    # The null stream's fill was asked for first, but nothing orders it before the second launch.
    gpu.call("cuMemsetD8_v2", gpu.words + 4, 1, 8)
    gpu.start()
    gpu.wait()
    assert gpu.download(gpu.words, 3).tolist() == [2, 0x01010101, 0x01010101]


def test_pinned_memory_is_read_and_written_late_and_pageable_memory_is_read_at_once(gpu):
    pinned, pageable = gpu.pinned(3), np.array([1], np.uint32)
    gpu.call("cuMemcpyHtoDAsync_v2", gpu.words, pinned, 4, gpu.stream)
    gpu.call("cuMemcpyHtoDAsync_v2", gpu.words + 4, pageable, 4, gpu.stream)
    gpu.call("cuMemcpyDtoHAsync_v2", pinned[1:], gpu.words, 8, gpu.stream)
    pinned[0] = pageable[0] = 2
    assert pinned.tolist() == [2, POISON, POISON]
    gpu.wait()
    assert pinned.tolist() == [2, 2, 1]


def test_blocks_run_in_a_shuffled_order(gpu):
    gpu.start(grid=(50, 1, 1))
    gpu.wait()
    order = gpu.download(gpu.words + 4, 50).tolist()
    assert order != sorted(order) == list(range(50))


def test_memory_starts_as_poison_and_is_counted_across_processes(gpu):
    before = gpu.free_bytes()
    address = gpu.get("cuMemAlloc_v2", 600 << 20)
    assert (gpu.download(address + (599 << 20), 1), gpu.free_bytes()) == (
        POISON,
        before - (600 << 20),
    )
    with refused("OUT_OF_MEMORY"):
        gpu.get("cuMemAlloc_v2", 600 << 20)
    program = f"import stand_in; stand_in.Gpu({gpu.env}).get('cuMemAlloc_v2', 600 << 20)"
    other = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT / "tests", capture_output=True, check=False
    )
    assert b"OUT_OF_MEMORY" in other.stderr
    gpu.call("cuMemFree_v2", address)
    assert gpu.free_bytes() == before


def test_a_launch_has_the_limits_of_its_device_and_its_kernel(gpu):
    for shape in [{"grid": (1, 65536, 1)}, {"grid": (0, 1, 1)}, {"threads": 65}, {"shared": 49153}]:
        with refused("INVALID_VALUE"):
            gpu.start(**shape)
    with refused("INVALID_VALUE"):
        gpu.call("cuFuncSetAttribute", gpu.tickets, MAX_DYNAMIC_SHARED_BYTES, 100 << 10)
    gpu.call("cuFuncSetAttribute", gpu.tickets, MAX_DYNAMIC_SHARED_BYTES, 99 << 10)
    gpu.start(shared=99 << 10)
    other = Machine(gpu.env, 1)
    other.call("cuFuncSetAttribute", other.tickets, MAX_DYNAMIC_SHARED_BYTES, 227 << 10)
    with refused("INVALID_HANDLE"):
        other.launch(gpu.tickets, other.words)


def test_a_fault_shows_at_the_next_wait_and_stays_with_its_context(gpu, capfd):
    other = Machine(gpu.env, 1)
    gpu.launch(gpu.tickets, other.words, stream=gpu.stream)
    for call in [gpu.wait, gpu.wait, gpu.start, gpu.free_bytes]:
        with refused("ILLEGAL_ADDRESS"):
            call()
    assert "kernel tickets, PTX line 5" in capfd.readouterr().err
    other.start()
    other.wait()
    stand_in.fail_launches(gpu.env, device=1)
    other.start()
    with refused("ILLEGAL_ADDRESS"):
        other.wait()


@pytest.mark.parametrize("is_chained", [True, False])
def test_a_graph_keeps_only_the_order_that_its_dependencies_ask_for(gpu, is_chained):
    graph = gpu.get("cuGraphCreate", 0)
    first = gpu.add_node(graph, 20, [])
    gpu.add_node(graph, 1, [first] if is_chained else [])
    executable = gpu.get("cuGraphInstantiateWithFlags", graph, 0)
    gpu.call("cuGraphDestroy", graph)
    for _ in range(2):
        gpu.call("cuGraphLaunch", executable, gpu.stream)
    gpu.wait()
    blocks = gpu.download(gpu.words + 4, 21).tolist()
    blocks_of_first = blocks[:20] if is_chained else blocks[1:]
    assert (sorted(blocks_of_first), gpu.count()) == (list(range(20)), 42)
    counters = stand_in.counters(gpu.env)
    assert [counters[name] for name in ("launch", "graph_launch", "kernel:tickets")] == [0, 2, 4]
    gpu.call("cuMemFree_v2", gpu.words)
    gpu.call("cuGraphLaunch", executable, gpu.stream)
    with refused("ILLEGAL_ADDRESS"):
        gpu.wait()


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"driver_version": 11080}, "UNSUPPORTED_PTX_VERSION"),
        ({"compute_capability": 7.5}, "INVALID_PTX"),
    ],
)
def test_an_old_driver_or_card_refuses_a_module(tmp_path, settings, error):
    with refused(error):
        Machine(stand_in.build(tmp_path, **settings))


def test_a_module_can_be_replaced_and_an_unknown_instruction_is_named(gpu, capfd):
    stand_in.replace_module(gpu.env, TICKETS, TICKETS.replace("atom.global.add", "atom.global.inc"))
    with refused("INVALID_PTX"):
        gpu.function(TICKETS, "tickets")
    assert "line 5: `atom.global.inc.u32`" in capfd.readouterr().err


def test_cuda_visible_devices_chooses_and_orders_the_devices(tmp_path):
    gpu = Gpu(stand_in.build(tmp_path, devices=3) | {"CUDA_VISIBLE_DEVICES": "2,0,7,1"})
    uuid = ctypes.create_string_buffer(16)
    gpu.call("cuDeviceGetUuid", uuid, 0)
    assert (gpu.get("cuDeviceGetCount"), uuid.raw) == (2, b"c" * 16)
