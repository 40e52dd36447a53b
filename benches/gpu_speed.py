"""Measures the CUDA engine against its targets, beside limits and a baseline from the same run.

The weights are seeded BF16, decoding is greedy, draft tokens are off, and no two prompts begin
alike. Each figure of Despina's is the median of three rounds after one that warms up, as a client
sees it over HTTP. It needs PyTorch, transformers, and 20 GB of disk, but no network.
"""

import argparse
import contextlib
import gc
import http.client
import itertools
import json
import math
import random
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import gpu_baselines
import gpu_models
import torch
import transformers
from gpu_models import Shape
from servers import HOST, Server
from streams import chat_server

FLAGS = "--engine=cuda --num-speculative-tokens=0"
WAIT_SECONDS = 300


@dataclass(frozen=True)
class Plan:
    """The sizes of a run."""

    device: str
    small: Shape
    large: Shape
    streams: int
    # The length of a stream's prompt and of its answer.
    prompt_tokens: int
    new_tokens: int
    long_prompt_tokens: int
    rounds: int
    copied_bytes: int
    product_size: int

    @property
    def mean_context(self) -> float:
        return self.prompt_tokens + self.new_tokens / 2


FULL = Plan("cuda", gpu_models.LLAMA_1B, gpu_models.LLAMA_8B, 64, 128, 256, 4096, 3, 2 << 30, 8192)
# This plan only tries the benchmark itself, on the stand-in driver.
TRIAL = Plan("cpu", gpu_models.TINY, gpu_models.TINY, 3, 8, 16, 70, 1, 1 << 20, 64)

# Each prompt has a seed of its own, so the prefix cache is of no help.
SEEDS = itertools.count()


def prompts(shape: Shape, count: int, length: int) -> list[list[int]]:
    tokens = range(shape.vocabulary - 1)
    return [random.Random(next(SEEDS)).choices(tokens, k=length) for _ in range(count)]


def token_times(server: Server, prompt: list[int], count: int) -> list[float]:
    """Streams an answer, and returns when each event with a token arrived."""
    body = {"model": "chat", "prompt": prompt, "max_tokens": count, "temperature": 0}
    body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    connection = http.client.HTTPConnection(HOST, server.ports["http"], WAIT_SECONDS)
    with contextlib.closing(connection):
        connection.request("POST", "/v1/completions", json.dumps(body))
        response = connection.getresponse()
        assert response.status == 200, response.read()
        # The events are parsed afterwards, so that the client keeps up with many streams.
        events = [(time.perf_counter(), line) for line in response if line.startswith(b"data: {")]
    last = json.loads(events.pop()[1].removeprefix(b"data: "))
    assert (last.get("usage") or {}).get("completion_tokens") == count, last
    return [arrived for arrived, _ in events[:count]]


def decode_rate(server: Server, shape: Shape, plan: Plan, streams: int) -> float:
    """Returns the tokens a second of all streams, from when each has had its first token."""
    with ThreadPoolExecutor(streams) as pool:
        answers = list(
            pool.map(
                lambda prompt: token_times(server, prompt, plan.new_tokens),
                prompts(shape, streams, plan.prompt_tokens),
            )
        )
    began = max(times[0] for times in answers)
    later = [arrived for times in answers for arrived in times if arrived > began]
    return len(later) / (max(later) - began)


def prompt_seconds(server: Server, shape: Shape, plan: Plan) -> float:
    (prompt,) = prompts(shape, 1, plan.long_prompt_tokens)
    began = time.perf_counter()
    return token_times(server, prompt, 1)[0] - began


class Figures(dict[str, float]):
    """What has been measured. A measurement that fails is printed, and the others go on."""

    is_complete = True

    @contextlib.contextmanager
    def attempt(self, title: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit):
            self.is_complete = False
            print(f"{title} could not be measured:\n{traceback.format_exc()}", flush=True)
        # The server sizes its KV cache by the memory that PyTorch leaves free.
        gc.collect()
        torch.cuda.empty_cache()

    def measure(self, title: str, work: Callable[[], float], rounds: int = 0) -> None:
        """With `rounds`, it takes their median after one more round that warms up."""
        with self.attempt(title):
            values = [work() for _ in range(1 + rounds)][-max(rounds, 1) :]
            self[title] = statistics.median(values)
            print(f"{title}: {', '.join(f'{value:.4g}' for value in values)}", flush=True)


BANDWIDTH, CUBLAS = "Memory, bytes a second", "cuBLAS, operations a second"
SMALL_STREAM, LARGE_STREAM = (f"{size}, one stream, tokens a second" for size in ("1B", "8B"))
PROMPT, BATCH = "8B, a long prompt, seconds", "8B, many streams, tokens a second"
TRANSFORMERS = "transformers, many streams, tokens a second"


def measure_all(command: str, folder: Path, plan: Plan) -> Figures:
    figures = Figures()
    device, small, large = plan.device, plan.small, plan.large
    figures.measure(BANDWIDTH, lambda: gpu_baselines.memory_bandwidth(device, plan.copied_bytes))
    figures.measure(CUBLAS, lambda: gpu_baselines.bf16_rate(device, plan.product_size))
    for name, shape in {"small": small, "large": large}.items():
        with figures.attempt(f"The {name} model"):
            gpu_models.write(folder / name, shape, device)
    with (
        figures.attempt("The small model"),
        chat_server(command, folder / "small", FLAGS) as server,
    ):
        figures.measure(SMALL_STREAM, lambda: decode_rate(server, small, plan, 1), plan.rounds)
    with (
        figures.attempt("The large model"),
        chat_server(command, folder / "large", FLAGS) as server,
    ):
        figures.measure(LARGE_STREAM, lambda: decode_rate(server, large, plan, 1), plan.rounds)
        figures.measure(PROMPT, lambda: prompt_seconds(server, large, plan), plan.rounds)
        figures.measure(BATCH, lambda: decode_rate(server, large, plan, plan.streams), plan.rounds)
    batch = prompts(large, plan.streams, plan.prompt_tokens)
    figures.measure(
        TRANSFORMERS,
        lambda: gpu_baselines.transformers_rate(folder / "large", batch, plan.new_tokens, device),
    )
    return figures


def table(figures: dict[str, float], plan: Plan) -> str:
    """Every rate is in tokens a second. A missing figure is NaN, and spoils only its rows."""
    known = (
        dict.fromkeys(
            [BANDWIDTH, CUBLAS, SMALL_STREAM, LARGE_STREAM, PROMPT, BATCH, TRANSFORMERS], math.nan
        )
        | figures
    )
    large, streams, context = plan.large, plan.streams, plan.mean_context

    def memory_limit(shape: Shape, streams: int) -> float:
        return streams * known[BANDWIDTH] / shape.step_bytes(streams, context)

    tokens = plan.long_prompt_tokens
    prompt_limit = tokens * known[CUBLAS] / large.prompt_operations(tokens)
    batch_limits = [
        memory_limit(large, streams),
        streams * known[CUBLAS] / large.step_operations(streams, context),
    ]
    batch_limit = math.nan if math.isnan(sum(batch_limits)) else min(batch_limits)
    bandwidth = "The memory's bandwidth"
    prompt = f"8B shape, a prompt of {tokens:,} tokens"
    batch = f"8B shape, {streams} streams"
    rows = [
        ("8B shape, one stream", known[LARGE_STREAM], bandwidth, memory_limit(large, 1), 0.75),
        ("1B shape, one stream", known[SMALL_STREAM], bandwidth, memory_limit(plan.small, 1), 0.55),
        (prompt, tokens / known[PROMPT], "cuBLAS's BF16 rate", prompt_limit, 0.5),
        (batch, known[BATCH], "`transformers`", known[TRANSFORMERS], 2),
        (batch, known[BATCH], "The lower of both limits", batch_limit, 0.6),
    ]
    lines = [
        "| Work | Tokens a second | Against | Its tokens a second | Ratio | Target | |",
        "|---|---:|---|---:|---:|---:|---|",
    ]
    for work, ours, peer, theirs, target in rows:
        ratio = ours / theirs
        verdict = "Not measured" if math.isnan(ratio) else "Met" if ratio >= target else "Missed"
        cells = [work, f"{ours:,.0f}", peer, f"{theirs:,.0f}", f"{ratio:.2f}", str(target), verdict]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def run(command: str, folder: Path, plan: Plan = FULL) -> bool:
    """Prints the table, and returns whether every figure could be measured."""
    figures = measure_all(command, folder, plan)
    if plan == FULL:
        machine = torch.cuda.get_device_name()
    else:
        machine = "A trial with tiny shapes, whose figures mean nothing"
    print(f"\n{machine}; PyTorch {torch.__version__}, transformers {transformers.__version__}.\n")
    print(f"{table(figures, plan)}\n")
    return figures.is_complete


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--despina", default="target/release/despina serve")
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not run(parser.parse_args().despina, Path(scratch)))
