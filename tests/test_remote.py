"""Tests remote models, and the client's examples and commands.

They call either another Despina, or a mock server that the test runs.
"""

import contextlib
import json
import socket
import struct
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import openai
import pytest
from google.protobuf import text_format
from harness import (
    EXAMPLES,
    ROOT,
    WAIT_SECONDS,
    despina,
    eventually,
    floats,
    identity,
    json_body,
    times,
    write_model,
)
from llms import user, write_reciter
from tritonclient.grpc import model_config_pb2, service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, serialize_byte_tensor

TEXT = """
model_transaction_policy { decoupled: true }
input { name: "text_input" data_type: TYPE_STRING dims: 1 }
output { name: "text_output" data_type: TYPE_STRING dims: -1 }
"""
INPUT = 'input {{ name: "{}" data_type: TYPE_{} dims: {} optional: true }}'
CONFIGS = {
    "bare": TEXT,
    "vllm": TEXT
    + INPUT.format("sampling_parameters", "STRING", 1)
    + INPUT.format("stream", "BOOL", 1),
    "trt": "max_batch_size: 4"
    + TEXT
    + INPUT.format("max_tokens", "INT32", 1)
    + INPUT.format("stop_words", "STRING", -1),
}


def populate(repository):
    (repository).mkdir()
    (repository / "add_sub").symlink_to(ROOT / "model_repository/add_sub")
    write_reciter(repository / "recite/1", "1abc</s>")
    write_model(repository, "words", identity("string", "2"))


def remote(repository, name, url, config="", **parameters):
    (repository / name / "1").mkdir(parents=True, exist_ok=True)
    for key, value in (parameters | {"url": url}).items():
        config += f' parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}'
    (repository / name / "config.pbtxt").write_text(f'backend: "remote" {config}')


def with_tokenizer(repository, name):
    (write_reciter(repository / name / "1") / "model.safetensors").unlink()


class Other(service_pb2_grpc.GRPCInferenceServiceServicer):
    """A mock server, each of whose models streams "x" and "yz".

    For the input "hang" the model then waits, and for "fail" it fails.
    """

    def ModelConfig(self, request, context):
        self.key = dict(context.invocation_metadata()).get("authorization")
        config = text_format.Parse(CONFIGS[request.name], model_config_pb2.ModelConfig())
        return service_pb2.ModelConfigResponse(config=config)

    def RepositoryIndex(self, request, context):
        return service_pb2.RepositoryIndexResponse(models=[{"name": "bare", "state": "READY"}])

    def ModelStreamInfer(self, requests, context):
        self.request, self.gone = next(requests), threading.Event()
        context.add_callback(self.gone.set)
        for text in ["x", "yz", None]:
            response = service_pb2.ModelInferResponse()
            response.parameters["triton_final_response"].bool_param = text is None
            if text:
                response.outputs.add(name="text_output", datatype="BYTES", shape=[1])
                response.outputs[0].contents.bytes_contents.append(text.encode())
            elif b"hang" in self.request.raw_input_contents[0]:
                self.gone.wait(WAIT_SECONDS)
            elif b"fail" in self.request.raw_input_contents[0]:
                yield service_pb2.ModelStreamInferResponse(error_message="out of luck")
            yield service_pb2.ModelStreamInferResponse(infer_response=response)

    def inputs(self):
        pairs = zip(self.request.inputs, self.request.raw_input_contents, strict=True)
        return {tensor.name: (list(tensor.shape), raw) for tensor, raw in pairs}


@pytest.fixture
def other(tmp_path):
    """Runs the mock server, which listens without TLS at `url`, and with TLS at `secure_url`."""
    key, certificate, other = tmp_path / "key.pem", tmp_path / "ca.pem", Other()
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    subprocess.run(
        [*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    server = grpc.server(ThreadPoolExecutor(4))
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(other, server)
    secure = grpc.ssl_server_credentials([(key.read_bytes(), certificate.read_bytes())])
    other.url = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    other.secure_url = f"https://127.0.0.1:{server.add_secure_port('127.0.0.1:0', secure)}"
    other.certificate = certificate
    server.start()
    yield other
    server.stop(0).wait()


def framed(*texts):
    return serialize_byte_tensor(np.array(texts, object)).item()


def test_a_remote_model_is_completed_and_called_and_outlives_its_server(start, repository, server):
    behind = start(repository=server.repository)
    remote(repository, "m", behind.address["gRPC"], model="add_sub")
    front, inputs = start(), {"A": floats([1, 2, 3, 4]), "B": floats([1, 1, 1, 1])}
    assert (
        front.http.get_model_metadata("m")["inputs"]
        == behind.http.get_model_metadata("add_sub")["inputs"]
    )
    result = front.http.infer("m", inputs, outputs=front.http.wanted("DIFF"))
    assert (result.as_numpy("DIFF").tolist(), result.as_numpy("SUM")) == ([[0, 1, 2, 3]], None)
    behind.close()
    with pytest.raises(InferenceServerException, match=f"UNAVAILABLE.*{behind.address['gRPC']}"):
        front.grpc.infer("m", inputs)
    again = start(
        f"--grpc-port={behind.address['gRPC'].split(':')[1]}", repository=server.repository
    )
    assert front.grpc.infer("m", inputs).as_numpy("SUM").tolist() == [[2, 3, 4, 5]]
    assert again.statistics("add_sub")["inference_count"] == 1


def test_a_config_that_cannot_work_says_why(start, repository, server):
    url, listed = server.address["gRPC"], 'input { name: "A" data_type: TYPE_INT8 dims: 4 }'
    remote(repository, "absent", url)
    remote(repository, "typed", url, listed, model="add_sub")
    remote(repository, "misspelt", url, modle="add_sub")
    remote(
        repository, "shaped", url, listed.replace("INT8 dims: 4", "FP32 dims: 5"), model="add_sub"
    )
    log = start("--exit-on-error=false").log()
    for words in [
        "has shape [-1, 4] there, not [-1, 5]",
        "'absent' is not loaded",
        "TYPE_FP32 there, not TYPE_INT8",
        "did you mean 'model'",
    ]:
        assert words in log


def test_the_connector_fronts_our_own_model_with_every_option(start, repository, server):
    with_tokenizer(repository, "recite")
    remote(repository, "recite", server.address["gRPC"])
    body = {"model": "recite", "messages": user("1"), "n": 2, "logprobs": True, "stop": "c"}
    far, near = (one.call("/v1/chat/completions", body)[1] for one in (start(), server))
    assert (far["choices"], far["usage"]) == (near["choices"], near["usage"])
    assert far["choices"][1]["message"]["content"] == "ab"


def test_the_connector_speaks_each_models_own_terms(start, repository, other):
    for name in CONFIGS:
        with_tokenizer(repository, name)
        remote(repository, name, other.url)
    client = start().openai()
    options = {"messages": user("hi"), "max_tokens": 3, "stop": ["a", "b"], "temperature": 0.7}
    usage = {"stream": True, "stream_options": {"include_usage": True}}

    *chunks, last = client.chat.completions.create(model="vllm", **options | usage)
    assert [chunk.choices[0].delta.content for chunk in chunks] == ["", "x", "yz", None]
    assert (chunks[-1].choices[0].finish_reason, last.usage.total_tokens) == ("length", 6)
    # The count leaves out the first token, which the other server adds.
    assert other.inputs()["text_input"] == ([1], framed("hi"))
    sampling = json.loads(other.inputs()["sampling_parameters"][1][4:])
    assert sampling == {"temperature": 0.7, "stop": ["a", "b"], "max_tokens": 3}

    with pytest.raises(openai.BadRequestError, match="'temperature' is not supported"):
        client.chat.completions.create(model="trt", **options)
    client.chat.completions.create(model="trt", **options | {"temperature": 1})
    assert other.inputs()["max_tokens"] == ([1, 1], np.int32(3).tobytes())
    assert other.inputs()["stop_words"] == ([1, 2], framed("a", "b"))

    answer = client.chat.completions.create(model="bare", n=2, **options | {"max_tokens": 9})
    assert [(c.message.content, c.finish_reason) for c in answer.choices] == [("xyz", "stop")] * 2
    assert other.request.parameters["stop"].string_param == 'JSON:["a","b"]'
    with pytest.raises(openai.BadRequestError, match="'logprobs' is not supported"):
        client.chat.completions.create(model="bare", logprobs=True, **options)
    with pytest.raises(openai.APIError, match="out of luck"):
        list(client.chat.completions.create(model="bare", messages=user("fail"), stream=True))


def test_a_caller_that_leaves_cancels_the_other_servers_request(start, repository, other):
    remote(repository, "bare", other.url)
    with contextlib.closing(start().connect()) as connection:
        connection.request("POST", "/v2/models/bare/generate_stream", '{"text_input": "hang"}')
        with contextlib.closing(connection.getresponse()) as response:
            assert b'"text_output":"x"' in response.readline()
            assert not other.gone.is_set()
    eventually(other.gone.is_set, 10)


def test_unread_streams_cannot_use_up_the_connections_window(start, repository):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        remote(repository, "m", f"127.0.0.1:{listener.getsockname()[1]}", TEXT)
        front = start(wait=False)
        # The load asks for the config, and takes the one that is written when that fails.
        listener.accept()[0].close()
        front.wait_until_listening()
        client = front.client("grpc")
        client.start_stream(lambda result, error: None)
        client.async_stream_infer("m", client.tensors({"text_input": np.array(["a"], object)}))
        with listener.accept()[0] as connection, connection.makefile("rb") as frames:
            # After HTTP/2's preface, an empty SETTINGS frame answers the client's.
            frames.read(24)
            connection.sendall(bytes([0, 0, 0, 4, 0, 0, 0, 0, 0]))
            payloads = {}
            while 8 not in payloads:
                head = frames.read(9)
                payloads.setdefault(head[3], frames.read(int.from_bytes(head[:3])))
        client.stop_stream(cancel_requests=True)
    settings = dict(struct.iter_unpack(">HI", payloads[4]))
    stream_window, connection_window = settings[4], int.from_bytes(payloads[8])
    # That many requests can be under way by default.
    assert 4096 * stream_window < connection_window


def test_tls_and_keys(start, repository, other, tmp_path):
    (tmp_path / "key").write_text("secret\n")
    remote(
        repository,
        "bare",
        other.secure_url,
        ca_certificate=other.certificate,
        api_key_file=tmp_path / "key",
    )
    prompt = {"text_input": np.array(["a"], object)}
    assert len(start().stream("bare", prompt, enable_empty_final_response=True)) == 3
    assert other.key == "Bearer secret"
    trusting = despina("models", "--url", other.secure_url, "--ca-certificate", other.certificate)
    assert "bare   -        READY" in trusting.stdout
    assert "certificate" in despina("models", "--url", other.secure_url).stderr


def test_a_structured_parameter_reaches_the_model_decoded(server):
    prompt = {"text_input": np.array(["1"], object)}
    assert server.stream("recite", prompt, parameters={"stop": 'JSON:["z", "c"]'}) == [
        {"text_output": [b"1ab"]}
    ]
    with pytest.raises(InferenceServerException, match="in parameter 'stop' is not JSON"):
        server.stream("recite", prompt, parameters={"stop": "JSON:["})


@pytest.mark.parametrize(
    ("example", "ending"),
    [
        (["infer"], "SUM = [[2, 3, 4, 5]]\nDIFF = [[0, 1, 2, 3]]\n"),
        (["stream", "recite", "1"], "abc\n"),
        (["regions"], "SUM = [[2, 3, 4, 5]], on GPU None\n"),
        (["references"], "SUM = [[3, 4, 5, 6]], by Some(Mapping)\n"),
    ],
)
def test_the_examples(server, example, ending):
    command = [EXAMPLES / example[0], server.address["gRPC"], *example[1:]]
    assert subprocess.check_output(command, text=True, timeout=WAIT_SECONDS).endswith(ending)
    assert server.http.get_system_shared_memory_status() == []


def test_the_models_and_infer_commands(server, tmp_path):
    def run(*arguments, **options):
        result = despina(*arguments, "--url", server.address["gRPC"], **options)
        return [json.loads(line) for line in result.stdout.splitlines()] or result.stderr

    assert [model["name"] for model in run("models", "--json")[0]] == ["add_sub", "recite", "words"]
    assert run("models", "add_sub", "--json")[0]["inputs"][0]["shape"] == [-1, 4]

    np.save(tmp_path / "a.npy", floats([1, 2, 3, 4]))
    (answer,) = run("infer", "add_sub", f"A={tmp_path}/a.npy", "B=[1,1,1,1]", "--output=SUM")
    assert answer["outputs"] == [
        {"name": "SUM", "datatype": "FP32", "shape": [1, 4], "data": [2, 3, 4, 5]}
    ]
    v2 = {"inputs": [answer["outputs"][0] | {"name": name} for name in "AB"]}
    run("infer", "add_sub", "-", "--output-dir", tmp_path, input=json.dumps(v2))
    np.testing.assert_array_equal(np.load(tmp_path / "SUM.npy"), floats([4, 6, 8, 10]), strict=True)

    np.save(tmp_path / "words.npy", np.array(["é", "abc"]))
    run("infer", "words", f"X={tmp_path}/words.npy", "--output-dir", tmp_path)
    assert np.load(tmp_path / "Y.npy").tolist() == ["é".encode(), b"abc"]
    (echoed,) = run("infer", "recite", "text_input=1.50", "--parameter=max_tokens=1")
    assert echoed["outputs"][0]["data"] == ["1.500"]
    lines = run("infer", "recite", "text_input=1", "stream=true", "--parameter=max_tokens=2")
    assert [line["outputs"][0]["data"] for line in lines] == [["a"], ["b"]]

    (tmp_path / "cut.npy").write_bytes((tmp_path / "a.npy").read_bytes()[:-1])
    assert "takes 16 bytes, but 15" in run("infer", "add_sub", f"A={tmp_path}/cut.npy")
    assert "rows differ" in run("infer", "add_sub", "A=[[1],[2,3]]")
    assert "did you mean 'A'" in run("infer", "add_sub", "a=1")


def test_a_server_that_knows_no_tenants_gets_another_sequence_id_for_each_key(
    start, repository, other
):
    remote(repository, "bare", other.url)
    front, seen = start("--api-key=a", "--api-key=b"), []
    for key in "aba":
        body = {"text_input": "go", "sequence_id": 7, "sequence_start": True}
        path, headers = "/v2/models/bare/generate_stream", {"authorization": f"Bearer {key}"}
        assert front.request("POST", path, body, headers)[0] == 200
        seen.append(other.request.parameters["sequence_id"].int64_param)
    assert seen[0] == seen[2] != seen[1]
    assert min(seen) > 0


def test_a_response_has_the_version_that_the_other_server_ran(start, repository, tmp_path):
    for version in (1, 3):
        config = "max_batch_size: 0 version_policy { all {} }"
        write_model(tmp_path / "far", "m", times(version), config, version)
    remote(repository, "m", start(repository=tmp_path / "far").address["gRPC"])
    front = start()
    for asked, ran in [("", 3), ("1", 1)]:
        result = front.grpc.infer("m", {"X": floats(1)}, model_version=asked)
        assert (result.get_response().model_version, result.as_numpy("Y")) == (str(ran), ran)
        path = f"/v2/models/m/versions/{asked}" if asked else "/v2/models/m"
        for verb, body in [("infer", json_body([1])), ("generate", {"X": 1})]:
            answer = front.call(f"{path}/{verb}", body)[1]
            assert (answer["model_version"], "despina_" in str(answer)) == (str(ran), False)
