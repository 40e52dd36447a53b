"""Starts a real NATS server, and gateways and workers that form a cluster on it."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import uuid

from harness import WAIT_SECONDS, Server, eventually
from llms import architecture, write_folder

PATH = os.environ["PATH"] + ":/usr/sbin"
HEADER = "x-despina-worker"


def write_llm(repository, name="m", context=2048, scale=1):
    """Writes a tiny seeded Llama. Models with different `scale`s have different weights."""
    config, weights = architecture("llama")
    weights["model.norm.weight"] = weights["model.norm.weight"] * scale
    config |= {"max_position_embeddings": context}
    # Each token is one byte, so some tokens are only part of a character.
    return write_folder(repository / name / "1", config, weights)


class Nats:
    """A nats-server process. After `close`, `start` runs it again on the same port and store."""

    def __init__(self, folder, *flags, host="127.0.0.1", jetstream=True, launcher=()):
        self.store = folder / uuid.uuid4().hex
        self.log = folder / f"{uuid.uuid4().hex}.log"
        self.command = [*launcher, shutil.which("nats-server", path=PATH), "-a", host, *flags]
        if jetstream:
            self.command += ["-js", "-sd", self.store]
        self.host = host
        # With -1, nats-server chooses a port.
        self.port = -1
        self.start()

    def start(self):
        with self.log.open("wb") as log:
            self.process = subprocess.Popen([*self.command, "-p", str(self.port)], stderr=log)
        eventually(lambda: "Server is ready" in self.log.read_text())
        self.port = int(re.search(r"client connections on \S+:(\d+)", self.log.read_text())[1])
        self.url = f"nats://{self.host}:{self.port}"

    def close(self):
        self.process.kill()
        self.process.wait()


class Cluster:
    """A NATS server and the members started on it. Closing it checks that no member panicked."""

    def __init__(self, folder, repository):
        self.folder = folder
        self.repository = repository
        self.members = []
        self.cleanup = contextlib.ExitStack()
        self.nats = self.other_nats()

    def other_nats(self, *flags, **options):
        return self.cleanup.enter_context(contextlib.closing(Nats(self.folder, *flags, **options)))

    def start(self, *flags, repository=None, url=None, wait=True, launcher=(), env=None):
        flags = [f"--nats-url={url or self.nats.url}", "--threads=1", *flags]
        member = Server(self.folder, repository, flags, env, launcher)
        self.members.append(self.cleanup.enter_context(contextlib.closing(member)))
        return member.wait_until_listening() if wait else member

    def worker(self, name, *flags, role="worker", repository=None, **options):
        flags = [f"--worker-name={name}", f"--role={role}", *flags]
        return self.start(*flags, repository=repository or self.repository, **options)

    def gateway(self, *flags, **options):
        return self.start("--role=gateway", *flags, **options)

    def close(self):
        self.cleanup.close()
        assert not [member.log() for member in self.members if "panicked" in member.log()]


@contextlib.contextmanager
def frozen(member):
    """Stops a process with SIGSTOP for the duration of the block."""
    member.process.send_signal(signal.SIGSTOP)
    try:
        # The signal is asynchronous: until its last thread has stopped, the process may answer.
        os.waitid(os.P_PID, member.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        yield
    finally:
        member.process.send_signal(signal.SIGCONT)


def metric(member, name, model="m"):
    """Returns the value of a `despina_*` metric, or 0 if the member does not export it yet."""
    found = re.search(rf'^despina_{name}({{model="{model}".*}})? (\S+)$', member.metrics(), re.M)
    return float(found[2]) if found else 0


def await_workers(gateway, count, model="m"):
    eventually(lambda: metric(gateway, "cluster_workers", model) == count)


def post(member, path, body, pin=None, seconds=WAIT_SECONDS):
    """Returns the status, the name of the worker that answers, and the unread response.

    `pin` names the worker that must take the request.
    """
    connection = member.connect()
    connection.timeout = seconds
    member.cleanup.callback(connection.close)
    connection.request("POST", path, json.dumps(body), {HEADER: pin} if pin else {})
    response = connection.getresponse()
    response.hang_up = connection.close
    return response.status, response.getheader(HEADER), response


def complete(member, prompt, pin=None, **options):
    """Requests a completion, and returns the name of its worker and the parsed answer."""
    body = {"model": "m", "prompt": prompt, "max_tokens": 1} | options
    status, worker, response = post(member, "/v1/completions", body, pin)
    answer = json.load(response)
    response.hang_up()
    assert status == 200, answer
    return worker, answer


def read_stream(lines):
    """Parses a completion stream into its choices and its counts of prompt and completion tokens.

    Each choice is its text, its tokens with their log-probabilities, and its finish reasons.
    """
    events = [line[6:].strip() for line in lines if line.startswith(b"data: ")]
    assert events.pop() == b"[DONE]"
    choices = {}
    usage = None
    for event in map(json.loads, events):
        assert "error" not in event, event
        usage = event.get("usage") or usage
        for choice in event["choices"]:
            text, scores, reasons = choices.get(choice["index"], ("", [], []))
            own = choice.get("logprobs") or {"tokens": [], "token_logprobs": []}
            scores += zip(own["tokens"], own["token_logprobs"], strict=True)
            reasons += filter(None, [choice["finish_reason"]])
            choices[choice["index"]] = (text + choice["text"], scores, reasons)
    return choices, usage and (usage["prompt_tokens"], usage["completion_tokens"])
