"""Sets up the stand-in CUDA driver, whose switches tests/driver/README.md lists. Run as a program,
this is a client that registers a region, keeps a request in flight, and waits to be killed."""

import base64
import ctypes
import os
import sys
import time
import zlib
from collections import Counter
from ctypes import byref, c_size_t, c_uint64, c_void_p
from pathlib import Path
from unittest import mock

import numpy as np
from harness import EXAMPLES, Client

LIBRARY = EXAMPLES.parent / "libstand_in_cuda.so"


def build(folder, old=False, **settings):
    """Makes a machine with stand-in GPUs, and gives the environment in which a process finds them.
    The setting `x` becomes the variable STAND_IN_X. An old driver cannot open an IPC handle."""
    (folder / "device").mkdir()
    library = LIBRARY.read_bytes()
    if old:
        library = library.replace(b"cuIpcOpenMemHandle_v2", b"cuIpcOpenMemHandle_v0")
    # It is a copy and not a link, since the server looks for this name in a client's mappings.
    (folder / "libcuda.so").write_bytes(library)
    return {
        "LD_LIBRARY_PATH": str(folder),
        "STAND_IN_CUDA": str(folder / "device"),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(settings.get("devices", 2)))),
    } | {f"STAND_IN_{name.upper()}": str(value) for name, value in settings.items()}


def load(env):
    """Starts the driver in this process."""
    driver = ctypes.CDLL(f"{env['LD_LIBRARY_PATH']}/libcuda.so")
    with mock.patch.dict(os.environ, env):
        assert driver.cuInit(0) == 0
    return driver


def switch(env, name, pid=None):
    """The file that turns a fault on while it exists, in every process or in one."""
    return Path(env["STAND_IN_CUDA"], f"{name}-{pid}" if pid else name)


def fail_launches(env, device=""):
    """Makes every kernel fail from now on, or those of one device."""
    written = switch(env, "next-switch")
    written.write_text(str(device))
    written.rename(switch(env, "fail-launches"))


def replace_module(env, original, replacement):
    """Has one text of PTX loaded in place of another."""
    name = zlib.crc32(original.encode())
    switch(env, f"{name}.replacement").write_text(replacement)
    switch(env, f"{name}.original").write_text(original)


def counters(env, pid=None):
    """Sums the logs of all processes, or of one. They need the setting `log=1`."""
    totals = Counter()
    for log in Path(env["STAND_IN_CUDA"]).glob(f"log-{pid or '*'}"):
        # What follows the last line's end may be half written.
        for line in log.read_text().split("\n")[:-1]:
            counter, amount = line.split()
            totals[counter] += int(amount)
    return totals


class DriverError(Exception):
    """Its text is the error's name without CUDA_ERROR_."""


class Gpu:
    """Calls the driver in one device's context, for tests that run kernels themselves."""

    def __init__(self, env, ordinal=0):
        self.driver, self.context = load(env), c_void_p()
        assert self.driver.cuDevicePrimaryCtxRetain(byref(self.context), ordinal) == 0

    def call(self, name, *arguments):
        """Passes each integer as 64 bits, and an array by its address."""
        self.driver.cuCtxSetCurrent(self.context)
        arguments = [one.ctypes.data if isinstance(one, np.ndarray) else one for one in arguments]
        arguments = [c_uint64(one) if isinstance(one, int) else one for one in arguments]
        if status := getattr(self.driver, name)(*arguments):
            text = ctypes.c_char_p()
            self.driver.cuGetErrorName(status, byref(text))
            raise DriverError(text.value.decode().removeprefix("CUDA_ERROR_"))

    def get(self, name, *arguments):
        """Calls a function that returns a value through its first argument."""
        value = c_uint64()
        self.call(name, byref(value), *arguments)
        return value.value

    def upload(self, array):
        address = self.get("cuMemAlloc_v2", array.nbytes)
        self.call("cuMemcpyHtoD_v2", address, array, array.nbytes)
        self.call("cuStreamSynchronize", None)
        return address

    def download(self, address, count, dtype=np.uint32):
        array = np.zeros(count, dtype)
        self.call("cuMemcpyDtoH_v2", array, address, array.nbytes)
        return array

    def function(self, ptx, name):
        module = self.get("cuModuleLoadData", ptx.encode())
        return self.get("cuModuleGetFunction", module, name.encode())

    def launch(self, function, *addresses, grid=(1, 1, 1), threads=32, shared=0, stream=None):
        values = np.array(addresses, np.uint64)
        pointers = values.ctypes.data + 8 * np.arange(len(values), dtype=np.uint64)
        self.call("cuLaunchKernel", function, *grid, threads, 1, 1, shared, stream, pointers, None)


class Allocation:
    def __init__(self, env, size, device=0):
        self.driver = load(env)
        self.size, self.device, self.context, self.pointer = size, device, c_void_p(), c_uint64()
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
    client, memory = Client(*sys.argv[1:]), Allocation(dict(os.environ), 64)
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
