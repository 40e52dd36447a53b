"""Tests TLS and mutual TLS, with real clients."""

import contextlib
import http.client
import shutil
import ssl

import grpc
import numpy as np
import openai
import pytest
import tritonclient.grpc
import tritonclient.http
from certificates import certificate, context, issue, key
from clusters import await_workers, complete, metric, write_llm
from harness import UNBATCHED, despina, eventually, floats, identity, write_model
from llms import write_reciter
from tritonclient.utils import InferenceServerException


@pytest.fixture
def ca(tmp_path, repository):
    write_model(repository, "echo", identity(), UNBATCHED)
    return certificate(tmp_path, "ca")


def flags(own, clients=None):
    mutual = [f"--tls-client-ca={clients}"] if clients else []
    return [f"--tls-cert={own}", f"--tls-key={key(own)}", *mutual]


def over_grpc(server, ca, own=None):
    shown = {"certificate_chain": own, "private_key": key(own)} if own else {}
    url = server.address["gRPC"]
    with tritonclient.grpc.InferenceServerClient(
        url, ssl=True, root_certificates=ca, **shown
    ) as it:
        return it.infer("echo", server.grpc.tensors({"X": floats(7)})).as_numpy("Y")[0]


@pytest.mark.parametrize("is_mutual", [False, True])
def test_real_clients_reach_every_port(start, repository, ca, is_mutual):
    write_reciter(repository / "m/1", "1abc</s>")
    server = start(*flags(issue(ca, "server"), is_mutual and ca))
    own = issue(ca, "client") if is_mutual else None
    server.tls, url = context(ca, own), f"https://{server.address['HTTP']}"
    assert over_grpc(server, ca, own) == 7
    large = np.arange(3_000_000, dtype=np.float32)
    with tritonclient.http.InferenceServerClient(
        server.address["HTTP"], ssl=True, ssl_context_factory=lambda: server.tls
    ) as client:
        assert (
            client.infer("echo", server.http.tensors({"X": large})).as_numpy("Y") == large
        ).all()
    assert server.metric("count", "echo") == 2
    transport = openai.DefaultHttpxClient(verify=server.tls)
    with openai.OpenAI(base_url=f"{url}/v1", api_key="-", http_client=transport) as client:
        chunks = client.completions.create(model="m", prompt="1", stream=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == "abc"
    ours = [f"--ca-certificate={ca}"]
    ours += [f"--certificate={own}", f"--private-key={key(own)}"] * is_mutual
    assert despina("chat", f"--url={url}", *ours, "1").stdout == "abc\n"
    assert "echo" in despina("models", f"--url=https://{server.address['gRPC']}", *ours).stdout


def test_plain_clients_and_strangers_are_turned_away(start, ca, tmp_path):
    server = start(*flags(issue(ca, "server"), ca))
    stranger = issue(certificate(tmp_path, "other"), "stranger")
    for service in ("HTTP", "Metrics"):
        server.tls = None
        status, answer = server.request("GET", "/v2/health/live", service=service)
        assert (status, b"use https://" in answer) == (400, True)
        for own in (None, stranger):
            server.tls = context(ca, own)
            with pytest.raises(ssl.SSLError):
                server.request("GET", "/v2/health/live", service=service)
    for call in (
        server.grpc.is_server_live,
        lambda: over_grpc(server, ca),
        lambda: over_grpc(server, ca, stranger),
    ):
        with pytest.raises(InferenceServerException) as caught:
            call()
        assert caught.value.status() == str(grpc.StatusCode.UNAVAILABLE)


def test_tritons_flags_secure_the_grpc_port_alone(start, ca):
    own = issue(ca, "server")
    files = [f"--grpc-server-cert={own}", f"--grpc-server-key={key(own)}", f"--grpc-root-cert={ca}"]
    assert over_grpc(start("--grpc-use-ssl=1", *files), ca) == 7
    server = start("--grpc-use-ssl-mutual=1", *files)
    assert over_grpc(server, ca, issue(ca, "client")) == 7
    assert server.http.is_server_live()
    with pytest.raises(InferenceServerException):
        over_grpc(server, ca)


def test_certificates_are_replaced_under_open_connections(start, ca, tmp_path):
    own, new_ca = issue(ca, "server"), certificate(tmp_path, "new-ca")
    server, renewed = start(*flags(own)), issue(new_ca, "renewed")

    def is_signed_by(authority):
        server.tls = context(authority)
        with contextlib.suppress(ssl.SSLCertVerificationError):
            return server.request("GET", "/v2")[0] == 200

    server.tls = context(ca)
    with contextlib.closing(server.connect()) as earlier:
        earlier.connect()
        shutil.copy(renewed, own)
        eventually(lambda: is_signed_by(ca) and "keeping the certificates" in server.log())
        shutil.copy(key(renewed), key(own))
        eventually(lambda: is_signed_by(new_ca))
        earlier.request("GET", "/v2")
        assert earlier.getresponse().status == http.client.OK
    assert over_grpc(server, new_ca) == 7


def test_a_bad_file_stops_the_start_by_name(start, ca):
    own, other = issue(ca, "server"), issue(ca, "other")
    for given, expected in [
        ([f"--tls-cert={own}", f"--tls-key={key(other)}"], "other.key are not"),
        ([f"--tls-cert={key(own)}", f"--tls-key={key(own)}"], "not hold certificates"),
        ([f"--tls-cert={own}", f"--tls-key={own}"], "not hold a private key"),
        (flags(own, key(ca)), "ca.key: it does not hold certificates"),
    ]:
        server = start(*given, wait=False)
        assert server.process.wait(60) == 1
        assert expected in server.log()


def test_members_use_mutual_tls_by_a_name_that_is_not_their_address(cluster, ca, tmp_path):
    write_llm(cluster.repository)
    members = flags(issue(ca, "member", "DNS:*.despina.test"), ca)
    prefill, decode = (cluster.worker(role, *members, role=role) for role in ("prefill", "decode"))
    gateway = cluster.gateway(*members)
    for member in (prefill, decode, gateway):
        member.tls = context(ca, issue(ca, "client"))
        member.tls.check_hostname = False
    await_workers(gateway, 2)
    assert complete(gateway, list(range(250)), max_tokens=3)[0] == "decode"
    assert metric(decode, "llm_kv_imported_tokens_total") > 0
    outsider = cluster.gateway(f"--tls-peer-ca={ca}")
    eventually(lambda: "gets no requests" in outsider.log())
    assert metric(outsider, "cluster_workers") == 0


def test_a_member_with_tls_calls_one_without_it_only_if_told_to(cluster, ca):
    cluster.worker("plain")
    own = [*flags(issue(ca, "member")), f"--tls-peer-ca={ca}"]
    strict, lenient = cluster.gateway(*own), cluster.gateway(*own, "--tls-allow-plain-peers")
    strict.tls = lenient.tls = context(ca)
    eventually(lambda: "--tls-allow-plain-peers" in strict.log())
    await_workers(lenient, 1, "echo")
    assert metric(strict, "cluster_workers", "echo") == 0


def test_a_client_on_nats_with_tls_offers_its_tensors_with_tls(cluster, ca, tmp_path):
    own = issue(ca, "member")
    cluster.nats = cluster.other_nats("--tls", "--tlscert", own, "--tlskey", key(own))
    url = cluster.nats.url.replace("nats:", "tls:")
    cluster.worker("a", *flags(own), f"--tls-peer-ca={ca}", f"--nats-ca-certificate={ca}", url=url)
    np.save(tmp_path / "large.npy", np.ones(200_000, np.float32))
    ask = ["infer", f"--url={url}", f"--ca-certificate={ca}", "echo", f"X={tmp_path}/large.npy"]
    assert "takes a certificate" in despina(*ask).stderr
    result = despina(*ask, f"--certificate={own}", f"--private-key={key(own)}")
    assert result.returncode == 0, result.stderr
