"""A remote model answers as the model behind it does, and an option is honoured or refused."""

import json

import numpy as np
import pytest
from harness import floats, times, write_model
from llms import BOS, architecture, user, write_folder, write_reciter
from test_remote import INPUT, TEXT, other, remote, with_tokenizer  # noqa: F401

LISTED = TEXT + INPUT.format("stream", "BOOL", 1) + INPUT.format("sampling_parameters", "STRING", 1)
ALL = "version_policy { all {} }"


def populate(repository):
    defaults = {"do_sample": False, "repetition_penalty": 1.5, "max_new_tokens": 9}
    write_folder(repository / "greedy/1", *architecture("llama"), generation=defaults)
    write_reciter(repository / "recite/1", "1abc<eot>", "2x.", generation={"eos_token_id": 258})
    for version in 1, 2:
        write_model(repository, "times", times(version), ALL, version)


def choices(server, path, **body):
    status, answer = server.call(f"/v1/{path}", body)
    assert status == 200, answer
    return answer["choices"], answer["usage"]["completion_tokens"]


@pytest.mark.parametrize("config", ["", LISTED], ids=["completed", "listed"])
def test_defaults_limits_and_end_tokens_are_those_of_the_model(start, repository, server, config):
    for name in "greedy", "recite":
        with_tokenizer(repository, name)
        remote(repository, name, server.address["gRPC"], config)
    front = start()
    for path, body in [
        ("chat/completions", {"model": "greedy", "messages": user("a")}),
        ("chat/completions", {"model": "greedy", "messages": user("a</s>"), "logprobs": True}),
        ("completions", {"model": "greedy", "prompt": "a", "temperature": 1, "seed": 1}),
        ("chat/completions", {"model": "recite", "messages": user("1"), "logprobs": True}),
    ]:
        assert choices(front, path, **body) == choices(server, path, **body)


def test_outputs_that_are_named_come_in_that_order(start, repository, server):
    remote(repository, "recite", server.address["gRPC"], LISTED)
    every = [output["name"] for output in server.http.get_model_metadata("recite")["outputs"]]
    front, prompt = start(), {"text_input": np.array(["1"], object)}
    for names in [["finish_reason", "text_output"], every[-2::-1] + every[-1:], []]:
        for one in front, server:
            (outputs,) = one.stream("recite", prompt, outputs=one.grpc.wanted(*names))
            assert list(outputs) == (names[:8] or ["text_output"])


def test_a_config_that_could_not_be_completed_is_refused_for_chat(start, repository, server):
    behind = start(repository=server.repository)
    address = behind.address["gRPC"]
    behind.close()
    with_tokenizer(repository, "recite")
    remote(repository, "recite", address, LISTED)
    front = start()
    start(f"--grpc-port={address.split(':')[1]}", repository=server.repository)
    status, answer = front.call("/v1/chat/completions", {"model": "recite", "messages": user("1")})
    assert (status, "load the model again" in answer["error"]["message"]) == (400, True)
    assert front.call("/v2/models/recite/generate", {"text_input": "1"})[1]["text_output"] == "1abc"


def test_each_version_folder_stands_for_the_version_with_its_number(start, repository, server):
    for name, parameters in {"times": {}, "pinned": {"model": "times", "version": 1}}.items():
        remote(repository, name, server.address["gRPC"], ALL, **parameters)
        (repository / name / "2").mkdir()
    front = start("--exit-on-error=false")
    for version in 1, 2:
        assert front.grpc.y("times", floats([3]), model_version=str(version)) == 3 * version
    assert "keep one folder, or drop the parameter 'version'" in front.log()


def test_another_kind_of_server_gets_only_what_it_can_honour(start, repository, other):  # noqa: F811
    with_tokenizer(repository, "vllm")
    remote(repository, "vllm", other.url)
    front = start()
    choices(front, "chat/completions", model="vllm", messages=user("a <"), top_p=1, max_tokens=3)
    assert json.loads(other.inputs()["sampling_parameters"][1][4:]) == {"top_p": 1, "max_tokens": 3}
    strict = {"type": "function", "function": {"name": "go", "strict": True}}
    for body, words in [
        ({"messages": user("a</s>")}, "control tokens"),
        ({"messages": user("a"), "tools": [strict]}, "'strict'"),
    ]:
        status, answer = front.call("/v1/chat/completions", {"model": "vllm"} | body)
        assert (status, words in answer["error"]["message"]) == (400, True)


def test_a_constraint_does_not_end_a_choice_before_min_tokens(server):
    body = {"model": "recite", "prompt": [BOS, ord("2")], "temperature": 0}
    assert choices(server, "completions", guided_regex=r"x+\.", **body)[0][0]["text"] == "x."
    (choice,), _ = choices(server, "completions", guided_regex=r"x+\.", min_tokens=5, **body)
    assert (choice["text"], choice["finish_reason"]) == ("xxxx.", "stop")
    status, answer = server.call("/v1/completions", body | {"guided_regex": "x", "min_tokens": 2})
    assert (status, "min_tokens" in answer["error"]["message"]) == (400, True)


def test_a_call_that_a_stop_string_cuts_is_not_reported_as_whole(server):
    schema = {"properties": {"to": {"const": "Paris, France"}}, "required": ["to"]}
    function = {"name": "go", "parameters": schema}
    shared = {"model": "recite", "tool_choice": "required", "temperature": 0}
    body = shared | {"messages": user("1"), "tools": [{"type": "function", "function": function}]}
    for stop, reason in ("Spain", "tool_calls"), ("France", "stop"):
        assert (
            choices(server, "chat/completions", stop=stop, **body)[0][0]["finish_reason"] == reason
        )
        events = server.events("/v1/chat/completions", body | {"stop": stop, "stream": True})
        assert events[-2]["choices"][0]["finish_reason"] == reason
    body = shared | {"input": "1", "tools": [{"type": "function"} | function], "stop": "France"}
    assert server.call("/v1/responses", body)[1]["output"][0]["status"] == "incomplete"


def test_keys_share_no_cached_prompt_directly_or_through_a_remote_model(start, repository, server):
    with_tokenizer(repository, "recite")
    remote(repository, "recite", server.address["gRPC"])
    keys = ["--api-key=first-key", "--api-key=second-key"]
    for one in start(*keys, repository=server.repository), start(*keys):
        counts = []
        for key in ["first-key", "second-key"] * 2:
            answer = one.openai(key).completions.create(
                model="recite", prompt="z" * 40, max_tokens=1
            )
            counts.append(answer.usage.prompt_tokens_details.cached_tokens)
        assert counts == [0, 0, 32, 32]
