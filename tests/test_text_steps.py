"""Tests language models and encoders as steps of an ensemble, whose parameters reach every step."""

import numpy as np
import pytest
from encoders import write_encoder
from llms import write_reciter
from pythons import texts, write_ensemble
from tritonclient.utils import InferenceServerException

SEQUENCE = {"sequence_id": 7, "sequence_start": True, "sequence_end": True}
FOREIGN = {"language": "en", "top_n": 3, "beam_width": 5, "truncate_prompt_tokens": 9}
TEXT = {"X": texts("1")}
OWN = TEXT | {"S": texts('{"max_tokens": 2}')}


def populate(repository):
    write_reciter(repository / "m/1", "1abc</s>")
    write_encoder(repository / "bert/1", "bert")
    strings = {"inputs": "X:STRING:1", "outputs": "Y:STRING"}
    write_ensemble(repository, "plain", ["m text_input=X > text_output=Y"], **strings)
    step = "m text_input=X sampling_parameters=S > text_output=Y"
    write_ensemble(repository, "own", [step], inputs="X:STRING:1 S:STRING:1", outputs="Y:STRING")
    step = "bert text_input=X > num_input_tokens=Y"
    write_ensemble(repository, "count", [step], inputs="X:STRING", outputs="Y:UINT32")


@pytest.mark.parametrize(
    ("model", "inputs", "options", "expected"),
    [
        ("plain", TEXT, SEQUENCE | {"priority": 2, "timeout": 10**9}, b"1abc"),
        ("plain", TEXT, {"parameters": FOREIGN | {"max_tokens": 1}}, b"1a"),
        ("own", OWN, {"parameters": FOREIGN | {"temperature": "warm", "stop": "b"}}, b"1a"),
        ("m", {"text_input": texts("1")}, SEQUENCE, b"1abc"),
    ],
)
def test_a_language_model_takes_only_what_is_its_own(server, model, inputs, options, expected):
    responses = server.stream(model, inputs, enable_empty_final_response=True, **options)
    assert [text for one in responses for (text,) in one.values()] == [expected]


@pytest.mark.parametrize(
    ("model", "inputs", "parameters", "words"),
    [
        ("m", {"text_input": texts("1")}, {"max_token": 1}, "did you mean 'max_tokens'"),
        ("own", TEXT | {"S": texts('{"max_token": 1}')}, {}, "did you mean 'max_tokens'"),
        ("plain", TEXT, {"temperature": "warm"}, "'temperature' must be a number"),
    ],
)
def test_a_mistake_in_its_own_options_is_still_told(server, model, inputs, parameters, words):
    with pytest.raises(InferenceServerException, match=words):
        server.stream(model, inputs, parameters=parameters)


def test_an_encoder_takes_only_what_is_its_own(server, client):
    def count(**options):
        return client.infer("count", {"X": texts("a" * 20)}, **options).as_numpy("Y")

    np.testing.assert_array_equal(count(parameters=FOREIGN, **SEQUENCE), [9])
    np.testing.assert_array_equal(count(parameters={"truncation": "longest_first"}), [22])
    direct = {"text_input": texts("a")}
    assert client.infer("bert", direct, **SEQUENCE).as_numpy("num_input_tokens").tolist() == [3]
    with pytest.raises(InferenceServerException, match="did you mean 'truncate'"):
        client.infer("bert", direct, parameters={"trunkate": True})
