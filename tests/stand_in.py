"""Memory on the stand-in GPU of tests/fixtures/libcuda.c. Run as a program, it is a client that
registers a region, keeps a request in flight, and waits to be killed."""

import base64
import ctypes
import os
import subprocess
import sys
import time
from ctypes import byref, c_size_t, c_uint64, c_void_p
from pathlib import Path

import numpy as np
from harness import Client


def build(folder, *flags):
    """Gives the environment in which a process finds it."""
    (folder / "device").mkdir()
    source = Path(__file__).parent / "fixtures/libcuda.c"
    command = ["cc", "-shared", "-fPIC", "-Wall", "-Werror", *flags, source]
    subprocess.run([*command, "-o", folder / "libcuda.so"], check=True)
    return {"LD_LIBRARY_PATH": str(folder), "STAND_IN_CUDA": str(folder / "device")}


class Allocation:
    def __init__(self, env, size, device=0):
        os.environ["STAND_IN_CUDA"] = env["STAND_IN_CUDA"]
        self.driver = ctypes.CDLL(f"{env['LD_LIBRARY_PATH']}/libcuda.so")
        self.size, self.device, self.context, self.pointer = size, device, c_void_p(), c_uint64()
        self.driver.cuInit(0)
        self.driver.cuDevicePrimaryCtxRetain(byref(self.context), device)
        self.call("cuMemAlloc_v2", byref(self.pointer), c_size_t(size))
        self.handle = ctypes.create_string_buffer(64)
        self.call("cuIpcGetMemHandle", self.handle, self.pointer)
        self.name = f"cuda-{self.pointer.value:x}"

    def call(self, name, *arguments):
        self.driver.cuCtxSetCurrent(self.context)
        assert getattr(self.driver, name)(*arguments) == 0, name

    def register(self, client, name=None, device=None, size=None):
        handle, device = (
            base64.b64encode(self.handle.raw),
            self.device if device is None else device,
        )
        client.register_cuda_shared_memory(name or self.name, handle, device, size or self.size)
        return self

    def write(self, array, offset=0):
        target = c_uint64(self.pointer.value + offset)
        self.call("cuMemcpyHtoD_v2", target, array.tobytes(), c_size_t(array.nbytes))
        self.call("cuStreamSynchronize", None)

    def read(self, count, offset=0):
        values, source = np.zeros(count, np.float32), c_uint64(self.pointer.value + offset)
        self.call("cuMemcpyDtoH_v2", c_void_p(values.ctypes.data), source, c_size_t(4 * count))
        return values

    def free(self):
        self.call("cuMemFree_v2", self.pointer)


def opened(server):
    """How many allocations the server has mapped."""
    return Path(f"/proc/{server.process.pid}/maps").read_text().count("/device/memory-")


if __name__ == "__main__":
    client, memory = Client(*sys.argv[1:]), Allocation(os.environ, 64)
    if sys.argv[1] == "http":
        # A child that shares the connection, as a data loader's would.
        parent, _ = os.getpid(), client.is_server_live()
        if os.fork() == 0:
            while os.getppid() == parent:
                time.sleep(0.05)
            os._exit(0)
    memory.register(client, "orphan")
    print("registered", flush=True)
    tensor = client.module.InferInput("X", [16], "FP32").set_shared_memory("orphan", 64)
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        client.infer("double", [tensor])
