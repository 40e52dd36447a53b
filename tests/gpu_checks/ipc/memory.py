"""GPU memory that this process allocates, and registers with a server."""

import contextlib
import ctypes
import sys
import uuid
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

import numpy as np

MEGABYTE = 1 << 20
random = np.random.default_rng(0)


class Runtime:
    """libcudart: the API through which Triton's clients export memory."""

    def __init__(self):
        toolkits = Path("/usr/local").glob("cuda*/lib64/libcudart.so*")
        wheels = (lib for root in sys.path for lib in Path(root).glob("nvidia/*/lib/libcudart.so*"))
        for name in ["libcudart.so", "libcudart.so.13", "libcudart.so.12", *toolkits, *wheels]:
            with contextlib.suppress(OSError):
                self.library = ctypes.CDLL(str(name))
                break
        else:
            raise SystemExit("libcudart was not found; put its folder on LD_LIBRARY_PATH")
        self.library.cudaGetErrorName.restype = ctypes.c_char_p
        self("SetDevice", 0)

    def __call__(self, name, *arguments):
        if code := getattr(self.library, f"cuda{name}")(*arguments):
            raise RuntimeError(f"cuda{name}: {self.library.cudaGetErrorName(code).decode()}")

    def free_bytes(self):
        free, total = c_size_t(), c_size_t()
        self("MemGetInfo", byref(free), byref(total))
        return free.value


cuda = Runtime()


class Allocation:
    def __init__(self, size):
        self.size, self.name, self.pointer = size, uuid.uuid4().hex, c_void_p()
        handle = ctypes.create_string_buffer(64)
        cuda("Malloc", byref(self.pointer), c_size_t(size))
        cuda("IpcGetMemHandle", handle, self.pointer)
        self.handle = handle.raw

    def copy(self, target, source, size):
        cuda("Memcpy", c_void_p(target), c_void_p(source), c_size_t(size), 4)
        cuda("DeviceSynchronize")

    def put(self, array, offset=0):
        self.copy(self.pointer.value + offset, array.ctypes.data, array.nbytes)
        return array, (self.name, array.nbytes, offset)

    def get(self, like, offset=0):
        values = np.empty_like(like)
        self.copy(values.ctypes.data, self.pointer.value + offset, like.nbytes)
        return values


@contextlib.contextmanager
def region(client, size):
    memory = Allocation(size)
    client.register(memory.name, memory.handle, 0, size)
    try:
        yield memory
    finally:
        client.unregister(memory.name)
        cuda("Free", memory.pointer)


def values(count, rows=1):
    """Whole numbers, so that sums are exact."""
    return random.integers(-1000, 1000, (rows, count)).astype(np.float32)


def same(found, expected):
    np.testing.assert_array_equal(found.ravel(), expected.ravel())
