"""Tests the limits on what a model's config and files may ask for."""

import os

import pytest
from harness import UNBATCHED, times, write_model
from limits import exceeds
from pythons import write_ensemble
from tritonclient.utils import InferenceServerException

FLAGS = ["--model-control-mode=explicit"]
WARM_UP = 'model_warmup { inputs { key: "X" value { data_type: TYPE_FP32 dims: %d %s } } }'


def populate(repository):
    repository.mkdir()


def assert_fails(server, name, words):
    with pytest.raises(InferenceServerException, match=words):
        server.grpc.load_model(name)


def write(server, name, config):
    return write_model(server.repository, name, times(1), UNBATCHED + config)


@exceeds("Instances of a model")
def test_too_many_instances(server):
    write(server, "many", "instance_group [{ count: 1000 }, { count: 25 }]")
    assert_fails(server, "many", "at most 1024 instances")


@exceeds("A config or label file")
@pytest.mark.parametrize("file", ["config.pbtxt", "labels"])
def test_a_text_file_that_is_too_large(server, file):
    path = write(server, "large", 'output { name: "Y" label_filename: "labels" }') / file
    path.write_bytes(b"\n" * ((64 << 20) + 1))
    assert_fails(server, "large", f"{file} must be a text file of at most")
    path.unlink()


@exceeds("A warm-up input")
def test_a_warm_up_input_or_a_state_that_is_too_large(server):
    write(server, "warm", WARM_UP % ((1 << 29) + 1, "zero_data: true"))
    assert_fails(server, "warm", "over the limit of 2147483648 bytes")
    text = "(float[1] X, float[n] S) => (float[1] Y, float[n] T) { Y = Neg(X) T = Neg(S) }"
    state = f'input_name: "S" output_name: "T" data_type: TYPE_FP32 dims: {(1 << 29) + 1}'
    config = (
        f'input {{ name: "X" }} output {{ name: "Y" }} sequence_batching {{ state {{ {state} }} }}'
    )
    write_model(server.repository, "state", text, config)
    assert_fails(server, "state", "over the limit of 2147483648 bytes")


def test_a_warm_up_file_that_would_never_end(server):
    folder = write(server, "piped", WARM_UP % (1, 'input_data_file: "x"')) / "warmup"
    folder.mkdir()
    os.mkfifo(folder / "x")
    assert_fails(server, "piped", "not a regular file")


@exceeds("Ensembles nested")
def test_ensembles_that_are_nested_too_deep(server):
    write(server, "e0", "")
    for depth in range(1, 35):
        write_ensemble(server.repository, f"e{depth}", [f"e{depth - 1} X > Y"])
    assert_fails(server, "e34", "nested more than 32 deep")
    server.grpc.load_model("e32")
    assert_fails(server, "e33", "nested more than 32 deep")
