"""Tests structured output, on a model whose seeded weights would otherwise write anything."""

import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from harness import eventually
from limits import descendants, exceeds
from llms import EOS, architecture, user, write_folder
from schemas import schema
from tritonclient.utils import InferenceServerException

FLAGS = ["--kv-cache-memory-bytes=1M"]
# Some of these tokens span the end of one part of a document and the start of the next.
WORDS = ['":', '",', '"}', "true", "null", "]}", '{"', "12", " \n"]
CLOSED = {"additionalProperties": False}
NESTED = "start: A0\nA999: /y/" + "".join(f'\nA{at}: (A{at + 1} "x")*' for at in range(999))


def optional(count):
    return {f"{at}": {"const": 1} for at in range(count)}


def populate(repository):
    write_folder(repository / "m/1", *architecture("llama"), words=WORDS)


def as_format(own):
    return {"type": "json_schema", "json_schema": {"name": "n", "schema": own}}


def call(server, **body):
    return server.call("/v1/chat/completions", {"model": "m", "messages": user("a"), **body})


def choices(server, **body):
    status, answer = call(server, **{"seed": 1, "max_tokens": 300} | body)
    assert status == 200, (answer, body)
    return [(one["message"]["content"], one["finish_reason"]) for one in answer["choices"]]


def test_whatever_stops_fits_its_random_schema(server):
    def check(seed):
        answers = choices(server, response_format=as_format(schema(seed)), n=2, seed=seed)
        whole = [text for text, reason in answers if reason == "stop"]
        for text in whole:
            jsonschema.validate(json.loads(text), schema(seed))
        return len(whole)

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(check, range(220))) > 400


def test_a_choice_keeps_its_place_in_the_grammar_through_pre_emption(server):
    body = {"guided_regex": "([a-f]{9}-){20}", "n": 12}
    before, answers = server.llm_metric("preemptions_total", "m"), choices(server, **body)
    assert server.llm_metric("preemptions_total", "m") > before
    assert all(re.fullmatch(body["guided_regex"], text) for text, _ in answers)
    assert answers[0] == choices(server, **body | {"n": 1})[0] != answers[1]


@pytest.mark.parametrize(
    ("body", "pattern"),
    [
        ({"guided_regex": r"^\d{2}/é$"}, "[0-9]{2}/é"),
        ({"guided_regex": r"a\/b\$"}, r"a/b\$"),
        ({"guided_regex": ""}, ""),
        ({"guided_choice": ["\x7f"]}, "\x7f"),
        ({"guided_json": {"properties": optional(1000), "type": "object"} | CLOSED}, r"\{.*\}"),
        ({"guided_choice": [r"\/.+*?()|[]{}^$ -#&~<"]}, re.escape(r"\/.+*?()|[]{}^$ -#&~<")),
        ({"guided_choice": [f"c-{at}" for at in range(9000)]}, r"c-\d{1,4}"),
        ({"guided_choice": ["yes", "yes, 🦀", 'a"\n', ""]}, 'yes|yes, 🦀|a"\n|'),
        ({"structured_outputs": {"regex": "a{1,3}", "json": None}}, "a{1,3}"),
        ({"structured_outputs": {"grammar": 'start: "(" start? ")"'}}, r"\(+\)+"),
        ({"guided_json": '{"enum": [7]}', "ignore_eos": True, "logprobs": True}, "7"),
        ({"guided_regex": "abc", "max_tokens": 3, "logit_bias": {EOS: 100}}, "abc"),
        ({"guided_regex": "a+", "min_tokens": 4, "logit_bias": {EOS: 100}}, "aaaa"),
        ({"response_format": {"type": "json_object"}, "logit_bias": {125: 50, 123: 20}}, r"\{\}"),
    ],
)
def test_each_kind_of_constraint(server, body, pattern):
    for text, reason in choices(server, n=4, **body):
        assert (reason, bool(re.fullmatch(pattern, text))) == ("stop", True), text


def test_completions_and_tensors_take_constraints_too(server):
    body = {"model": "m", "prompt": "a", "guided_choice": ["xy"]}
    assert server.call("/v1/completions", body)[1]["choices"][0]["text"] == "xy"
    prompt = {"text_input": np.array(["a"], object)}
    assert server.stream("m", prompt, parameters={"guided_regex": "xy"}) == [
        {"text_output": [b"axy"]}
    ]
    with pytest.raises(InferenceServerException, match="constraint cannot be used"):
        server.stream("m", prompt, parameters={"guided_regex": "("})


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"response_format": as_format({"type": "array", "uniqueItems": True})}, "uniqueItems"),
        ({"response_format": as_format({"properties": {"a": {"not": {}}}})}, '"not"'),
        ({"response_format": as_format({"type": "string", "format": "tea"})}, "format: tea"),
        ({"response_format": as_format({"oneOf": [{}, {"type": "null"}]})}, "oneOf"),
        ({"response_format": as_format({"$ref": "#/$defs/absent"})}, "absent"),
        (
            {"response_format": as_format({"type": "integer", "minimum": 2, "maximum": 1})},
            "minimum",
        ),
        ({"response_format": as_format(None)}, "must be a JSON schema"),
        ({"response_format": {"type": "yaml"}}, "text, json_object or json_schema"),
        ({"response_format": as_format({"properties": optional(1001)})}, "1001 optional"),
        ({"response_format": as_format({"items": {"minProperties": 2}})}, "minProperties"),
        ({"response_format": as_format({"enum": [[2**53 + 1]]})}, "use a string"),
        ({"guided_json": {"properties": optional(10_001)}}, "over 10000 properties"),
        ({"guided_json": {"patternProperties": optional(101)}}, "101 patternProperties"),
        ({"guided_regex": "(a{1000}){1000}"}, "cannot be used"),
        ({"guided_grammar": NESTED}, "nested over 64"),
        ({"guided_regex": "(?=a)"}, "look-around"),
        ({"guided_regex": "a" * (2 << 20)}, "over the limit"),
        ({"guided_regex": "(" * 50_000 + ")" * 50_000}, "'guided_regex' cannot be used"),
        ({"guided_grammar": "start: " + "(" * 50_000 + '"a"' + ")" * 50_000}, "cannot be used"),
        ({"guided_choice": []}, "one string or more"),
        ({"guided_choice": ["a"], "guided_regex": "a"}, "send one"),
        ({"structured_outputs": {"structural_tag": "a"}}, "the kinds are json"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
@exceeds("A constraint;")
def test_what_cannot_be_enforced_is_refused_by_name_before_any_stream(server, body, words):
    status, answer = call(server, stream=True, **body)
    assert (status, words in answer["error"]["message"]) == (400, True), answer
    assert answer["error"]["param"].startswith(tuple(body))
    assert len(answer["error"]["message"]) < 800


def test_others_are_answered_while_a_grammar_compiles(server):
    names = [f"name {at}" for at in range(2500)]
    large = {"properties": {name: {"enum": [name, 1]} for name in names}, "required": names}
    with ThreadPoolExecutor() as pool:
        slow, served = pool.submit(call, server, guided_json=large, max_tokens=1), 0
        while not slow.done():
            served += len(choices(server, max_tokens=2))
    assert (slow.result()[0], served > 5) == (200, True), (slow.result(), served)


def costly(name):
    """Returns a small schema that takes minutes to compile, as each pair of patterns is checked."""
    groups = [{f"^{name}{group}_{at}_[a-z]+$": {} for at in range(100)} for group in range(12)]
    return {"allOf": [{"patternProperties": patterns} for patterns in groups]}


def begin_costly(server, name):
    """Sends a request with a `costly` schema, and leaves the answer unread."""
    connection = server.connect()
    body = {"model": "m", "prompt": "a", "guided_json": costly(name)}
    connection.request("POST", "/v1/completions", json.dumps(body))
    return contextlib.closing(connection)


def ticks_of_ended_children(server):
    fields = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()
    return int(fields[13]) + int(fields[14])


def test_costly_constraints_hold_up_no_cheap_one_and_stop_with_their_callers(server):
    def compilers():
        return descendants(server.process.pid)

    tensors = {"text_input": np.array(["a"], object)}
    with contextlib.ExitStack() as callers:
        for name in "abcd":
            callers.enter_context(begin_costly(server, name))
        client = server.client("grpc")
        client.start_stream(lambda result, error: None)
        callers.callback(client.stop_stream, cancel_requests=True)
        parameters = {"guided_json": json.dumps(costly("e"))}
        client.async_stream_infer("m", client.tensors(tensors), parameters=parameters)
        eventually(lambda: len(compilers()) >= 2 and server.pending("m") == 1)
        assert choices(server, guided_choice=["new"]) == [("new", "stop")]
        answer = server.stream("m", tensors, parameters={"guided_regex": "newer"})
        assert (answer, server.pending("m")) == ([{"text_output": [b"anewer"]}], 1)
    ticks = ticks_of_ended_children(server)
    eventually(lambda: compilers() == [] and server.pending("m") == 0)
    # Left alone, each compiler process would have gone on to its limit of 1,000 ticks.
    assert ticks_of_ended_children(server) - ticks < 900


def with_many_states(opening=""):
    """Returns a grammar with a lexer state for each forced letter, and a bit for each terminal."""
    terminals = " | ".join(f'"{at}"' for at in range(40_000))
    return f"start: {opening} /(a{{1000}}){{1000}}/ end\nend: {terminals}"


@pytest.mark.alone
@exceeds("Memory of one request's constraint", megabytes=450)
def test_a_constraint_that_grows_too_large_after_its_first_token_fails(server):
    status, answer = call(server, guided_grammar=with_many_states("/[bc]/"))
    assert (status, "too many states" in answer["error"]["message"]) == (400, True), answer


@pytest.mark.alone
def test_tokens_that_come_late_are_the_same_through_pre_emption(server):
    # Each token makes the next one costlier to find, so that soon no step waits for it.
    grammar = 'start: e "!"\ne: e e | "ab" | "ab-ab" | "c"'
    body = {"guided_grammar": grammar, "max_tokens": 70, "logit_bias": {ord("!"): -100}}
    alone = choices(server, **body)
    before = server.llm_metric("preemptions_total", "m")
    with ThreadPoolExecutor() as pool:
        others = pool.submit(choices, server, n=16, ignore_eos=True)
        together = list(pool.map(lambda _: choices(server, n=3, **body), range(3)))
    assert len(others.result()) == 16
    assert together == [[*alone, *together[0][1:]]] * 3
    assert server.llm_metric("preemptions_total", "m") > before


@pytest.mark.alone
@exceeds("Compiling a constraint", megabytes=768, seconds=240)
@pytest.mark.parametrize("cost", ["time", "memory"])
def test_a_constraint_that_is_too_costly_to_compile_is_refused(server, cost):
    body = {"time": {"guided_json": costly("k")}, "memory": {"guided_grammar": with_many_states()}}
    before = server.resources()["megabytes"]
    status, answer = call(server, **body[cost])
    assert (status, "limit of 10s or of 512 MiB" in answer["error"]["message"]) == (400, True), (
        answer
    )
    assert server.resources()["megabytes"] < before + 50


def test_options_that_rule_out_all_that_a_constraint_allows_are_the_callers_fault(server):
    status, answer = call(server, guided_choice=["a"], bad_words=["a"])
    assert (status, "bad_words" in answer["error"]["message"]) == (400, True), answer
