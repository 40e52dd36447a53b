"""Tests a language model as a decoupled v2 model, and /generate for any model."""

import json

import numpy as np
import pytest
from harness import despina, eventually, identity, write_model
from llms import BOS, EOS, write_reciter
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException

TRUE, FALSE = np.array([True]), np.array([False])


def populate(repository):
    write_reciter(repository / "m/1", "1abc</s>")
    write_model(repository, "rows", identity("int32", "n, 2"), "max_batch_size: 4")
    write_model(repository, "word", identity("string", "1"))


def text(*values):
    return np.array(values, object)


def test_as_the_vllm_backend(server):
    prompt = {"text_input": text("1")}
    assert server.stream("m", prompt) == [{"text_output": [b"1abc"]}]
    excluded = server.stream("m", prompt | {"exclude_input_in_output": TRUE})
    assert excluded == [{"text_output": [b"abc"]}]
    # genai-perf sends numbers as strings.
    options = text(json.dumps({"max_tokens": "2", "n": 2, "logprobs": 2}))
    flags = ["finish_reason", "logprobs", "cumulative_logprob"]
    flags = {f"return_{name}": TRUE for name in [*flags, "num_input_tokens", "num_output_tokens"]}
    first, last = server.stream(
        "m", prompt | flags | {"stream": TRUE, "sampling_parameters": options}
    )
    assert (first["text_output"], last["text_output"]) == ([b"a", b"a"], [b"b", b"b"])
    assert (first["finish_reason"], last["finish_reason"]) == ([b"None"] * 2, [b"length"] * 2)
    assert (last["num_input_tokens"], last["num_output_tokens"]) == ([2], [1, 1])
    (scores,) = json.loads(last["logprobs"][0])
    assert scores["98"] == {"logprob": pytest.approx(0), "rank": 1, "decoded_token": "b"}
    assert (len(scores), last["cumulative_logprob"]) == (2, pytest.approx([0, 0]))
    assert server.stream("m", prompt, parameters={"max_tokens": 1}) == [{"text_output": [b"1a"]}]


def test_as_the_tensorrt_llm_ensemble(server):
    inputs = {"text_input": text("1"), "max_tokens": np.int32([9]), "stream": TRUE}
    inputs |= {"stop_words": text("c"), "bad_words": text(""), "beam_width": np.int32([1])}
    inputs |= {"top_k": np.int32([1]), "top_p": np.float32([0]), "seed": np.uint64([2**63])}
    responses = server.stream("m", {name: array[None] for name, array in inputs.items()})
    assert [response["text_output"] for response in responses] == [[b"a"], [b"b"], [b""]]


def test_token_ids_in_and_out(server):
    (response,) = server.stream("m", {"input_ids": np.int32([BOS, ord("1")])})
    assert response == {"text_output": [b"1abc"], "output_ids": [[*b"abc", EOS]]}


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"text_input": None}, "lacks input 'text_input'"),
        ({"text_input": text(b"\xff")}, "must be UTF-8"),
        ({"text_input": text("a" * 600)}, "maximum context length is 512"),
        ({"text_input": None, "input_ids": np.int32([288])}, "token 288"),
        ({"text_input": None, "input_ids": np.int32([])}, "has no tokens"),
        ({"stream": TRUE, "exclude_input_in_output": FALSE}, "cannot be false"),
        ({"sampling_parameters": text("{")}, "not valid JSON"),
        ({"sampling_parameters": text('{"max_token": 1}')}, "did you mean 'max_tokens'"),
        ({"temperature": np.float32([np.nan])}, "'temperature' must be a number"),
        ({"beam_width": np.int32([4])}, "'beam_width' is not supported"),
        ({"image": text("AAAA")}, "'image' is not supported"),
    ],
)
def test_bad_input(server, inputs, words):
    inputs = {k: v for k, v in ({"text_input": text("1")} | inputs).items() if v is not None}
    with pytest.raises(InferenceServerException, match=words):
        server.stream("m", inputs)


def test_generate(server):
    body = {"id": "7", "text_input": ["1"], "parameters": {"stream": False, "max_tokens": 2}}
    answer = {"id": "7", "model_name": "m", "model_version": "1", "text_output": "1ab"}
    assert server.call("/v2/models/m/versions/1/generate", body) == (200, answer)
    body = {"text_input": "1", "stream": True}
    events = server.events("/v2/models/m/generate_stream", body)
    assert [event["text_output"] for event in events] == ["a", "b", "c", ""]
    assert "/generate_stream" in server.call("/v2/models/m/generate", body)[1]["error"]
    assert server.call("/v2/models/m/generate_stream", body | {"top_p": 2})[0] == 400


def test_options_may_come_in_any_of_their_forms(server):
    for options in [
        {"stop": ["z", "b"]},
        {"parameters": {"max_tokens": "1"}},
        {"sampling_parameters": json.dumps({"stop": '["z", "b"]'})},
        {"sampling_parameters": '{"min_length": 9, "max_tokens": 1}', "min_tokens": 0},
    ]:
        answer = server.call("/v2/models/m/generate", {"text_input": "1"} | options)[1]
        assert answer["text_output"] == "1a"
    named = server.stream(
        "m", {"text_input": text("1")}, outputs=server.grpc.wanted("finish_reason")
    )
    assert named == [{"finish_reason": [b"stop"]}]


def test_generate_on_other_models(server):
    assert server.call("/v2/models/rows/generate", {"X": [1, 2, 3, 4]})[1]["Y"] == [1, 2, 3, 4]
    (event,) = server.events("/v2/models/word/generate_stream", {"X": "é"})
    assert event == {"model_name": "word", "model_version": "1", "Y": "é"}
    for body, words in [
        ({"X": [1, 2, 3]}, "3 elements do not fit shape [-1, 2]"),
        ({"X": [1, "2"]}, "expected an integer"),
        ({}, "lacks input 'X'"),
    ]:
        status, answer = server.call("/v2/models/rows/generate", body)
        assert (status, words in answer["error"]) == (400, True), answer


def test_metrics(server):
    names = ["time_to_first_token_seconds_count", "inter_token_seconds_count"]
    names += ["prompt_tokens_total", "generated_tokens_total"]
    before = np.array([server.llm_metric(name, "m") for name in names])
    server.stream("m", {"text_input": text("1")})
    assert ([server.llm_metric(name, "m") for name in names] - before).tolist() == [1, 3, 2, 4]
    families = {family.name: family for family in text_string_to_metric_families(server.metrics())}
    *_, everything, _, count = families["despina_llm_inter_token_seconds"].samples
    assert (everything.labels["le"], everything.value) == ("+Inf", count.value)


def test_settings_come_from_model_json_and_the_config(start, repository, tmp_path):
    weights = write_reciter(tmp_path / "weights", "1abc</s>")
    (repository / "m/1").mkdir(parents=True)
    settings = {"model": str(weights), "max_model_len": 99, "enforce_eager": True}
    (repository / "m/1/model.json").write_text(json.dumps(settings))
    config = 'backend: "llm" parameters { key: "quantize" value { string_value: "q8_0" } }'
    (repository / "m/config.pbtxt").write_text(config)
    server = start(f"other={weights}", "--max-model-len=200", "--model-control-mode=explicit")
    server.http.load_model("m")
    lengths = {model.id: model.max_model_len for model in server.openai().models.list()}
    assert lengths == {"m": 99, "other": 200}
    assert "'enforce_eager' is not supported" in server.log()
    assert "'m' version 1 on llama Q8_0" in server.log()

    threads = server.resources()["threads"]
    for name in ("m", "other"):
        server.http.unload_model(name)
        server.http.load_model(name)
        assert server.stream(name, {"text_input": text("1")}) == [{"text_output": [b"1abc"]}]
    # Memory is handed back after an unload by a thread that lasts a moment.
    eventually(lambda: server.resources()["threads"] <= threads + 1)

    (repository / "m/config.pbtxt").write_text(config + ' input { name: "text_inputs" }')
    assert "did you mean 'text_input'" in despina("check", repository).stdout
