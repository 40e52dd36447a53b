"""Output tokens a second and peak memory: Despina beside llama-server, on one GGUF file."""

import argparse
import json
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

from report import Report
from servers import HOST, Server, free_ports, listen_flags, started

WORKLOADS = ["single", "batch", "shared"]
# The best that were found for 16 streams. Both sides have room for 32,768 tokens.
LLAMA_FLAGS = "-np 16 -c 32768 -no-kvu -fa on"


def measure(report: Report, name: str, server: Server, load: str, workloads: list[str]) -> None:
    url = f"http://{HOST}:{server.ports['http']}/v1"
    run = subprocess.run([*shlex.split(load), url, "chat", *workloads], capture_output=True)
    if run.returncode != 0:
        raise SystemExit(f"{name} did not complete the load:\n{(run.stdout + run.stderr).decode()}")
    for result in map(json.loads, run.stdout.splitlines()):
        workload = f"`{result['workload']}`"
        report.add(f"{workload}: output tokens a second", name, result["output_tok_s"])
        report.add(f"{workload}: median time to first token, ms", name, result["ttft_ms"]["p50"])
    report.add("Peak resident memory, MB", name, server.megabytes("VmHWM"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--despina", default="target/release/despina serve", metavar="COMMAND")
    parser.add_argument("--llama-server", required=True, metavar="COMMAND")
    parser.add_argument(
        "--load",
        required=True,
        metavar="COMMAND",
        help="takes a base URL, a model and workloads, and prints a JSON line for each workload "
        "with its name as 'workload', 'output_tok_s' and 'ttft_ms': {'p50'}",
    )
    parser.add_argument("--workloads", nargs="+", default=WORKLOADS)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    report, ports = Report("Despina", "llama-server"), free_ports()
    gguf, threads = shlex.quote(str(options.gguf)), options.threads
    ours = f"{options.despina} chat={gguf} --threads {threads} {listen_flags(ports)}"
    peer = f"{options.llama_server} -m {gguf} --alias chat -t {threads} {LLAMA_FLAGS}"
    contenders = [
        ("Despina", ours, "/v2/health/ready"),
        ("llama-server", f"{peer} --host {HOST} --port {ports['http']}", "/health"),
    ]
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(options.rounds):
            # A fresh server each time, so that no prompt is in its cache.
            for name, command, health in contenders:
                with started(command, ports, health, Path(folder, "log")) as server:
                    measure(report, name, server, options.load, options.workloads)
            contenders.reverse()
    report.print()


if __name__ == "__main__":
    main()
