"""A server process, small ONNX models for it, and clients."""

import contextlib
import http.client
import json
import os
import queue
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

ROOT = Path(__file__).parent.parent
DESPINA = os.environ.get("DESPINA", str(ROOT / "target/debug/despina"))
EXAMPLES = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug/examples"
PROGRAMS = ROOT / "target/programs/bin"
PATIENCE = 60
ONE_INSTANCE = "instance_group { count: 1 }\n"


def eventually(check, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (value := check()):
        assert time.monotonic() < deadline, f"still {value!r} after {seconds} s"
        time.sleep(0.01)
    return value


def despina(*arguments, **options):
    command = [DESPINA, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def graph(text, opset=17):
    """From ONNX's text syntax, starting at the list of inputs."""
    header = f'<ir_version: 8, opset_import: ["" : {opset}]> main '
    return onnx.parser.parse_model(header + text).SerializeToString()


def write_model(repository, name, text, config=None, version=1):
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

# Y = X, once no element of X is above 0. An X in shared memory therefore keeps the model busy
# for exactly as long as the test wants.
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
    """A ModelInferRequest with raw contents."""
    request = service_pb2.ModelInferRequest(model_name=model, **fields)
    for name, array in inputs.items():
        request.inputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
        request.raw_input_contents.append(array.tobytes())
    return request


def json_body(data, datatype="FP32", shape=None, **fields):
    shape = [len(data)] if shape is None else shape
    return {"inputs": [{"name": "X", "datatype": datatype, "shape": shape, "data": data}], **fields}


class Server:
    """`despina serve` on ports of its own choosing."""

    # An SSL context, for a server that takes TLS.
    tls = None

    def __init__(self, folder, repository, flags=(), env=None, launcher=()):
        self.repository = repository
        self.log_path = folder / f"{uuid.uuid4().hex}.log"
        self.cleanup = contextlib.ExitStack()
        ports = [f"--{service}-port=0" for service in ("http", "grpc", "metrics")]
        env = {k: v for k, v in {**os.environ, **(env or {})}.items() if v is not None}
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
        self.grpc, self.http = self.client("grpc"), self.client("http")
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
            return http.client.HTTPSConnection(address, timeout=PATIENCE, context=self.tls)
        return http.client.HTTPConnection(address, timeout=PATIENCE)

    def socket(self, service="HTTP"):
        host, port = self.address[service].rsplit(":", 1)
        return self.cleanup.enter_context(socket.create_connection((host, int(port)), PATIENCE))

    def request(self, method, path, body=None, headers=None, service="HTTP"):
        if isinstance(body, dict):
            body = json.dumps(body).encode()
        with contextlib.closing(self.connect(service)) as connection:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return response.status, response.read()

    def post(self, model, body, headers=None):
        status, answer = self.request("POST", f"/v2/models/{model}/infer", body, headers)
        return status, json.loads(answer)

    def call(self, path, body, headers=None):
        status, answer = self.request("POST", path, body, headers)
        return status, json.loads(answer)

    def events(self, path, body):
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
        """The outputs of each response to one request over ModelStreamInfer."""
        client, arrivals, responses = self.client("grpc"), queue.Queue(), []
        client.start_stream(lambda result, error: arrivals.put((result, error)))
        client.async_stream_infer(model, client.tensors(inputs), **options)
        while True:
            result, error = arrivals.get(timeout=PATIENCE)
            if error:
                raise error
            message = result.get_response()
            responses.append({o.name: result.as_numpy(o.name).tolist() for o in message.outputs})
            if message.parameters["triton_final_response"].bool_param:
                return responses

    def cpu_ticks(self):
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return int(fields[11]) + int(fields[12])

    def metrics(self):
        return self.request("GET", "/metrics", service="Metrics")[1].decode()

    def metric(self, name, model, label=""):
        pattern = rf'^nv_inference_{name}{{model="{model}",{label}.*}} (\S+)$'
        return sum(map(float, re.findall(pattern, self.metrics(), re.MULTILINE)))

    def pending(self, model):
        return self.metric("pending_request_count", model)

    def statistics(self, model):
        return self.http.get_inference_statistics(model)["model_stats"][0]

    def states(self, model):
        index = self.http.get_model_repository_index()
        return {e.get("version"): e.get("state") for e in index if e["name"] == model}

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
            stats = Path(f"/proc/{self.process.pid}/task").glob("*/stat")
            ours = (text for stat in stats if f"({model[:15]})" in (text := stat.read_text()))
            return sum(int(text.rpartition(")")[2].split()[11]) for text in ours)

        region, before = self.region(4), ticks()
        future = self.grpc.submit(model, [region.input(self.grpc, "X", floats([1]))])
        future.release = lambda: region.write(floats(0))
        self.cleanup.callback(future.release)
        eventually(lambda: ticks() > before + 2)
        return future


class Client:
    """tritonclient, taking a dict of arrays where it wants tensors."""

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
        return self.infer(model, {"X": x}, **options).as_numpy("Y")

    def submit(self, model, inputs, **options):
        future = Future()

        def done(result, error):
            future.set_exception(error) if error else future.set_result(result)

        future.call = self.inner.async_infer(model, self.tensors(inputs), done, **options)
        return future


class Region:
    def __init__(self, size):
        self.memory = SharedMemory(create=True, size=size)
        self.name, self.key = self.memory.name, f"/{self.memory.name}"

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
