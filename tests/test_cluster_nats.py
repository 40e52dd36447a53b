"""The client over NATS, and NATS's own credentials and TLS."""

import base64
import binascii
import contextlib
import json
import select
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from certificates import certificate
from clusters import await_workers, complete, frozen, metric, write_llm
from harness import DESPINA, UNBATCHED, despina, eventually, identity, times, write_model

STREAM = ["m", "text_input=a", "stream=true", "--parameter=ignore_eos=true", "--parameter=seed=1"]


def infer(url, *arguments):
    result = despina("infer", f"--url={url}", *arguments)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def refusal(url, *arguments):
    result = despina("infer", f"--url={url}", *arguments)
    assert result.returncode == 1, result.stdout[-200:]
    return result.stderr


def text(responses):
    return "".join(it["outputs"][0]["data"][0] for it in responses if it["outputs"])


@pytest.mark.parametrize("gateways", [0, 1])
def test_the_client_lists_and_calls_models_by_name_and_version(cluster, tmp_path, gateways):
    write_llm(cluster.repository)
    write_model(cluster.repository, "times", times(1), UNBATCHED)
    write_model(tmp_path / "other", "times", times(2), UNBATCHED, version=2)
    worker = cluster.worker("a")
    cluster.worker("b", repository=tmp_path / "other")
    gateways, url = [cluster.gateway() for _ in range(gateways)], cluster.nats.url
    listed = json.loads(despina("models", f"--url={url}", "--json").stdout)
    assert [(it["name"], it["version"]) for it in listed] == [("m", 1), ("times", 1), ("times", 2)]
    for flags, factor in [([], 2), (["--model-version=1"], 1)]:
        assert infer(url, "times", "X=[3]", *flags)[0]["outputs"][0]["data"] == [3 * factor]
    arguments = [*STREAM, "--parameter=max_tokens=1500", "--parameter=logprobs=20"]
    arguments.append("return_logprobs=true")
    assert text(infer(url, *arguments)) == text(infer(worker.address["gRPC"], *arguments))
    large = np.arange(16 << 20, dtype=np.float32)
    np.save(tmp_path / "x.npy", large)
    infer(url, "times", f"X={tmp_path}/x.npy", f"--output-dir={tmp_path}")
    assert np.array_equal(np.load(tmp_path / "Y.npy"), 2 * large)
    assert [it.metric("request_success", "times") for it in gateways] == [3] * len(gateways)
    assert "'absent' is not loaded" in refusal(url, "absent", "X=[1]")
    assert "namespace 'other'" in refusal(url, "times", "X=[1]", "--namespace=other")


def test_a_request_over_the_payload_limit_goes_another_way_or_is_refused_by_size(cluster, tmp_path):
    (tmp_path / "small.conf").write_text("max_payload: 16384")
    cluster.nats = cluster.other_nats("-c", tmp_path / "small.conf")
    write_model(cluster.repository, "m", identity(), UNBATCHED)
    cluster.worker("a", "--api-key=k", "--cluster-secret=s")
    ask = [cluster.nats.url, "--api-key=k", "m"]
    assert infer(*ask, f"X={[1] * 20_000}")[0]["outputs"][0]["data"] == [1] * 20_000
    assert "over the limit of 16384" in refusal(*ask, "X=[1]", f"--parameter=a={'a' * 20_000}")
    assert "API key" in refusal(cluster.nats.url, "m", "X=[1]")


def test_a_lost_reply_is_an_error(cluster):
    write_llm(cluster.repository)
    cluster.worker("a")

    def drop_one(listener):
        near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", cluster.nats.port))
        with near, far, contextlib.suppress(ConnectionError):
            unsent, is_dropped = b"", False
            while data := (source := select.select([near, far], [], [])[0][0]).recv(1 << 16):
                if source is near:
                    far.sendall(data)
                    continue
                unsent += data
                while (end := unsent.find(b"\r\n") + 2) > 1:
                    if unsent.startswith((b"MSG", b"HMSG")):
                        end += int(unsent[:end].split()[-1]) + 2
                    if end > len(unsent):
                        break
                    whole, unsent = unsent[:end], unsent[end:]
                    if b"triton_final_response" in whole and not is_dropped:
                        is_dropped = True
                    else:
                        near.sendall(whole)

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        pool.submit(drop_one, listener)
        url = f"nats://127.0.0.1:{listener.getsockname()[1]}"
        assert "NATS lost a part of the response" in refusal(url, *STREAM)


def test_each_side_of_a_call_notices_when_the_other_has_gone(cluster):
    write_llm(cluster.repository, context=65536)
    workers = [cluster.worker(name) for name in "ab"]
    command = [DESPINA, "infer", f"--url={cluster.nats.url}", *STREAM]
    command.append("--parameter=max_tokens=60000")

    def running():
        return [worker for worker in workers if metric(worker, "llm_requests_running")]

    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as client:
        eventually(running)
        client.kill()
    eventually(lambda: not running(), 15)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as client:
        (busy,) = eventually(running)
        with frozen(busy):
            assert b"fell silent" in client.communicate(timeout=20)[1]
    busy.close()
    assert all(infer(cluster.nats.url, *STREAM) for _ in range(4))


def test_members_join_and_are_found_whichever_of_three_nats_servers_is_lost(cluster):
    write_model(cluster.repository, "m", identity(), UNBATCHED)
    with contextlib.ExitStack() as stack:
        ports = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for _ in range(3)
        ]
    routes = [f"nats://127.0.0.1:{port}" for port in ports]
    flags = ["--cluster_name", "c", "--routes", ",".join(routes), "--cluster"]
    nodes = [
        cluster.other_nats("--name", f"n{at}", *flags, route) for at, route in enumerate(routes)
    ]
    url = ",".join(node.url for node in nodes)
    cluster.worker("a", url=url)
    for node in nodes:
        node.close()
        await_workers(cluster.gateway(url=url), 1)
        eventually(lambda: despina("infer", f"--url={url}", "m", "X=[1]").returncode == 0)
        node.start()
        eventually(lambda node=node: "leader" in node.log.read_text())


def test_passwords_tokens_keys_and_tls(cluster, tmp_path):
    write_llm(cluster.repository)
    authority = certificate(tmp_path, "ca")
    signed = ["-CA", "ca", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    own = certificate(tmp_path, "own", *signed, "-addext", "subjectAltName=IP:127.0.0.1")
    tls = ["--tls", "--tlscert", own, "--tlskey", f"{own}.key"]
    trust = f"--nats-ca-certificate={authority}"
    shown = [f"--nats-certificate={own}", f"--nats-private-key={own}.key"]
    seed, public = nkey()
    (tmp_path / "seed").write_text(seed + "\n")
    (tmp_path / "keys.conf").write_text(f"authorization {{ users = [{{nkey: {public}}}] }}")
    for nats_flags, start, flags, words in [
        (["--user", "u", "--pass", "hid@den"], "nats://u:hid%40den@", [], "USER:PASSWORD@"),
        (["--auth", "hidden"], "nats://hidden@", [], "TOKEN@"),
        (
            ["-c", tmp_path / "keys.conf"],
            "nats://",
            [f"--nats-credentials={tmp_path}/seed"],
            "cred",
        ),
        (tls, "tls://", [trust], "certificate"),
        (
            [*tls, "--tlsverify", "--tlscacert", authority],
            "nats://",
            [trust, *shown],
            "certificate",
        ),
    ]:
        nats = cluster.other_nats(*nats_flags)
        url = nats.url.replace("nats://", start)
        members = [cluster.worker("a", *flags, url=url), cluster.gateway(*flags, url=url)]
        await_workers(members[1], 1)
        assert complete(members[1], "a")[0] == "a"
        if shown[0] not in flags:
            assert infer(url, *STREAM, *[it.replace("nats-ca-", "ca-") for it in flags])
        members.append(cluster.gateway(url=nats.url, wait=False))
        assert (members[2].process.wait(20), words in members[2].log()) == (1, True)
        assert not any("hid" in member.log() for member in members)


def nkey():
    """A user's seed and public key, in NATS's encoding."""
    pair = subprocess.check_output(
        ["openssl", "genpkey", "-algorithm", "ed25519", "-outform", "DER"]
    )
    command = ["openssl", "pkey", "-inform", "DER", "-pubout", "-outform", "DER"]
    public = subprocess.check_output(command, input=pair)

    def encode(raw):
        checked = raw + binascii.crc_hqx(raw, 0).to_bytes(2, "little")
        return base64.b32encode(checked).decode().rstrip("=")

    return encode(b"\x95\x00" + pair[-32:]), encode(b"\xa0" + public[-32:])
