"""What a request costs the server itself: Despina beside Triton, on a model that does nothing."""

import argparse
import csv
import shlex
import subprocess
import tempfile
import time
from pathlib import Path

import onnx
from report import Report
from servers import HOST, Server, running

CONFIG = """
backend: "{backend}"
input {{ name: "X" data_type: TYPE_FP32 dims: [16] }}
output {{ name: "Y" data_type: TYPE_FP32 dims: [16] }}
instance_group {{ count: 1 kind: KIND_CPU }}
"""
GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
echo (float[16] X) => (float[16] Y) { Y = Identity(X) }
"""
PROTOCOLS = {"grpc": "gRPC", "http": "HTTP"}


def write_repository(repository: Path, backend: str) -> Path:
    (repository / "echo/1").mkdir(parents=True)
    (repository / "echo/config.pbtxt").write_text(CONFIG.format(backend=backend))
    onnx.save(onnx.parser.parse_model(GRAPH), repository / "echo/1/model.onnx")
    return repository


def load(client: str, server: Server, protocol: str, concurrency: int) -> dict[str, float]:
    """Runs perf_analyzer for three windows of a second, and adds the server's CPU time."""
    requests = server.statistics("echo")["inference_count"]
    cpu = server.cpu_seconds()
    with tempfile.NamedTemporaryFile("r", suffix=".csv") as table:
        flags = f"-m echo -i {protocol} -u {HOST}:{server.ports[protocol]} -p 1000 -r 3 -s 999"
        flags += f" --concurrency-range {concurrency} -f {table.name}"
        subprocess.run(shlex.split(f"{client} {flags}"), check=True, stdout=subprocess.DEVNULL)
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
    report.add("Of that, not backed by files, MB", name, server.megabytes("RssAnon"))
    for protocol, label in PROTOCOLS.items():
        busy = load(client, server, protocol, 16)
        report.add(f"{label}, concurrency 16: server CPU a request, µs", name, busy["cpu"])
        report.add(f"{label}, concurrency 16: requests a second", name, busy["rate"])
        alone = load(client, server, protocol, 1)
        report.add(f"{label}, concurrency 1: median latency, µs", name, alone["latency"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--despina", default="target/release/despina serve", metavar="COMMAND")
    parser.add_argument(
        "--triton",
        required=True,
        metavar="COMMAND",
        help="starts a Triton with a C backend named 'identity', which copies its input to Y",
    )
    parser.add_argument("--perf-analyzer", required=True, metavar="COMMAND")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    report = Report("Despina", "Triton")
    with tempfile.TemporaryDirectory() as folder:
        contenders = [
            ("Despina", options.despina, write_repository(Path(folder, "ours"), "onnxruntime")),
            ("Triton", options.triton, write_repository(Path(folder, "peer"), "identity")),
        ]
        for _ in range(options.rounds):
            for name, command, repository in contenders:
                with running(command, repository) as server:
                    measure(report, name, server, options.perf_analyzer)
            contenders.reverse()
    report.print()


if __name__ == "__main__":
    main()
