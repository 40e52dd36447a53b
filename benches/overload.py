"""Useful throughput and memory when requests come ten times as fast as a model can answer.

Arrivals do not wait for answers. A caller hangs up at its deadline, and no later answer counts.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import random
import re
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from report import Report
from servers import HOST, Server, running

WIDTH, LAYERS, ROWS = 512, 48, 128
MATRICES = """
<ir_version: 8, opset_import: ["" : 17]>
chain (float[1] X) => (float[1] Y) <int64[2] shape = {{{rows}, {width}}}, int64[1] one = {{1}}> {{
    h0 = Expand(X, shape)
    {layers}
    total = ReduceMean(h{count})
    Y = Reshape(total, one)
}}"""
SLEEPER = """
import time
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        time.sleep(0.02)
        return [pb.InferenceResponse([pb.Tensor("Y", requests[0].inputs()[0].as_numpy())])]
"""
TENSOR = {"inputs": [{"name": "X", "datatype": "FP32", "shape": [1], "data": [1]}]}


@dataclass
class Case:
    model: str
    path: str
    body: Callable[[], dict[str, Any]]
    deadline: float = 1
    keeps_connections: bool = True


def words(count: int) -> str:
    return " ".join(random.choices(["ferry", "boat", "harbour", "rope", "tide", "gull"], k=count))


def completion() -> dict[str, Any]:
    return {"model": "m", "prompt": words(48), "max_tokens": 8, "ignore_eos": True}


CASES = {
    "ONNX": Case("", "/v2/models/onnx/infer", lambda: TENSOR),
    "Python": Case("", "/v2/models/python/infer", lambda: TENSOR),
    "MiniLM": Case(
        "m=sentence-transformers/all-MiniLM-L6-v2",
        "/v1/embeddings",
        lambda: {"model": "m", "input": words(120)},
    ),
    "SmolLM2": Case(
        "m=HuggingFaceTB/SmolLM2-135M-Instruct --quantize=q8_0 --max-num-seqs=8",
        "/v1/completions",
        completion,
        3,
    ),
}
CASES["MiniLM, a connection per request"] = replace(CASES["MiniLM"], keeps_connections=False)


def write_repository(folder: Path) -> Path:
    layers = "\n".join(f"h{at + 1} = MatMul(h{at}, W)" for at in range(LAYERS))
    text = MATRICES.format(rows=ROWS, width=WIDTH, layers=layers, count=LAYERS)
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(WIDTH, dtype="f4"), "W"))
    ports = " ".join(
        f'{side} {{ name: "{name}" data_type: TYPE_FP32 dims: 1 }}'
        for side, name in [("input", "X"), ("output", "Y")]
    )
    for name, file, content in [
        ("onnx", "model.onnx", model.SerializeToString()),
        ("python", "model.py", SLEEPER.encode()),
    ]:
        (folder / name / "1").mkdir(parents=True)
        (folder / name / "1" / file).write_bytes(content)
        (folder / name / "config.pbtxt").write_text(ports)
    return folder


class Pool:
    """Bare sockets, so that the load takes little CPU. A caller that hangs up closes one."""

    def __init__(self, server: Server, case: Case) -> None:
        self.port, self.case = server.ports["http"], case
        self.idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def call(self, deadline: float | None) -> bool:
        body = json.dumps(self.case.body()).encode()
        request = f"POST {self.case.path} HTTP/1.1\r\ncontent-length: {len(body)}\r\n\r\n".encode()
        with contextlib.suppress(TimeoutError), contextlib.ExitStack() as stack:
            async with asyncio.timeout(deadline):
                link = (
                    self.idle.pop() if self.idle else await asyncio.open_connection(HOST, self.port)
                )
                reader, writer = link
                stack.callback(writer.close)
                writer.write(request + body)
                head = await reader.readuntil(b"\r\n\r\n")
                await reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0]))
            if self.case.keeps_connections:
                stack.pop_all()
                self.idle.append(link)
            return head.startswith(b"HTTP/1.1 200 ")
        return False

    def close(self) -> None:
        for _, writer in self.idle:
            writer.close()


async def peak(server: Server, case: Case, seconds: float) -> float:
    """Eight callers, which always have a request under way and never give up."""
    began = time.monotonic()

    async def caller() -> int:
        count = 0
        with contextlib.closing(Pool(server, case)) as pool:
            while time.monotonic() < began + seconds:
                assert await pool.call(None)
                count += 1
        return count

    return sum(await asyncio.gather(*(caller() for _ in range(8)))) / (time.monotonic() - began)


async def flood(server: Server, case: Case, rate: float, seconds: float) -> float:
    """Counts the answers that come while the flood lasts."""
    began, pool = time.monotonic(), Pool(server, case)
    calls: list[asyncio.Task[bool]] = []
    while (elapsed := time.monotonic() - began) < seconds:
        while len(calls) < elapsed * rate:
            calls.append(asyncio.create_task(pool.call(case.deadline)))
        await asyncio.sleep(0.005)
    useful = sum(it.done() and it.result() for it in calls)
    await asyncio.gather(*calls)
    pool.close()
    return useful / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--despina", default="target/release/despina serve", metavar="COMMAND")
    parser.add_argument(
        "--deadlines", type=float, default=15, help="a flood's length, in deadlines"
    )
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    *cores, own_core = sorted(os.sched_getaffinity(0))
    report = Report("At ten times capacity", "At peak throughput")
    for _, title in itertools.product(range(options.rounds), options.cases):
        case = CASES[title]
        # The server inherits these, and the load then moves to a core of its own.
        os.sched_setaffinity(0, cores)
        with (
            tempfile.TemporaryDirectory() as folder,
            running(
                f"{options.despina} {case.model}", write_repository(Path(folder, "m"))
            ) as server,
        ):
            os.sched_setaffinity(0, [own_core])
            asyncio.run(peak(server, case, 1))
            best, held = asyncio.run(peak(server, case, 4)), server.megabytes("VmRSS")
            useful = asyncio.run(flood(server, case, 10 * best, options.deadlines * case.deadline))
            flooded = server.megabytes("VmRSS")
            # On both sides of the flood, since a shared machine's speed drifts.
            best = (best + asyncio.run(peak(server, case, 4))) / 2
            for measure, ours, usual in [
                ("answers per second", useful, best),
                ("resident MB", flooded, held),
            ]:
                report.add(f"{title}: {measure}", report.ours, ours)
                report.add(f"{title}: {measure}", report.peers[0], usual)
    os.sched_setaffinity(0, [*cores, own_core])
    report.print()


if __name__ == "__main__":
    main()
