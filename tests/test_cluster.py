"""Tests a cluster's membership and routing, and each kind of model through a gateway."""

import json
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from clusters import HEADER, await_workers, complete, metric, post, write_llm
from encoders import TEXTS, write_encoder
from harness import (
    GATED,
    ONE_INSTANCE,
    UNBATCHED,
    despina,
    eventually,
    floats,
    identity,
    json_body,
    message,
    times,
    write_model,
)
from llms import user
from pythons import parameter, write_ensemble, write_python
from tritonclient.grpc import service_pb2_grpc
from tritonclient.utils import InferenceServerException

RESHAPED = """max_batch_size: 0
input { name: "X" data_type: TYPE_FP32 dims: [1, 3] reshape { shape: 3 } }
output { name: "Y" data_type: TYPE_FP32 dims: 3 label_filename: "labels" }"""


def text(seed, length):
    return "".join(random.Random(seed).choices("abcdefgh", k=length))


def names(gateway):
    return {
        entry["name"]
        for entry in gateway.http.get_model_repository_index()
        if entry["state"] == "READY"
    }


def test_a_gateway_serves_every_kind_of_model_as_its_worker_does(cluster, repository):
    gateway = cluster.gateway()
    assert (gateway.http.is_server_ready(), names(gateway)) == (True, set())
    write_llm(repository)
    write_encoder(repository / "embed/1", "mpnet")
    (write_model(repository, "same", identity(), RESHAPED) / "labels").write_text("a\nb\nc\n")
    for version in (1, 2):
        write_model(
            repository, "times", times(version), UNBATCHED + "version_policy { all {} }", version
        )
    worker = cluster.worker("a")
    eventually(lambda: names(gateway) == {"m", "embed", "same", "times"})

    def answers(server):
        top = [server.grpc.module.InferRequestedOutput("Y", class_count=1)]
        chat = {"model": "m", "messages": user("a"), "seed": 1, "n": 2, "max_tokens": 9}
        prompt = {"text_input": np.array(["é"], object), "seed": np.uint64([3])}
        return [
            server.http.get_model_config("same"),
            server.http.get_model_metadata("times"),
            server.grpc.y("same", floats([1, 3, 2]), outputs=top).tolist(),
            [
                server.http.y("times", floats(2), model_version=version).tolist()
                for version in ("1", "")
            ],
            server.post("times", json_body([1], "INT32")),
            server.call("/v1/embeddings", {"model": "embed", "input": TEXTS[:2]}),
            server.call("/v1/chat/completions", chat)[1]["choices"],
            server.call("/v1/chat/completions", chat | {"max_tokens": 9999}),
            server.call("/v2/models/m/generate", {"text_input": "a", "parameters": {"seed": 1}}),
            server.stream("m", prompt),
            [
                model["max_model_len"]
                for model in json.loads(server.request("GET", "/v1/models")[1])["data"]
            ],
        ]

    assert answers(gateway) == answers(worker)
    region = gateway.region(16)
    inputs = [region.input(gateway.grpc, "X", floats(1, 2))]
    gateway.grpc.infer("times", inputs, outputs=[region.output(gateway.grpc, "Y", 8, 8)])
    assert region.read(2, 8).tolist() == [2, 4]
    large = np.arange(16 << 20, dtype=np.float32)
    assert np.array_equal(gateway.grpc.y("times", large), 2 * large)


def test_a_new_gateway_finds_every_model_before_it_is_ready(cluster, repository, tmp_path):
    write_llm(repository)
    write_model(tmp_path / "other", "same", identity(), UNBATCHED)
    cluster.worker("a")
    other = cluster.worker("b", repository=tmp_path / "other")
    cluster.worker("c", "--namespace=apart")
    for _ in range(2):
        gateway = cluster.gateway()
        assert (names(gateway), metric(gateway, "cluster_workers")) == ({"m", "same"}, 1)
        assert all(map(gateway.grpc.is_model_ready, ["m", "same"]))
    other.process.kill()
    eventually(lambda: names(gateway) == {"m"})
    status, answer = gateway.post("same", json_body([1]))
    assert (status, "no healthy worker" in answer["error"]) == (503, True)
    assert not gateway.grpc.is_model_ready("same")


def test_the_header_names_a_worker_and_picks_one(cluster, repository):
    write_llm(repository)
    write_model(repository, "same", identity(), UNBATCHED)
    write_encoder(repository / "embed/1", "mpnet")
    workers = {name: cluster.worker(name) for name in "ab"}
    gateway = cluster.gateway("--router=round-robin")
    assert [complete(gateway, "a")[0] for _ in range(4)] in (list("abab"), list("baba"))
    with grpc.insecure_channel(gateway.address["gRPC"]) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        for name in "aab":
            for path, body in [
                ("/v1/completions", {"model": "m", "prompt": "a", "stream": True}),
                ("/v1/embeddings", {"model": "embed", "input": "a"}),
                ("/v2/models/same/infer", json_body([1])),
            ]:
                assert post(gateway, path, body, name)[:2] == (200, name)
            request, pin = message("same", {"X": floats(1)}), [(HEADER, name)]
            assert pin[0] in stub.ModelInfer.with_call(request, metadata=pin)[1].initial_metadata()
            stream = stub.ModelStreamInfer(iter([request]), metadata=pin)
            assert (len(list(stream)), pin[0] in stream.trailing_metadata()) == (1, True)
    assert [worker.metric("request_success", "same") for worker in workers.values()] == [6, 3]
    status, _, response = post(gateway, "/v1/completions", {"model": "m", "prompt": "a"}, "z")
    assert (status, b"its workers are" in response.read()) == (404, True)


def test_a_prompt_goes_where_its_prefix_is_cached_even_from_a_new_gateway(cluster, repository):
    write_llm(repository)
    workers = [cluster.worker(name, "--kv-cache-memory-bytes=2M") for name in "abc"]
    gateway = cluster.gateway()
    homes = [complete(gateway, "common " * 9 + text(at, 300))[0] for at in range(6)]
    assert sorted(homes) == list("aabbcc")
    for asked in (gateway, cluster.gateway()):
        for at, home in enumerate(homes):
            worker, answer = complete(asked, "common " * 9 + text(at, 300) + "more")
            assert (worker, answer["usage"]["prompt_tokens_details"]["cached_tokens"]) == (
                home,
                352,
            )
    salted = [complete(gateway, text(0, 300), cache_salt=f"{at}")[0] for at in range(6)]
    assert len(set(salted)) == 3
    # Evictions reach the index too, so it never has more than the workers can hold.
    capacity = (
        sum(int(worker.log().split("KV memory for ")[1].split()[0]) for worker in workers) // 16
    )
    for at in range(capacity // 60):
        complete(gateway, text(100 + at, 1900))
    eventually(lambda: 0.9 * capacity < metric(gateway, "cluster_indexed_blocks") <= capacity)


def test_unrelated_prompts_are_shared_evenly_among_five_decode_workers(cluster, repository):
    write_llm(repository)
    for name in "abcde":
        cluster.worker(name, role="decode")
    gateway = cluster.gateway()

    def send(at):
        return complete(gateway, "common " * 9 + text(at, 100), max_tokens=30, ignore_eos=True)[0]

    with ThreadPoolExecutor(256) as pool:
        homes = list(pool.map(send, range(256)))
    assert min(map(homes.count, "abcde")) > 30


def test_other_models_avoid_a_busy_worker_whichever_gateway_made_it_so(cluster, repository):
    write_model(repository, "m", GATED, ONE_INSTANCE)
    for name in "ab":
        cluster.worker(name, "--max-queue-size=1", "--exit-timeout-secs=0")
    gateways, body = [cluster.gateway() for _ in range(2)], json_body([0], shape=[1, 1])
    with ThreadPoolExecutor() as pool:
        pool.submit(post, gateways[0], "/v2/models/m/infer", json_body([1], shape=[1, 1]), "a")
        eventually(lambda: metric(gateways[0], "cluster_requests") and not gateways[0].pending("m"))
        for gateway in gateways:
            # A gateway hears of another gateway's load a few milliseconds late.
            time.sleep(0.3)
            assert {post(gateway, "/v2/models/m/infer", body)[1] for _ in range(10)} == {"b"}
        gateways[0].process.kill()


def test_a_stream_that_every_worker_refuses_gets_a_status(cluster, repository):
    write_llm(repository)
    cluster.worker("a", "--max-queue-size=1", "--max-num-seqs=1")
    gateway = cluster.gateway()
    body = {"model": "m", "prompt": "a", "max_tokens": 2000, "n": 64, "ignore_eos": True}
    body |= {"stream": True}
    # Once the request has a token, it has left the queue.
    assert post(gateway, "/v1/completions", body)[2].readline().startswith(b"data: ")
    queued, refused = [post(gateway, "/v1/completions", body) for _ in range(2)]
    assert (queued[0], refused[0]) == (200, 503)
    assert b"queue is full" in refused[2].read()
    cluster.worker("b")
    await_workers(gateway, 2)
    assert [post(gateway, "/v1/completions", body, pin)[0] for pin in ("a", None)] == [503, 200]


def test_reloads_and_a_stopping_worker_lose_no_request(cluster, repository):
    write_model(repository, "m", times(1), UNBATCHED)
    flags = ["--model-control-mode=explicit", "--load-model=m"]
    first, gateway, seen = cluster.worker("a", *flags), cluster.gateway(), []

    def keep_asking():
        client = gateway.client("grpc")
        while "enough" not in seen:
            seen.append(client.y("m", floats(1))[0])

    with ThreadPoolExecutor() as pool:
        askers = [pool.submit(keep_asking) for _ in range(3)]
        try:
            for factor, version in [(2, 1), (3, 2), (4, 2)]:
                write_model(repository, "m", times(factor), UNBATCHED, version=version)
                first.grpc.load_model("m")
                eventually(lambda factor=factor: factor in seen)
            second = cluster.worker("b", *flags)
            await_workers(gateway, 2)
            first.process.terminate()
            assert first.process.wait(20) == 0
        finally:
            seen.append("enough")
        assert [asker.result() for asker in askers] == [None] * 3
    second.grpc.unload_model("m")
    eventually(lambda: not names(gateway))
    with pytest.raises(InferenceServerException, match="no longer served"):
        gateway.grpc.y("m", floats(1))


def test_workers_with_another_template_are_not_mixed_with_the_rest(cluster, repository, tmp_path):
    write_llm(repository)
    shutil.copytree(repository, tmp_path / "other")
    (tmp_path / "other/m/1/chat_template.jinja").write_text("other")
    first = [cluster.worker("a"), cluster.worker("b", "--max-model-len=100")]
    cluster.worker("c", repository=tmp_path / "other")
    gateway = cluster.gateway("--router=round-robin")
    assert {complete(gateway, "a")[0] for _ in range(4)} == {"a", "b"}
    assert json.loads(gateway.request("GET", "/v1/models/m")[1])["max_model_len"] == 100
    assert "settings or hardware on 'c'" in gateway.log()
    for worker in first:
        worker.process.terminate()
        worker.process.wait()
    assert complete(gateway, "a" * 200)[0] == "c"


def test_only_members_with_the_secret_are_used_or_answered(cluster, repository):
    write_llm(repository)
    worker = cluster.worker("a", "--cluster-secret=right", "--api-key=for-its-own-ports")
    cluster.worker("b", "--cluster-secret=wrong")
    gateway = cluster.gateway("--cluster-secret=right", "--router=round-robin")
    eventually(lambda: "worker 'b' has another secret" in gateway.log())
    assert {complete(gateway, "a")[0] for _ in range(4)} == {"a"}
    for server, port, token, code in [
        (worker, "Data plane", "0" * 32, grpc.StatusCode.UNAUTHENTICATED),
        (worker, "Data plane", "right", grpc.StatusCode.UNAUTHENTICATED),
        (gateway, "gRPC", "right", grpc.StatusCode.UNIMPLEMENTED),
    ]:
        with grpc.insecure_channel(server.address[port]) as channel:
            call = channel.unary_stream("/despina.cluster.Worker/Export")
            assert call(b"", metadata=[("despina-token", token)], timeout=10).code() == code


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--role=gateway"], "--nats-url"),
        (["--role=gateway", "--nats-url=URL", "a/b"], "holds no models"),
        (["--role=decode", "--nats-url=URL"], "needs a model"),
        (["--nats-url=URL", "--api-key=k", "a/b"], "--cluster-secret"),
        (["--nats-url=URL", "--http-restricted-api=inference:k=v", "a/b"], "--cluster-secret"),
        (["--role=gateway", "--nats-url=URL", "--namespace=a.b"], "'a.b'"),
        (["--role=gateway", "--nats-url=URL", "--worker-name=a b"], "'a b'"),
        (["--role=gateway", "--nats-url=http://u:hidden@127.0.0.1:1"], "is not nats://"),
        (["--role=gateway", "--nats-url=PLAIN"], "--jetstream"),
    ],
)
def test_a_member_that_cannot_work_says_why(cluster, flags, words):
    plain = cluster.other_nats(jetstream=False).url
    flags = [flag.replace("URL", cluster.nats.url).replace("PLAIN", plain) for flag in flags]
    result = despina("serve", *flags, "--http-port=0", "--grpc-port=0", "--metrics-port=0")
    assert (result.returncode != 0, words in result.stderr) == (True, True), result.stderr
    assert "hidden" not in result.stderr


@pytest.mark.parametrize("change", ["weights", "parameter", "instances"])
def test_workers_stand_in_for_each_other_only_if_they_compute_the_same(cluster, tmp_path, change):
    code = """
    def initialize(self, args):
        self.add = float(json.loads(args["model_config"])["parameters"]["add"]["string_value"])
    def answer(self, request): return respond(Y=read(request) + np.float32(self.add))
    """
    calling = """
    def answer(self, request):
        return pb.InferenceResponse(call("both", read(request)).exec().output_tensors())
    """
    for name in "abc":
        own = change if name == "c" else None
        instances = f"instance_group {{ count: {1 + (own == 'instances')} }}"
        write_model(tmp_path / name, "times", times(2 + (own == "weights")), UNBATCHED + instances)
        write_python(tmp_path / name, "add", code, parameter("add", 1 + (own == "parameter")))
        write_ensemble(tmp_path / name, "both", ["times X > Y=T", "add X=T > Y"])
        write_python(tmp_path / name, "caller", calling)
        cluster.worker(name, repository=tmp_path / name)
    gateway = cluster.gateway("--router=round-robin")
    for model in ("both", "caller"):
        await_workers(gateway, 3 if change == "instances" else 2, model)
        assert {gateway.grpc.y(model, floats(5)).item() for _ in range(6)} == {11}


def test_once_a_load_has_returned_a_gateway_no_longer_reaches_the_old_model(cluster, repository):
    write_model(repository, "m", times(1), UNBATCHED)
    worker = cluster.worker("a", "--model-control-mode=explicit", "--load-model=m")
    gateway = cluster.gateway()
    for factor in range(2, 5):
        write_model(repository, "m", times(factor))
        worker.http.load_model("m")
        status, answer = gateway.post("m", json_body([1]))
        assert status == 503 or answer["outputs"][0]["data"] == [factor]
    eventually(lambda: gateway.post("m", json_body([1]))[0] == 200)
