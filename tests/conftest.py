"""Sets up the environment of the tests, spreads them over processes, and holds shared fixtures."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

# These variables must be set before their libraries are imported, here or in a child process.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"

import onnxruntime
import stand_in
from clusters import Cluster
from harness import ROOT, Server
from limits import memory_cap

# The server runs the same library that gives the expected answers.
LIBRARY = next(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.*"))
os.environ["ORT_DYLIB_PATH"] = str(LIBRARY)
# No test sends its traces to a developer's collector.
for name in [name for name in os.environ if name.startswith("OTEL_")]:
    del os.environ[name]
# No test uses a developer's GPU. `stand_in.build` sets this again for its own.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
# Python models run in this environment.
os.environ["VIRTUAL_ENV"] = sys.prefix

# Each pytest process loads onnx and transformers, and one test's servers may hold gigabytes.
MAX_PROCESSES = 8
# These files start first, so that no process is still busy with one when the others have finished.
SLOWEST_FILES = [
    "test_cluster_faults.py",
    "test_whole_server.py",
    "test_torch_and_vllm.py",
    "test_cluster_nats.py",
    "test_onnx_operators.py",
    "test_python_processes.py",
    "test_gpu_answers.py",
    "test_gpu_command.py",
    "test_constraints.py",
    "test_model_growth.py",
    "test_smollm.py",
]


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Runs two processes for each core, since a test often waits for its server's timers."""
    cores = yield
    return min(2 * cores, MAX_PROCESSES)


def pytest_collection_modifyitems(items):
    """Moves the slowest files to the front. The tests of each file keep their order."""
    ranks = {name: rank for rank, name in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.path.name, len(ranks)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Enforces the memory cap of a test that is marked with `limits.exceeds`."""
    marker = item.get_closest_marker("exceeds")
    with memory_cap(marker.kwargs["megabytes"]) if marker else contextlib.nullcontext():
        return (yield)


@pytest.fixture
def repository(tmp_path):
    """An empty model repository for one test."""
    (tmp_path / "models").mkdir()
    return tmp_path / "models"


@pytest.fixture
def start(tmp_path, repository):
    """start(*flags) serves the test's repository, and by default waits until the server listens."""
    with contextlib.ExitStack() as stack:

        def start(*flags, env=None, wait=True, repository=repository, launcher=()):
            server = Server(tmp_path, repository, flags, env, launcher)
            stack.enter_context(contextlib.closing(server))
            return server.wait_until_listening() if wait else server

        yield start


@pytest.fixture(scope="module")
def server(request, tmp_path_factory):
    """One server for a whole file, with the models that the file's `populate` function writes."""
    folder = tmp_path_factory.mktemp("server")
    request.module.populate(folder / "models")
    flags = getattr(request.module, "FLAGS", [])
    with contextlib.closing(Server(folder, folder / "models", flags)) as server:
        yield server.wait_until_listening()
        assert server.process.poll() is None, server.log()
        assert "panicked" not in server.log()


@pytest.fixture(scope="session")
def unit_test_programs():
    """Maps each crate's source folder to its unit-test program.

    `tests/run` has already built the programs with the same command.
    """
    command = "cargo build --workspace --locked --all-targets --message-format=json"
    lines = subprocess.check_output(command.split(), cwd=ROOT, text=True).splitlines()
    return {
        Path(artifact["target"]["src_path"]).parent: artifact["executable"]
        for artifact in map(json.loads, lines)
        if artifact.get("executable")
        and artifact["profile"]["test"]
        and "lib" in artifact["target"]["kind"]
    }


@pytest.fixture(params=["grpc", "http"])
def client(request, server):
    """A client of the file's server. A test that uses it runs once for each protocol."""
    return getattr(server, request.param)


@pytest.fixture
def without_onnxruntime(tmp_path):
    """An environment in which the server finds no ONNX Runtime, but still finds its downloads."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return {
        **dict.fromkeys(["ORT_DYLIB_PATH", "VIRTUAL_ENV", "CONDA_PREFIX", "LD_LIBRARY_PATH"]),
        "HF_HOME": os.environ.get("HF_HOME") or str(cache / "huggingface"),
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "PATH": str(tmp_path / "empty"),
    }


@pytest.fixture
def machine(tmp_path):
    """machine(**settings) returns the environment of a new machine with stand-in GPUs."""

    def machine(**settings):
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        return stand_in.build(folder, **{"devices": 1, "log": 1} | settings)

    return machine


@pytest.fixture
def cluster(tmp_path, repository):
    """A NATS server on which the test starts members. Workers serve the test's repository."""
    with contextlib.closing(Cluster(tmp_path, repository)) as cluster:
        yield cluster
