"""Tests tensors of every type and wire form, and the errors for malformed tensors."""

import gzip
import json
import math
import queue
import zlib

import grpc
import numpy as np
import pytest
from harness import UNBATCHED, WAIT_SECONDS, floats, identity, json_body, message, write_model
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

LIMIT = 8_000_000
FLAGS = [f"--http-max-input-size={LIMIT}", f"--grpc-max-message-size={LIMIT}"]
INTEGERS = [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
TYPES = {name: name.lower() for name in [*INTEGERS, "BOOL"]} | {
    "FP16": "float16",
    "BF16": "bfloat16",
    "FP32": "float",
    "FP64": "double",
    "BYTES": "string",
}


def populate(repository):
    for name, kind in TYPES.items():
        write_model(repository, name, identity(kind), UNBATCHED)
    write_model(repository, "column", identity("string", "n, 1"))
    write_model(repository, "grid", identity(dims="n, m"), UNBATCHED)
    write_model(repository, "log", "(float[n] X) => (float[n] Y) { Y = Log(X) }", UNBATCHED)
    write_model(repository, "same", "(float[n] X) => (float[n] X) { }", UNBATCHED)
    write_model(repository, "two words", identity(), UNBATCHED)
    labelled = UNBATCHED + 'output { name: "Y" label_filename: "labels.txt" }'
    folder = write_model(repository, "scores", identity("float16"), labelled)
    (folder / "labels.txt").write_bytes("\ufeffant\r\nbee\r\n".encode())


@pytest.fixture
def stub(server):
    with grpc.insecure_channel(server.address["gRPC"]) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


def sample(name):
    if name == "BYTES":
        return np.array([b"", "żółw".encode(), b"nul\0inside"], object)
    if name in INTEGERS:
        limits = np.iinfo(name.lower())
        return np.array([limits.min, 1, limits.max], name.lower())
    return np.array([0, 1.5, -256]).astype(triton_to_np_dtype(name))


def refusal(server, model, body, headers=None):
    status, answer = server.post(model, body, headers)
    assert status == 400, answer
    assert server.post("FP32", json_body([1]))[0] == 200
    return answer["error"]


@pytest.mark.parametrize("name", TYPES)
def test_every_datatype_comes_back_as_it_went(client, name):
    # Repeated shapes take a shorter path, so each is sent several times with other values.
    for turn in range(4):
        x = np.roll(sample(name), turn)
        np.testing.assert_array_equal(client.y(name, x), x, strict=True)


@pytest.mark.parametrize("name", TYPES)
def test_every_datatype_in_json(server, name):
    data = [v.decode() if name == "BYTES" else v for v in sample(name).tolist()]
    _, answer = server.post(name, json_body(data, name))
    assert answer["outputs"] == [{"name": "Y", "datatype": name, "shape": [3], "data": data}]


def test_bytes_that_are_not_text_travel_as_binary_and_are_refused_as_json(server):
    x = np.array([b"\xff\xfe"], object)
    assert server.http.y("BYTES", x).tolist() == x.tolist()
    as_json = [server.http.module.InferRequestedOutput("Y", binary_data=False)]
    with pytest.raises(InferenceServerException, match="binary_data"):
        server.http.y("BYTES", x, outputs=as_json)


def test_nested_and_flat_bytes_give_the_same_answer(server):
    bodies = [json_body(data, "BYTES", [2, 1]) for data in ([["a"], ["b"]], ["a", "b"])]
    nested, flat = (server.post("column", body) for body in bodies)
    assert nested == flat
    assert flat[1]["outputs"][0]["data"] == ["a", "b"]


def test_nan_and_infinity_leave_a_json_response_whole(server):
    as_json = [server.http.module.InferRequestedOutput("Y", binary_data=False)]
    y = server.http.y("log", floats(-1, 0, math.inf, 1), outputs=as_json)
    np.testing.assert_array_equal(y, floats(math.nan, -math.inf, math.inf, 0))


def test_json_may_be_written_as_other_tools_write_it(server):
    tensor = {"data": [1, 2], "shape": [2], "parameters": None, "datatype": "FP32", "name": "X"}
    text = json.dumps({"id": None, "inputs": [tensor], "outputs": None}, indent=2)
    body = b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode() + b"\0"
    assert server.post("two%20words", body)[1]["outputs"][0]["data"] == [1, 2]


def test_an_input_that_is_also_the_output_survives_its_request(client):
    for turn in range(4):
        x = floats(turn, 2)
        assert client.infer("same", {"X": x}).as_numpy("X").tolist() == x.tolist()


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (json_body([1], shape="-1"), "'shape': expected an array, but found the string '-1'"),
        (json_body([1], shape=[1.5]), "'shape': expected an integer"),
        (json_body([1], "FLOAT"), "unknown datatype 'FLOAT'; use one of FP32"),
        (json_body([1], "INT64"), "must be FP32, but INT64 was given"),
        (json_body([1], shape=[1, 1]), "must have shape [-1], but [1, 1] was given"),
        (json_body([1], outputs=[{"name": "Z"}]), "no output 'Z'; the outputs are 'Y'"),
        (json_body([1], parameters={"priority": -1}), "'priority' must be an integer, 0 or more"),
        (json_body([1], parameters={"triton_x": 1}), "'triton_x' is reserved"),
        ({"inputs": []}, "lacks input 'X' (FP32 [-1])"),
        ({"inputs": {}}, "'inputs': expected an array"),
        (b'{"x": ' + b"[" * 100_000, "nested more than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_field_is_named_with_what_was_expected(server, body, expected):
    assert expected in refusal(server, "FP32", body)


def test_typed_contents_are_answered_with_raw_contents(stub):
    request = service_pb2.ModelInferRequest(model_name="INT16")
    request.inputs.add(name="X", datatype="INT16", shape=[2]).contents.int_contents.extend([-3, 7])
    assert stub.ModelInfer(request).raw_output_contents == [np.int16([-3, 7]).tobytes()]

    request.inputs[0].contents.int_contents[1] = 40_000
    with pytest.raises(grpc.RpcError, match="40000 is out of range for INT16"):
        stub.ModelInfer(request)


def test_a_large_body_is_served_and_one_over_the_limit_is_told_the_limit(client):
    x = np.arange(5_000_000 // 4, dtype=np.float32)
    np.testing.assert_array_equal(client.y("FP32", x), x)
    for compression in ("gzip", None):
        key = "compression_algorithm"
        key = key if hasattr(client.inner, "start_stream") else f"request_{key}"
        with pytest.raises(InferenceServerException, match=str(LIMIT)):
            client.y("FP32", np.zeros(LIMIT // 4 + 1, np.float32), **{key: compression})


def test_a_chunked_body_is_held_to_the_limit_too(server):
    assert str(LIMIT) in refusal(server, "FP32", iter([b" " * 1_000_000] * 9))


def test_a_large_json_body_is_served(server):
    data = list(range(700_000))
    assert server.post("INT32", json_body(data, "INT32"))[1]["outputs"][0]["data"] == data


def test_a_value_out_of_range_is_never_wrapped(server):
    assert "from 0 to 255" in refusal(server, "UINT8", json_body([300], "UINT8"))


@pytest.mark.parametrize("codec", [gzip, zlib])
def test_a_damaged_compressed_body_is_refused(server, codec):
    headers = {"Content-Encoding": "gzip" if codec is gzip else "deflate"}
    good = codec.compress(json.dumps(json_body([1])).encode())
    assert server.post("FP32", good, headers)[0] == 200
    for body in (b"", b"plain text", good[:-3], good[:-1] + b"\xaa", good + b"more"):
        assert "Content-Encoding" in refusal(server, "FP32", body, headers)


@pytest.mark.parametrize("shape", [[2**32, 2**32], [2**62, 4], [2**40, 1], [0, 2**62]])
def test_a_huge_shape_is_refused_before_anything_is_allocated(server, stub, shape):
    before = server.resources()["megabytes"]
    assert "shape" in refusal(server, "grid", json_body([1], shape=shape))
    request = message("grid", {"X": floats([1])})
    request.inputs[0].shape[:] = shape
    with pytest.raises(grpc.RpcError) as caught:
        stub.ModelInfer(request)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert server.resources()["megabytes"] < before + 20


def test_a_small_message_cannot_decode_to_a_huge_one(server):
    empty_inputs = b"\x2a\x00" * 1_000_000
    with grpc.insecure_channel(server.address["gRPC"]) as channel:
        call = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        with pytest.raises(grpc.RpcError, match="at most 131072"):
            call(empty_inputs)


def test_an_output_may_be_named_twice(client):
    assert client.y("FP32", floats(1), outputs=client.wanted("Y", "Y")).tolist() == [1]


def test_classification_takes_half_floats_and_labels_saved_on_windows(client):
    top = [client.module.InferRequestedOutput("Y", class_count=3)]
    classes = client.y("scores", np.float16([0.5, 2, 1]), outputs=top)
    assert classes.tolist() == [b"2.000000:1:bee", b"1.000000:2", b"0.500000:0:ant"]


def test_classification_of_bytes_is_the_clients_error(client):
    top = [client.module.InferRequestedOutput("Y", class_count=1)]
    with pytest.raises(InferenceServerException, match="needs a numeric output") as caught:
        client.y("BYTES", sample("BYTES"), outputs=top)
    assert caught.value.status() in ("400", "StatusCode.INVALID_ARGUMENT")


def test_a_stream_answers_each_request_in_order_whatever_fails_around_it(stub):
    good, bad = {"X": floats(1)}, {"X": np.int8([1])}
    cases = [("FP32", good), ("FP32", bad), ("absent", good)] * 1000
    requests = (message(*case, id=str(at)) for at, case in enumerate(cases))
    responses = list(stub.ModelStreamInfer(requests, WAIT_SECONDS))
    assert [r.infer_response.id for r in responses] == [str(at) for at in range(len(cases))]
    assert [bool(r.error_message) for r in responses] == [False, True, True] * 1000
    assert all(r.infer_response.parameters["triton_final_response"].bool_param for r in responses)


def test_tritonclient_streams(server):
    client, inbox = server.client("grpc"), queue.Queue()
    client.start_stream(lambda result, error: inbox.put(error or result))
    inputs = client.tensors({"X": floats(4)})
    client.async_stream_infer("FP32", inputs, enable_empty_final_response=True)
    assert inbox.get(timeout=WAIT_SECONDS).as_numpy("Y").tolist() == [4]
    client.stop_stream()
    assert inbox.empty()
