"""Tests the choice of Python interpreter, and worker processes that start, die, hang and stop."""

import os
import random
import signal
import subprocess
import sys
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import REGION_PREFIX, ROOT, WAIT_SECONDS, despina, eventually, floats
from limits import exceeds
from pythons import (
    DECOUPLED,
    ECHO,
    PRELUDE,
    arenas,
    is_running,
    parameter,
    reported,
    texts,
    workers,
    write_config,
    write_python,
)
from tritonclient.utils import InferenceServerException

# This environment has Python 3.9, if the machine has it, with NumPy 1.
OLD = ROOT / "target/venv-old"
EXITS = """
def initialize(self, args):
    if os.path.exists(pb.get_model_dir() + "/broken"):
        raise OSError("no weights")
    if os.path.exists(pb.get_model_dir() + "/slow"):
        wait_for(pb.get_model_dir() + "/go")
def answer(self, request):
    x = read(request)
    if x[0] < 0:
        os._exit(0) if x[0] == -1 else time.sleep(600)
    return respond(Y=x)
"""
WHO = """
def answer(self, request):
    half = pb.Tensor.from_dlpack("a", pb.Tensor("b", read(request) > 0).to_dlpack()).as_numpy()
    facts = [sys.prefix, np.__version__[0], os.environ.get("ACTIVATED"), half.tolist()]
    response = call("echo", read(request) + 1).exec().output_tensors()
    return pb.InferenceResponse(report(facts).output_tensors() + response)
"""


def test_each_way_of_naming_an_interpreter(start, repository, tmp_path):
    write_python(repository, "echo")
    write_python(repository, "usual", WHO, outputs="JSON Y")
    write_python(
        repository, "own", WHO, parameter("EXECUTION_ENV_PATH", sys.prefix), outputs="JSON Y"
    )
    path = parameter("EXECUTION_ENV_PATH", "$$TRITON_MODEL_DIRECTORY/env.tar.gz")
    packed = write_python(repository, "packed", WHO, path, outputs="JSON Y") / "env.tar.gz"
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/activate").write_text("export ACTIVATED=yes")
    (tmp_path / "bin/python").write_text(f'#!/bin/sh\nexec {sys.executable} "$@"')
    (tmp_path / "bin/python").chmod(0o755)
    with tarfile.open(packed, "w:gz") as archive:
        archive.add(tmp_path / "bin", "bin")
    (tmp_path / "tmp").mkdir()
    old, new, x = [str(OLD), "1", None], [sys.prefix, "2", None], np.arange(9999, dtype=np.float32)
    for flags, env in [([f"--python={OLD}"], {}), ([], {"VIRTUAL_ENV": str(OLD)})]:
        server = start(*flags, env=env | {"TMPDIR": str(tmp_path / "tmp")})
        for model, expected in [("usual", old), ("own", new), ("packed", [*new[:2], "yes"])]:
            result = server.grpc.infer(model, {"X": x})
            assert reported(result) == [*expected, (x > 0).tolist()]
            assert np.array_equal(result.as_numpy("Y"), x + 1)
        server.process.terminate()
        assert (server.process.wait(WAIT_SECONDS), os.listdir(tmp_path / "tmp")) == (0, [])


def test_what_is_missing_is_named_with_what_to_install(repository, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    write_python(repository, "m")
    write_python(repository, "syntax", "def answer(self request): pass")
    write_python(repository, "env", config=parameter("EXECUTION_ENV_PATH", "/absent"))
    (write_config(repository, "torch", "") / "1/model.pt").touch()
    (write_config(repository, "llm", 'backend: "vllm"', "", "") / "1/model.json").write_text("{}")
    for model, python, words in [
        ("m", tmp_path / "bare", "-m pip install numpy"),
        ("m", "absent", "--python absent is neither"),
        ("m", "false", "exited with status 1"),
        ("syntax", OLD, "SyntaxError"),
        ("env", OLD, "EXECUTION_ENV_PATH /absent"),
        ("torch", OLD, "-m pip install torch"),
        ("llm", OLD, "-m pip install vllm"),
    ]:
        result = despina("check", repository / model, f"--python={python}")
        assert (result.returncode, words in result.stdout) == (1, True), result.stdout
    result = despina("check", repository, "--backend-config=python,stub-timeout-second=1")
    assert "did you mean 'stub-timeout-seconds'" in result.stderr


def test_a_backend_in_the_directory_serves_models_that_have_no_code(start, repository, tmp_path):
    (tmp_path / "backends/scale").mkdir(parents=True)
    (tmp_path / "backends/scale/helper.py").write_text("NAME = 'factor'")
    (tmp_path / "backends/scale/model.py").write_text(f"""{PRELUDE}
    @staticmethod
    def auto_complete_config(config):
        config.add_input({{"name": "X", "data_type": "TYPE_FP32", "dims": [-1]}})
        config.add_output({{"name": "Y", "data_type": "TYPE_FP32", "dims": [-1]}})
        return config
    def answer(self, request):
        import helper
        return respond(Y=read(request) * int(open(pb.get_model_dir() + "/" + helper.NAME).read()))
""")
    (write_config(repository, "m", 'backend: "scale"', "", "") / "1/factor").write_text("3")
    server = start(f"--backend-directory={tmp_path}/backends")
    assert server.grpc.y("m", floats(2)) == 6
    assert server.http.get_model_metadata("m")["platform"] == "scale"


def test_polling_loads_a_repaired_model_once(start, repository):
    write_python(repository, "steady")
    server = start("--model-control-mode=poll", "--repository-poll-secs=1")
    write_python(repository, "m", "def answer(self request): pass")
    eventually(lambda: "SyntaxError" in server.log())
    write_python(repository, "second")
    for factor in (2, 3):
        (repository / "m/1/helper.py").write_text(f"FACTOR = {factor}")
        code = "from .helper import FACTOR\n"
        code += "def answer(self, it): return respond(Y=read(it) * self.FACTOR)"
        write_python(repository, "m", code)
        eventually(
            lambda f=factor: server.grpc.is_model_ready("m") and server.grpc.y("m", floats(1)) == f
        )
        assert server.grpc.y("steady", floats(1)) == 1
    assert server.grpc.y("second", floats(1)) == 1
    time.sleep(2)
    assert server.log().count("loaded model 'steady'") == 1
    assert (len(workers(server)), list(repository.rglob("*.pyc"))) == (3, [])


def test_a_worker_that_exits_fails_only_what_it_held_and_is_replaced(start, repository):
    folder = write_python(repository, "m", EXITS) / "1"
    server = start()
    (first,) = workers(server)
    (folder / "slow").touch()
    fatal = server.grpc.submit("m", {"X": floats(-1)})
    assert "exited with status 0" in str(fatal.exception(WAIT_SECONDS))
    assert (server.grpc.is_model_ready("m"), server.http.is_server_ready()) == (False, False)
    queued = server.grpc.submit("m", {"X": floats(2)})
    eventually((folder / "go.waiting").exists)
    assert (server.states("m"), first in workers(server)) == ({"1": "UNAVAILABLE"}, False)
    (folder / "go").touch()
    assert queued.result(WAIT_SECONDS).as_numpy("Y") == 2
    assert server.grpc.is_model_ready("m")
    for _ in range(5):
        os.kill(*workers(server), signal.SIGKILL)
        assert server.grpc.y("m", floats(3)) == 3


@exceeds("One `execute`")
def test_restarts_that_fail_back_off_and_keep_no_request_waiting(start, repository):
    folder = write_python(repository, "m", EXITS, parameter("EXECUTION_TIMEOUT_SECONDS", 0.5)) / "1"
    server = start()
    (folder / "broken").touch()
    for x, words in [
        (-2, "longer than its limit of 500ms"),
        (1, "cannot be restarted.*no weights"),
    ]:
        with pytest.raises(InferenceServerException, match=words):
            server.grpc.y("m", floats(x))
    assert all(f"starting another in {delay}ms" in server.log() for delay in (50, 100, 200))
    (folder / "broken").unlink()
    eventually(lambda: server.grpc.is_model_ready("m"))
    assert server.grpc.y("m", floats(1)) == 1


def test_a_hundred_kills_under_load_hang_nothing_and_leak_nothing(start, repository):
    write_python(repository, "m", ECHO, "instance_group { count: 2 kind: KIND_CPU }")
    server, enough, served = start(), threading.Event(), []
    clients = [server.client("grpc") for _ in range(4)]

    def keep_asking(at):
        rng, failures = random.Random(at), 0
        while not enough.wait(0.01):
            x = np.full(rng.choice([1, 50_000]), rng.random(), np.float32)
            try:
                assert np.array_equal(clients[at].y("m", x, client_timeout=WAIT_SECONDS), x)
                served.append(at)
            except InferenceServerException as error:
                failures += 1
                if "killed by signal 9" not in error.message():
                    raise
        return failures

    assert all(client.is_model_ready("m") for client in [*clients, server.grpc])
    before, named = server.resources(), set(os.listdir("/dev/shm"))
    with ThreadPoolExecutor() as pool:
        askers = [pool.submit(keep_asking, at) for at in range(4)]
        try:
            for _ in range(50):
                count, victims = len(served), workers(server)
                eventually(lambda count=count: len(served) > count + 16)
                for victim in victims:
                    os.kill(victim, signal.SIGKILL)
                eventually(lambda victims=victims: not set(victims) & set(workers(server)))
                eventually(lambda: server.grpc.is_model_ready("m"))
        finally:
            enough.set()
        assert sum(asker.result() for asker in askers) <= 100
    assert server.log().count("has a new Python process") == 100
    for name in ("threads", "descriptors"):
        eventually(lambda name=name: server.resources()[name] <= before[name])
    assert (len(workers(server)), len(arenas(server))) == (2, 2)
    # Tests in other processes use /dev/shm too. The client crate's objects go within seconds,
    # whereas an object that this server or a killed worker leaked would stay.
    added = {name for name in os.listdir("/dev/shm") if not name.startswith(REGION_PREFIX)} - named
    eventually(lambda: added.isdisjoint(os.listdir("/dev/shm")))


@exceeds("An instance's tensors in each direction", megabytes=2048)
def test_shared_memory_stays_bounded_whatever_the_sizes(start, repository):
    write_python(repository, "m", "def answer(self, request): return respond(Y=-read(request))")
    server = start()
    for megabytes in [1, 150, 7, 60, 200, 33, 1]:
        x = np.full(megabytes << 18, megabytes, np.float32)
        assert np.array_equal(server.grpc.y("m", x), -x)
        eventually(lambda: sum(arenas(server)) <= 257, 5)


@pytest.mark.parametrize("ending", ["kill", "terminate"])
def test_no_process_outlives_the_server(start, repository, tmp_path, ending):
    code = f"""
    def initialize(self, args):
        self.child = subprocess.Popen(["sleep", "600"], close_fds=False)
        open("{tmp_path}/child", "w").write(str(self.child.pid))
    def answer(self, request):
        open("{tmp_path}/busy", "w").close()
        # This never lets another thread run.
        return 10 ** 10 ** 10
    """
    write_python(repository, "m", code)
    server = start("--exit-timeout-secs=1")
    processes = [*workers(server), int((tmp_path / "child").read_text())]
    server.grpc.submit("m", {"X": floats(1)})
    eventually((tmp_path / "busy").exists)
    getattr(server.process, ending)()
    eventually(lambda: not any(map(is_running, processes)), 10)


def test_a_stopping_server_lets_calls_and_streams_finish_before_finalize(
    start, repository, tmp_path
):
    code = f"""
    def execute(self, requests):
        threading.Thread(target=self.later, args=requests).start()
    def later(self, request):
        wait_for(read(request).item().decode())
        request.get_response_sender().send(call("echo", np.float32([5])).exec(), FINAL)
    def finalize(self):
        open("{tmp_path}/finalized", "w").close()
    """
    write_python(repository, "m", code, DECOUPLED, inputs="X:STRING")
    write_python(repository, "echo")
    server = start()
    with ThreadPoolExecutor() as pool:
        stream = pool.submit(server.stream, "m", {"X": texts(tmp_path / "go")})
        eventually((tmp_path / "go.waiting").exists)
        server.process.terminate()
        eventually(lambda: not server.http.is_server_ready())
        assert not (tmp_path / "finalized").exists()
        (tmp_path / "go").touch()
        assert stream.result() == [{"Y": [5]}]
    assert (server.process.wait(WAIT_SECONDS), (tmp_path / "finalized").exists()) == (0, True)


def test_a_process_that_a_model_spawns_can_import_its_modules(start, repository):
    code = """
    @staticmethod
    def work(x): return pb.Tensor("Y", x + 1).as_numpy()
    def answer(self, request):
        import multiprocessing
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return respond(Y=pool.apply(self.work, [read(request)]))
    """
    write_python(repository, "m", code)
    assert start().grpc.y("m", floats(1)) == 2
