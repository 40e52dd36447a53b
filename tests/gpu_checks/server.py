"""Starts a server for a part, and calls it."""

import contextlib
import http.client
import json
import re
import subprocess
import time
import uuid

WAIT_SECONDS = 600
# Parts that run side by side share the GPU, so none may take the default share of its memory.
ON_GPU = ["--engine=cuda", "--kv-cache-memory-bytes=32M", "--threads=2"]


class Server:
    """Has those methods of `harness.Server` that the checks use, and needs no package."""

    def __init__(self, log):
        self.log = log.read_text
        self.address = dict(re.findall(r"^(HTTP|gRPC|Metrics) +(\S+)$", self.log(), re.MULTILINE))

    def request(self, method, path, body=None, service="HTTP"):
        connection = http.client.HTTPConnection(self.address[service], timeout=WAIT_SECONDS)
        with contextlib.closing(connection):
            connection.request(method, path, body)
            response = connection.getresponse()
            return response.status, response.read()

    def call(self, path, body):
        status, answer = self.request("POST", path, json.dumps(body))
        return status, json.loads(answer)

    def llm_metric(self, name, model):
        metrics = self.request("GET", "/metrics", service="Metrics")[1].decode()
        pattern = rf'^despina_llm_{name}{{model="{model}",version="1"}} (\S+)$'
        return float(re.search(pattern, metrics, re.MULTILINE)[1])


@contextlib.contextmanager
def serving(setup, repository, *flags):
    """Serves a repository. A model that fails to load fails only the checks that call it."""
    log = setup.folder / f"{uuid.uuid4().hex}.log"
    command = [setup.binary, "serve", f"--model-repository={repository}", "--exit-on-error=false"]
    for service in ("http", "grpc", "metrics"):
        command += [f"--{service}-address=127.0.0.1", f"--{service}-port=0"]
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*command, *flags], stdout=output, stderr=output, env=setup.environment
        )
    try:
        until(lambda: "\nMetrics " in log.read_text() or process.poll() is not None, WAIT_SECONDS)
        assert process.poll() is None, log.read_text()
        yield Server(log)
        assert process.poll() is None, log.read_text()
        process.terminate()
        assert process.wait(60) == 0, log.read_text()
    finally:
        process.kill()
        process.wait()


def until(check, seconds=20):
    deadline = time.monotonic() + seconds
    while not check():
        assert time.monotonic() < deadline, f"not so after {seconds} s"
        time.sleep(0.02)


def ask(server, route, body):
    status, answer = server.call(f"/v1/{route}", body)
    assert status == 200, answer
    return answer
