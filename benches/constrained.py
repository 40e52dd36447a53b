"""What a JSON schema costs: tokens per second with one, and for as many tokens without one."""

import argparse
import contextlib
import http.client
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from report import Report
from servers import HOST, Server, free_ports, listen_flags, started

PERSON = {
    "name": {"type": "string", "maxLength": 30},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["pilot", "engineer", "cook"]},
    "born": {"type": "string", "format": "date"},
    "story": {"type": "string"},
}
ITEM = {
    "type": "object",
    "properties": PERSON,
    "required": [*PERSON],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": ITEM, "minItems": 20}
TOKENS = 160


def rate(server: Server, streams: int, options: dict[str, Any]) -> float:
    def generate(seed: int) -> int:
        messages = [{"role": "user", "content": "List the crew of a ferry as JSON."}]
        body = {"model": "m", "messages": messages, "max_tokens": TOKENS, "seed": seed, **options}
        with contextlib.closing(http.client.HTTPConnection(HOST, server.ports["http"])) as link:
            link.request("POST", "/v1/chat/completions", json.dumps(body).encode())
            return int(json.load(link.getresponse())["usage"]["completion_tokens"])

    began = time.perf_counter()
    with ThreadPoolExecutor(streams) as pool:
        tokens = sum(pool.map(generate, range(max(streams, 2))))
    assert tokens == TOKENS * max(streams, 2), "an answer ended early, so the two sides differ"
    return tokens / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--despina", default="target/release/despina serve", metavar="COMMAND")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()

    sides: list[tuple[str, dict[str, Any]]] = [
        ("With a schema", {"guided_json": SCHEMA}),
        ("Without", {"ignore_eos": True}),
    ]
    report, ports = Report(sides[0][0], sides[1][0]), free_ports()
    command = f"{options.despina} m={options.model} --quantize=q8_0 --num-speculative-tokens=0"
    command += f" {listen_flags(ports)}"
    with (
        tempfile.TemporaryDirectory() as folder,
        started(command, ports, "/v2/health/ready", Path(folder, "log")) as server,
    ):
        rate(server, 1, sides[0][1])
        for _ in range(options.rounds):
            for streams in (1, 16):
                for name, own in sides:
                    report.add(
                        f"Tokens per second, {streams} at once", name, rate(server, streams, own)
                    )
            sides.reverse()
    report.print()


if __name__ == "__main__":
    main()
