"""One key cannot reach what another leaves in the server, and a caller cannot reach the machine."""

import base64
import json

import pytest
from clusters import await_workers
from harness import (
    UNBATCHED,
    WAIT_SECONDS,
    eventually,
    floats,
    graph,
    identity,
    json_body,
    write_model,
)
from pythons import write_python
from tritonclient.utils import InferenceServerException

KEYS = ["--api-key=a", "--api-key=b"]
A, B, ADMIN = ({"authorization": f"Bearer {key}"} for key in ("a", "b", "admin"))
# A proxy on loopback stands for a caller on another machine.
FAR = {"x-forwarded-for": "192.0.2.7"}
CACHE = "--cache-config=local,size=1000000"
CACHED = "response_cache { enable: true }\n"
EXPLICIT = ["--model-control-mode=explicit", "--load-model=echo"]


@pytest.fixture(autouse=True)
def echo(repository):
    write_model(repository, "echo", identity(), UNBATCHED + CACHED)


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_a_region_belongs_to_the_key_that_registered_it(start, protocol):
    server = start(*KEYS)
    client, (ours, theirs) = server.client(protocol), (server.region(8, False) for _ in "ab")
    client.register_system_shared_memory(ours.name, ours.key, 8, headers=A)
    inputs = [ours.input(client, "X", floats(1, 2))]
    with pytest.raises(InferenceServerException, match="not registered"):
        client.infer("echo", inputs, headers=B)
    with pytest.raises(InferenceServerException, match="another API key"):
        client.register_system_shared_memory("same memory", ours.key, 4, 4, headers=B)
    assert ours.name not in str(client.get_system_shared_memory_status(headers=B))
    theirs.write(floats(3, 4))
    client.register_system_shared_memory(ours.name, theirs.key, 8, headers=B)
    assert client.infer("echo", inputs, headers=B).as_numpy("Y").tolist() == [3, 4]
    client.unregister_system_shared_memory(headers=B)
    assert client.infer("echo", inputs, headers=A).as_numpy("Y").tolist() == [1, 2]


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_shared_memory_is_for_local_callers_unless_a_flag_says_otherwise(start, protocol):
    server = start()
    client, region = server.client(protocol), server.region(8)
    inputs = [region.input(client, "X", floats(1, 2))]
    for call in (
        lambda: client.register_system_shared_memory("r", region.key, 8, headers=FAR),
        lambda: client.infer("echo", inputs, headers=FAR),
    ):
        with pytest.raises(InferenceServerException, match="--allow-client-shm=true"):
            call()
    assert region.name not in str(client.get_system_shared_memory_status(headers=FAR))
    client.unregister_system_shared_memory(headers=FAR)
    assert client.infer("echo", inputs).as_numpy("Y").tolist() == [1, 2]
    opened = start("--allow-client-shm=true").client(protocol)
    opened.register_system_shared_memory(region.name, region.key, 8, headers=FAR)
    assert opened.infer("echo", inputs, headers=FAR).as_numpy("Y").tolist() == [1, 2]


@pytest.mark.parametrize(
    ("flags", "headers", "is_allowed"),
    [
        ([], {}, True),
        ([], FAR, False),
        (["--allow-client-files=true"], FAR, True),
        (["--allow-client-files=false"], {}, False),
        (KEYS, A, False),
        ([*KEYS, "--allow-client-files"], A, True),
        ([*KEYS, "--admin-key=admin"], ADMIN | FAR, True),
    ],
)
def test_who_may_send_files(start, flags, headers, is_allowed):
    server, model = start(*EXPLICIT, *flags), graph(identity())
    config = json.dumps({"backend": "onnxruntime"})
    body = {"parameters": {"config": config, "file:1/model.onnx": base64.b64encode(model).decode()}}
    status, answer = server.request("POST", "/v2/repository/models/sent/load", body, headers)
    assert status == (200 if is_allowed else 403), answer
    if not is_allowed:
        assert b"--allow-client-files" in answer
        with pytest.raises(InferenceServerException, match="--allow-client-files"):
            server.grpc.load_model("sent", headers, config, {"file:1/model.onnx": model})


def test_a_key_for_inference_may_change_a_config_but_not_point_it_elsewhere(start):
    server = start(*EXPLICIT, *KEYS)
    config = server.http.get_model_config("echo", headers=A)
    server.http.load_model("echo", A, config=json.dumps(config))
    for change in [
        {"model_operations": {"op_library_filename": ["library.so"]}},
        {"parameters": {"EXECUTION_ENV_PATH": {"string_value": "/dev/shm/env.tar.gz"}}},
        {"backend": "remote", "parameters": {"url": {"string_value": server.address["gRPC"]}}},
        {"backend": "", "platform": "remote", "parameters": {"url": {"string_value": "127.0.0.1"}}},
    ]:
        with pytest.raises(InferenceServerException, match="--allow-client-files"):
            server.http.load_model("echo", A, config=json.dumps(config | change))


@pytest.mark.parametrize("is_shared", [False, True])
def test_cached_responses_belong_to_their_key_also_through_a_gateway(cluster, is_shared):
    flags = [*KEYS, "--cluster-secret=s", *["--share-caches"] * is_shared]
    worker, gateway = cluster.worker("w", CACHE, *flags), cluster.gateway(*flags)
    await_workers(gateway, 1, "echo")

    def hits(server, headers):
        assert server.post("echo", json_body([1]), headers)[0] == 200
        statistics = worker.http.get_inference_statistics("echo", headers=A)["model_stats"][0]
        return statistics["inference_stats"]["cache_hit"]["count"]

    behind_a = A | {"despina-tenant": "someone"}
    seen = [hits(gateway, A), hits(worker, A), hits(gateway, B), hits(gateway, behind_a)]
    assert seen == ([0, 1, 2, 3] if is_shared else [0, 1, 1, 1])


def test_what_a_model_gives_after_a_cancellation_is_not_cached(start, repository):
    code = """
    def answer(self, request):
        marker = pb.get_model_dir() + "/asked"
        if not os.path.exists(marker):
            open(marker, "w").close()
            while not request.is_cancelled():
                time.sleep(0.005)
            return respond(Y=np.float32([0]))
        return respond(Y=read(request))
    """
    folder = write_python(repository, "partial", code, CACHED)
    server = start(CACHE)
    first = server.grpc.submit("partial", {"X": floats(7)})
    eventually((folder / "1/asked").exists)
    first.call.cancel()
    eventually(lambda: server.metric("request_failure", "partial"))
    assert server.grpc.submit("partial", {"X": floats(7)}).result(WAIT_SECONDS).as_numpy("Y") == [7]
