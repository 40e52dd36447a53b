"""What ten times the connections, models, prompt and tensor cost, in time and in memory."""

import argparse
import contextlib
import http.client
import json
import resource
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from echo import PROTOCOLS, perf_analyzer, write_repository
from limits import Limits, Model, Work
from report import Report
from servers import HOST, Server, running
from streams import chat_server, complete, tokens

Measures = dict[str, float]
BODY = json.dumps({"inputs": [{"name": "X", "datatype": "FP32", "shape": [16], "data": [0] * 16}]})
REQUESTS = 12_000


def visit(server: Server, connections: int, models: list[str]) -> float:
    """Calls the models over the connections by turns. Gives the server's microseconds a request."""
    with contextlib.ExitStack() as stack:
        links = [http.client.HTTPConnection(HOST, server.ports["http"]) for _ in range(connections)]
        for at in range(-max(connections, 4 * len(models)), REQUESTS):
            if at == 0:
                began = server.cpu_seconds()
            link = stack.enter_context(contextlib.closing(links[at % connections]))
            link.request("POST", f"/v2/models/{models[at % len(models)]}/infer", BODY.encode())
            assert b'"outputs"' in link.getresponse().read()
        return (server.cpu_seconds() - began) / REQUESTS * 1e6


def connections(options: argparse.Namespace, folder: Path, times: int) -> Measures:
    with running(options.despina, write_repository(folder, "onnxruntime", 16)) as server:
        idle, cost = server.megabytes("RssAnon"), visit(server, 300 * times, ["echo"])
        grown = server.megabytes("RssAnon") - idle
    return {"CPU per request, µs": cost, "memory for each, kB": 1e3 * grown / (300 * times)}


def models(options: argparse.Namespace, folder: Path, times: int) -> Measures:
    names = ["echo", *map(str, range(1, 30 * times))]
    write_repository(folder, "onnxruntime", 16)
    for name in names[1:]:
        shutil.copytree(folder / "echo", folder / name)
    with running(options.despina, folder) as server:
        return {
            "CPU per request, µs": visit(server, 1, names),
            "time to ready for each, ms": 1e3 * server.seconds_to_ready / len(names),
            "memory for each, kB": 1e3 * server.megabytes("RssAnon") / len(names),
        }


def tensors(options: argparse.Namespace, folder: Path, times: int) -> Measures:
    measures, megabytes = {}, 6.4 * times
    write_repository(folder, "onnxruntime", int(megabytes * 250_000))
    for protocol, title in PROTOCOLS.items():
        with running(options.despina, folder) as server:
            idle, cpu = server.megabytes("VmRSS"), server.cpu_seconds()
            load = perf_analyzer(options.perf_analyzer, server, protocol, 1)
            subprocess.run(shlex.split(load), check=True, stdout=subprocess.DEVNULL)
            moved = megabytes * server.statistics("echo")["inference_count"]
            measures[f"{title}, CPU per MB, µs"] = (server.cpu_seconds() - cpu) / moved * 1e6
            measures[f"{title}, peak memory over tensor size"] = (
                server.megabytes("VmHWM") - idle
            ) / megabytes
    return measures


def prompts(options: argparse.Namespace, _: Path, times: int) -> Measures:
    model, length = options.model, 800 * times
    with chat_server(options.despina, options.gguf) as server:
        # What loading has freed goes back to the system after a pause.
        time.sleep(2)
        complete(server, 1, prompt=[1])
        least = model.least_seconds(Work(1, length, 0), options.limits)
        idle, answer = server.megabytes("RssAnon"), complete(server, 1, prompt=tokens(0, length))
        return {
            "time over roofline time": answer.seconds / least,
            "memory growth over KV size": (server.megabytes("RssAnon") - idle)
            * 1e6
            / (length * model.kv_bytes),
        }


CASES: dict[str, Callable[[argparse.Namespace, Path, int], Measures]] = {
    "3,000 connections": connections,
    "300 models": models,
    "A tensor of 64 MB": tensors,
    "A prompt of 8,000 tokens": prompts,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--despina", default="target/release/despina serve", metavar="COMMAND")
    parser.add_argument("--perf-analyzer", required=True, metavar="COMMAND")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    options.model, options.limits = Model(options.gguf), Limits.measure()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    report = Report("Full size", "One tenth of the size")
    sizes = [("Full size", 10), ("One tenth of the size", 1)]
    for _ in range(options.rounds):
        for title, case in CASES.items():
            for name, times in sizes:
                with tempfile.TemporaryDirectory() as folder:
                    for measure, value in case(options, Path(folder, "models"), times).items():
                        report.add(f"{title}: {measure}", name, value)
        sizes.reverse()
    report.print()


if __name__ == "__main__":
    main()
