"""A streamed completion, timed as its client sees it."""

import contextlib
import http.client
import json
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from servers import HOST, Server, free_ports, listen_flags, started


@dataclass
class Answer:
    text: str
    tokens: int
    first_seconds: float
    seconds: float

    @property
    def rate(self) -> float:
        """Tokens per second, after the first."""
        return (self.tokens - 1) / (self.seconds - self.first_seconds)


@contextlib.contextmanager
def chat_server(command: str, model: object, flags: str = "") -> Iterator[Server]:
    ports = free_ports()
    line = f"{command} chat={model} {flags} {listen_flags(ports)}"
    with (
        TemporaryDirectory() as folder,
        started(line, ports, "/v2/health/ready", Path(folder, "log")) as server,
    ):
        yield server


def tokens(seed: object, count: int) -> list[int]:
    return random.Random(repr(seed)).choices(range(1000, 20_000), k=count)


def complete(server: Server, count: int, **fields: Any) -> Answer:
    body = {"model": "chat", "max_tokens": count, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}, **fields}
    route = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
    answer, began = Answer("", 0, 0, 0), time.perf_counter()
    with contextlib.closing(http.client.HTTPConnection(HOST, server.ports["http"])) as link:
        link.request("POST", route, json.dumps(body).encode(), {"Content-Type": "application/json"})
        for event in (json.loads(it[6:]) for it in link.getresponse() if it[:7] == b"data: {"):
            answer.tokens = (event.get("usage") or {}).get("completion_tokens", answer.tokens)
            for choice in event["choices"]:
                answer.text += choice.get("text") or choice.get("delta", {}).get("content") or ""
            if answer.text and not answer.first_seconds:
                answer.first_seconds = time.perf_counter() - began
    answer.seconds = time.perf_counter() - began
    assert answer.tokens == count or not body["ignore_eos"], "an answer was cut short"
    return answer
