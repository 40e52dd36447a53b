"""/v1/embeddings beside sentence-transformers in this process, on texts of mixed length.

It needs sentence-transformers, which the tests' environment lacks.
"""

import argparse
import base64
import contextlib
import http.client
import json
import queue
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from report import Report
from sentence_transformers import SentenceTransformer
from servers import HOST, Server, free_ports, listen_flags, started

CLIENTS = 32
WORDS = """the harbour ferry leaves at dawn when weather allows and passengers with bicycles board
first since space below deck is limited, although winter timetables differ considerably; Größe 東京
niño 12.5% refunds require a receipt.""".split()  # noqa: SIM905


def make_texts(count: int) -> list[str]:
    """Most are short, as queries are, and some fill the usual limit of 256 tokens."""
    rng = random.Random(0)
    lengths = (min(160, 3 + int(rng.lognormvariate(3.4, 0.9))) for _ in range(count))
    return [" ".join(rng.choices(WORDS, k=length)) for length in lengths]


def served(server: Server, texts: list[str]) -> Any:
    waiting: queue.SimpleQueue[int | None] = queue.SimpleQueue()
    for item in [*range(len(texts)), *[None] * CLIENTS]:
        waiting.put(item)
    vectors: list[Any] = [None] * len(texts)

    def client(_: int) -> None:
        with contextlib.closing(http.client.HTTPConnection(HOST, server.ports["http"])) as link:
            while (at := waiting.get()) is not None:
                body = {"model": "m", "input": texts[at], "encoding_format": "base64"}
                link.request(
                    "POST", "/v1/embeddings", json.dumps(body | {"truncate": True}).encode()
                )
                packed = json.load(link.getresponse())["data"][0]["embedding"]
                vectors[at] = np.frombuffer(base64.b64decode(packed), "<f4")

    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(client, range(CLIENTS)))
    return np.array(vectors)


def rate(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    return len(work()) / (time.perf_counter() - began)


def compare(report: Report, source: str, server: Server, options: argparse.Namespace) -> None:
    model, texts = SentenceTransformer(source, device="cpu"), make_texts(options.texts)
    ours, theirs = served(server, texts), model.encode(texts)
    cosines = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    print(f"{source}: the lowest cosine is {cosines.min():.7f}")
    peers = {
        "one text at a time": lambda: [model.encode(text) for text in texts],
        "one offline `encode`": lambda: model.encode(texts),
    }
    for _ in range(options.rounds):
        for way, peer in peers.items():
            measure = f"{Path(source).name}, texts per second, against {way}"
            report.add(measure, "Despina", rate(partial(served, server, texts)))
            report.add(measure, "sentence-transformers", rate(peer))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["sentence-transformers/all-MiniLM-L6-v2"])
    parser.add_argument("--despina", default="target/release/despina serve", metavar="COMMAND")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--texts", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    torch.set_num_threads(options.threads)
    report = Report("Despina", "sentence-transformers")
    for source in options.models:
        ports = free_ports()
        command = f"{options.despina} m={source} --threads={options.threads} {listen_flags(ports)}"
        with (
            tempfile.TemporaryDirectory() as folder,
            started(command, ports, "/v2/health/ready", Path(folder, "log")) as server,
        ):
            compare(report, source, server, options)
    report.print()


if __name__ == "__main__":
    main()
