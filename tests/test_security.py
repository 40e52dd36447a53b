"""Tests kinds of API key, restricted APIs, requests from web pages, path traversal and log text."""

import base64
import io
import json
import re
import tarfile
from pathlib import Path

import grpc
import pytest
from harness import UNBATCHED, floats, graph, identity, json_body, write_model
from llms import write_reciter
from pythons import parameter, write_python
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException

FLAGS = ["--api-key=user-secret", "--admin-key=admin-secret", "--log-verbose=2", "--log-requests"]
KEYS = [None, "wrong-secret", "user-secret", "admin-secret"]
# The status that each of those keys gets, for each kind of call.
OPEN, READS, INFERS, CHANGES = "....", "uu..", "uu.f", "uuf."


def populate(repository):
    write_reciter(repository / "m/1", "1abc</s>")
    write_model(repository, "echo", identity(), UNBATCHED)


def bearer(key):
    return {"authorization": f"Bearer {key}"} if key else {}


def expected(name):
    kinds = [
        (r"health/|health\.v1|Server(Live|Ready)", OPEN),
        (r"[lL]oad|logging|trace/|LogSettings|TraceSetting", CHANGES),
        (r"(?i)/infer$|ModelInfer|StreamInfer|generate|sharedmemory|DataPlane", INFERS),
        (r"^/v1/(?!models)|^/apply|tokenize", INFERS),
    ]
    return next((kind for pattern, kind in kinds if re.search(pattern, name)), READS)


def test_every_route_takes_its_own_kind_of_key(server):
    paths = json.loads(server.request("GET", "/openapi.json", None, bearer(KEYS[2]))[1])["paths"]
    assert len(paths) > 40
    for pattern, methods in [*paths.items(), ("/ui/state", ["get"])]:
        path = pattern.format(model="none", version=1, region="none")
        # The router reads each of these as the same path.
        last = f"{path[:-1]}%{ord(path[-1]):x}"
        others = [f"/{path}/", last] if path.startswith(("/v1", "/v2")) else []
        for spelling in [path, *others, *[f"/api{path}"] * path.startswith("/v1")]:
            for method in methods:
                answers = [
                    server.request(method.upper(), spelling, None, bearer(key)) for key in KEYS
                ]
                marks = "".join({401: "u", 403: "f"}.get(status, ".") for status, _ in answers)
                assert marks == expected(pattern), spelling
                assert not any(b"there is no route" in answer for _, answer in answers), spelling
    assert "-secret" not in server.log()


def test_every_rpc_takes_its_own_kind_of_key(server):
    service = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
    methods = [f"/{service.full_name}/{method.name}" for method in service.methods]
    methods += [f"/despina.DataPlane/{name}" for name in ("Fetch", "Hold", "Release")]
    methods += [
        f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
        for version in ("v1", "v1alpha")
    ]
    marks = {grpc.StatusCode.UNAUTHENTICATED: "u", grpc.StatusCode.PERMISSION_DENIED: "f"}
    with grpc.insecure_channel(server.address["gRPC"]) as channel:
        for method in [*methods, "/grpc.health.v1.Health/Check"]:
            call = channel.unary_unary(method).future
            codes = [call(b"", 60, list(bearer(key).items())).code() for key in KEYS]
            assert "".join(marks.get(code, ".") for code in codes) == expected(method), method
    assert "-secret" not in server.log()


@pytest.mark.parametrize(("flag", "infers"), [("--api-key", 401), ("--admin-key", 200)])
def test_one_kind_of_key_alone_still_guards_loading(start, repository, flag, infers):
    populate(repository)
    server, load = (
        start(f"{flag}=k", "--model-control-mode=explicit"),
        "/v2/repository/models/echo/load",
    )
    assert [server.request("POST", load, None, bearer(key))[0] for key in (None, "k")] == [401, 200]
    assert server.post("echo", json_body([1]))[0] == infers


def test_tritons_restricted_apis(start, repository):
    populate(repository)
    rules = ["inference,health:a=x-secret", "statistics:b=y=z"]
    flags = [
        f"--{flag}={rule}"
        for flag in ("http-restricted-api", "grpc-restricted-protocol")
        for rule in rules
    ]
    server = start(*flags)
    for client, prefix, status in [
        (server.http, "", "403"),
        (server.grpc, "triton-grpc-protocol-", "UNAVAILABLE"),
    ]:
        assert client.y("echo", floats(1), headers={f"{prefix}a": "x-secret"}) == [1]
        assert client.get_inference_statistics(headers={f"{prefix}b": "y=z"})
        assert client.get_model_config("echo")
        for headers in (None, {f"{prefix}a": "x"}, {f"{prefix}b": "y=z"}):
            with pytest.raises(
                InferenceServerException, match=f"{status}.*expecting header '{prefix}a'"
            ):
                client.y("echo", floats(1), headers=headers)
    for path in ("/v2/health/live", "/v1/completions", "/ui/state"):
        assert server.request("GET", path)[0] == 403
    for rule in ("helth:a=x-secret", "a=x-secret", "health,health:a=x-secret"):
        refused = start(f"--http-restricted-api={rule}", wait=False)
        assert (refused.process.wait(60), "x-secret" in refused.log()) == (1, False)


def test_a_page_from_elsewhere_cannot_drive_a_keyless_server(start, repository):
    populate(repository)
    server = start("--cors-origin=http://app.example")
    ours, browser = server.address["HTTP"], {"User-Agent": "Mozilla/5.0"}
    for headers, get, post in [
        ({"Origin": "http://evil.example", "Content-Type": "text/plain"}, 403, 403),
        ({"Origin": "null"}, 403, 403),
        ({"Origin": "http://127.0.0.1:1", "Sec-Fetch-Site": "same-site"}, 403, 403),
        ({"Origin": "http://evil.example:80", "Host": "evil.example:80"}, 403, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document", **browser}, 403, 200),
        ({"Referer": "http://evil.example/a"}, 403, 200),
        ({"Host": "127.0.0.1.evil.example", **browser}, 403, 200),
        ({"Origin": f"http://{ours}", "Host": ours, **browser}, 200, 200),
        ({"Origin": "http://localhost:9", "Host": "localhost:9"}, 200, 200),
        ({"Origin": "http://app.example"}, 200, 200),
        ({"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}, 200, 200),
        ({"Host": "behind-a-proxy.example"}, 200, 200),
    ]:
        assert server.post("echo", json_body([1]), headers)[0] == post, headers
        assert server.request("GET", "/v2/models/echo", None, headers)[0] == get, headers
        assert server.request("GET", "/metrics", None, headers, "Metrics")[0] == get
        assert server.request("GET", "/v2/health/ready", None, headers)[0] == 200
    assert server.metric("count", "echo") == 8


def test_a_flag_that_has_lost_its_key_does_not_take_the_next_flag(start):
    server = start("--admin-key", "--api-key=x-secret", wait=False)
    assert (server.process.wait(60), "x-secret" in server.log()) == (1, False)


@pytest.mark.parametrize("flag", [["--api-key", "first"], ["--admin-key=first"]])
def test_a_second_key_after_one_flag_is_not_taken_for_a_model(start, flag):
    server = start(*flag, "x-secret==", wait=False)
    assert (server.process.wait(60), "x-secret" in server.log()) == (1, False)
    assert "repeat the flag" in server.log()


def test_the_password_of_nats_stays_out_of_the_fullest_log(cluster):
    url = cluster.other_nats("--user=u", "--pass=x-secret").url.replace("//", "//u:x-secret@")
    assert "x-secret" not in cluster.gateway("--log-verbose=2", url=url).log()


def test_no_name_file_or_archive_leaves_its_folder(start, repository, tmp_path):
    write_model(tmp_path, "outside", identity(), UNBATCHED)
    (tmp_path / "tmp").mkdir()
    folder = write_python(
        repository, "packed", config=parameter("EXECUTION_ENV_PATH", f"{tmp_path}/e.tar")
    )
    with tarfile.open(tmp_path / "e.tar", "w") as archive:
        link = tarfile.TarInfo("link")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
        archive.addfile(link)
        for name in ("../../escaped", f"{tmp_path}/escaped", "link/escaped"):
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())
    server = start("--model-control-mode=on-demand", env={"TMPDIR": str(tmp_path / "tmp")})
    for name in (
        "../outside",
        str(tmp_path / "outside"),
        "..",
        "packed/../../outside",
        folder.name,
    ):
        for call in (server.grpc.load_model, lambda name: server.grpc.y(name, floats(1))):
            with pytest.raises(InferenceServerException):
                call(name)
    content = base64.b64encode(graph(identity())).decode()
    for path in ("../../escaped", f"{tmp_path}/escaped", "1/../../../escaped"):
        body = {"parameters": {"config": "{}", f"file:{path}": content}}
        assert (
            "leaves the model's folder"
            in server.call("/v2/repository/models/x/load", body)[1]["error"]
        )
    assert not (tmp_path / "escaped").exists()


def test_a_client_cannot_register_the_servers_own_memory(start, repository):
    write_python(repository, "echo")
    server = start()
    assert server.grpc.y("echo", floats(*range(10_000)))[-1] == 9999
    pid = server.process.pid
    assert "/dev/shm" not in Path(f"/proc/{pid}/maps").read_text()
    own = [
        descriptor
        for descriptor in Path(f"/proc/{pid}/fd").iterdir()
        if "memfd:" in str(descriptor.resolve())
    ]
    assert own
    for key in (str(own[0]), f"/../..{own[0]}", f"../..{own[0]}", own[0].resolve().name):
        with pytest.raises(InferenceServerException, match="cannot open"):
            server.grpc.register_system_shared_memory("r", key, 8)


def test_text_from_a_caller_cannot_pass_for_a_line_of_the_log(start, repository):
    shout = "def answer(self, it): pb.Logger.log_warn(it.request_id()); return respond(Y=read(it))"
    write_python(repository, "m", shout)
    forged = "x\n0101 00:00:00.000000 ERROR forged\r\x1b[2J"
    for form in ("default", "json"):
        server = start(f"--log-format={form}", "--log-verbose=1")
        server.grpc.y("m", floats(1), request_id=forged)
        server.request("GET", "/v2/models/a%0A0101%20forged")
        log = server.log_path.read_bytes()
        assert b"ERROR forged" in log
        assert not re.search(rb"^0101 (00:00:00.000000|forged)|\r|\x1b", log, re.MULTILINE)
