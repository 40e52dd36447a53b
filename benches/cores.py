"""What the engine loses when another process takes a core, beside an engine that never had it."""

import argparse
import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator

from report import Report
from streams import chat_server, complete, tokens


@contextlib.contextmanager
def hog(core: int) -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "for _ in range(10**10): pass"]) as process:
        try:
            os.sched_setaffinity(process.pid, {core})
            yield
        finally:
            process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--despina", default="target/release/despina serve", metavar="COMMAND")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    report = Report("One thread per core", "One thread fewer")
    cores = sorted(os.sched_getaffinity(0))
    fewer, flags = ",".join(map(str, cores[1:])), "--num-speculative-tokens=0 --threads="
    confined = f"taskset -c {fewer} {options.despina}"
    with (
        chat_server(options.despina, options.model, f"{flags}{len(cores)}") as full,
        chat_server(confined, options.model, f"{flags}{len(cores)}") as crowded,
        chat_server(options.despina, options.model, f"{flags}{len(cores) - 1}") as peer,
    ):
        for turn in range(options.rounds):
            for case, ours in {
                "All cores are free": full,
                "One core is busy": full,
                "One core is removed": crowded,
            }.items():
                with hog(cores[0]) if case == "One core is busy" else contextlib.nullcontext():
                    for name, server in [(report.ours, ours), ("One thread fewer", peer)]:
                        answer = complete(server, 96, prompt=tokens((case, turn), 96))
                        report.add(
                            f"{case}: tokens per second", name, answer.tokens / answer.seconds
                        )
    report.print()


if __name__ == "__main__":
    main()
