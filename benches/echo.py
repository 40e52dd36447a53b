"""A model that returns its input, for Despina and for Triton, and perf_analyzer's load on it."""

import argparse
from pathlib import Path

import onnx
from servers import HOST, Server

PROTOCOLS = {"grpc": "gRPC", "http": "HTTP"}
CONFIG = """
backend: "{backend}"
input {{ name: "X" data_type: TYPE_FP32 dims: [{floats}] }}
output {{ name: "Y" data_type: TYPE_FP32 dims: [{floats}] }}
instance_group {{ count: 1 kind: KIND_CPU }}
"""
GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
echo (float[{floats}] X) => (float[{floats}] Y) {{ Y = Identity(X) }}
"""


def write_repository(repository: Path, backend: str, floats: int) -> Path:
    (repository / "echo/1").mkdir(parents=True)
    (repository / "echo/config.pbtxt").write_text(CONFIG.format(backend=backend, floats=floats))
    onnx.save(
        onnx.parser.parse_model(GRAPH.format(floats=floats)), repository / "echo/1/model.onnx"
    )
    return repository


def perf_analyzer(command: str, server: Server, protocol: str, concurrency: int) -> str:
    """The command line for three windows of a second."""
    flags = f"-m echo -i {protocol} -u {HOST}:{server.ports[protocol]} -p 1000 -r 3 -s 999"
    return f"{command} {flags} --concurrency-range {concurrency}"


def add_contender_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--despina", default="target/release/despina serve", metavar="COMMAND")
    parser.add_argument(
        "--triton",
        required=True,
        metavar="COMMAND",
        help="starts a Triton with a C backend named 'identity', which copies its input to Y",
    )
    parser.add_argument("--perf-analyzer", required=True, metavar="COMMAND")
    parser.add_argument("--rounds", type=int, default=5)
