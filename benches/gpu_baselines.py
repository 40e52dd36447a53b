"""Measures, with PyTorch, a GPU's limits and the speed of transformers on it."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

# A limit is the median of so many rounds, each of which queues so many calls.
ROUNDS, CALLS_IN_ROUND = 5, 10


def wait_for(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def seconds_of(work: Callable[[], object], device: str, calls: int = 1) -> float:
    wait_for(device)
    began = time.perf_counter()
    for _ in range(calls):
        work()
    wait_for(device)
    return (time.perf_counter() - began) / calls


def median_seconds(work: Callable[[], object], device: str) -> float:
    seconds_of(work, device, 3)
    return statistics.median(seconds_of(work, device, CALLS_IN_ROUND) for _ in range(ROUNDS))


def memory_bandwidth(device: str, byte_size: int) -> float:
    """Returns the bytes a second that a copy reads and writes, or that a sum reads if more."""
    source = torch.rand(byte_size // 4, device=device)
    target = torch.empty_like(source)
    copying = 2 * byte_size / median_seconds(lambda: target.copy_(source), device)
    return max(copying, byte_size / median_seconds(source.sum, device))


def bf16_rate(device: str, size: int) -> float:
    """Returns the operations a second of a product of square matrices, which cuBLAS computes."""
    inputs, weights = torch.randn(2, size, size, dtype=torch.bfloat16, device=device)
    return 2 * size**3 / median_seconds(lambda: inputs @ weights.T, device)


def transformers_rate(folder: Path, prompts: list[list[int]], tokens: int, device: str) -> float:
    """Returns the tokens a second that `generate` gives one batch, after its first tokens."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    model.to(device)
    model.generation_config.eos_token_id = None
    batch = torch.tensor(prompts, device=device)
    mask = torch.ones_like(batch)

    def generate(count: int) -> None:
        found = model.generate(batch, attention_mask=mask, max_new_tokens=count, do_sample=False)
        assert found.shape[1] == batch.shape[1] + count, "an answer was cut short"

    # PyTorch may prepare a kernel for each length of context, so the warm-up goes through them all.
    generate(tokens)
    first = seconds_of(lambda: generate(1), device)
    return len(prompts) * (tokens - 1) / (seconds_of(lambda: generate(tokens), device) - first)
