"""Tests the hub's protocol, and the cache that the server shares with `huggingface_hub`.

The hub is a mock that the test runs on loopback.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest
from harness import UNBATCHED, WAIT_SECONDS, eventually, floats, graph, times
from huggingface_hub import _CACHED_NO_EXIST, scan_cache_dir, try_to_load_from_cache
from limits import exceeds
from llms import architecture, write_folder


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.seen.append(path)
        hub.tokens.add(self.headers["Authorization"])
        if answer := hub.interfere(self):
            return self.answer(*answer)
        parts = [unquote(part) for part in path.split("/")]
        is_api = parts[1] == "api"
        revision = [*parts, "main", "main"][6] if is_api else parts[4]
        commit = hub.refs.get(revision, revision)
        if commit not in hub.commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        files, headers = hub.commits[commit], {"X-Repo-Commit": commit}
        if is_api:
            tree = [
                {"type": "file", "path": name, "size": len(content), "oid": etag(content)}
                for name, content in files.items()
            ]
            info = tree if "tree" in parts else {"id": "owner/name", "sha": commit}
            return self.answer(200, {}, json.dumps(info).encode())
        content = files.get("/".join(parts[5:]))
        if content is None:
            return self.answer(404, headers | {"X-Error-Code": "EntryNotFound"})
        self.answer(200, headers | {"ETag": f'"{etag(content)}"'}, content)

    do_HEAD = do_GET

    def answer(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | headers).items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


def etag(content):
    """Returns a file's ETag, which for a small file is its git hash."""
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.refs, self.seen, self.tokens = {}, {}, [], set()
        self.interfere = lambda request: None
        self.cache = home / "hub"
        self.folder = self.cache / "models--owner--name"
        ours = ("HF_", "HUGGING", "TRANSFORMERS_OFFLINE")
        inherited = [name for name in os.environ if name.startswith(ours)]
        inherited += [name for name in os.environ if name.lower().endswith("_proxy")]
        self.env = dict.fromkeys(inherited) | {
            "HF_HOME": str(home),
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }

    def commit(self, files, branch="main"):
        name = f"{len(self.commits) + 1}" * 40
        self.commits[name], self.refs[branch] = files, name
        return name

    def fail(self, *answers):
        """Makes the hub send these failures before it answers normally."""
        left = list(answers)
        self.interfere = lambda request: left and left.pop(0)

    def stop(self):
        self.shutdown()
        self.server_close()

    def python(self, call):
        env = {name: value for name, value in (os.environ | self.env).items() if value}
        program = f"import huggingface_hub; huggingface_hub.{call}"
        subprocess.run([sys.executable, "-c", program], env=env, check=True)

    def cached(self, path):
        return try_to_load_from_cache("owner/name", path, self.cache)


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "home") as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        yield hub
        hub.shutdown()


def refer(repository, name, address):
    (repository / name / "1").mkdir(parents=True)
    (repository / name / "1/model.onnx.ref").write_text(f"hf://owner/name{address}")
    (repository / name / "config.pbtxt").write_text(UNBATCHED)


@pytest.fixture
def onnx_hub(hub, repository):
    hub.commit({"m.onnx": graph(times(5))})
    refer(repository, "m", "/m.onnx")
    return hub


@pytest.fixture
def llm_hub(hub, tmp_path):
    folder = write_folder(tmp_path / "source", *architecture("llama"))
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    hub.commit(files | {"chat_template.jinja": b"{{ messages[0].content }}"})
    return hub


def failure(start, env, *flags):
    server = start(*flags, env=env, wait=False)
    assert server.process.wait(WAIT_SECONDS) == 1
    return server.log()


def test_a_cache_that_huggingface_hub_filled_needs_no_hub(start, llm_hub):
    hub = llm_hub
    hub.python("snapshot_download('owner/name')")
    hub.seen.clear()
    assert start("owner/name", env=hub.env).grpc.is_model_ready("name")
    assert hub.seen == []

    # The cache now lacks the list of files, as older versions leave it.
    trees = (hub.folder / "trees").rename(hub.cache / "trees")
    for answer in [(401, {"X-Error-Code": "GatedRepo"}), (429, {"Retry-After": 299})]:
        hub.interfere = lambda request, answer=answer: answer
        assert start("owner/name", env=hub.env).grpc.is_model_ready("name")
    hub.stop()
    assert start("owner/name", env=hub.env).grpc.is_model_ready("name")
    assert not (hub.folder / ".no_exist").exists()

    trees.rename(hub.folder / "trees")
    os.unlink(hub.cached("chat_template.jinja"))
    assert "chat_template.jinja" in failure(start, hub.env, "owner/name")


def test_a_hub_that_comes_and_goes_never_costs_a_model_its_template(start, llm_hub):
    hub = llm_hub
    busy = (503, {"Retry-After": 0})
    hub.interfere = lambda request: "chat_template.jinja" in request.path and busy
    assert "chat_template.jinja" in failure(start, hub.env, "owner/name")
    # The next start finds the hub down at its first question, and up again for the weights.
    assert "503" in failure(start, hub.env, "owner/name")
    assert hub.cached("model.safetensors") is None


def test_only_the_hubs_own_word_marks_a_file_as_absent(start, llm_hub):
    hub = llm_hub
    hub.interfere = lambda request: "chat_template.jinja" in request.path and (404, {})
    start("owner/name", env=hub.env)
    assert hub.cached("chat_template.jinja") is None
    assert hub.cached("adapter_config.json") is _CACHED_NO_EXIST
    hub.fail()
    start("owner/name", env=hub.env)
    hub.stop()
    hub.python("hf_hub_download('owner/name', 'chat_template.jinja')")
    scan = scan_cache_dir(hub.cache)
    assert (scan.warnings, [list(repo.refs) for repo in scan.repos]) == ([], [["main"]])


def test_a_new_commit_changes_no_file_that_is_cached(start, hub, repository):
    first = hub.commit({"a.onnx": graph(times(1)), "b.onnx": graph(times(2))})
    refer(repository, "a", "/a.onnx")
    start(env=hub.env)
    hub.commit({f"{name}.onnx": graph(times(9)) for name in "abc"})
    refer(repository, "b", "/b.onnx")
    refer(repository, "c", "/c.onnx")
    for env in [hub.env, hub.env | {"TRANSFORMERS_OFFLINE": "1"}]:
        hub.seen.clear()
        server = start(env=env)
        assert [server.grpc.y(name, floats(1)) for name in "abc"] == [1, 2, 9]
    assert (hub.seen, first in hub.cached("a.onnx")) == ([], True)
    assert scan_cache_dir(hub.cache).warnings == []


def test_pull_requests_and_names_with_spaces_are_cached_where_python_looks(start, hub, repository):
    hub.commit({"a b/m (1).onnx": graph(times(3))}, "refs/pr/7")
    refer(repository, "m", "@refs/pr/7/a b/m (1).onnx")
    assert start(env=hub.env | {"HF_HUB_DISABLE_SYMLINKS": "1"}).grpc.y("m", floats(1)) == 3
    path = try_to_load_from_cache("owner/name", "a b/m (1).onnx", hub.cache, "refs/pr/7")
    assert not os.path.islink(path)


def test_a_busy_hub_is_asked_again_when_it_says(start, onnx_hub):
    limit = {"RateLimit": '"resolvers";r=0;t=0', "Retry-After": 9999}
    onnx_hub.fail((502, {}), (503, {"Retry-After": 1}), (429, limit))
    server = start(env=onnx_hub.env)
    assert server.grpc.y("m", floats(1)) == 5
    assert [server.log().count(f"again in {delay}") for delay in ("500ms", "1s", "0ns")] == [
        1,
        1,
        1,
    ]


@exceeds("Retries when the hub is busy")
def test_a_hub_that_stays_busy_fails_the_load(start, onnx_hub):
    onnx_hub.interfere = lambda request: (429, {"Retry-After": 0})
    assert "429" in failure(start, onnx_hub.env)
    assert len(onnx_hub.seen) == 6
    onnx_hub.interfere = lambda request: (503, {"Retry-After": 301})
    assert "a wait of 301s" in failure(start, onnx_hub.env)


@exceeds("The hub's silence")
def test_every_wait_for_a_download_ends(start, onnx_hub):
    hub, env = onnx_hub, onnx_hub.env | {"HF_HUB_DOWNLOAD_TIMEOUT": "1"}
    content = graph(times(5))
    locked = hub.cache.with_name("locked")
    lock = locked / f".locks/models--owner--name/{etag(content)}.lock"
    lock.parent.mkdir(parents=True)
    is_over = threading.Event()

    def fall_silent(request):
        if request.headers["Authorization"]:
            is_over.wait(WAIT_SECONDS)
            return 500, {}

    hub.interfere = fall_silent
    with lock.open("w") as held, contextlib.ExitStack() as stack:
        stack.callback(is_over.set)
        fcntl.flock(held, fcntl.LOCK_EX)
        waiting = start(env=env | {"HF_HUB_CACHE": str(locked)}, wait=False)
        assert "timeout" in failure(start, env | {"HF_TOKEN": "silence"})
        assert waiting.process.wait(WAIT_SECONDS) == 1
        assert "has downloaded nothing for 10s" in waiting.log()
        patient = start(env=hub.env | {"HF_HUB_CACHE": str(locked)}, wait=False)
        eventually(lambda: "waiting for another download" in patient.log())
    assert patient.wait_until_listening().grpc.y("m", floats(1)) == 5


@pytest.mark.parametrize("wait", ["body", "lock", "retry"])
def test_an_unload_ends_a_download(start, onnx_hub, wait):
    hub, name = onnx_hub, etag(graph(times(5)))
    has_hung_up = threading.Event()

    def trickle(request):
        described = {"X-Repo-Commit": hub.refs["main"], "ETag": name, "Content-Length": 1 << 40}
        request.answer(200, described)
        with contextlib.suppress(OSError):
            while not has_hung_up.wait(0.01):
                request.wfile.write(b"x")
        has_hung_up.set()

    def load_threads():
        names = []
        for file in Path(f"/proc/{server.process.pid}/task").glob("*/comm"):
            with contextlib.suppress(OSError):
                names.append(file.read_text().strip())
        return names.count("load")

    lock = hub.cache / f".locks/models--owner--name/{name}.lock"
    lock.parent.mkdir(parents=True)
    server = start("--model-control-mode=explicit", env=hub.env)
    with lock.open("w") as held, ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        stack.callback(has_hung_up.set)
        if wait == "body":
            hub.interfere = trickle
        elif wait == "lock":
            fcntl.flock(held, fcntl.LOCK_EX)
        else:
            hub.fail((429, {"Retry-After": 299}))
        loading = pool.submit(server.grpc.load_model, "m")
        eventually(lambda: hub.seen and load_threads())
        server.grpc.unload_model("m")
        assert "unloaded" in str(loading.exception(WAIT_SECONDS))
        eventually(lambda: not load_threads())


def test_a_cut_or_changed_file_never_enters_the_cache(start, onnx_hub):
    hub, content = onnx_hub, graph(times(5))
    described = {"X-Repo-Commit": hub.refs["main"], "ETag": etag(content)}
    described |= {"X-Linked-Size": len(content), "Content-Length": None}
    hub.interfere = lambda request: (200, described, content[:20])
    assert "ended too soon" in failure(start, hub.env)
    shutil.rmtree(hub.cache)
    hub.fail((200, described, content[:20]))
    hub.commit({"m.onnx": graph(times(6))})
    assert "changed during the download" in failure(start, hub.env)
    assert hub.cached("m.onnx") is None


def test_a_relative_redirect_keeps_the_token(start, onnx_hub):
    onnx_hub.fail((307, {"Location": "../../../moved/resolve/main/m.onnx", "ETag": "of-the-page"}))
    assert start(env=onnx_hub.env | {"HF_TOKEN": "t"}).grpc.y("m", floats(1)) == 5
    assert (onnx_hub.seen[1], onnx_hub.tokens) == ("/owner/moved/resolve/main/m.onnx", {"Bearer t"})
    assert not (onnx_hub.folder / "blobs/of-the-page").exists()


def test_a_refusal_has_the_hubs_own_words(start, onnx_hub):
    onnx_hub.fail((403, {"X-Error-Code": "GatedRepo", "X-Error-Message": "Awaiting review."}))
    log = failure(start, onnx_hub.env)
    assert ("Awaiting review." in log, "accept the model's terms" in log) == (True, True)


@pytest.mark.parametrize(
    ("variables", "cache", "token"),
    [
        ({"HF_HOME": "~/x", "HF_TOKEN_PATH": "$HOME/saved"}, "x/hub", "Bearer saved"),
        ({"HUGGINGFACE_HUB_CACHE": "${HOME}/y", "HUGGING_FACE_HUB_TOKEN": "t"}, "y", "Bearer t"),
        ({"HF_TOKEN": "t", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}, "home/hub", None),
    ],
)
def test_the_variables_mean_what_they_mean_to_python(
    start, onnx_hub, tmp_path, variables, cache, token
):
    (tmp_path / "saved").write_text("saved\n")
    onnx_hub.env |= variables | {"HOME": str(tmp_path)}
    start(env=onnx_hub.env)
    assert (tmp_path / cache / "models--owner--name/refs/main").exists()
    onnx_hub.python("hf_hub_download('owner/name', 'm.onnx', local_files_only=True)")
    assert onnx_hub.tokens == {token}
