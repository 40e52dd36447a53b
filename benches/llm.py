"""Output tokens per second: Despina beside llama-server, vLLM and the machine's limit."""

import argparse
import json
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

from limits import Limits, Model, Work
from report import Report
from servers import HOST, Server, free_ports, listen_flags, started
from streams import complete, tokens

WORKLOADS = {
    "single": Work(1, 128, 128),
    "batch": Work(16, 256, 64),
    "shared": Work(16, 32, 32, cached=1000, turns=3),
    "long": Work(1, 8000, 64),
}
# The best that were found for 16 streams. Both sides have room for 32,768 tokens.
LLAMA_FLAGS = "-c 32768 -no-kvu -fa on"
SPECULATING = "Despina, speculating"

# Output tokens per second, and the median milliseconds to the first token and between tokens.
Result = tuple[float, float, float]


def run(server: Server, load: str, workloads: list[str]) -> dict[str, Result]:
    if workloads == ["long"]:
        work = WORKLOADS["long"]
        answer = complete(server, work.tokens_out, prompt=tokens(0, work.tokens_in))
        return {
            "long": (answer.tokens / answer.seconds, 1e3 * answer.first_seconds, 1e3 / answer.rate)
        }
    url = f"http://{HOST}:{server.ports['http']}/v1"
    done = subprocess.run([*shlex.split(load), url, "chat", *workloads], capture_output=True)
    if done.returncode != 0:
        raise SystemExit(f"the load was not completed:\n{(done.stdout + done.stderr).decode()}")
    return {
        it["workload"]: (it["output_tok_s"], it["ttft_ms"]["p50"], it["inter_token_ms"]["p50"])
        for it in map(json.loads, done.stdout.splitlines())
    }


def record(
    report: Report, results: dict[str, dict[str, Result]], model: Model, limits: Limits
) -> None:
    speculating = results.pop(SPECULATING, {})
    for name, own in results.items():
        for workload, (rate, first, between) in own.items():
            work, title = WORKLOADS[workload], f"`{workload}`"
            report.add(f"{title}: tokens per second", name, rate)
            if speculating:
                ours = speculating[workload][0] if name == report.ours else rate
                report.add(f"{title}: with speculative decoding, tokens per second", name, ours)
            most = work.streams * work.turns * work.tokens_out / model.least_seconds(work, limits)
            report.add(f"{title}: % of the roofline", name, 100 * rate / most)
            report.add(f"{title}: time to first token, ms", name, first)
            if work.streams == 1:
                read = model.step_bytes(work, work.tokens_in + work.tokens_out / 2) / between * 1e3
                report.add(
                    f"{title}: % of bandwidth while decoding", name, 100 * read / limits.bandwidth
                )


def commands(options: argparse.Namespace, ports: dict[str, int]) -> dict[str, str]:
    gguf, threads = shlex.quote(str(options.gguf)), options.threads
    ours = f"{options.despina} chat={gguf} --threads {threads} {listen_flags(ports)}"
    address, slots = (
        f"--host {HOST} --port {ports['http']}",
        1 if "long" in options.workloads else 16,
    )
    llama = f"{options.llama_server} -m {gguf} --alias chat -t {threads} -np {slots} {LLAMA_FLAGS}"
    lines = {"Despina": f"{ours} --num-speculative-tokens=0", "llama-server": f"{llama} {address}"}
    if options.vllm:
        cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:threads]))
        vllm = f"{options.vllm} --served-model-name chat {address}"
        lines["vLLM"] = f"env VLLM_CPU_OMP_THREADS_BIND={cores} {vllm}"
    return lines | ({SPECULATING: ours} if options.speculate else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--despina", default="target/release/despina serve", metavar="COMMAND")
    parser.add_argument("--llama-server", required=True, metavar="COMMAND")
    parser.add_argument("--vllm", metavar="COMMAND", help="serves the same model")
    parser.add_argument(
        "--load",
        required=True,
        metavar="COMMAND",
        help="takes a base URL, a model and workloads, and prints a JSON line for each with "
        "its name as 'workload', 'output_tok_s', and a 'p50' in 'ttft_ms' and 'inter_token_ms'",
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=[*WORKLOADS][:3])
    parser.add_argument("--speculate", action="store_true", help="also with speculative decoding")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if "long" in options.workloads and len(options.workloads) > 1:
        parser.error("`long` needs other flags for the peer, so run it by itself")

    model, ports = Model(options.gguf), free_ports()
    contenders = list(commands(options, ports).items())
    report = Report(*(name for name, _ in contenders if name != SPECULATING))
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(options.rounds):
            results = {}
            # A fresh server each time, so that no prompt is in its cache.
            for name, command in contenders:
                health = "/v2/health/ready" if name.startswith("Despina") else "/health"
                with started(command, ports, health, Path(folder, "log")) as server:
                    if name == report.ours:
                        limits = Limits.measure()
                    results[name] = run(server, options.load, options.workloads)
            record(report, results, model, limits)
            contenders.reverse()
    report.print()


if __name__ == "__main__":
    main()
