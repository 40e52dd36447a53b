"""Collects a benchmark's rounds, and prints them as a Markdown table."""

import os
import statistics
from collections import defaultdict
from pathlib import Path


class Report:
    def __init__(self, ours: str, peer: str) -> None:
        self.contenders = (ours, peer)
        self.samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def add(self, measure: str, contender: str, value: float) -> None:
        self.samples[measure][contender].append(value)

    def print(self) -> None:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        cpu = next((line.split(": ")[1] for line in lines if line.startswith("model name")), "CPU")
        print(f"\n{cpu}, {len(os.sched_getaffinity(0))} cores; median (lowest to highest)\n")
        print(f"| Measure | {' | '.join(self.contenders)} | Ratio |\n|---|---:|---:|---:|")
        for measure, samples in self.samples.items():
            ours, peer = (samples[contender] for contender in self.contenders)
            # Each round's pair ran back to back, so a slow spell of the machine cancels out.
            ratio = statistics.median(a / b for a, b in zip(ours, peer, strict=True))
            print(f"| {measure} | {summary(ours)} | {summary(peer)} | {ratio:.2f} |")


def summary(values: list[float]) -> str:
    digits = 0 if min(values) >= 100 else 1
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"
