"""What is served is what was last loaded, and a load serves files that are current and complete."""

import json
import os
import py_compile
import shutil
import sys
import tarfile

import numpy as np
import pytest
from clusters import write_llm
from harness import UNBATCHED, WAIT_SECONDS, eventually, floats, graph, times, write_model
from limits import exceeds
from pythons import parameter, workers, write_ensemble, write_python
from test_onnx_files import write_table
from tritonclient.utils import InferenceServerException

EXPLICIT = "--model-control-mode=explicit"
POLL = ["--model-control-mode=poll", "--repository-poll-secs=1"]
# This model returns one number from its code, one from a late import, and one from a file.
THREE_SOURCES = """
def initialize(self, args):
    self.weight = int(open(args["model_repository"] + "/1/weight").read())
def answer(self, request):
    if read(request)[0] < 0:
        os._exit(1)
    from .parts import late
    return respond(Y=np.float32([{}, late.VALUE, self.weight]))
"""
FROM_ENVIRONMENT = """
def answer(self, request):
    if read(request)[0] < 0:
        os._exit(1)
    return respond(Y=np.float32([os.environ["VALUE"]]))
"""


def write_sources(repository, value):
    folder = write_python(repository, "m", THREE_SOURCES.format(value)) / "1"
    (folder / "parts").mkdir(exist_ok=True)
    (folder / "parts/late.py").write_text(f"VALUE = {value}")
    (folder / "weight").write_text(str(value))
    for file in ("model.py", "parts/late.py", "weight"):
        os.utime(folder / file, (1, 1))
    return folder


def write_environment(folder, value):
    (folder / "bin").mkdir(parents=True, exist_ok=True)
    (folder / "bin/python").write_text(f'#!/bin/sh\nVALUE={value} exec {sys.executable} "$@"')
    (folder / "bin/python").chmod(0o755)


def write_reader(repository, weight):
    """Writes a model that answers with the value of the expression `weight` in `initialize`."""
    code = f"""
    def initialize(self, args):
        import glob
        folder = pb.get_model_dir()
        self.y = {weight}
    def answer(self, request):
        return os._exit(1) if read(request)[0] < 0 else respond(Y=np.float32([self.y]))
    """
    return write_python(repository, "m", code) / "1"


def rewrite_without(file, start, end, allocates=False):
    """Writes a file again but leaves a range unwritten, as a download in parts does.

    Returns the whole content.
    """
    whole = file.read_bytes()
    file.unlink()
    with file.open("wb") as part:
        if allocates:
            os.posix_fallocate(part.fileno(), 0, len(whole))
        part.truncate(len(whole))
        part.write(whole[:start])
        part.seek(end)
        part.write(whole[end:])
    return whole


def y(server, model="m"):
    return server.grpc.y(model, floats(1)).tolist()


def crash(server, model="m"):
    with pytest.raises(InferenceServerException, match="exited with status 1"):
        server.grpc.y(model, floats(-1))


def test_a_python_model_keeps_its_files_until_it_is_loaded_again(start, repository):
    write_sources(repository, 1)
    server = start(EXPLICIT, "--load-model=m")
    folder = write_sources(repository, 2)
    assert y(server) == [1, 1, 1]
    crash(server)
    assert y(server) == [1, 1, 1]
    # This bytecode is stale, though it matches the next source's size and time.
    for source in folder.rglob("*.py"):
        py_compile.compile(source)
    write_sources(repository, 3)
    server.grpc.load_model("m")
    assert y(server) == [3, 3, 3]
    shutil.rmtree(repository / "m")
    crash(server)
    assert y(server) == [3, 3, 3]


def test_a_module_that_models_share_stays_as_each_loaded_it(start, repository):
    code = """
    sys.path.append(os.path.dirname(__file__) + "/../..")
    import shared
    def answer(self, request):
        return os._exit(1) if read(request)[0] < 0 else respond(Y=np.float32([self.shared.VALUE]))
    """

    def share(value):
        (repository / "shared.py").write_text(f"VALUE = {value}")
        os.utime(repository / "shared.py", (1, 1))

    for name in ("m", "other"):
        write_python(repository, name, code)
    share(1)
    server = start(EXPLICIT, "--load-model=*")
    share(2)
    server.grpc.load_model("m")
    crash(server, "other")
    assert (y(server), y(server, "other")) == ([2], [1])


def test_a_restart_is_refused_once_a_file_too_large_to_copy_has_changed(start, repository):
    large = write_sources(repository, 1) / "large"
    large.write_bytes(bytes(257 << 20))
    server = start(EXPLICIT, "--load-model=m")
    write_sources(repository, 2)
    crash(server)
    assert y(server) == [1, 1, 1]
    os.truncate(large, 1)
    crash(server)
    with pytest.raises(InferenceServerException, match=r"large has changed.*load the model again"):
        y(server)
    server.grpc.load_model("m")
    assert y(server) == [2, 2, 2]


def test_a_model_may_write_into_its_folder_and_keep_a_file_open(start, repository):
    code = """
    def initialize(self, args):
        self.notes = open(pb.get_model_dir() + "/notes", "a", buffering=1)
        self.notes.write("started\\n")
    def answer(self, request): return respond(Y=read(request))
    """
    notes = write_python(repository, "m", code) / "1/notes"
    server = start(EXPLICIT, "--load-model=m")
    server.grpc.load_model("m")
    assert (y(server), notes.read_text()) == ([1], "started\n" * 2)


@pytest.mark.parametrize("is_packed", [True, False])
def test_a_changed_environment_reaches_only_the_model_that_is_loaded(
    start, repository, tmp_path, is_packed
):
    path = tmp_path / ("env.tar" if is_packed else "env")

    def install(value):
        write_environment(tmp_path / "env", value)
        if is_packed:
            with tarfile.open(path, "w") as archive:
                archive.add(tmp_path / "env/bin", "bin")
            os.utime(path, (1, 1))

    install(1)
    for name in ("m", "other"):
        write_python(repository, name, FROM_ENVIRONMENT, parameter("EXECUTION_ENV_PATH", path))
    server = start(EXPLICIT, "--load-model=*")
    install(2)
    server.grpc.load_model("m")
    assert y(server) == [2]
    crash(server, "other")
    if is_packed:
        assert y(server, "other") == [1]
    else:
        with pytest.raises(InferenceServerException, match="bin/python has changed"):
            y(server, "other")


def test_a_load_keeps_an_unchanged_version_and_sees_hidden_and_linked_files(start, repository):
    code = """
    def initialize(self, args):
        self.y = [open(args["model_repository"] + it).read() for it in ("/.env", "/1/link/x")]
    def answer(self, request): return respond(Y=np.float32(self.y))
    """
    folder, deep = write_python(repository, "m", code), repository / ".elsewhere"
    deep.mkdir()
    (folder / "1/link").symlink_to(deep)
    (deep / "loop").symlink_to(deep)
    for file in (folder / ".env", deep / "x"):
        file.write_text("1")
    server = start(EXPLICIT, "--load-model=m")
    first = workers(server)
    server.grpc.load_model("m")
    assert workers(server) == first
    for file, expected in [(folder / ".env", [2, 1]), (deep / "x", [2, 2])]:
        file.write_text("2")
        server.grpc.load_model("m")
        assert y(server) == expected


@exceeds("Time to wait for a file's writer")
def test_a_file_that_is_open_for_writing_waits_for_its_writer(start, repository):
    file = write_model(repository, "m", times(2), UNBATCHED) / "1/model.onnx"
    called, polling = start(EXPLICIT, "--load-model=m"), start(*POLL)
    with file.open("r+b", buffering=0) as writer:
        writer.write(graph(times(3)))
        with pytest.raises(InferenceServerException, match="still being written"):
            called.grpc.load_model("m")
        eventually(lambda: "still being written" in polling.log())
        assert (y(called), y(polling)) == ([2], [2])
    called.grpc.load_model("m")
    assert y(called) == [3]
    eventually(lambda: y(polling) == [3])


@pytest.mark.parametrize("allocates", [False, True])
def test_weights_that_are_allocated_and_partly_written_are_not_served(
    start, repository, tmp_path, allocates
):
    folder = write_llm(tmp_path, "outside")
    weights = folder / "model.safetensors"
    size = weights.stat().st_size
    whole = rewrite_without(weights, size // 2, size, allocates)
    # Cached pages hide what is allocated and unwritten from SEEK_HOLE.
    assert weights.read_bytes() != whole
    (repository / "m/1").mkdir(parents=True)
    (repository / "m/config.pbtxt").write_text('backend: "llm"')
    (repository / "m/1/model.json").write_text(json.dumps({"model": str(folder)}))
    server = start(*POLL, "--exit-on-error=false")
    assert ("hold no data" in server.log(), server.grpc.is_model_ready("m")) == (True, False)
    with weights.open("r+b") as rest:
        rest.write(whole)
    eventually(lambda: server.grpc.is_model_ready("m"))


def test_a_gap_in_any_file_is_refused_and_a_few_sparse_zeros_are_not(start, repository):
    data = write_table(repository / "graph", 7, location="model.data")
    rewrite_without(data, data.stat().st_size // 2, data.stat().st_size)
    file = write_reader(repository, 'np.load(folder + "/w.npy")[-1]') / "w.npy"
    server = start(EXPLICIT)
    with pytest.raises(InferenceServerException, match=r"model\.data is still being written"):
        server.grpc.load_model("graph")
    # One hole is long but a small share of its file, and the other is short but a large share.
    for count, length in [(1 << 22, 64 << 10), (1 << 16, 12 << 10)]:
        np.save(file, np.ones(count, np.float32))
        rewrite_without(file, 1 << 16, (1 << 16) + length)
        with pytest.raises(InferenceServerException, match=r"w\.npy.*cp --sparse=never"):
            server.grpc.load_model("m")
    np.save(file, np.ones(1 << 20, np.float32))
    rewrite_without(file, 1 << 16, (1 << 16) + 8192)
    server.grpc.load_model("m")
    assert y(server) == [1]


def test_a_model_may_make_a_sparse_file_of_its_own(start, repository):
    write_reader(repository, 'np.memmap(folder + "/room", "f", "w+", shape=1 << 20)[0]')
    assert y(start()) == [0]


def test_a_restart_does_not_see_a_file_that_was_added(start, repository):
    folder = write_reader(repository, 'open(max(glob.glob(folder + "/ckpt-*"))).read()')
    (folder / "ckpt-1").write_text("1")
    server = start(EXPLICIT, "--load-model=m")
    (folder / "ckpt-2").write_text("2")
    crash(server)
    assert y(server) == [1]
    server.grpc.load_model("m")
    assert y(server) == [2]


def test_a_restart_keeps_the_real_folder_with_what_the_model_added(start, repository):
    folder = write_reader(repository, 'open(folder + "/notes", "ab", buffering=0).write(b"x")')
    server = start()
    crash(server)
    assert (y(server), (folder / "notes").read_text()) == ([1], "xx")


@pytest.mark.parametrize("place", ["initialize", "execute"])
def test_a_module_that_is_imported_late_changes_only_with_a_load(start, repository, place):
    code = f"""
    sys.path.append("{repository}")
    def initialize(self, args):
        {"import shared" if place == "initialize" else "pass"}
    def answer(self, request):
        import shared
        return os._exit(1) if read(request)[0] < 0 else respond(Y=np.float32([shared.VALUE]))
    """
    write_python(repository, "m", code)
    (repository / "shared.py").write_text("VALUE = 1")
    server = start(EXPLICIT, "--load-model=m")
    assert y(server) == [1]
    (repository / "shared.py").write_text("VALUE = 22")
    crash(server)
    assert y(server) == [1]
    server.grpc.load_model("m")
    assert y(server) == [22]


def test_a_poll_follows_a_module_that_initialize_imports(start, repository):
    write_reader(repository, f'sys.path.append("{repository}") or __import__("shared").VALUE')
    (repository / "shared.py").write_text("VALUE = 1")
    server = start(*POLL)
    (repository / "shared.py").write_text("VALUE = 22")
    eventually(lambda: y(server) == [22])


def test_a_restart_is_refused_once_a_module_too_large_to_keep_has_changed(start, repository):
    write_reader(repository, f'sys.path.append("{repository}") or __import__("shared").VALUE')
    (repository / "shared.py").write_text("VALUE = 1 #" + "x" * (1 << 20))
    server = start()
    (repository / "shared.py").write_text("VALUE = 2")
    crash(server)
    with pytest.raises(InferenceServerException, match=r"shared\.py has changed"):
        y(server)


def test_a_load_begins_again_if_a_file_changes_under_it(start, repository, tmp_path):
    code = f'def initialize(self, args): wait_for("{tmp_path}/go")' + FROM_ENVIRONMENT
    write_python(repository, "m", code, parameter("EXECUTION_ENV_PATH", tmp_path / "env.tar"))

    def install(value):
        write_environment(tmp_path / "env", value)
        with tarfile.open(tmp_path / "env.tar", "w") as archive:
            archive.add(tmp_path / "env/bin", "bin")

    install(1)
    server = start(wait=False)
    eventually((tmp_path / "go.waiting").exists)
    install(2)
    (tmp_path / "go").touch()
    assert y(server.wait_until_listening()) == [2]


@exceeds("Time to wait for a file's writer")
def test_a_load_whose_files_keep_changing_fails(start, repository, tmp_path):
    code = f"""
    def initialize(self, args):
        open("{tmp_path}/starts", "a").write("x")
        os.utime("{tmp_path}/env.tar")
    """
    write_python(repository, "m", code, parameter("EXECUTION_ENV_PATH", tmp_path / "env.tar"))
    write_environment(tmp_path / "env", 1)
    with tarfile.open(tmp_path / "env.tar", "w") as archive:
        archive.add(tmp_path / "env/bin", "bin")
    with pytest.raises(InferenceServerException, match="changed while it was being loaded"):
        start(EXPLICIT).grpc.load_model("m")
    assert (tmp_path / "starts").read_text() == "xxx"


@pytest.mark.parametrize("mode", ["explicit", "on-demand"])
def test_a_change_to_one_model_reloads_no_other_from_its_files(start, repository, mode):
    write_model(repository, "step", times(2), UNBATCHED)
    write_model(repository, "other", times(7), UNBATCHED)
    folder = write_ensemble(repository, "m", ["step X > Y"])
    config = (folder / "config.pbtxt").read_text()
    labelled = config.replace('name: "Y"', 'name: "Y" label_filename: "labels"')
    (folder / "config.pbtxt").write_text(labelled)
    (folder / "labels").write_text("loaded")
    server = start(f"--model-control-mode={mode}")
    files = {"file:1/model.onnx": graph(times(3))}
    server.grpc.load_model("step", config='{"max_batch_size": 0}', files=files)
    server.grpc.load_model("m")
    assert (y(server, "step"), y(server)) == ([3], [3])

    (folder / "labels").write_text("staged")
    write_ensemble(repository, "m", ["other X > Y=a", "absent X=a > Y"])
    with pytest.raises(InferenceServerException, match="absent"):
        server.grpc.load_model("m")
    write_ensemble(repository, "m", ["other X > Y"])
    server.grpc.unload_model("step")
    if mode == "explicit":
        server.grpc.load_model("step")
    top = [server.grpc.module.InferRequestedOutput("Y", class_count=1)]
    assert server.grpc.y("m", floats(1), outputs=top).tolist() == [b"2.000000:0:loaded"]


def test_a_request_for_an_ensemble_does_not_reload_its_step(start, repository):
    write_model(repository, "step", times(2), UNBATCHED)
    write_ensemble(repository, "m", ["step X > Y"])
    server = start("--model-control-mode=on-demand", "--load-model=step")
    write_model(repository, "step", times(3))
    assert (y(server), y(server, "step")) == ([2], [2])


def test_temporary_files_are_private_and_do_not_outlast_the_next_server(
    start, repository, tmp_path
):
    write_sources(repository, 1)
    (scratch := tmp_path / "tmp").mkdir()
    env = {"TMPDIR": str(scratch)}
    killed = start(EXPLICIT, "--load-model=m", env=env)
    killed.grpc.load_model("sent", config="{}", files={"file:1/model.onnx": graph(times(2))})
    (root,) = scratch.iterdir()
    assert (root.stat().st_mode & 0o777, len(list(root.glob("**/1/model.*")))) == (0o700, 2)
    living = start(EXPLICIT, "--load-model=m", env=env)
    assert root.exists()
    killed.close()
    start(EXPLICIT, env=env)
    assert (root.exists(), len(list(scratch.iterdir()))) == (False, 1)
    living.process.terminate()
    assert (living.process.wait(WAIT_SECONDS), list(scratch.iterdir())) == (0, [])
