"""Tests the wire format of tensors by reference. tests/client.rs tests the receiving side."""

import time
from pathlib import Path

import grpc
import numpy as np
import pytest
from harness import UNBATCHED, eventually, floats, json_body, message, times, write_model
from limits import exceeds
from tritonclient.grpc import service_pb2_grpc

FLAGS = ["--max-reference-bytes=100"]


def populate(repository):
    write_model(repository, "double", times(2), UNBATCHED)


def connect(server):
    return server.cleanup.enter_context(grpc.insecure_channel(server.address["gRPC"]))


def request(x, threshold=None, count=2):
    """Returns a request for `x`, which is an array, or a reference to `count` floats."""
    one = message("double", {"X": np.zeros(count, np.float32) if isinstance(x, str) else x})
    if isinstance(x, str):
        one.inputs[0].parameters["despina_reference"].string_param = x
        del one.raw_input_contents[:]
    if threshold is not None:
        one.parameters["despina_reference_threshold"].int64_param = threshold
    return one


def infer(server, *arguments, metadata=None, **options):
    stub = service_pb2_grpc.GRPCInferenceServiceStub(connect(server))
    return read(stub.ModelInfer(request(*arguments, **options), timeout=60, metadata=metadata))


def read(response):
    reference = response.outputs[0].parameters["despina_reference"].string_param
    return reference or np.frombuffer(response.raw_output_contents[0], np.float32).tolist()


def refusal(*arguments, **options):
    with pytest.raises(grpc.RpcError) as caught:
        infer(*arguments, **options)
    return caught.value.details()


def gauge(server, name):
    return float(server.metrics().partition(f"\ndespina_reference_{name} ")[2].split()[0])


def test_an_output_returns_as_an_input_once(server):
    assert infer(server, floats(1, 2), 9) == [2, 4]
    reference = infer(server, infer(server, floats(1, 2), 8), 8)
    assert "takes 12 bytes, but the reference has 8" in refusal(server, reference, count=3)
    assert infer(server, reference) == [8, 16]
    assert "taken already" in refusal(server, reference)
    assert "malformed" in refusal(server, "address=a@b:1 bytes=8 owner=1 id=1")


def test_references_keep_their_order_on_a_stream(server):
    stub = service_pb2_grpc.GRPCInferenceServiceStub(connect(server))
    requests = [request(infer(server, floats(1, 2), 0)), request("bad"), request(floats(5))]
    first, second, third = stub.ModelStreamInfer(iter(requests), timeout=60)
    assert (read(first.infer_response), read(third.infer_response)) == ([4, 8], [10])
    assert "malformed" in second.error_message


@exceeds("Tensors on offer by")
def test_the_oldest_of_too_many_tensors_gives_way(server, start):
    roomy = start("--reference-lifetime-secs=600", repository=server.repository)
    stub = service_pb2_grpc.GRPCInferenceServiceStub(connect(roomy))
    requests = (request(floats(1, 2), 0) for _ in range(4097))
    references = [
        read(response.infer_response) for response in stub.ModelStreamInfer(requests, timeout=100)
    ]
    assert gauge(roomy, "tensors") == 4096
    assert "expired" in refusal(roomy, references[0])
    assert infer(roomy, references[1]) == infer(roomy, references[-1]) == [4, 8]


@exceeds("Tensors on offer by")
def test_the_oldest_unclaimed_tensors_give_way_and_all_expire(server, start):
    forty = np.ones(10, np.float32)
    first, second, third = (infer(server, forty, 0) for _ in range(3))
    assert gauge(server, "bytes") <= 100
    assert "expired" in refusal(server, first, count=10)
    assert infer(server, second, count=10) == infer(server, third, count=10) == [4] * 10
    assert "--max-reference-bytes" in refusal(server, np.ones(26, np.float32), 0)

    brief = start("--reference-lifetime-secs=1", repository=server.repository)
    reference = infer(brief, floats(1, 2), 0)
    assert gauge(brief, "tensors") == 1
    eventually(lambda: gauge(brief, "bytes") == 0)
    assert "expired" in refusal(brief, reference)
    assert "memfd" not in Path(f"/proc/{brief.process.pid}/maps").read_text()


@pytest.mark.parametrize("is_far", [False, True])
def test_another_server_takes_it_only_from_an_allowed_address(server, start, is_far):
    owner = start("--api-key=k", repository=server.repository)
    reference = infer(owner, floats(1, 2), 0, metadata=[("authorization", "Bearer k")])
    if is_far:
        # The request has no segment to map, as if it came from another host.
        reference = reference.partition(" segment=")[0]
    assert "--allow-reference-from" in refusal(server, reference)
    other = start(f"--allow-reference-from={owner.address['gRPC']}", repository=server.repository)
    forged = reference.replace("bytes=8", "bytes=8 id=5")
    assert "taken already" in refusal(other, forged)
    assert infer(other, reference) == [4, 8]
    eventually(lambda: gauge(owner, "tensors") == 0, 5)
    assert "taken already" in refusal(other, reference)


def test_a_refusal_costs_nobody_a_tensor(start, repository):
    populate(repository)
    pair = "(float[n] X) => (float[n] Y, float[n] Z) { Y = Neg(X) Z = Abs(X) }"
    write_model(repository, "pair", pair, UNBATCHED)
    server = start(*FLAGS)
    reference = infer(server, floats(1, 2), 0)
    too_large, misspelt = request(np.ones(15, np.float32), 0), request(reference)
    too_large.model_name, misspelt.inputs[0].name = "pair", "x"
    for one, words in [(too_large, "--max-reference-bytes"), (misspelt, "it has 'X'")]:
        with pytest.raises(grpc.RpcError, match=words):
            service_pb2_grpc.GRPCInferenceServiceStub(connect(server)).ModelInfer(one, timeout=60)
    assert infer(server, reference) == [4, 8]


def test_a_stream_has_its_tensor_alone_and_for_as_long_as_it_moves(start, server):
    brief, size = start("--reference-lifetime-secs=1", repository=server.repository), 64 << 20
    reference = infer(brief, np.ones(size // 4, np.float32), 0)
    name = b"\x0a\x10" + int(reference.partition(" id=")[2].split()[0], 16).to_bytes(16)
    options = [("grpc.http2.bdp_probe", 0)]
    with grpc.insecure_channel(brief.address["gRPC"], options) as channel:
        fetch = channel.unary_stream("/despina.DataPlane/Fetch")
        chunks = fetch(name, timeout=60)
        received = len(next(chunks))
        with pytest.raises(grpc.RpcError, match="taken already"):
            next(fetch(name, timeout=60))
        for chunk in chunks:
            received += len(chunk)
            time.sleep(0.008)
    assert received > size


def test_http_says_that_it_has_none(server):
    status, answer = server.post(
        "double", json_body([1], parameters={"despina_reference_threshold": 1})
    )
    assert (status, "only over gRPC" in answer["error"]) == (501, True)
