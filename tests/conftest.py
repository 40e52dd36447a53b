import contextlib
import os
import sys
from pathlib import Path

import pytest

# Before ONNX Runtime is imported, here or in a child process.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"

import onnxruntime
from clusters import Cluster
from harness import Server
from limits import memory_cap

# The server runs the same library that gives the expected answers.
LIBRARY = next(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.*"))
os.environ["ORT_DYLIB_PATH"] = str(LIBRARY)
# No test sends its traces to a developer's collector.
for name in [name for name in os.environ if name.startswith("OTEL_")]:
    del os.environ[name]
# Python models run in this environment.
os.environ["VIRTUAL_ENV"] = sys.prefix


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    marker = item.get_closest_marker("exceeds")
    with memory_cap(marker.kwargs["megabytes"]) if marker else contextlib.nullcontext():
        return (yield)


@pytest.fixture
def repository(tmp_path):
    (tmp_path / "models").mkdir()
    return tmp_path / "models"


@pytest.fixture
def start(tmp_path, repository):
    """start(*flags) serves the test's repository, and waits for it unless told not to."""
    with contextlib.ExitStack() as stack:

        def start(*flags, env=None, wait=True, repository=repository, launcher=()):
            server = Server(tmp_path, repository, flags, env, launcher)
            stack.enter_context(contextlib.closing(server))
            return server.wait_until_listening() if wait else server

        yield start


@pytest.fixture(scope="module")
def server(request, tmp_path_factory):
    """One server for a file, with the models that its `populate` writes."""
    folder = tmp_path_factory.mktemp("server")
    request.module.populate(folder / "models")
    flags = getattr(request.module, "FLAGS", [])
    with contextlib.closing(Server(folder, folder / "models", flags)) as server:
        yield server.wait_until_listening()
        assert server.process.poll() is None, server.log()
        assert "panicked" not in server.log()


@pytest.fixture(params=["grpc", "http"])
def client(request, server):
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
def cluster(tmp_path, repository):
    """NATS, and whichever members the test starts on it. Workers serve the test's repository."""
    with contextlib.closing(Cluster(tmp_path, repository)) as cluster:
        yield cluster
