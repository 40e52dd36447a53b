"""Python models and ensembles for the tests, and a look at a server's worker processes."""

import contextlib
import json
import queue
import textwrap
from pathlib import Path

import numpy as np
from harness import WAIT_SECONDS

PRELUDE = """\
import asyncio, json, os, subprocess, sys, threading, time
import numpy as np
import triton_python_backend_utils as pb

FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL

def read(request, name="X"):
    return pb.get_input_tensor_by_name(request, name).as_numpy()

def respond(**arrays):
    return pb.InferenceResponse([pb.Tensor(*item) for item in arrays.items()])

def report(value):
    return respond(JSON=np.array([json.dumps(value)], object))

def call(model, x, **options):
    options |= {"inputs": [pb.Tensor("X", x)], "requested_output_names": []}
    return pb.InferenceRequest(model_name=model, **options)

def wait_for(path):
    open(f"{path}.waiting", "w").close()
    while not os.path.exists(path):
        time.sleep(0.005)

class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]
"""
DECOUPLED = "model_transaction_policy { decoupled: true }\n"
ECHO = "def answer(self, request): return respond(Y=read(request))"
COUNT = """
def execute(self, requests):
    for request in requests:
        sender = request.get_response_sender()
        for at in range(int(read(request)[0])):
            sender.send(respond(Y=np.float32([at])))
        sender.send(flags=FINAL)
"""
# Runs the code that it is sent, and reports what that leaves in `value`.
RUN = """
async def execute(self, requests):
    scope = {**globals(), "self": self, "request": requests[0]}
    lines = read(requests[0], "CODE").item().decode().replace("\\n", "\\n ")
    exec(f"async def run():\\n {lines}", scope)
    value = await scope["run"]()
    return [value if isinstance(value, pb.InferenceResponse) else report(value)]
"""


def tensors(side, text):
    """From words such as X, X:INT32, X:FP32:2,-1 and X? for an optional one."""
    lines = []
    for word in text.split():
        name, kind, dims = [*word.split(":"), *["FP32", "-1"][word.count(":") :]]
        more = "optional: true" if name.endswith("?") else ""
        kind = "STRING" if name == "JSON" else kind
        name = name.rstrip("?")
        lines.append(f'{side} {{ name: "{name}" data_type: TYPE_{kind} dims: [{dims}] {more} }}\n')
    return "".join(lines)


def write_config(repository, name, config, inputs="X", outputs="Y"):
    (repository / name / "1").mkdir(parents=True, exist_ok=True)
    text = tensors("input", inputs) + tensors("output", outputs) + config
    (repository / name / "config.pbtxt").write_text(text)
    return repository / name


def write_python(repository, name, methods=ECHO, config="", inputs="X", outputs="Y"):
    folder = write_config(repository, name, f'backend: "python"\n{config}', inputs, outputs)
    source = PRELUDE + textwrap.indent(textwrap.dedent(methods), "    ")
    (folder / "1/model.py").write_text(source + "\n")
    return folder


def write_ensemble(repository, name, steps, config="", inputs="X", outputs="Y"):
    """Each step is as "model X=a > Y=b", where the model's own names are on the left."""
    lines = []
    for step in steps:
        model, *words = step.split()
        side, maps = "input_map", []
        for word in words:
            if word == ">":
                side = "output_map"
            else:
                own, _, wire = word.partition("=")
                maps.append(f'{side} {{ key: "{own}" value: "{wire or own}" }}')
        lines.append(f'step {{ model_name: "{model}" model_version: -1 {" ".join(maps)} }}\n')
    config = f'platform: "ensemble"\nensemble_scheduling {{\n{"".join(lines)}}}\n{config}'
    return write_config(repository, name, config, inputs, outputs)


def parameter(key, value):
    return f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}\n'


def texts(*values):
    return np.array([str(value) for value in values], object)


def reported(result):
    return json.loads(result.as_numpy("JSON").item())


@contextlib.contextmanager
def streaming(server):
    """A client with an open stream, and a function that gives its next result or error."""
    client, arrivals = server.client("grpc"), queue.Queue()
    client.start_stream(lambda result, error: arrivals.put(error or result))
    yield client, lambda: arrivals.get(timeout=WAIT_SECONDS)
    client.stop_stream(cancel_requests=True)


def workers(server):
    """The ids of its child processes, those that are not yet reaped included."""
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(stat.read_text().rpartition(")")[2].split()[1]) == server.process.pid:
                found.append(int(stat.parent.name))
    return found


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def arenas(server):
    """The megabytes in use of each piece of memory that it shares with a worker."""
    sizes = []
    for link in Path(f"/proc/{server.process.pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            if "memfd:despina-tensor" in str(link.readlink()):
                sizes.append(link.stat().st_blocks / 2048)
    return sizes
