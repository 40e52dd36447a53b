"""The machine's limits, and the least time in which they allow a language model's work."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

import gguf
from report import Report

PROBE = "target/release/examples/limits"


@dataclass
class Limits:
    """Bytes a second, and multiply-adds a second."""

    one_stream: float
    bandwidth: float
    floats: float
    bytes: float

    @classmethod
    def measure(cls) -> "Limits":
        return cls(**json.loads(subprocess.check_output(PROBE)))


@dataclass
class Work:
    """Each of `streams` has `cached` tokens in common, and then takes its turns."""

    streams: int
    tokens_in: int
    tokens_out: int
    cached: int = 0
    turns: int = 1


class Model:
    def __init__(self, file: Path) -> None:
        reader = gguf.GGUFReader(file)
        tensors = {tensor.name: tensor for tensor in reader.tensors}
        head = tensors.get("output.weight") or tensors["token_embd.weight"]
        layers = [tensor for name, tensor in tensors.items() if name.startswith("blk.")]
        self.head, self.weights = int(head.n_elements), sum(int(it.n_elements) for it in layers)
        self.byte_size = int(head.n_bytes) + sum(int(it.n_bytes) for it in layers)
        self.is_quantised = head.n_bytes < 2 * head.n_elements
        # Attention's multiply-adds for a pair of tokens, and one token's keys and values in F16.
        self.pair = 2 * sum(int(it.shape[1]) for it in layers if ".attn_q.weight" in it.name)
        self.kv_bytes = 4 * sum(int(it.shape[1]) for it in layers if ".attn_k.weight" in it.name)

    def step_bytes(self, work: Work, own_tokens: float) -> float:
        return self.byte_size + self.kv_bytes * (work.cached + work.streams * own_tokens)

    def least_seconds(self, work: Work, limits: Limits) -> float:
        """A prompt is bound by arithmetic, and any other step by the slower of that and memory."""
        rate, seconds = limits.bytes if self.is_quantised else limits.floats, 0.0

        def arithmetic(position: int, weights: int) -> float:
            attention = (work.cached + position) * self.pair / limits.floats
            return work.streams * (weights / rate + attention)

        length = work.tokens_in + work.tokens_out
        for at in range(work.turns * length):
            if at % length < work.tokens_in:
                seconds += arithmetic(at, self.weights)
            else:
                reading = self.step_bytes(work, at) / limits.bandwidth
                seconds += max(reading, arithmetic(at, self.weights + self.head))
        return seconds


def main() -> None:
    report = Report("All cores")
    for limits in (Limits.measure() for _ in range(5)):
        report.add(
            "Reading one stream per core, GB per second", "All cores", limits.one_stream / 1e9
        )
        report.add(
            "Reading up to 31 streams per core, GB per second", "All cores", limits.bandwidth / 1e9
        )
        report.add("F32 multiply-adds, billions per second", "All cores", limits.floats / 1e9)
        report.add("8-bit multiply-adds, billions per second", "All cores", limits.bytes / 1e9)
    report.print()


if __name__ == "__main__":
    main()
