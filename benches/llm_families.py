"""Tokens per second and peak memory beside llama-server, for a model of any family."""

import argparse
import os
import shlex
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path

from llm import run
from report import Report
from servers import HOST, Server, free_ports, listen_flags, started
from streams import complete, tokens

OURS, PEER = "Despina", "llama-server"
STREAMS = 16
# llama-server sets its memory aside at the start, so it gets room for no more than is filled.
TOKENS = 8192
# For each measure of memory: the streams that share those tokens, and Despina's further flags.
FILLS = {
    f"{STREAMS} contexts of {TOKENS // STREAMS}": (STREAMS, ""),
    f"one context of {TOKENS:,}": (1, ""),
    "that context and Despina's prefix cache off": (1, "--enable-prefix-caching=false"),
}


def start(
    options: argparse.Namespace, name: str, streams: int, flags: str = ""
) -> AbstractContextManager[Server]:
    gguf, threads, ports = shlex.quote(str(options.gguf)), options.threads, free_ports()
    if name == OURS:
        command = f"{options.despina} chat={gguf} --threads {threads} {listen_flags(ports)}"
        command += f" --num-speculative-tokens=0 {flags}"
        return started(command, ports, "/v2/health/ready", options.log)
    command = f"{options.llama_server} -m {gguf} --alias chat -t {threads} -no-kvu -fa on"
    command += f" -np {streams} -c {TOKENS} --host {HOST} --port {ports['http']}"
    return started(command, ports, "/health", options.log)


def peak_megabytes(options: argparse.Namespace, name: str, streams: int, flags: str = "") -> float:
    """Has each stream of a fresh server fill its context with a prompt and a short answer."""
    answer_tokens = 8
    prompts = [tokens(stream, TOKENS // streams - answer_tokens - 1) for stream in range(streams)]
    with start(options, name, streams, flags) as server, ThreadPoolExecutor(streams) as pool:
        list(pool.map(lambda prompt: complete(server, answer_tokens, prompt=prompt), prompts))
        return server.megabytes("VmHWM")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--despina", default="target/release/despina serve", metavar="COMMAND")
    parser.add_argument("--llama-server", required=True, metavar="COMMAND")
    parser.add_argument("--load", required=True, metavar="COMMAND", help="as for llm.py")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    report = Report(OURS, PEER)
    with tempfile.TemporaryDirectory() as folder:
        options.log = Path(folder, "log")
        for turn in range(options.rounds):
            for name in (PEER, OURS) if turn % 2 else (OURS, PEER):
                with start(options, name, STREAMS) as server:
                    results = run(server, options.load, ["single", "batch"])
                for workload, (rate, first, between) in results.items():
                    report.add(f"`{workload}`: tokens per second", name, rate)
                    report.add(f"`{workload}`: time to first token, ms", name, first)
                    report.add(f"`{workload}`: time between tokens, ms", name, between)
        # Memory hardly varies, so it is measured once.
        peers = {streams: peak_megabytes(options, PEER, streams) for streams in (STREAMS, 1)}
        for title, (streams, flags) in FILLS.items():
            measure = f"Peak memory with {title}, MB"
            report.add(measure, OURS, peak_megabytes(options, OURS, streams, flags))
            report.add(measure, PEER, peers[streams])
    report.print()


if __name__ == "__main__":
    main()
