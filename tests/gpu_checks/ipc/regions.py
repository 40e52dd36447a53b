"""Checks of CUDA shared memory. Each takes a client, the kind of model and an HTTP client."""

import importlib
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.shared_memory import SharedMemory

import numpy as np

from ..server import until
from .clients import RefusedError
from .memory import MEGABYTE, Allocation, cuda, region, same, values


def mixed_tensors(client, kind, web):
    """In-band, system and CUDA tensors in one request, aligned and not, in changing shapes."""
    system = SharedMemory(create=True, size=8 * MEGABYTE)
    body = {"key": f"/{system.name}", "offset": 0, "byte_size": system.size}
    try:
        web.call(f"systemsharedmemory/region/{system.name}/register", body)
        with region(client, 5 * MEGABYTE) as source, region(client, 5 * MEGABYTE) as target:
            for count, offset in [(3, 0), (MEGABYTE, 0), (MEGABYTE, 7), (1001, 256)]:
                for _ in range(3):
                    a, b, c = (values(count) for _ in range(3))
                    system.buf[: b.nbytes] = b.tobytes()
                    inputs = {"A": source.put(a, offset), "B": (b, (system.name, b.nbytes, 0))}
                    outputs = {"S": (target.name, a.nbytes, offset), "T": None}
                    same(client.infer(f"sum_{kind}", inputs | {"C": c}, outputs), -a)
                    same(target.get(a, offset), a + b + c)
    finally:
        web.call("systemsharedmemory/unregister", {})
        system.close()
        system.unlink()


def outputs_over_inputs(client, kind, web):
    with region(client, 8 * MEGABYTE) as memory:
        for model, factor in [("double", 2), ("echo", 1)]:
            for offset in [0, 0, 1024, 1024, 4 * MEGABYTE, 4 * MEGABYTE]:
                x = values(MEGABYTE)
                outputs = {"Y": (memory.name, x.nbytes, offset)}
                client.infer(f"{model}_{kind}", {"X": memory.put(x)}, outputs)
                same(memory.get(x, offset), factor * x)


def concurrent_requests(client, kind, web):
    """Small ones are joined in batches, and large ones are not."""

    def call(count):
        own = type(client)(client.address)
        with region(own, 16 * count) as memory:
            for turn in range(30):
                x = np.arange(2 * count, dtype=np.float32).reshape(2, count) + turn
                outputs = {"Y": (memory.name, x.nbytes, x.nbytes)}
                own.infer(f"double_{kind}", {"X": memory.put(x)}, outputs)
                same(memory.get(x, x.nbytes), 2 * x)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(call, [64] * 6 + [MEGABYTE] * 2))


def pytorch_memory(client, kind, web):
    """A tensor lies somewhere inside one of PyTorch's allocations, whose handle ends its own."""
    torch = importlib.import_module("torch")
    _ahead, x = torch.ones(100, device="cuda"), torch.randn(2, 1, 5000, device="cuda")
    torch.cuda.synchronize()
    _, handle, size, offset, *_ = x.untyped_storage()._share_cuda_()
    client.register("torch", handle[-64:], 0, offset + size)
    try:
        for _ in range(3):
            x[0].add_(1), torch.cuda.synchronize()
            inputs = {"X": (np.empty((1, 5000), np.float32), ("torch", 20000, offset))}
            client.infer(f"double_{kind}", inputs, {"Y": ("torch", 20000, offset + 20000)})
            assert torch.equal(x[1], 2 * x[0])
    finally:
        client.unregister("torch")


def bad_registrations(client, kind, web):
    memory = Allocation(2 * MEGABYTE)
    for handle, device, size, cause in [
        (memory.handle, 99, 8, "CUDA device 99.*INVALID_DEVICE"),
        (bytes(64), 0, 8, "CUDA device 0.*CUDA_ERROR"),
        (memory.handle, 0, memory.size + 1, "too few"),
    ]:
        try:
            client.register("bad", handle, device, size)
        except RefusedError as error:
            message = str(error)
        else:
            message = "it was accepted"
        assert re.search(f"region 'bad'.*{cause}", message), message
    cuda("Free", memory.pointer)
    with region(client, 64) as good:
        x = values(16)
        same(client.infer(f"double_{kind}", {"X": good.put(x)}, {"Y": None}), 2 * x)


def a_thousand_rounds(client, kind, web):
    """A handle that the server kept open would keep its allocation alive."""
    before = cuda.free_bytes()
    for _ in range(1000):
        with region(client, 2 * MEGABYTE) as memory:
            x = values(4)
            client.infer(f"double_{kind}", {"X": memory.put(x)}, {"Y": (memory.name, 16, 16)})
            same(memory.get(x, 16), 2 * x)
    assert before - cuda.free_bytes() < 64 * MEGABYTE


def a_killed_client(client, kind, web):
    before = cuda.free_bytes()
    command = [sys.executable, "-m", f"{__package__}.victim"]
    command += [type(client).__name__, client.address, kind]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as victim:
        try:
            assert victim.stdout.readline() == b"busy\n"
            assert before - cuda.free_bytes() >= 1024 * MEGABYTE
        finally:
            victim.kill()
    until(lambda: web.call("cudasharedmemory/status")[0] == [])
    until(lambda: before - cuda.free_bytes() < 256 * MEGABYTE)
    x = values(4)
    same(client.infer(f"double_{kind}", {"X": x}, {"Y": None}), 2 * x)
