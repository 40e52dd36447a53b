"""Tests model repositories in object storage, on SeaweedFS."""

import contextlib
import http.client
import http.server
import json
import socket
import subprocess
import threading
import uuid

import pytest
from harness import PROGRAMS, UNBATCHED, WAIT_SECONDS, eventually, floats, free_ports, graph, times
from limits import exceeds
from pythons import write_ensemble
from tritonclient.utils import InferenceServerException

WEED = PROGRAMS / "weed"
KEYS = [{"accessKey": "id", "secretKey": "hidden"}]
IDENTITIES = [
    {"name": "anonymous", "actions": ["Write", "Admin:open"]},
    {"name": "server", "actions": ["Admin"], "credentials": KEYS},
]
# With credentials given, the client never asks a cloud's metadata service for any.
ENV = {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "hidden", "AWS_REGION": "us-east-1"}


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    if not WEED.exists():
        pytest.skip("tests/setup needs micromamba or conda to install SeaweedFS")
    folder, ports = tmp_path_factory.mktemp("weed"), free_ports(8)
    (folder / "s3.json").write_text(json.dumps({"identities": IDENTITIES}))
    names = [
        f"-{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    command = [WEED, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
    command += [f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0", "-master.telemetry=false"]
    command += [
        "-master.volumeSizeLimitMB=64",
        "-volume.max=64",
        "-volume.minFreeSpace=0",
        "-master.raftHashicorp",
    ]
    command += [f"{name}={port}" for name, port in zip(names, ports, strict=True)]
    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen(command, stderr=log, cwd=folder) as weed,
    ):
        try:
            address = f"127.0.0.1:{ports[0]}"
            eventually(lambda: send(address, "PUT", "open") in (200, 409))
            eventually(lambda: send(address, "PUT", "open/probe", b"1") == 200)
            yield address
        finally:
            weed.kill()


def send(address, method, key, body=b""):
    connection = http.client.HTTPConnection(address, timeout=60)
    with contextlib.closing(connection), contextlib.suppress(ConnectionError):
        connection.request(method, f"/{key}", body)
        return connection.getresponse().status


class Bucket:
    """A repository behind a proxy that can break off each answer after a number of bytes.

    Without `can_resume`, the proxy hangs up on each request for the rest of an object.
    """

    def __init__(self, address, listener):
        self.address, self.prefix, self.limit, self.passed = (
            address,
            f"open/{uuid.uuid4().hex}",
            None,
            0,
        )
        self.can_resume = True
        self.url = f"s3://127.0.0.1:{listener.getsockname()[1]}/{self.prefix}"
        threading.Thread(target=self.accept, args=[listener], daemon=True).start()

    def accept(self, listener):
        with contextlib.suppress(OSError):
            while near := listener.accept()[0]:
                far = socket.create_connection(("127.0.0.1", int(self.address.split(":")[1])))
                for ends in [(near, far), (far, near)]:
                    threading.Thread(target=self.pipe, args=ends, daemon=True).start()

    def pipe(self, source, target):
        with contextlib.suppress(OSError), source:
            sent = 0
            while (part := source.recv(4096)) and (sent := sent + len(part)) < (self.limit or 1e18):
                if not self.can_resume and b"\r\nrange: bytes=" in part:
                    break
                self.passed += len(part)
                target.sendall(part)
            target.shutdown(socket.SHUT_RDWR)

    def put(self, key, content=b""):
        assert send(self.address, "PUT", f"{self.prefix}/{key}", content) == 200

    def put_model(self, name, factor, version=1):
        self.put(f"{name}/config.pbtxt", UNBATCHED.encode())
        self.put(f"{name}/{version}/model.onnx", graph(times(factor)))


@pytest.fixture
def bucket(s3):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield Bucket(s3, listener)


@pytest.fixture
def serve(start, bucket, tmp_path):
    (tmp_path / "copies").mkdir()
    env = ENV | {"TRITON_AWS_MOUNT_DIRECTORY": str(tmp_path / "copies")}
    return lambda *flags, more=None, **options: start(
        *flags, repository=bucket.url, env=env | (more or {}), **options
    )


def test_models_follow_their_objects_and_only_changes_are_fetched(serve, bucket, tmp_path):
    bucket.put_model("a", 2)
    bucket.put("a/large", bytes(5_000_000))
    bucket.put_model("a%20b%2B", 3)
    ensemble = write_ensemble(tmp_path, "all", ["a X > Y"])
    bucket.put("all/config.pbtxt", (ensemble / "config.pbtxt").read_bytes())
    bucket.put("all/1/")
    server = serve("--model-control-mode=poll", "--repository-poll-secs=1")
    assert [server.grpc.y(name, floats(1)) for name in ("a", "a b+", "all")] == [2, 3, 2]
    bucket.put("a/2/model.onnx", graph(times(5)))
    eventually(lambda: server.grpc.y("all", floats(1)) == [5])
    assert 5_000_000 < bucket.passed < 6_000_000
    bucket.put_model("last", 1)
    eventually(lambda: server.grpc.is_model_ready("last"))
    assert [server.log().count(f"loaded model '{model}'") for model in ("a", "a b+")] == [2, 1]
    server.process.terminate()
    assert (server.process.wait(60), list((tmp_path / "copies").iterdir())) == (0, [])


def test_an_interrupted_download_leaves_the_old_model_and_no_files(serve, bucket, tmp_path):
    bucket.put_model("m", 2)
    server = serve("--model-control-mode=on-demand")
    assert (bucket.passed < 5000, server.grpc.y("m", floats(1))) == (True, [2])
    bucket.put_model("m", 3)
    bucket.put("m/1/large", bytes(5_000_000))
    bucket.limit, bucket.can_resume = 100_000, False
    with pytest.raises(InferenceServerException, match="m/1/large"):
        server.grpc.load_model("m")
    assert server.grpc.y("m", floats(1)) == [2]
    assert [path.name for path in (tmp_path / "copies").glob("**/m/1/*")] == ["model.onnx"]
    server.close()
    bucket.limit = None
    assert serve().grpc.y("m", floats(1)) == [3]
    assert len(list((tmp_path / "copies").iterdir())) == 1


def test_a_download_is_resumed_for_as_long_as_it_moves(serve, bucket, tmp_path):
    content = bytes(range(251)) * 4000
    bucket.put_model("m", 2)
    bucket.put("m/1/large", content)
    bucket.limit = 120_000
    assert serve().grpc.y("m", floats(1)) == [2]
    assert [path.read_bytes() == content for path in (tmp_path / "copies").glob("**/large")] == [
        True
    ]


@exceeds("A model's objects in storage")
def test_too_many_objects_or_a_silent_store_fail_the_load(start):
    is_over, asked = threading.Event(), []

    class Store(http.server.BaseHTTPRequestHandler):
        """A mock object store.

        Its model "many" has 100,001 objects, and "silent" has one that never arrives.
        """

        def do_GET(self):
            if "list-type" not in self.path:
                asked.append(self.path)
                return is_over.wait(WAIT_SECONDS)
            fields = "<Size>1</Size><LastModified>2026-01-01T00:00:00Z</LastModified>"
            name, count = ("many", 100_001) if "many" in self.path else ("silent", 1)
            entries = [
                f"<Contents><Key>{name}/{at}</Key>{fields}</Contents>" for at in range(count)
            ]
            if "delimiter" in self.path:
                folder = "<CommonPrefixes><Prefix>{}/</Prefix></CommonPrefixes>"
                entries = map(folder.format, ["many", "silent"])
            page = f"<ListBucketResult>{''.join(entries)}</ListBucketResult>".encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(page)))
            self.end_headers()
            self.wfile.write(page)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Store) as store:
        threading.Thread(target=store.serve_forever, args=[0.01]).start()
        try:
            url = f"s3://127.0.0.1:{store.server_port}/bucket"
            for name, seconds, words in [
                ("many", 30, "at most 100000"),
                ("silent", 1, "timed out"),
            ]:
                env = ENV | {"AWS_READ_TIMEOUT": f"{seconds}s"}
                server = start("--model-control-mode=explicit", repository=url, env=env)
                with pytest.raises(InferenceServerException, match=words):
                    server.grpc.load_model(name)
            assert len(asked) == 5
        finally:
            is_over.set()
            store.shutdown()


def test_wrong_credentials_stop_the_start_and_stay_out_of_the_log(serve, bucket):
    bucket.put_model("m", 2)
    server = serve("--log-verbose=2", more={"AWS_SECRET_ACCESS_KEY": "hidden-too"}, wait=False)
    assert server.process.wait(60) == 1
    assert ("the credentials" in server.log(), "hidden" in server.log()) == (True, False)
