"""Starts a server process for a test, writes small ONNX models for it, and makes its clients."""

import contextlib
import http.client
import json
import os
import queue
import random
import re
import socket
import subprocess
import time
import uuid
from concurrent.futures import Future
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import numpy as np
import onnx
import openai
import tritonclient.grpc
import tritonclient.http
from tritonclient.grpc import service_pb2
from tritonclient.utils import np_to_triton_dtype

# Outside pytest too, as in tests/soak, servers keep to the CPU unless the caller names a GPU.
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")

ROOT = Path(__file__).parent.parent
DESPINA = os.environ.get("DESPINA", str(ROOT / "target/debug/despina"))
EXAMPLES = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug/examples"
PROGRAMS = ROOT / "target/programs/bin"
# The seconds that a test waits for something that must happen. Only a hang should reach them.
WAIT_SECONDS = 60
# Each shared-memory object that a `Region` makes has a name that begins with this prefix.
REGION_PREFIX = "test_"
ONE_INSTANCE = "instance_group { count: 1 }\n"


def eventually(check, seconds=WAIT_SECONDS):
    """Calls `check` until it returns a true value, and returns that value."""
    deadline = time.monotonic() + seconds
    while not (value := check()):
        assert time.monotonic() < deadline, f"still {value!r} after {seconds} s"
        time.sleep(0.01)
    return value


def free_ports(count):
    """Returns ports for a program that cannot listen on port 0.

    The ports lie below the range from which Linux assigns them, so a server of another test is not
    given one before the program has started.
    """
    ports = []
    for port in random.SystemRandom().sample(range(20000, 32768), 10 * count):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.append(port)
        if len(ports) == count:
            return ports
    raise AssertionError(f"only {len(ports)} of {count} ports were free")


def despina(*arguments, **options):
    """Runs a `despina` command to its end, and captures its output."""
    command = [DESPINA, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def graph(text, opset=17):
    """Returns a model's bytes. `text` is ONNX's text syntax, from the list of inputs onwards."""
    header = f'<ir_version: 8, opset_import: ["" : {opset}]> main '
    return onnx.parser.parse_model(header + text).SerializeToString()


def write_model(repository, name, text, config=None, version=1):
    """Writes an ONNX model from `graph` text or from bytes, and returns the model's folder."""
    folder = repository / name
    (folder / str(version)).mkdir(parents=True, exist_ok=True)
    content = text if isinstance(text, bytes) else graph(text)
    (folder / f"{version}/model.onnx").write_bytes(content)
    if config is not None:
        (folder / "config.pbtxt").write_text(config)
    return folder


def identity(kind="float", dims="n"):
    return f"({kind}[{dims}] X) => ({kind}[{dims}] Y) {{ Y = Identity(X) }}"


def times(factor):
    return f"(float[n] X) => (float[n] Y) <float k = {{{factor}.0}}> {{ Y = Mul(X, k) }}"


UNBATCHED = "max_batch_size: 0\n"

# This model answers Y = X, but only once no element of X is above 0. An X in shared memory
# therefore keeps the model busy for exactly as long as the test wants.
GATED = """(float[n, m] X) => (float[n, m] Y) <bool go = {1}, float zero = {0}> {
    spun = Loop("", go, zero) <body = turn (int64 i, bool on, float v) => (bool more, float w) {
        top = ReduceMax<keepdims = 0>(X)
        more = Greater(top, zero)
        w = Identity(v)
    }>
    Y = Add(X, spun)
}"""


def floats(*values):
    return np.array(values, np.float32)


def message(model, inputs, **fields):
    """Returns a ModelInferRequest that carries `inputs` as raw contents."""
    request = service_pb2.ModelInferRequest(model_name=model, **fields)
    for name, array in inputs.items():
        request.inputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
        request.raw_input_contents.append(array.tobytes())
    return request


def json_body(data, datatype="FP32", shape=None, **fields):
    """Returns the JSON body of an HTTP inference request with one input, named X."""
    shape = [len(data)] if shape is None else shape
    return {"inputs": [{"name": "X", "datatype": datatype, "shape": shape, "data": data}], **fields}


class Server:
    """A `despina serve` process on ports that the system chooses, so tests can run side by side.

    A variable whose value in `env` is `None` is removed from the server's environment. `launcher`
    is a command that runs the server, such as valgrind.
    """

    # A test sets this to an SSL context if its server takes TLS.
    tls = None

    def __init__(self, folder, repository, flags=(), env=None, launcher=()):
        self.repository = repository
        self.log_path = folder / f"{uuid.uuid4().hex}.log"
        self.cleanup = contextlib.ExitStack()
        ports = [f"--{service}-port=0" for service in ("http", "grpc", "metrics")]
        env = {**os.environ, **(env or {})}
        env = {name: value for name, value in env.items() if value is not None}
        with self.log_path.open("wb") as log:
            roots = [f"--model-repository={repository}"] if repository else []
            command = [*launcher, DESPINA, "serve", *roots, *ports, *map(str, flags)]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=env)

    def wait_until_listening(self):
        eventually(lambda: "\nMetrics " in self.log() or self.process.poll() is not None, 600)
        assert self.process.poll() is None, self.log()
        self.address = dict(
            re.findall(r"^(HTTP|gRPC|Metrics|Data plane) +(\S+)$", self.log(), re.MULTILINE)
        )
        self.grpc = self.client("grpc")
        self.http = self.client("http")
        return self

    def close(self):
        try:
            self.cleanup.close()
        finally:
            self.process.kill()
            self.process.wait()

    def log(self):
        return self.log_path.read_text()

    def client(self, protocol):
        client = Client(protocol, self.address["gRPC" if protocol == "grpc" else "HTTP"])
        self.cleanup.callback(client.close)
        return client

    def connect(self, service="HTTP"):
        address = self.address[service]
        if self.tls:
            return http.client.HTTPSConnection(address, timeout=WAIT_SECONDS, context=self.tls)
        return http.client.HTTPConnection(address, timeout=WAIT_SECONDS)

    def socket(self, service="HTTP"):
        host, port = self.address[service].rsplit(":", 1)
        return self.cleanup.enter_context(socket.create_connection((host, int(port)), WAIT_SECONDS))

    def request(self, method, path, body=None, headers=None, service="HTTP"):
        """Sends one HTTP request on a new connection, and returns the status and the body."""
        if isinstance(body, dict):
            body = json.dumps(body).encode()
        with contextlib.closing(self.connect(service)) as connection:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return response.status, response.read()

    def post(self, model, body, headers=None):
        """Posts to a model's `infer` route, and returns the status and the parsed JSON."""
        status, answer = self.request("POST", f"/v2/models/{model}/infer", body, headers)
        return status, json.loads(answer)

    def call(self, path, body, headers=None):
        """Posts to any route, and returns the status and the parsed JSON."""
        status, answer = self.request("POST", path, body, headers)
        return status, json.loads(answer)

    def events(self, path, body):
        """Posts to a streaming route, and returns its server-sent events, parsed."""
        status, answer = self.request("POST", path, body)
        assert status == 200, answer
        data = [event.removeprefix("data: ") for event in answer.decode().split("\n\n")[:-1]]
        return [text if text == "[DONE]" else json.loads(text) for text in data]

    def openai(self, key="unused", prefix="v1"):
        url = f"http://{self.address['HTTP']}/{prefix}"
        return self.cleanup.enter_context(openai.OpenAI(base_url=url, api_key=key, max_retries=0))

    def llm_metric(self, name, model):
        pattern = rf'^despina_llm_{name}{{model="{model}",version="1"}} (\S+)$'
        return float(re.search(pattern, self.metrics(), re.MULTILINE)[1])

    def stream(self, model, inputs, **options):
        """Sends one request over ModelStreamInfer, and returns the outputs of each response."""
        client = self.client("grpc")
        arrivals = queue.Queue()
        responses = []
        client.start_stream(lambda result, error: arrivals.put((result, error)))
        client.async_stream_infer(model, client.tensors(inputs), **options)
        while True:
            result, error = arrivals.get(timeout=WAIT_SECONDS)
            if error:
                raise error
            message = result.get_response()
            names = [output.name for output in message.outputs]
            responses.append({name: result.as_numpy(name).tolist() for name in names})
            if message.parameters["triton_final_response"].bool_param:
                return responses

    def cpu_ticks(self):
        """Returns the server's user and system time so far, in clock ticks."""
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return int(fields[11]) + int(fields[12])

    def metrics(self):
        return self.request("GET", "/metrics", service="Metrics")[1].decode()

    def metric(self, name, model, label=""):
        """Returns the sum of a model's `nv_inference_*` samples, over versions and other labels."""
        pattern = rf'^nv_inference_{name}{{model="{model}",{label}.*}} (\S+)$'
        return sum(map(float, re.findall(pattern, self.metrics(), re.MULTILINE)))

    def pending(self, model):
        return self.metric("pending_request_count", model)

    def statistics(self, model):
        return self.http.get_inference_statistics(model)["model_stats"][0]

    def states(self, model):
        """Returns the state of each of a model's versions, from the repository index."""
        index = self.http.get_model_repository_index()
        entries = [entry for entry in index if entry["name"] == model]
        return {entry.get("version"): entry.get("state") for entry in entries}

    def resources(self):
        proc = Path(f"/proc/{self.process.pid}")
        status = dict(line.split(":", 1) for line in (proc / "status").read_text().splitlines())
        return {
            "megabytes": int(status["RssAnon"].split()[0]) / 1024,
            "threads": int(status["Threads"]),
            "descriptors": len(list((proc / "fd").iterdir())),
        }

    def region(self, size, register=True):
        region = Region(size)
        self.cleanup.callback(region.remove)
        if register:
            self.grpc.register_system_shared_memory(region.name, region.key, size)
        return region

    def occupy(self, model):
        """Keeps an instance of a GATED model busy until `release` is called on the result."""

        def ticks():
            """Returns the user time of the instance's threads, which are named after the model."""
            stats = Path(f"/proc/{self.process.pid}/task").glob("*/stat")
            ours = (text for stat in stats if f"({model[:15]})" in (text := stat.read_text()))
            return sum(int(text.rpartition(")")[2].split()[11]) for text in ours)

        region = self.region(4)
        before = ticks()
        future = self.grpc.submit(model, [region.input(self.grpc, "X", floats([1]))])
        future.release = lambda: region.write(floats(0))
        self.cleanup.callback(future.release)
        eventually(lambda: ticks() > before + 2)
        return future


class Client:
    """Wraps tritonclient, and accepts a dict of arrays wherever tritonclient wants tensors."""

    def __init__(self, protocol, address):
        self.module = getattr(tritonclient, protocol)
        self.inner = self.module.InferenceServerClient(address)

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def tensors(self, inputs):
        if not isinstance(inputs, dict):
            return inputs
        return [
            self.module.InferInput(
                name, list(array.shape), np_to_triton_dtype(array.dtype)
            ).set_data_from_numpy(array)
            for name, array in inputs.items()
        ]

    def wanted(self, *names):
        return [self.module.InferRequestedOutput(name) for name in names]

    def infer(self, model, inputs, **options):
        return self.inner.infer(model, self.tensors(inputs), **options)

    def y(self, model, x, **options):
        """Runs a model on the input X, and returns its output Y."""
        return self.infer(model, {"X": x}, **options).as_numpy("Y")

    def submit(self, model, inputs, **options):
        """Starts an inference, and returns a future whose `call` attribute can cancel it."""
        future = Future()

        def done(result, error):
            if error:
                future.set_exception(error)
            else:
                future.set_result(result)

        future.call = self.inner.async_infer(model, self.tensors(inputs), done, **options)
        return future


class Region:
    """A system shared-memory object that holds a request's inputs or outputs."""

    def __init__(self, size):
        self.name = REGION_PREFIX + uuid.uuid4().hex[:12]
        self.key = f"/{self.name}"
        self.memory = SharedMemory(self.name, create=True, size=size)

    def write(self, array, offset=0):
        self.memory.buf[offset : offset + array.nbytes] = array.tobytes()

    def read(self, count, offset=0):
        return np.frombuffer(bytes(self.memory.buf[offset : offset + 4 * count]), np.float32)

    def input(self, client, name, array, offset=0):
        self.write(array, offset)
        tensor = client.module.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
        return tensor.set_shared_memory(self.name, array.nbytes, offset)

    def output(self, client, name, size, offset=0):
        tensor = client.module.InferRequestedOutput(name)
        tensor.set_shared_memory(self.name, size, offset)
        return tensor

    def truncate(self, size):
        os.truncate(f"/dev/shm{self.key}", size)

    def remove(self):
        self.memory.close()
        self.memory.unlink()
