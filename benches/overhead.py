"""What a request costs the server itself: Despina beside Triton, on a model that does nothing."""

import argparse
import csv
import shlex
import subprocess
import tempfile
import time
from pathlib import Path

from echo import PROTOCOLS, add_contender_flags, perf_analyzer, write_repository
from report import Report
from servers import Server, running


def load(client: str, server: Server, protocol: str, concurrency: int) -> dict[str, float]:
    """Runs perf_analyzer, and adds the server's CPU time."""
    requests = server.statistics("echo")["inference_count"]
    cpu = server.cpu_seconds()
    with tempfile.NamedTemporaryFile("r", suffix=".csv") as table:
        command = f"{perf_analyzer(client, server, protocol, concurrency)} -f {table.name}"
        subprocess.run(shlex.split(command), check=True, stdout=subprocess.DEVNULL)
        row = next(csv.DictReader(table))
    cpu = server.cpu_seconds() - cpu
    requests = server.statistics("echo")["inference_count"] - requests
    return {
        "cpu": cpu / requests * 1e6,
        "rate": float(row["Inferences/Second"]),
        "latency": float(row["p50 latency"]),
    }


def measure(report: Report, name: str, server: Server, client: str) -> None:
    report.add("Time to ready, ms", name, server.seconds_to_ready * 1000)
    time.sleep(1)
    report.add("Idle resident memory, MB", name, server.megabytes("VmRSS"))
    report.add("Idle anonymous memory, MB", name, server.megabytes("RssAnon"))
    for protocol, label in PROTOCOLS.items():
        busy = load(client, server, protocol, 16)
        report.add(f"{label}, concurrency 16: server CPU per request, µs", name, busy["cpu"])
        report.add(f"{label}, concurrency 16: requests per second", name, busy["rate"])
        alone = load(client, server, protocol, 1)
        report.add(f"{label}, concurrency 1: median latency, µs", name, alone["latency"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_contender_flags(parser)
    options = parser.parse_args()

    report = Report("Despina", "Triton")
    with tempfile.TemporaryDirectory() as folder:
        contenders = [
            ("Despina", options.despina, write_repository(Path(folder, "ours"), "onnxruntime", 16)),
            ("Triton", options.triton, write_repository(Path(folder, "peer"), "identity", 16)),
        ]
        for _ in range(options.rounds):
            for name, command, repository in contenders:
                with running(command, repository) as server:
                    measure(report, name, server, options.perf_analyzer)
            contenders.reverse()
    report.print()


if __name__ == "__main__":
    main()
