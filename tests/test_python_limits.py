"""Tests the limits on what a Python model holds, and how its costs grow with its load."""

import gzip
import io
import os
import signal
import tarfile

import numpy as np
import pytest
from harness import WAIT_SECONDS, eventually, floats
from limits import exceeds
from pythons import COUNT, DECOUPLED, RUN, parameter, reported, texts, workers, write_python
from tritonclient.utils import InferenceServerException

EXPLICIT = "--model-control-mode=explicit"


def populate(repository):
    write_python(repository, "run", RUN, inputs="CODE:STRING", outputs="JSON Y")
    write_python(repository, "count", COUNT, DECOUPLED)


def run(server, code):
    return reported(server.grpc.infer("run", {"CODE": texts(code)}))


@exceeds("An instance's tensors in each direction")
def test_an_output_that_does_not_fit_fails_its_request(server):
    code = """import mmap
untouched = mmap.mmap(-1, (8 << 30) + 4, mmap.MAP_PRIVATE, mmap.PROT_READ)
return respond(Y=np.frombuffer(untouched, np.float32))"""
    with pytest.raises(InferenceServerException, match="does not fit in the 8589934592"):
        run(server, code)
    assert run(server, "return 1") == 1


@exceeds("An instance's open calls to other models")
def test_calls_that_a_model_does_not_read_are_limited_until_it_drops_them(server):
    code = """wrong = call("count", np.int8([0]))
started = [wrong._submit(decoupled=True)[1] for _ in range(65_536)]
refused = next(wrong.exec(decoupled=True)).error()
started.pop()
admitted = next(call("count", np.float32([1])).exec(decoupled=True))
return [refused.code() == refused.UNAVAILABLE, refused.message(), admitted.has_error()]"""
    assert run(server, code) == [
        True,
        "the instance has 65536 calls under way; wait for some",
        False,
    ]


@exceeds("A model's metrics and their families")
def test_metrics_are_limited_in_number_and_size(server):
    family = 'pb.MetricFamily("many", "", pb.MetricFamily.GAUGE)'
    for code, words in [
        (f"it = {family}\n[it.Metric({{'n': n}}) for n in range(10_000)]", "10000 metrics"),
        (f"{family}.Metric({{'n': 'x' * 4096}})", "labels may have 4096 bytes, not 4097"),
        (family.replace('""', '"x" * 4096'), "description may have 4096 bytes"),
    ]:
        with pytest.raises(InferenceServerException, match=words):
            run(server, code)


@exceeds("A message of a model's `Logger`")
def test_a_long_message_is_logged_without_its_middle(server):
    run(server, "pb.Logger.log_error('begins' + 'x' * 10**7 + 'ends')")
    eventually(lambda: "xends" in server.log())
    assert ("beginsx" in server.log(), len(server.log()) < 100_000) == (True, True)


def test_ten_times_the_tensors_take_ten_times_the_steps(server):
    code = """from despina_worker import messages, wire
def work(names):
    config = pb.ModelConfig('{"input": [], "output": []}')
    tensors = [pb.Tensor(name, np.zeros(4096, np.float32)) for name in names]
    own = pb.InferenceRequest(model_name="m", inputs=tensors)
    response = pb.InferenceResponse(tensors)
    for name, tensor in zip(names, tensors):
        config.add_input({"name": name, "data_type": "TYPE_FP32", "dims": [1]})
        assert pb.get_input_config_by_name(config.as_dict(), name)["name"] == name
        assert pb.get_input_tensor_by_name(own, name) is tensor
        assert pb.get_output_tensor_by_name(response, name) is tensor
    builder = wire.FrameBuilder(messages.get_server().channel.arena)
    assert len({entry[4] for entry in builder.add_tensors(tensors)}) == len(names)
    builder.discard()
def lines(count):
    seen = []
    def trace(*_):
        return seen.append(None) or trace
    sys.settrace(trace)
    work([f"x{at}" for at in range(count)])
    sys.settrace(None)
    return len(seen)
return lines(1000) / lines(100)"""
    assert run(server, code) < 11


def test_a_tensors_config_is_found_after_the_model_has_changed_the_list(server):
    code = """config = {"input": [{"name": name} for name in "abc"]}
find = lambda names: [pb.get_input_config_by_name(config, it) is not None for it in names]
found = find("abd")
config["input"][0]["name"] = "d"
found += find("da")
del config["input"][:2]
return found + find("cb")"""
    assert run(server, code) == [True, True, False, True, False, True, False]


def check_restart_is_refused(server, changed):
    changed.write_text("# changed")
    os.kill(*workers(server), signal.SIGKILL)
    eventually(lambda: "cannot be restarted" in str(server.http.get_model_repository_index()))
    with pytest.raises(InferenceServerException, match=f"{changed.name} has changed"):
        server.grpc.y("m", floats(1), client_timeout=WAIT_SECONDS)


@exceeds("A Python model's private copy of its files")
@pytest.mark.parametrize(("count", "byte_size"), [(10_000, 1), (1, 256 << 20)])
def test_a_file_beyond_the_private_copy_must_not_change(start, repository, count, byte_size):
    folder = write_python(repository, "m") / "1"
    for at in range(count - 1):
        (folder / str(at)).write_bytes(b"x" * byte_size)
    (folder / "last").write_bytes(b"x" * (byte_size + 1000))
    check_restart_is_refused(start(), folder / "last")


@exceeds("Modules from outside a Python model's folder")
@pytest.mark.parametrize(("count", "byte_size"), [(17, 1 << 20), (1, (1 << 20) + 1)])
def test_a_module_beyond_those_that_are_kept_must_not_change(
    start, repository, tmp_path, count, byte_size
):
    for at in range(count):
        (tmp_path / f"shared{at}.py").write_text("#" * byte_size)
    write_python(repository, "m", f"[__import__(f'shared{{at}}') for at in range({count})]")
    server = start(env={"PYTHONPATH": str(tmp_path)})
    check_restart_is_refused(server, tmp_path / f"shared{count - 1}.py")


def test_an_archive_that_does_not_unpack_says_why(start, repository):
    plain = io.BytesIO()
    with tarfile.open(fileobj=plain, mode="w") as archive:
        entry = tarfile.TarInfo("large")
        entry.size = 1 << 20
        archive.addfile(entry, io.BytesIO(np.random.default_rng(0).bytes(entry.size)))
    whole = gzip.compress(plain.getvalue())
    path = parameter("EXECUTION_ENV_PATH", "$$TRITON_MODEL_DIRECTORY/env.tar.gz")
    file = write_python(repository, "m", config=path) / "env.tar.gz"
    # No file may grow beyond 1,000 blocks, as if the disk were full there.
    server = start(EXPLICIT, launcher=["sh", "-c", 'trap "" XFSZ; ulimit -f 1000; exec "$@"', "-"])
    for content, words in [
        (whole, "cannot be written into TMPDIR: File too large"),
        (whole[:100_000], "ends too early"),
        (plain.getvalue()[:100_000], "ends too early"),
        (whole[:10] + b"\xff" * 999, "cannot be read"),
        (b"<html>" * 999, "is no .tar.gz"),
        (b"PK\3\4" * 999, "a zip file"),
    ]:
        file.write_bytes(content)
        with pytest.raises(InferenceServerException, match=words):
            server.grpc.load_model("m")
