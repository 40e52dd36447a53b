"""Counts what the server does for one small request: with callgrind, and its wake-ups natively."""

import argparse
import re
import shlex
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from echo import PROTOCOLS, perf_analyzer, write_repository
from servers import Server, running

CALLS = {
    "Allocations": r"^_?(mi_\w*alloc\w*|malloc|calloc|realloc|posix_memalign)$",
    "Clock reads": r"^_*clock_gettime",
    "Calls of `memcpy`": r"^_*mem(cpy|move)",
}
TOOL = "valgrind --tool=callgrind --collect-systime=yes --compress-strings=no --compress-pos=no"


def load(client: str, server: Server, protocol: str, concurrency: int) -> int:
    """Gives how many requests it made."""
    before = server.statistics("echo")["inference_count"]
    command = perf_analyzer(client, server, protocol, concurrency)
    subprocess.run(shlex.split(command), check=True, stdout=subprocess.DEVNULL)
    return int(server.statistics("echo")["inference_count"] - before)


def sleeps(server: Server) -> int:
    texts = (it.read_text() for it in Path(f"/proc/{server.pid}/task").glob("*/status"))
    return sum(int(text.partition("\nvoluntary_ctxt_switches:")[2].split()[0]) for text in texts)


def read_profile(text: str) -> Counter[str]:
    instructions, system_calls = re.findall(r"^totals: (\d+) (\d+)", text, re.MULTILINE)[0]
    counts, caller = (
        Counter({"Instructions": int(instructions), "System calls": int(system_calls)}),
        "",
    )
    for own, callee, calls in re.findall(r"^fn=(.*)|^cfn=(.*)\ncalls=(\d+)", text, re.MULTILINE):
        caller = own or caller
        for title, pattern in CALLS.items():
            if re.search(pattern, callee) and not re.search(pattern, caller):
                counts[title] += int(calls)
    # Only valgrind makes a system call of each.
    counts["System calls"] -= counts["Clock reads"]
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--despina", default="target/release/despina serve", metavar="COMMAND")
    parser.add_argument("--perf-analyzer", required=True, metavar="COMMAND")
    options = parser.parse_args()

    cases = [(protocol, concurrency) for protocol in PROTOCOLS for concurrency in (1, 16)]
    columns: list[dict[str, float]] = []
    with tempfile.TemporaryDirectory() as folder:
        repository = write_repository(Path(folder, "models"), "onnxruntime", 16)
        with running(
            f"{TOOL} --callgrind-out-file={folder}/out {options.despina}", repository
        ) as server:
            for at, case in enumerate(cases, 1):
                control = ["callgrind_control", "--zero", str(server.pid)]
                subprocess.run(control, check=True, capture_output=True)
                requests = load(options.perf_analyzer, server, *case)
                subprocess.run([control[0], "--dump", control[2]], check=True, capture_output=True)
                counts = read_profile(Path(folder, f"out.{at}").read_text())
                columns.append({title: count / requests for title, count in counts.items()})
        with running(options.despina, repository) as server:
            for column, case in zip(columns, cases, strict=True):
                before, requests = sleeps(server), load(options.perf_analyzer, server, *case)
                column["Wake-ups"] = (sleeps(server) - before) / requests
    titles = [f"{PROTOCOLS[protocol]}, {concurrency} at once" for protocol, concurrency in cases]
    print(f"| For each request | {' | '.join(titles)} |\n|---|{'---:|' * len(cases)}")
    for title in columns[0]:
        print(f"| {title} | {' | '.join(f'{column[title]:,.1f}' for column in columns)} |")


if __name__ == "__main__":
    main()
