"""Tests OpenTelemetry traces, and request ids in the log."""

import http.server
import json
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from certificates import certificate, issue, key
from clusters import await_workers, write_llm
from harness import UNBATCHED, eventually, floats, identity, json_body, write_model
from limits import exceeds
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc
from pythons import parameter, reported, write_config, write_ensemble, write_python

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
PARENT = {"traceparent": f"00-{TRACE}-{CALLER}-01", "tracestate": "ours=1"}
PASS_ON = """
def answer(self, request):
    call("echo", read(request), trace=request.trace()).exec()
    return report(request.trace().get_context())
"""


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, _=None):
        for batch in request.resource_spans:
            service = attributes(batch.resource)["service.name"]
            self.spans += [(service, span) for scope in batch.scope_spans for span in scope.spans]
        return otlp.ExportTraceServiceResponse()

    def tree(self, parent=CALLER):
        """Describes a span's children in order of starting, each with its children in brackets."""
        spans = [
            span
            for _, span in self.spans
            if (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, parent)
        ]
        spans.sort(
            key=lambda span: (
                span.name not in ("queue", "compute"),
                span.start_time_unix_nano,
                span.name != "queue",
            )
        )
        shown = (
            f"{span.name.rpartition('/')[2]}({self.tree(span.span_id.hex())})" for span in spans
        )
        return " ".join(shown).replace("()", "").replace("queue compute", "*")

    def expect(self, tree):
        try:
            eventually(lambda: self.tree() == tree, 20)
        finally:
            assert self.tree() == tree


def attributes(owner):
    return {
        attribute.key: attribute.value.string_value or attribute.value.int_value
        for attribute in owner.attributes
    }


@pytest.fixture
def collector(repository):
    write_model(repository, "echo", identity(), UNBATCHED)
    collector = Collector()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["content-length"]))
            collector.Export(otlp.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    collector.handler = Handler
    rpc = grpc.server(ThreadPoolExecutor(2))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, rpc)
    collector.grpc_url = f"http://127.0.0.1:{rpc.add_insecure_port('127.0.0.1:0')}"
    rpc.start()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as web:
        threading.Thread(target=web.serve_forever, args=[0.02]).start()
        collector.url = f"http://127.0.0.1:{web.server_port}"
        settings = ["mode=opentelemetry", "level=TIMESTAMPS", "opentelemetry,bsp_schedule_delay=20"]
        settings += [f"opentelemetry,url={collector.url}/v1/traces"]
        collector.flags = [f"--trace-config={setting}" for setting in settings]
        yield collector
        web.shutdown()
    rpc.stop(0)


def test_a_trace_goes_through_an_ensemble_python_and_a_remote_model(
    start, repository, collector, tmp_path
):
    write_model(tmp_path / "far", "echo", identity(), UNBATCHED)
    url = start(*collector.flags, repository=tmp_path / "far").address["gRPC"]
    write_config(
        repository, "far", f'backend: "remote" {parameter("url", url)} {parameter("model", "echo")}'
    )
    write_python(repository, "py", PASS_ON, outputs="JSON")
    write_ensemble(repository, "all", ["far X > Y=T", "py X=T > JSON"], outputs="JSON")
    server = start(*collector.flags)
    context = json.loads(reported(server.http.infer("all", {"X": floats(1)}, headers=dict(PARENT))))
    collector.expect("infer(all(* far(* ModelInfer(echo(*))) py(* echo(*))))")
    [python] = [span for _, span in collector.spans if span.name == "py"]
    assert context == PARENT | {"traceparent": f"00-{TRACE}-{python.span_id.hex()}-01"}
    assert reported(server.grpc.infer("all", {"X": floats(1)})) is None


def test_one_trace_spans_gateway_prefill_and_decode(cluster, collector):
    write_llm(cluster.repository)
    for role in ("prefill", "decode"):
        cluster.worker(role, f"--id={role}", "--log-format=json", *collector.flags, role=role)
    gateway = cluster.gateway("--id=gateway", *collector.flags)
    await_workers(gateway, 2)
    body = {
        "model": "m",
        "prompt": list(range(250)),
        "max_tokens": 5,
        "stream": True,
        "ignore_eos": True,
    }
    assert (
        gateway.request("POST", "/v1/completions", body, PARENT | {"x-request-id": "r-1"})[0] == 200
    )
    collector.expect("completions(m(* prefill(Call(m(*))) decode(Call(pull KV m(*)))))")
    assert {service for service, _ in collector.spans} == {"gateway", "prefill", "decode"}
    assert not [
        span for _, span in collector.spans if span.status.code == span.status.STATUS_CODE_ERROR
    ]
    assert all('"request_id":"r-1"' in worker.log() for worker in cluster.members[:2])


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_the_standard_variables_suffice_and_a_stopping_server_sends_the_rest(
    start, collector, protocol
):
    url = collector.grpc_url if protocol == "grpc" else collector.url
    env = {
        "EXPORTER_OTLP_ENDPOINT": url,
        "EXPORTER_OTLP_PROTOCOL": protocol,
        "SERVICE_NAME": "ours",
    }
    server = start(env={f"OTEL_{key}": value for key, value in env.items()})
    server.grpc.y("echo", floats(1), request_id="good")
    server.post("echo", json_body([1], "INT8", id="bad"))
    server.post("echo", json_body([1]), {"traceparent": f"00-{TRACE}-{CALLER}-00"})
    server.http.is_server_ready()
    server.process.terminate()
    assert server.process.wait(60) == 0
    assert {service for service, _ in collector.spans} == {"ours"}
    models = {
        attributes(span)["request_id"]: span.status.message
        for _, span in collector.spans
        if span.name == "echo"
    }
    assert (set(models), models["good"], "INT8" in models["bad"]) == ({"good", "bad"}, "", True)
    roots = [span for _, span in collector.spans if not span.parent_span_id]
    assert sorted(root.name for root in roots) == [
        "POST /v2/models/echo/infer",
        "inference.GRPCInferenceService/ModelInfer",
    ]


@pytest.fixture
def secure_urls(collector, tmp_path):
    """Provides the collector's URL for each protocol, on ports that require mutual TLS."""
    authority = certificate(tmp_path, "ca")
    own = issue(authority, "own")
    rpc = grpc.server(ThreadPoolExecutor(2))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, rpc)
    pair = (key(own).read_bytes(), own.read_bytes())
    credentials = grpc.ssl_server_credentials([pair], authority.read_bytes(), True)
    port = rpc.add_secure_port("127.0.0.1:0", credentials)
    rpc.start()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(own, key(own))
    context.load_verify_locations(authority)
    context.verify_mode = ssl.CERT_REQUIRED
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), collector.handler) as web:
        web.socket = context.wrap_socket(web.socket, server_side=True)
        threading.Thread(target=web.serve_forever, args=[0.02]).start()
        yield {
            "grpc": f"https://127.0.0.1:{port}",
            "http/protobuf": f"https://127.0.0.1:{web.server_port}",
        }
        web.shutdown()
    rpc.stop(0)


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_a_collector_is_reached_over_tls_only_if_it_is_trusted(
    start, collector, secure_urls, tmp_path, protocol
):
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": secure_urls[protocol],
        "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE": f"{tmp_path}/own",
        "OTEL_EXPORTER_OTLP_TRACES_CLIENT_KEY": f"{tmp_path}/own.key",
        "OTEL_BSP_SCHEDULE_DELAY": "20",
    }
    stranger = certificate(tmp_path, "stranger")
    for service, trust in [
        ("system", {"SSL_CERT_FILE": f"{tmp_path}/ca"}),
        ("named", {"OTEL_EXPORTER_OTLP_CERTIFICATE": f"{tmp_path}/ca"}),
        ("wary", {"OTEL_EXPORTER_OTLP_CERTIFICATE": str(stranger)}),
    ]:
        server = start(f"--id={service}", env=env | trust)
        server.grpc.y("echo", floats(1))
        if service == "wary":
            eventually(lambda server=server: "ExportError" in server.log())
    eventually(lambda: {service for service, _ in collector.spans} == {"system", "named"})
    broken = start(env=env | {"OTEL_EXPORTER_OTLP_CERTIFICATE": f"{tmp_path}/own.key"})
    assert "OTEL_EXPORTER_OTLP_CERTIFICATE: it does not hold certificates" in broken.log()


@exceeds("Spans waiting to be exported")
def test_spans_that_a_collector_does_not_take_are_dropped(start, repository):
    write_model(repository, "echo", identity(), UNBATCHED)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        server = start(env={"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_BSP_MAX_QUEUE_SIZE": "8"})
        assert [server.grpc.y("echo", floats(x)) for x in range(20)] == list(range(20))
        eventually(lambda: "SpanDroppingStarted" in server.log())


def test_a_file_gets_what_the_settings_pick_also_from_a_stream(start, repository, tmp_path):
    write_model(repository, "echo", identity(), UNBATCHED)
    server = start(f"--trace-file={tmp_path}/t.json", "--trace-rate=2")
    server.grpc.y("echo", floats(1), request_id="off")
    server.grpc.update_trace_settings("echo", {"trace_level": ["TIMESTAMPS"], "trace_count": "2"})
    for number in range(8):
        server.stream("echo", {"X": floats(1)}, request_id=str(number))
    assert server.request("POST", "/v2/trace/setting", {"trace_file": "/tmp/x"})[0] == 501
    server.process.terminate()
    server.process.wait(60)
    lines = map(json.loads, (tmp_path / "t.json").read_text().splitlines())
    spans = [span for line in lines for span in line["resourceSpans"][0]["scopeSpans"][0]["spans"]]
    values = [
        attribute
        for span in spans
        for attribute in span["attributes"]
        if attribute["key"] == "request_id"
    ]
    assert [attribute["value"]["stringValue"] for attribute in values] == ["1", "3"]


def test_a_collector_that_fails_costs_only_a_line_in_the_log(start, collector):
    server = start(*collector.flags, f"--trace-config=opentelemetry,url={collector.grpc_url}")
    assert server.post("echo", json_body([1]), PARENT)[0] == 200
    eventually(lambda: "ExportError" in server.log())


def test_json_logs_name_each_request(start, repository, tmp_path):
    write_model(repository, "echo", identity(), UNBATCHED)
    server = start("--log-format=json", f"--log-file={tmp_path}/log", "--log-verbose=1")
    connection = server.connect()
    connection.request("POST", "/v2/models/none/infer?key=secret", b"{}")
    given = connection.getresponse().getheader("x-request-id")
    connection.close()
    server.grpc.y("echo", floats(1), headers={"x-request-id": 'a"b', **PARENT})
    server.grpc.is_server_live()

    def entries(request_id):
        lines = map(json.loads, (tmp_path / "log").read_text().splitlines())
        return [line for line in lines if line.get("request_id") == request_id]

    [success] = eventually(lambda: entries('a"b'))
    assert (success["status"], success["trace_id"], success["level"]) == (0, TRACE, "INFO")
    cause, call = entries(given)
    assert "is not loaded" in cause["message"]
    assert (call["message"], call["status"]) == ("POST /v2/models/none/infer", 404)
    assert "ServerLive" not in (tmp_path / "log").read_text()
