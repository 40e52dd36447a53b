"""What a large tensor costs the server: in-band beside Triton, and shared beside one memcpy."""

import argparse
import ctypes
import mmap
import os
import shlex
import subprocess
import tempfile
import time
from pathlib import Path

from echo import add_contender_flags, perf_analyzer, write_repository
from report import Report
from servers import HOST, Server, running

SIZES = {"4 MB": 4_000_000, "64 MB": 64_000_000}
IN_BAND = {"gRPC": "grpc", "HTTP": "http"}
SECONDS = 3


def memcpy_microseconds(byte_size: int) -> float:
    """The C library's, again and again between the same two shared mappings."""
    with mmap.mmap(-1, byte_size) as source, mmap.mmap(-1, byte_size) as target:
        source.write(os.urandom(byte_size))
        to, origin = (ctypes.addressof(ctypes.c_char.from_buffer(one)) for one in (target, source))
        ctypes.memmove(to, origin, byte_size)
        began, copies = time.process_time(), 0
        while (spent := time.process_time() - began) < 1:
            ctypes.memmove(to, origin, byte_size)
            copies += 1
    return spent / copies * 1e6


def cost(server: Server, command: str) -> float:
    """The server's CPU time a request, in microseconds."""
    requests, cpu = server.statistics("echo")["inference_count"], server.cpu_seconds()
    subprocess.run(shlex.split(command), check=True, stdout=subprocess.DEVNULL)
    cpu = server.cpu_seconds() - cpu
    return float(cpu / (server.statistics("echo")["inference_count"] - requests) * 1e6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_contender_flags(parser)
    parser.add_argument(
        "--by-reference", default="target/release/examples/by_reference", metavar="COMMAND"
    )
    options = parser.parse_args()

    triton, memcpy = Report("Despina", "Triton"), Report("Despina", "One memcpy")
    contenders = [
        ("Despina", f"{options.despina} --allow-reference-from={HOST}", "onnxruntime"),
        ("Triton", options.triton, "identity"),
    ]
    for label, byte_size in [*SIZES.items()] * options.rounds:
        for name, command, backend in contenders:
            with (
                tempfile.TemporaryDirectory() as folder,
                running(
                    command, write_repository(Path(folder, "m"), backend, byte_size // 4)
                ) as it,
            ):
                for title, protocol in IN_BAND.items():
                    load = perf_analyzer(options.perf_analyzer, it, protocol, 1)
                    triton.add(f"{label} in-band, {title}", name, cost(it, load))
                load = perf_analyzer(options.perf_analyzer, it, "grpc", 1)
                shared = cost(it, f"{load} --shared-memory system")
                triton.add(f"{label} in shared memory", name, shared)
                if name == "Despina":
                    baseline, address = memcpy_microseconds(byte_size), f"{HOST}:{it.ports['grpc']}"
                    load = f"{options.by_reference} {address} {byte_size // 4} {SECONDS}"
                    costs = {"in shared memory": shared, "by reference": cost(it, load)}
                    for way, microseconds in costs.items():
                        memcpy.add(f"{label} {way}", name, microseconds)
                        memcpy.add(f"{label} {way}", "One memcpy", baseline)
        if label == [*SIZES][-1]:
            contenders.reverse()
    print("The server's CPU time a request, in µs")
    triton.print()
    memcpy.print()


if __name__ == "__main__":
    main()
