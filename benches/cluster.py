"""Two one-thread workers behind a gateway: KV routing beside round-robin, split beside unsplit."""

import argparse
import contextlib
import http.client
import itertools
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from report import Report
from servers import HOST, Server, free_ports, listen_flags, started
from streams import tokens

Measures = dict[str, float]

PREFIXES, PREFIX_TOKENS, OWN_TOKENS = 12, 1024, 32
STREAMS, STREAM_TOKENS, LONG_TOKENS = 8, 256, 1024


@contextlib.contextmanager
def cluster(options: argparse.Namespace, workers: list[str], gateway: str) -> Iterator[Server]:
    """Takes each member's own flags, and gives the gateway."""
    with contextlib.ExitStack() as stack:
        folder, ports = stack.enter_context(tempfile.TemporaryDirectory()), free_ports()
        nats = f"{options.nats_server} -js -sd {folder} -a {HOST} -p {ports['grpc']}"
        stack.enter_context(
            started(f"{nats} -m {ports['http']}", ports, "/healthz", Path(folder, "log"))
        )
        command = f"{options.despina} --threads=1 --nats-url=nats://{HOST}:{ports['grpc']}"

        def member(flags: str) -> Server:
            own = free_ports()
            line, log = f"{command} {flags} {listen_flags(own)}", Path(folder, str(own["http"]))
            return stack.enter_context(started(line, own, "/v2/models/m/ready", log))

        for flags in workers:
            member(f"m={options.model} --quantize=q8_0 --num-speculative-tokens=0 {flags}")
        server = member(f"--role=gateway {gateway}")
        # The last worker may have become ready just before it announced itself.
        time.sleep(1.5)
        yield server


def generate(server: Server, prompt: list[int], count: int) -> list[float]:
    """The time before each token, in milliseconds."""
    body = {"model": "m", "prompt": prompt, "max_tokens": count, "temperature": 0}
    body |= {"stream": True, "ignore_eos": True, "logprobs": 0}
    times = [time.perf_counter()]
    with contextlib.closing(http.client.HTTPConnection(HOST, server.ports["http"])) as link:
        link.request("POST", "/v1/completions", json.dumps(body).encode())
        for line in link.getresponse():
            if line.startswith(b"data: {"):
                scores = json.loads(line[6:])["choices"][0]["logprobs"]
                times += [time.perf_counter()] * len(scores["tokens"] if scores else [])
    assert len(times) == count + 1, "an answer was cut short"
    return [1000 * (later - earlier) for earlier, later in itertools.pairwise(times)]


def routing(server: Server) -> Measures:
    def first_token(prompts: list[list[int]]) -> float:
        with ThreadPoolExecutor(2) as pool:
            return statistics.mean(pool.map(lambda it: generate(server, it, 8)[0], prompts))

    def chats(turn: int) -> list[list[int]]:
        order = random.Random(turn).sample(range(PREFIXES), PREFIXES)
        return [tokens(it, PREFIX_TOKENS) + tokens((it, turn), OWN_TOKENS) for it in order]

    first_token(chats(0))
    return {
        "Shared prefixes: mean time to first token, ms": first_token(
            [prompt for turn in (1, 2, 3) for prompt in chats(turn)]
        ),
        "Nothing shared: mean time to first token, ms": first_token(
            [tokens(("alone", at), 256) for at in range(24)]
        ),
    }


def splitting(server: Server) -> Measures:
    def short(at: int) -> list[float]:
        return generate(server, tokens(("short", at), 16), STREAM_TOKENS)

    measures: Measures = {}
    for pause in (1.0, 0.25):
        began = time.perf_counter()
        with ThreadPoolExecutor(STREAMS + 6) as pool:
            streams, long = [pool.submit(short, at) for at in range(STREAMS)], []
            for at in range(6):
                time.sleep(pause)
                long.append(pool.submit(generate, server, tokens((pause, at), LONG_TOKENS), 16))
            gaps = [gap for stream in streams for gap in stream.result()[1:]]
            first = statistics.mean(it.result()[0] for it in long)
        count, title = STREAMS * STREAM_TOKENS + 16 * len(long), f"A long prompt every {pause} s"
        measures |= {
            f"{title}: p99 time between tokens, ms": statistics.quantiles(gaps, n=100)[98],
            f"{title}: long prompts' mean time to first token, ms": first,
            f"{title}: output tokens per second": count / (time.perf_counter() - began),
        }
    return measures


def compare(
    options: argparse.Namespace,
    workload: Callable[[Server], Measures],
    sides: list[tuple[str, list[str], str]],
) -> None:
    report = Report(sides[0][0], sides[1][0])
    for _ in range(options.rounds):
        for name, workers, gateway in sides:
            with cluster(options, workers, gateway) as server:
                for measure, value in workload(server).items():
                    report.add(measure, name, value)
        sides.reverse()
    report.print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["routing", "splitting"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--despina", default="target/release/despina serve", metavar="COMMAND")
    parser.add_argument("--nats-server", default="nats-server", metavar="COMMAND")
    parser.add_argument("--kv-bytes", default="192M", help="room for 8 of the 12 shared prefixes")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    if options.workload == "routing":
        small = [f"--kv-cache-memory-bytes={options.kv_bytes} --max-model-len=2048"] * 2
        sides = [("KV", small, "--router=kv"), ("Round-robin", small, "--router=round-robin")]
        compare(options, routing, sides)
    else:
        sides = [("Split", ["--role=prefill", "--role=decode"], ""), ("Unsplit", ["", ""], "")]
        compare(options, splitting, sides)


if __name__ == "__main__":
    main()
