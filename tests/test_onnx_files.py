"""A loaded ONNX model is what its files held when it was loaded."""

import hashlib
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import onnx
import pytest
from harness import UNBATCHED, graph
from tritonclient.utils import InferenceServerException

COMMIT = "c" * 40
ROWS = 50_000
LAST = np.int64([ROWS - 1])


def write_table(folder, value, location="weights", in_a_node=False):
    """Writes a model that looks up `value` in its external data."""
    (folder / "1" / location).parent.mkdir(parents=True, exist_ok=True)
    (folder / "1" / location).unlink(missing_ok=True)
    (folder / "config.pbtxt").write_text(UNBATCHED)
    model = onnx.load_from_string(graph("(int64[1] X) => (float[1] Y) { Y = Gather(T, X) }"))
    table = onnx.numpy_helper.from_array(np.full(ROWS, value, np.float32), "T")
    if in_a_node:
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["T"], value=table))
    else:
        model.graph.initializer.append(table)
    external = {"save_as_external_data": True, "convert_attribute": True, "location": location}
    onnx.save(model, folder / "1/model.onnx", **external)
    return folder / "1" / location


@pytest.fixture(params=["onnxruntime", "rten"])
def serve(request, start, without_onnxruntime, tmp_path):
    """Starts a server on each engine, and checks that its temporary folder is left empty."""
    (scratch := tmp_path / "scratch").mkdir()
    env = (without_onnxruntime if request.param == "rten" else {}) | {"TMPDIR": str(scratch)}
    yield lambda: start("--model-control-mode=explicit", env=env)
    assert not [path for path in scratch.rglob("*") if path.name in ("weights", "model.onnx")]


@pytest.mark.parametrize("layout", [{}, {"location": "data/weights"}, {"in_a_node": True}])
def test_nothing_that_happens_to_external_data_reaches_a_loaded_model(
    serve, repository, tmp_path, layout
):
    served = write_table(repository / "m", 1, **layout)
    newer = write_table(tmp_path / "newer", 2, **layout)
    server = serve()
    server.grpc.load_model("m")
    for change in (
        lambda: shutil.copyfile(newer, served),
        lambda: os.truncate(served, 0),
        served.unlink,
    ):
        change()
        assert server.grpc.y("m", LAST) == 1
    shutil.copyfile(newer, served)
    server.grpc.load_model("m")
    assert server.grpc.y("m", LAST) == 2


def test_external_data_that_is_cut_off_or_missing_fails_the_load(serve, repository):
    weights, server = write_table(repository / "m", 1), serve()
    os.truncate(weights, 1000)
    with pytest.raises(InferenceServerException, match=r"does not hold all|out of bounds"):
        server.grpc.load_model("m")
    weights.unlink()
    with pytest.raises(InferenceServerException, match="m/1/weights"):
        server.grpc.load_model("m")


def test_external_data_must_lie_in_the_models_folder(serve, repository):
    weights = write_table(repository / "m", 1)
    weights.rename(repository / "m/weights")
    model = onnx.load(weights.with_name("model.onnx"), load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../weights"
    weights.with_name("model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InferenceServerException, match="not a file in its folder"):
        serve().grpc.load_model("m")


def test_a_load_sees_new_external_data_behind_links(serve, repository, tmp_path):
    weights = write_table(tmp_path / "elsewhere", 1)
    (repository / "m/1").mkdir(parents=True)
    for name in ("model.onnx", "weights"):
        (repository / "m/1" / name).symlink_to(weights.with_name(name))
    server = serve()
    for value in (1, 2):
        weights.write_bytes(np.full(ROWS, value, np.float32).tobytes())
        server.grpc.load_model("m")
        assert server.grpc.y("m", LAST) == value


class Hub(BaseHTTPRequestHandler):
    """A mock hub that serves a folder as one commit.

    Only the graph is also served by branch name.
    """

    def do_GET(self):
        revision, path = self.path.removeprefix("/owner/name/resolve/").split("/", 1)
        file = self.server.folder / path
        is_there = file.is_file() and (revision == COMMIT or path.endswith(".onnx"))
        content = file.read_bytes() if is_there else b""
        self.send_response(200 if is_there else 404)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.mark.parametrize("engine", ["onnxruntime", "rten"])
def test_a_reference_brings_its_external_data(
    start, repository, tmp_path, without_onnxruntime, engine
):
    write_table(tmp_path / "published", 3, location="data/weights")
    (repository / "m/1").mkdir(parents=True)
    (repository / "m/1/model.onnx.ref").write_text("hf://owner/name/1/model.onnx")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.folder = tmp_path / "published"
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        env = (without_onnxruntime if engine == "rten" else {}) | {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "no_proxy": "127.0.0.1",
            **dict.fromkeys(["HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"]),
        }
        assert start(env=env).grpc.y("m", LAST) == 3
        hub.shutdown()
    assert start(env=env | {"HF_HUB_OFFLINE": "1"}).grpc.y("m", LAST) == 3
