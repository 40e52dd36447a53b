"""Tests the client over NATS, and connections to a NATS that needs credentials or TLS."""

import base64
import binascii
import contextlib
import json
import re
import select
import shutil
import socket
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from certificates import certificate
from clusters import await_workers, complete, frozen, metric, write_llm
from harness import (
    DESPINA,
    UNBATCHED,
    despina,
    eventually,
    free_ports,
    identity,
    json_body,
    times,
    write_model,
)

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
    return "".join(
        response["outputs"][0]["data"][0] for response in responses if response["outputs"]
    )


@pytest.mark.parametrize("gateways", [0, 1])
def test_the_client_lists_and_calls_models_by_name_and_version(cluster, tmp_path, gateways):
    write_llm(cluster.repository)
    write_model(cluster.repository, "times", times(1), UNBATCHED)
    write_model(tmp_path / "other", "times", times(2), UNBATCHED, version=2)
    worker = cluster.worker("a")
    cluster.worker("b", repository=tmp_path / "other")
    gateways, url = [cluster.gateway() for _ in range(gateways)], cluster.nats.url
    listed = json.loads(despina("models", f"--url={url}", "--json").stdout)
    assert [(model["name"], model["version"]) for model in listed] == [
        ("m", 1),
        ("times", 1),
        ("times", 2),
    ]
    for flags, factor in [([], 2), (["--model-version=1"], 1)]:
        assert infer(url, "times", "X=[3]", *flags)[0]["outputs"][0]["data"] == [3 * factor]
    arguments = [*STREAM, "--parameter=max_tokens=1500", "--parameter=logprobs=20"]
    arguments.append("return_logprobs=true")
    assert text(infer(url, *arguments)) == text(infer(worker.address["gRPC"], *arguments))
    large = np.arange(16 << 20, dtype=np.float32)
    np.save(tmp_path / "x.npy", large)
    infer(url, "times", f"X={tmp_path}/x.npy", f"--output-dir={tmp_path}")
    assert np.array_equal(np.load(tmp_path / "Y.npy"), 2 * large)
    assert [member.metric("request_success", "times") for member in gateways] == [3] * len(gateways)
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


def three_servers(cluster):
    routes = [f"nats://127.0.0.1:{port}" for port in free_ports(3)]
    flags = ["-m", "-1", "--cluster_name", "c", "--routes", ",".join(routes), "--cluster"]
    return [
        cluster.other_nats("--name", f"n{at}", *flags, route) for at, route in enumerate(routes)
    ]


def replicas(node):
    """Returns the configured number of replicas of each JetStream stream on a NATS server."""
    address = re.search(r"http monitor on (\S+)", node.log.read_text())[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{address}/jsz?streams=1&config=1") as page:
        accounts = json.load(page).get("account_details", [])
    streams = [stream for account in accounts for stream in account.get("stream_detail", [])]
    return [stream["config"]["num_replicas"] for stream in streams]


def test_buckets_that_are_made_while_a_server_is_down_get_their_replicas_later(cluster):
    write_model(cluster.repository, "m", identity(), UNBATCHED)
    *nodes, late = three_servers(cluster)
    late.close()
    cluster.worker("a", url=",".join(node.url for node in nodes))
    eventually(lambda: [count for node in nodes for count in replicas(node)] == [1, 1])
    late.start()
    eventually(lambda: replicas(late) == [3, 3])


def configured(cluster, config, **options):
    path = cluster.folder / f"{len(config)}.conf"
    path.write_text(config)
    return cluster.other_nats("-c", path, **options)


def assert_cluster_works(cluster, url):
    write_model(cluster.repository, "m", identity(), UNBATCHED)
    cluster.worker("a", url=url)
    assert cluster.gateway(url=url).post("m", json_body([1]))[0] == 200
    assert infer(url, "m", "X=[1]")


@pytest.mark.parametrize("domain", ["", "hub"])
def test_a_leaf_node_may_use_its_hubs_jetstream(cluster, domain):
    default = f'default_js_domain {{ "$G": "{domain}" }}'
    own = f"jetstream {{ domain: {domain} }}" if domain else default
    hub = configured(cluster, f'leafnodes {{ listen: "127.0.0.1:-1" }}\n{own}')
    address = re.search(r"leafnode connections on (\S+)", hub.log.read_text())[1]
    config = f'leafnodes {{ remotes [{{ url: "nats://{address}" }}] }}\n{default}'
    assert_cluster_works(cluster, configured(cluster, config, jetstream=False).url)


@pytest.mark.parametrize("memory", ["1MB", "0"])
def test_an_account_may_demand_sizes_and_allow_no_memory(cluster, memory):
    limits = f"max_bytes_required: true, max_mem: {memory}, max_file: 8MB"
    config = f"""accounts {{
        A {{ users [{{ user: a, password: p }}], jetstream {{ {limits} }} }}
        B {{ users [{{ user: b, password: p }}] }} }}"""
    url = configured(cluster, config).url
    assert_cluster_works(cluster, url.replace("//", "//a:p@"))
    denied = cluster.gateway(url=url.replace("//", "//b:p@"), wait=False)
    assert (denied.process.wait(60), "for the account" in denied.log()) == (1, True)


def test_a_worker_is_found_though_its_models_names_do_not_fit_into_a_message(cluster):
    names = [letter * 200 for letter in "abcdefghijkl"]
    for name in names:
        write_model(cluster.repository, name, identity(), UNBATCHED)
    cluster.nats = configured(cluster, "max_payload: 2048")
    cluster.worker("a")
    await_workers(cluster.gateway(), 1, names[-1])


def test_a_gateway_that_starts_on_an_emptied_nats_waits_for_its_workers(cluster):
    write_model(cluster.repository, "m", identity(), UNBATCHED)
    worker = cluster.worker("a")
    with frozen(worker):
        cluster.nats.close()
        shutil.rmtree(cluster.nats.store)
        cluster.nats.start()
        gateway = cluster.gateway(wait=False)
        eventually(lambda: "waiting 3s for workers" in gateway.log())
    assert gateway.wait_until_listening().post("m", json_body([1]))[0] == 200


def test_a_model_whose_worker_cannot_be_asked_is_unavailable_and_not_unknown(cluster):
    write_model(cluster.repository, "m", identity(), UNBATCHED)
    with frozen(cluster.worker("a")):
        gateway = cluster.gateway()
        assert [gateway.post(name, json_body([1]))[0] for name in ("m", "other")] == [503, 404]
    await_workers(gateway, 1)


def test_members_join_and_are_found_whichever_of_three_nats_servers_is_lost(cluster):
    write_model(cluster.repository, "m", identity(), UNBATCHED)
    nodes = three_servers(cluster)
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
            assert infer(url, *STREAM, *[flag.replace("nats-ca-", "ca-") for flag in flags])
        members.append(cluster.gateway(url=nats.url, wait=False))
        assert (members[2].process.wait(20), words in members[2].log()) == (1, True)
        assert not any("hid" in member.log() for member in members)


def nkey():
    """Returns a NATS user's seed and public key, in NATS's encoding."""
    pair = subprocess.check_output(
        ["openssl", "genpkey", "-algorithm", "ed25519", "-outform", "DER"]
    )
    command = ["openssl", "pkey", "-inform", "DER", "-pubout", "-outform", "DER"]
    public = subprocess.check_output(command, input=pair)

    def encode(raw):
        checked = raw + binascii.crc_hqx(raw, 0).to_bytes(2, "little")
        return base64.b32encode(checked).decode().rstrip("=")

    return encode(b"\x95\x00" + pair[-32:]), encode(b"\xa0" + public[-32:])
