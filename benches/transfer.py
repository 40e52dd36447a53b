"""What a large tensor costs the server: in-band beside Triton, and shared beside one memcpy."""

import ctypes
import itertools
import mmap
import os
import shlex
import subprocess
import tempfile
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

from echo import add_contender_flags, perf_analyzer, write_repository
from report import Report
from servers import HOST, Server, running

SIZES = {"4 MB": 4_000_000, "64 MB": 64_000_000}
IN_BAND = {"gRPC": "grpc", "HTTP": "http"}
# With one caller, the server sleeps between requests, and so wakes to colder caches.
CONCURRENCIES = [1, 4]
SECONDS = 3


def memcpy_microseconds(byte_size: int, pauses: bool) -> float:
    """The C library's, again and again between the same two shared mappings."""
    with mmap.mmap(-1, byte_size) as source, mmap.mmap(-1, byte_size) as target:
        source.write(os.urandom(byte_size))
        to, origin = (ctypes.addressof(ctypes.c_char.from_buffer(one)) for one in (target, source))
        ctypes.memmove(to, origin, byte_size)
        spent, copies = 0.0, 0
        while spent < 0.7:
            if pauses:
                time.sleep(0.0001)
            began = time.thread_time()
            ctypes.memmove(to, origin, byte_size)
            spent, copies = spent + time.thread_time() - began, copies + 1
    return spent / copies * 1e6


def cost(server: Server, command: str) -> float:
    """The server's CPU time a request, in microseconds."""
    requests, cpu = server.statistics("echo")["inference_count"], server.cpu_seconds()
    subprocess.run(shlex.split(command), check=True, stdout=subprocess.DEVNULL)
    cpu = server.cpu_seconds() - cpu
    return float(cpu / (server.statistics("echo")["inference_count"] - requests) * 1e6)


def in_band(report: Report, name: str, server: Server, label: str, options: Namespace) -> None:
    for title, protocol in IN_BAND.items():
        load = perf_analyzer(options.perf_analyzer, server, protocol, 1)
        # A window of a second could pass with no answer at all.
        load += " -p 2000" if label == "64 MB" else ""
        report.add(f"{label} in-band, {title}", name, cost(server, load))
    load = perf_analyzer(options.perf_analyzer, server, "grpc", 1)
    report.add(f"{label} in shared memory", name, cost(server, f"{load} --shared-memory system"))


def in_place(report: Report, server: Server, label: str, options: Namespace) -> None:
    for callers in CONCURRENCIES:
        regions = perf_analyzer(options.perf_analyzer, server, "grpc", callers)
        references = f"{HOST}:{server.ports['grpc']} {SIZES[label] // 4} {callers} {SECONDS}"
        loads = {
            "in shared memory": f"{regions} --shared-memory system",
            "by reference": f"{options.by_reference} {references}",
        }
        for way, load in loads.items():
            measure = f"{label} {way}, concurrency {callers}"
            report.add(measure, "Despina", cost(server, load))
            report.add(measure, "One memcpy", memcpy_microseconds(SIZES[label], callers == 1))


def main() -> None:
    parser = ArgumentParser(description=__doc__)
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
    for _ in range(options.rounds):
        for label, (name, command, backend) in itertools.product(SIZES, contenders):
            with tempfile.TemporaryDirectory() as folder:
                repository = write_repository(Path(folder, "models"), backend, SIZES[label] // 4)
                with running(command, repository) as server:
                    in_band(triton, name, server, label, options)
                    if name == "Despina":
                        in_place(memcpy, server, label, options)
        contenders.reverse()
    print("The server's CPU time per request, in µs")
    triton.print()
    memcpy.print()


if __name__ == "__main__":
    main()
