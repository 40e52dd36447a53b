"""Collects a benchmark's rounds, and prints them as a Markdown table."""

import os
import statistics
from collections import defaultdict
from pathlib import Path


class Report:
    def __init__(self, ours: str, *peers: str) -> None:
        self.ours, self.peers = ours, peers
        self.samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def add(self, measure: str, contender: str, value: float) -> None:
        self.samples[measure][contender].append(value)

    def print(self) -> None:
        samples = next(iter(self.samples.values()))[self.ours]
        print(f"\n{machine()}; {len(samples)} round{'s' * (len(samples) > 1)}.\n")
        titles = [self.ours, *(title for peer in self.peers for title in (peer, "Ratio"))]
        print(f"| Measure | {' | '.join(titles)} |\n|---|{'---:|' * len(titles)}")
        for measure, by_name in self.samples.items():
            cells = [summary(ours := by_name[self.ours])]
            for peer in (by_name[name] for name in self.peers):
                # A round's contenders ran back to back, so a slow spell of the machine cancels out.
                ratios = [a / b for a, b in zip(ours, peer or ours, strict=True) if b]
                cells += [summary(peer), f"{statistics.median(ratios):.2f}"] if peer else ["", ""]
            print(f"| {measure} | {' | '.join(cells)} |")


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.split(": ")[1] for line in lines if line.startswith("model name")), "CPU")
    return f"{cpu}, {len(os.sched_getaffinity(0))} cores"


def summary(values: list[float]) -> str:
    low, middle, high = min(values), statistics.median(values), max(values)
    digits = 0 if low >= 100 else 1 if high >= 3 else 2
    spread = f" ({low:,.{digits}f} to {high:,.{digits}f})" if len(values) > 1 else ""
    return f"{middle:,.{digits}f}{spread}"
