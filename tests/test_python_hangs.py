"""A Python model that hangs, in whichever of its parts, harms only itself."""

import os
import signal
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import WAIT_SECONDS, eventually, floats
from limits import exceeds
from pythons import DECOUPLED, ECHO, is_running, parameter, workers, write_python
from tritonclient.utils import InferenceServerException

EXPLICIT = "--model-control-mode=explicit"
# This code starts a child process, reports both process ids, and never returns.
HANG = """
def hang(*_):
    child = subprocess.Popen(["sleep", "600"])
    with open(os.environ["PIDS"] + ".new", "w") as file:
        file.write(f"{os.getpid()} {child.pid}")
    os.rename(file.name, os.environ["PIDS"])
    time.sleep(600)
"""
WARM_UP = """model_warmup { name: "w" inputs { key: "X" value {
    data_type: TYPE_FP32 dims: 1 zero_data: true } } }"""
HUNG_LOADS = {
    "activate": ("", parameter("EXECUTION_ENV_PATH", "$$TRITON_MODEL_DIRECTORY/env.tar.gz")),
    "import": ("hang()", ""),
    "auto_complete_config": ("auto_complete_config = staticmethod(hang)", ""),
    "initialize": ("initialize = hang", ""),
    "warm-up": ("execute = hang", WARM_UP),
    "decoupled warm-up": ("async def execute(self, _): self.hang()", DECOUPLED + WARM_UP),
}


def reason(server, model):
    index = server.http.get_model_repository_index()
    return next(entry.get("reason", "") for entry in index if entry["name"] == model)


@exceeds("One `is_ready`")
def test_a_slow_or_wrong_is_ready_harms_only_its_models_readiness(start, repository):
    ways = {
        "asleep": ("def is_ready(self): time.sleep(600)", "has not returned"),
        "slow": ("def is_ready(self): return time.sleep(5.1) or True", "longer than 5 s"),
        "text": ("async def is_ready(self): return 'no'", "True or False, not 'no'"),
        "exits": ("def is_ready(self): sys.exit(1)", "raised SystemExit"),
    }
    for name, (code, _) in ways.items():
        write_python(repository, name, f"{code}\n{ECHO}")
    write_python(repository, "quick", "def is_ready(self): return np.ones(1).all()")
    server = start()
    eventually(lambda: server.grpc.is_model_ready("quick"))
    for name, (_, words) in ways.items():
        eventually(lambda name=name, words=words: words in reason(server, name))
        assert not server.grpc.is_model_ready(name)
        assert server.grpc.y(name, floats(1)) == 1


@pytest.mark.parametrize("place", HUNG_LOADS)
def test_an_unload_ends_a_hung_load_and_leaves_nothing(start, repository, tmp_path, place):
    code, config = HUNG_LOADS[place]
    folder = write_python(repository, "m", HANG + code, config)
    if place == "activate":
        (tmp_path / "bin").mkdir()
        (tmp_path / "bin/python").symlink_to(sys.executable)
        script = 'sleep 600 & echo $$ $! >"$PIDS.new"; mv "$PIDS.new" "$PIDS"; wait'
        (tmp_path / "bin/activate").write_text(script)
        with tarfile.open(folder / "env.tar.gz", "w:gz") as archive:
            archive.add(tmp_path / "bin", "bin")
    pids = tmp_path / "pids"
    (tmp_path / "tmp").mkdir()
    server = start(EXPLICIT, env={"PIDS": str(pids), "TMPDIR": str(tmp_path / "tmp")})
    with ThreadPoolExecutor() as pool:
        load = pool.submit(server.client("grpc").load_model, "m", client_timeout=WAIT_SECONDS)
        eventually(pids.exists)
        server.grpc.unload_model("m", client_timeout=WAIT_SECONDS)
        assert isinstance(load.exception(), InferenceServerException)
    eventually(lambda: not any(map(is_running, pids.read_text().split())))
    eventually(lambda: (workers(server), os.listdir(tmp_path / "tmp")) == ([], []))
    assert "starting another" not in server.log()


@exceeds("`finalize`")
def test_a_hung_finalize_ends_and_holds_up_no_load(start, repository, tmp_path):
    write_python(repository, "m", f"{HANG}finalize = hang\n{ECHO}")
    write_python(repository, "other")
    pids = tmp_path / "pids"
    for seconds in (600, 1):
        limit = f"--backend-config=python,finalize-timeout-seconds={seconds}"
        server = start(EXPLICIT, "--load-model=m", limit, env={"PIDS": str(pids)})
        pids.unlink(missing_ok=True)
        server.grpc.unload_model("m", client_timeout=WAIT_SECONDS)
        eventually(pids.exists)
        for name in ("other", "m"):
            server.grpc.load_model(name, client_timeout=WAIT_SECONDS)
            assert server.grpc.y(name, floats(1)) == 1
    eventually(lambda: not any(map(is_running, pids.read_text().split())))
    eventually(lambda: "did not finalize" in server.log())


def test_a_stuck_caller_does_not_stop_the_model_that_answers_it(start, repository, tmp_path):
    caller = f"""
    async def execute(self, requests):
        x = np.ones(4000, np.float32)
        calls = [call("callee", x).async_exec() for _ in range(400)]
        open("{tmp_path}/pid", "w").write(str(os.getpid()))
        sums = [it.output_tensors()[0].as_numpy().sum() for it in await asyncio.gather(*calls)]
        return [respond(Y=np.float32([sum(sums)]))]
    """
    callee = f'def answer(self, it): return wait_for("{tmp_path}/go") or respond(Y=read(it))'
    write_python(repository, "caller", caller)
    write_python(repository, "callee", callee)
    server = start()
    held = server.grpc.submit("caller", {"X": floats(0)})
    eventually(lambda: server.pending("callee") == 399)
    pid = int(eventually(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()))
    os.kill(pid, signal.SIGSTOP)
    (tmp_path / "go").touch()
    assert server.grpc.y("callee", floats(7), client_timeout=WAIT_SECONDS) == 7
    os.kill(pid, signal.SIGCONT)
    assert held.result(WAIT_SECONDS).as_numpy("Y") == 400 * 4000


PRINTS = """
def answer(self, request):
    for at in range(int(read(request)[0])):
        print(f"{at:999}", file=sys.stderr)
    subprocess.run(["echo", "from a child"])
    return respond(Y=read(request))
def finalize(self):
    print("finalized")
"""


@exceeds("Output that a worker has printed", megabytes=128)
def test_a_model_goes_on_printing_while_nothing_reads(start, repository, tmp_path):
    write_python(repository, "m", PRINTS)
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        os.set_blocking(pipe.fileno(), True)
        launcher = ["sh", "-c", 'exec "$@" 2>"$0"', tmp_path / "pipe"]
        server = start(f"--log-file={tmp_path}/log", launcher=launcher)
        assert server.grpc.y("m", floats(150_000), client_timeout=WAIT_SECONDS) == 150_000
        assert [int(pipe.readline()) for _ in range(900)] == list(range(900))
        eventually(lambda: "bytes that Python models printed" in (tmp_path / "log").read_text())
        server.process.terminate()
        assert server.process.wait(WAIT_SECONDS) == 0


def test_all_that_a_model_prints_reaches_a_reader_up_to_the_servers_exit(start, repository):
    write_python(repository, "m", PRINTS)
    server = start("--log-info=false", launcher=["bash", "-c", 'exec "$@" &> >(cat)', "-"])
    server.grpc.y("m", floats(900))
    server.process.terminate()
    assert server.process.wait(WAIT_SECONDS) == 0
    eventually(lambda: "finalized" in server.log())
    lines = [line.strip() for line in server.log().splitlines()]
    assert lines[-902:] == [*map(str, range(900)), "from a child", "finalized"]
