"""Tests the limits on what a request to a language model may cost, and on a model's memory."""

import gzip
import json
import subprocess

import numpy as np
import pytest
from encoders import write_encoder
from limits import exceeds, status_kilobytes
from llms import SMALL, seeded, user, write_folder, write_gguf, write_reciter
from safetensors.numpy import load_file, save_file
from tritonclient.utils import InferenceServerException

FLAGS = ["--trust-request-chat-template"]
LOOPS = "{% for i in range(99999) %}{% for j in range(99999) %}BODY{% endfor %}{% endfor %}"
ZEROS = [0] * 400_001
CALL = {"function": {"name": "f", "arguments": json.dumps({"a": ZEROS[:150_000]})}}


def populate(repository):
    write_reciter(repository / "m/1", "3xy</s>", words=["w" * 2048], context=4096)
    write_reciter(repository / "busy/1", template=LOOPS.replace("BODY", ""))
    write_reciter(repository / "wordy/1", template=LOOPS.replace("BODY", "x" * 1000))
    write_encoder(repository / "bert/1", "bert")


def refusal(server, path, body, headers=None):
    body = {"model": "m"} | body if isinstance(body, dict) else body
    status, answer = server.call(path, body, headers)
    assert status == 400, answer
    return answer["error"]["message"]


@exceeds("A body on OpenAI's routes")
def test_a_body_that_is_too_large_or_too_deep(server):
    large = json.dumps({"prompt": "a" * (16 << 20)}).encode()
    assert "over the limit of 16777216" in refusal(server, "/v1/completions", large)
    packed = gzip.compress(large), {"Content-Encoding": "gzip"}
    assert "16777216" in refusal(server, "/v1/completions", *packed)
    for field in [b"prompt", b"other"]:
        deep = b'{"' + field + b'": ' + b"[" * 200 + b"]" * 200 + b"}"
        assert "recursion limit" in refusal(server, "/v1/completions", deep)


@exceeds("Values in an OpenAI JSON")
def test_json_with_too_many_values(server):
    words = "over 400000 JSON values"
    assert words in refusal(server, "/v1/completions", {"prompt": "a", "other": ZEROS})
    assert words in refusal(server, "/v1/responses", {"input": [{}] * 100_000})
    calls = [{"role": "assistant", "tool_calls": [CALL] * 3}]
    assert words in refusal(server, "/v1/chat/completions", {"messages": calls})
    inputs = {"text_input": "a", "sampling_parameters": json.dumps({"stop": ZEROS})}
    with pytest.raises(InferenceServerException, match=words):
        server.stream("m", {name: np.array([text], object) for name, text in inputs.items()})


@pytest.mark.parametrize(
    ("path", "start_of_body", "words"),
    [
        ("/v1/completions", b'{"model": "m", "prompt": [', "has 8000001 tokens"),
        ("/v1/embeddings", b'{"model": "bert", "input": [', "cannot be this model's token ids"),
        ("/v1/chat/completions", b'{"model": "m", "messages": [', "JSON values"),
    ],
    ids=range(3),
)
def test_a_body_of_numbers_takes_a_few_times_its_size(server, start, path, start_of_body, words):
    fresh = start(repository=server.repository)
    before = status_kilobytes(fresh.process.pid, "VmHWM")
    assert words in refusal(fresh, path, start_of_body + b"0," * 8_000_000 + b"0]}")
    assert status_kilobytes(fresh.process.pid, "VmHWM") - before < 160 << 10


@exceeds("A prompt's text")
def test_a_text_that_would_fit_in_tokens_but_is_too_long_to_tokenise(server):
    words = "over the limit of 2097152"
    assert words in refusal(server, "/v1/completions", {"prompt": "w" * 2_200_000})
    body = {"messages": user("a"), "chat_template_kwargs": {"unused": "a" * 2_200_000}}
    assert words in refusal(server, "/v1/chat/completions", body)


@exceeds("`n`; choices")
def test_too_many_choices(server):
    assert "from 1 to 128" in refusal(server, "/v1/completions", {"prompt": "a", "n": 129})
    body = {"prompt": ["a"] * 17, "n": 128}
    assert "limit of 2048 choices" in refusal(server, "/v1/completions", body)


@exceeds("Log-probabilities in an answer")
def test_an_answer_that_would_be_too_large(server):
    body = {"prompt": "a", "n": 128, "logprobs": 20, "max_tokens": 4000}
    assert "over the limit of 8388608" in refusal(server, "/v1/completions", body)
    words = "over the limit of 67108864"
    body = {"prompt": [259] * 300, "n": 128, "echo": True}
    assert words in refusal(server, "/v1/completions", body)
    body = {"prompt": [97] * 3000, "n": 64, "echo": True, "logprobs": 20}
    assert words in refusal(server, "/v1/completions", body)
    with pytest.raises(InferenceServerException, match=words):
        server.stream("m", {"input_ids": np.int32([259] * 300)}, parameters={"n": 128})


def test_log_probabilities_take_a_few_times_the_size_of_their_text(server, start):
    fresh = start(repository=server.repository)
    before = status_kilobytes(fresh.process.pid, "VmHWM")
    body = {"model": "m", "messages": user("a"), "logprobs": True, "top_logprobs": 20}
    status, answer = fresh.request("POST", "/v1/chat/completions", body | {"max_tokens": 4000})
    assert (status, len(answer) > 4 << 20) == (200, True)
    assert (status_kilobytes(fresh.process.pid, "VmHWM") - before) << 10 < 12 * len(answer)


@exceeds("A text for `/tokenize`")
def test_too_much_to_tokenise_or_to_spell(server):
    assert "limit of 2097152" in refusal(server, "/tokenize", {"prompt": "a" * ((2 << 20) + 1)})
    assert "limit of 2097152" in refusal(server, "/detokenize", {"tokens": [0] * ((2 << 20) + 1)})
    assert "limit of 16777216" in refusal(server, "/detokenize", {"tokens": [259] * 9000})


@exceeds("A chat template's steps")
@pytest.mark.parametrize(("model", "words"), [("busy", "5000000 steps"), ("wordy", "33554432")])
def test_a_template_that_does_too_much(server, model, words):
    assert words in refusal(server, "/apply-template", {"model": model, "messages": user("a")})


@exceeds("A request's own template", megabytes=768)
@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("a" * ((1 << 20) + 1), "over the limit of 1048576"),
        ("{% set s = 'A' * 999999 %}" + LOOPS.replace("BODY", "{{ s.istitle() }}"), "3s"),
        ("{% set s = 'a' * 9999999 %}" + "{% set s = s + s %}" * 12, "512 MiB"),
    ],
    ids=["size", "time", "memory"],
)
def test_a_requests_template_that_is_too_costly(server, template, words):
    body = {"messages": user("a"), "chat_template": template}
    assert words in refusal(server, "/apply-template", body)


def confined(tmp_path, files):
    """Returns a launcher that shows the server these files as its cgroups. They limit nothing."""
    if subprocess.run(["unshare", "--map-root-user", "--mount", "true"]).returncode:
        pytest.skip("no mount namespace can be made")
    for name, content in files.items():
        (tmp_path / "groups" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "groups" / name).write_text(str(content))
    script = 'mount --bind "$0" /sys/fs/cgroup && exec "$@"'
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path / "groups"]


def write_large(folder, kind, megabytes):
    """Writes a large model, nearly all of whose weights belong to its vocabulary."""
    rows = (megabytes << 20) // 4
    if kind == "encoder":
        config = {"vocab_size": rows // 40}
        write_encoder(folder, "bert", **config)
        weights = load_file(folder / "model.safetensors")
        name = next(name for name in weights if "word_embeddings" in name)
        weights[name] = np.ones((config["vocab_size"], 40), np.float32)
        return save_file(weights, folder / "model.safetensors")
    config = SMALL | {"model_type": "llama", "hidden_size": 1536, "head_dim": 8}
    config |= {"tie_word_embeddings": True, "num_hidden_layers": 1}
    weights = seeded(config)
    config["vocab_size"] = rows // 1536
    weights["model.embed_tokens.weight"] = np.ones((config["vocab_size"], 1536), np.float32)
    if kind == "folder":
        return write_folder(folder, config, weights)
    folder.mkdir(parents=True)
    return write_gguf(folder / "m.gguf", config, weights)


@exceeds("Weights of language models and encoders")
@pytest.mark.parametrize(
    ("kind", "file"),
    [("folder", "memory.high"), ("gguf", "memory.max"), ("encoder", "memory.high")],
)
def test_weights_that_do_not_fit_are_refused_unread(start, repository, tmp_path, kind, file):
    limit = 100 << 20
    write_large(repository / "large/1", kind, 110)
    write_large(repository / "half/1", kind, 55)
    (repository / "twin").mkdir()
    (repository / "twin/1").symlink_to(repository / "half/1")
    launcher = confined(tmp_path, {file: limit, "memory/memory.limit_in_bytes": limit})
    server = start("--model-control-mode=explicit", launcher=launcher)
    before = status_kilobytes(server.process.pid, "VmHWM")
    with pytest.raises(InferenceServerException, match=r"needs 11\d MiB of memory.* is 100 MiB"):
        server.http.load_model("large")
    assert status_kilobytes(server.process.pid, "VmHWM") - before < 55 << 10
    server.http.load_model("half")
    with pytest.raises(InferenceServerException, match="are in use"):
        server.http.load_model("twin")
