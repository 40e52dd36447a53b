"""Starts a server for a benchmark, and reads what it costs from /proc."""

import contextlib
import http.client
import json
import os
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# The server then takes ONNX Runtime from the environment that runs the benchmark.
os.environ.setdefault("VIRTUAL_ENV", sys.prefix)

HOST = "127.0.0.1"
START_SECONDS = 600


@dataclass
class Server:
    pid: int
    ports: dict[str, int]
    seconds_to_ready: float = 0

    def get(self, path: str) -> tuple[int, bytes]:
        with contextlib.closing(http.client.HTTPConnection(HOST, self.ports["http"], 10)) as link:
            link.request("GET", path)
            response = link.getresponse()
            return response.status, response.read()

    def statistics(self, model: str) -> Any:
        return json.loads(self.get(f"/v2/models/{model}/stats")[1])["model_stats"][0]

    def cpu_seconds(self) -> float:
        """User and system time, of all its threads and of its worker processes."""
        ticks = 0
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                fields = stat.read_text().rpartition(")")[2].split()
                if str(self.pid) in (stat.parent.name, fields[1]):
                    ticks += int(fields[11]) + int(fields[12])
        return ticks / os.sysconf("SC_CLK_TCK")

    def megabytes(self, kind: str) -> float:
        """VmRSS is all that is resident, VmHWM its peak, and RssAnon what no file backs."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.partition(f"{kind}:")[2].split()[0]) * 1024 / 1e6


def free_ports() -> dict[str, int]:
    with contextlib.ExitStack() as stack:
        return {
            service: stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1]
            for service in ("http", "grpc", "metrics")
        }


def listen_flags(ports: dict[str, int]) -> str:
    """Triton's, which are ours too."""
    return " ".join(f"--{name}-address={HOST} --{name}-port={ports[name]}" for name in ports)


def running(command: str, repository: Path) -> contextlib.AbstractContextManager[Server]:
    ports = free_ports()
    command += f" --model-repository={shlex.quote(str(repository))} {listen_flags(ports)}"
    return started(command, ports, "/v2/health/ready", repository.with_suffix(".log"))


@contextlib.contextmanager
def started(command: str, ports: dict[str, int], health: str, log: Path) -> Iterator[Server]:
    """`command` must be the server, or a launcher that ends by exec-ing it."""
    with log.open("wb") as output:
        began = time.monotonic()
        process = subprocess.Popen(shlex.split(command), stdout=output, stderr=output)
    try:
        server = Server(process.pid, ports)
        program = os.readlink(f"/proc/{process.pid}/exe")
        while not is_ready(server, health):
            if process.poll() is not None or time.monotonic() > began + START_SECONDS:
                raise SystemExit(f"{command} did not become ready:\n{log.read_text()}")
            # A launcher's own time is not held against the server.
            with contextlib.suppress(OSError):
                if (now := os.readlink(f"/proc/{process.pid}/exe")) != program:
                    program, began = now, time.monotonic()
            time.sleep(0.001)
        server.seconds_to_ready = time.monotonic() - began
        yield server
    finally:
        process.terminate()
        process.wait()


def is_ready(server: Server, health: str) -> bool:
    try:
        return server.get(health)[0] == 200
    except OSError:
        return False
