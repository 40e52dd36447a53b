"""Tests models that refer to files on a model hub, against a hub that the test runs on loopback."""

import contextlib
import hashlib
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from harness import UNBATCHED, despina, floats, graph, times
from huggingface_hub import try_to_load_from_cache

CONTENT = graph(times(5))
COMMIT = "c" * 40
PROXIES = [f"{kind}_proxy" for kind in ("all", "http", "https", "no")]


class Handler(BaseHTTPRequestHandler):
    """A mock hub.

    Like the real hub, it describes a file and redirects to storage on another host.
    """

    def do_GET(self):
        hub = self.server
        hub.seen.append((self.path, self.headers["Authorization"], self.headers["Range"]))
        if self.path == "/owner/name/resolve/main/onnx/m.onnx":
            self.send_response(hub.status)
            self.send_header("Location", f"http://localhost:{hub.server_port}/storage")
            if self.command == hub.describes_to:
                self.send_header("X-Repo-Commit", COMMIT)
                self.send_header("X-Linked-Etag", f'"{hashlib.sha256(CONTENT).hexdigest()}"')
            self.send_header("Content-Length", "0")
            self.end_headers()
            return
        start = int((self.headers["Range"] or "bytes=0-")[6:-1])
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(hub.content) - start))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(hub.content[start : start + hub.bytes_a_connection])

    do_HEAD = do_GET

    def do_CONNECT(self):
        """Acts as a proxy, and leads every tunnel back to the mock hub."""
        self.server.tunnels.append(self.path)
        self.send_response(200)
        self.end_headers()
        self.close_connection = False

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(repository, tmp_path):
    (repository / "m/1").mkdir(parents=True)
    (repository / "m/1/model.onnx.ref").write_text("hf://owner/name/onnx/m.onnx\r\n")
    (repository / "m/config.pbtxt").write_text(UNBATCHED)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.seen, hub.tunnels, hub.status, hub.describes_to = [], [], 302, "GET"
        hub.content, hub.bytes_a_connection = CONTENT, len(CONTENT)
        unset = [*PROXIES, *map(str.upper, PROXIES), "HF_HUB_CACHE", "HF_HUB_OFFLINE"]
        hub.env = dict.fromkeys(unset) | {
            "HF_HOME": str(tmp_path / "home"),
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}/",
            "HF_TOKEN": "secret",
        }
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        yield hub
        hub.shutdown()


def failure(start, env):
    server = start(env=env, wait=False)
    assert server.process.wait(60) == 1
    return server.log()


def test_a_reference_is_downloaded_once_into_the_standard_cache(start, hub, tmp_path):
    server = start(env=hub.env)
    assert server.grpc.y("m", floats(1)) == 5
    assert [token for _, token, _ in hub.seen] == ["Bearer secret", None]
    assert "secret" not in server.log()
    cached = try_to_load_from_cache("owner/name", "onnx/m.onnx", tmp_path / "home/hub")
    assert COMMIT in cached

    assert start(env=hub.env | {"HF_HUB_OFFLINE": "1"}).grpc.is_model_ready("m")
    assert start(env=hub.env).grpc.is_model_ready("m")
    assert len(hub.seen) == 2


def test_a_mirror_may_describe_a_file_only_to_head(start, hub):
    hub.describes_to = "HEAD"
    assert start(env=hub.env).grpc.y("m", floats(1)) == 5


def test_a_download_that_keeps_breaking_is_resumed(start, hub):
    hub.bytes_a_connection = 20
    assert start(env=hub.env).grpc.y("m", floats(1)) == 5
    assert ("/storage", None, "bytes=40-") in hub.seen


def test_wrong_content_never_becomes_the_model(start, hub):
    hub.content = graph(times(6))
    assert "SHA-256" in failure(start, hub.env)
    hub.content = CONTENT
    assert start(env=hub.env).grpc.y("m", floats(1)) == 5


def test_a_proxy_is_used(start, hub):
    proxy = {"HTTP_PROXY": f"http://127.0.0.1:{hub.server_port}"}
    assert start(env=hub.env | proxy).grpc.is_model_ready("m")
    assert f"127.0.0.1:{hub.server_port}" in hub.tunnels


def test_each_failure_says_what_to_do(start, hub):
    assert "HF_HUB_OFFLINE is set" in failure(start, hub.env | {"HF_HUB_OFFLINE": "1"})
    assert hub.seen == []
    hub.status = 401
    assert "set HF_TOKEN" in failure(start, hub.env)
    with contextlib.closing(socket.socket()) as deaf:
        deaf.bind(("127.0.0.1", 0))
        endpoint = {"HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}"}
        assert "check the network" in failure(start, hub.env | endpoint)


def test_check_downloads_nothing(hub, repository):
    result = despina("check", repository, env={k: v for k, v in hub.env.items() if v})
    assert (result.returncode, "has not been downloaded" in result.stdout) == (0, True)
    assert hub.seen == []
