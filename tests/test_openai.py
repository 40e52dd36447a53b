"""Tests OpenAI's API, on models that recite a script."""

import contextlib
import json

import openai
import pytest
from harness import eventually, identity, write_model
from limits import exceeds
from llms import BOS, EOT, architecture, prompt_logprobs, user, write_folder, write_reciter

WORDS = ["ABC", "DEF", "HI"]
SCRIPTS = ["1ABCDEFGHIJK</s>", "2🦀東</s>", "3xy<eot>z</s>", "4uvw!"]
both_ways = pytest.mark.parametrize("stream", [False, True])


def populate(repository):
    options = {"words": WORDS, "poison": "!", "generation": {"eos_token_id": [257, EOT]}}
    write_reciter(repository / "m/1", *SCRIPTS, **options)
    generation = {"do_sample": False, "max_new_tokens": 5}
    write_folder(repository / "seeded/1", *architecture("llama3"), generation=generation)
    write_model(repository, "echo", identity())


def chat(server, text, stream, model="m", **extra):
    """Requests a chat completion, and returns the pieces of its text and its finish reason."""
    answer = server.openai().chat.completions.create(
        model=model, messages=user(text), stream=stream, extra_body=extra
    )
    if not stream:
        return [answer.choices[0].message.content], answer.choices[0].finish_reason
    choices = [chunk.choices[0] for chunk in answer]
    return [c.delta.content for c in choices if c.delta.content], choices[-1].finish_reason


@both_ways
@pytest.mark.parametrize(
    ("prompt", "options", "text", "reason"),
    [
        ("1", {}, "ABCDEFGHIJK", "stop"),
        ("1", {"stop": "DEFGHIJ"}, "ABC", "stop"),
        ("1", {"stop": "DEFGHIJ", "include_stop_str_in_output": True}, "ABCDEFGHIJ", "stop"),
        ("1", {"stop": "DEFGHIJ", "max_tokens": 3}, "ABCDEFG", "length"),
        ("1", {"stop": ["B", "J"], "min_tokens": 2}, "ABCDEFGHI", "stop"),
        ("1", {"stop_token_ids": [ord("G")]}, "ABCDEF", "stop"),
        ("2", {"max_tokens": 6}, "🦀", "length"),
        ("3", {}, "xy", "stop"),
        ("3", {"ignore_eos": True, "max_tokens": 6}, "xyz", "length"),
        (
            "3",
            {"ignore_eos": True, "max_tokens": 4, "skip_special_tokens": False},
            "xy<eot>z",
            "length",
        ),
        ("3", {"min_tokens": 4, "max_tokens": 4, "logit_bias": {ord("q"): 5}}, "xyqq", "length"),
        ("3", {"bad_words": ["xy"], "max_tokens": 3, "logit_bias": {ord("q"): 5}}, "xqq", "length"),
    ],
)
def test_where_a_text_ends(server, stream, prompt, options, text, reason):
    pieces, finish_reason = chat(server, prompt, stream, temperature=0, **options)
    assert ("".join(pieces), finish_reason) == (text, reason)


def test_chunks_carry_whole_characters(server):
    assert chat(server, "2", True) == (["🦀", "東"], "stop")


def test_a_prompt_has_exactly_one_first_token(server):
    for body in [
        {"messages": user("a")},
        {"messages": user("a"), "add_special_tokens": True},
        {"prompt": "a"},
        {"prompt": "<s>a"},
    ]:
        assert server.call("/tokenize", body | {"model": "m"})[1]["tokens"] == [BOS, ord("a")]
        route = "/v1/completions" if "prompt" in body else "/v1/chat/completions"
        answer = server.call(route, body | {"model": "m", "max_tokens": 1})[1]
        assert answer["usage"]["prompt_tokens"] == 2


def test_usage_comes_once_in_a_last_chunk(server):
    body = {"model": "m", "messages": user("3"), "n": 2, "stream": True}
    body["stream_options"] = {"include_usage": True}
    *others, last, done = server.events("/v1/chat/completions", body)
    assert (last["choices"], done) == ([], "[DONE]")
    assert (last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == (2, 6)
    assert all(chunk["choices"] and chunk["usage"] is None for chunk in others)


@exceeds("A prompt and its answer")
@both_ways
def test_a_prompt_that_is_too_long_is_refused_with_both_counts(server, stream):
    with pytest.raises(openai.BadRequestError, match=r"512 tokens.* 601 tokens") as caught:
        chat(server, "a" * 600, stream)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match=r"512 tokens.* 2 in the prompt and 511"):
        chat(server, "a", stream, max_tokens=511)
    with pytest.raises(openai.BadRequestError, match=r"512 tokens.* at least \d+ tokens"):
        chat(server, "a" * 3_000_000, stream)


def test_with_no_limit_a_chat_fills_the_context(server):
    assert chat(server, "a", False) == (["a" * 510], "length")


def test_a_failure_in_mid_stream_is_an_event_and_harms_no_other(server):
    body = {"model": "m", "prompt": "4", "stream": True}
    *chunks, failure, done = server.events("/v1/completions", body)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "uvw!"
    assert (failure["error"]["type"], done) == ("server_error", "[DONE]")
    assert server.call("/v1/completions", body | {"stream": False})[0] == 500
    assert chat(server, "3", False) == (["xy"], "stop")


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"temperature": 2.5}, "temperature", "from 0 to 2, not 2.5"),
        ({"top_k": -2}, "top_k", "-1 or more"),
        ({"min_p": "0.1"}, "min_p", "not the string '0.1'"),
        ({"n": 129}, "n", "from 1 to 128"),
        ({"max_completion_tokens": 0}, "max_completion_tokens", "1 or more"),
        ({"max_tokens": 2, "min_tokens": 3}, "min_tokens", "only 2"),
        ({"stop": [""]}, "stop", "1 to 1024 bytes"),
        ({"stop_token_ids": [288]}, "stop_token_ids", "0 to 287"),
        ({"logit_bias": {"1": 101}}, "logit_bias", "-100 to 100"),
        ({"seed": 2**64}, "seed", "an integer"),
        ({"stream_options": {}}, "stream_options", "'stream'"),
        ({"messages": user([{"type": "image_url"}])}, "messages[0].content[0]", "'image_url'"),
        ({"messages": [{"role": "king", "content": ""}]}, "messages[0].role", "'king'"),
        ({"messages": [3]}, "messages[0]", "an object"),
        ({"model": None}, "model", "'m', 'seeded'"),
        ({"model": "echo"}, "model", "does not generate text; the language models are 'm'"),
    ],
)
def test_bad_input_is_refused_by_name_before_any_stream(server, fields, param, words):
    body = {"model": "m", "messages": user("3"), "stream": "stream_options" not in fields}
    status, answer = server.call("/v1/chat/completions", body | fields)
    assert (status, answer["error"]["param"]) == (400, param)
    assert words in answer["error"]["message"]


@exceeds("The number of prompts multiplied by the size")
def test_options_that_would_be_read_for_too_many_prompts_are_refused(server):
    body = {"model": "m", "prompt": ["a"] * 100, "bad_words": ["b" * 1000] * 20}
    status, answer = server.call("/v1/completions", body)
    assert (status, "send fewer at once" in answer["error"]["message"]) == (400, True)


def test_offsets_count_only_what_is_in_the_text(server):
    body = {"model": "m", "prompt": "é3", "echo": True, "logprobs": 0}
    (choice,) = server.call("/v1/completions", body)[1]["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("é3xy", [0, 0, 1, 1, 2, 3])


def test_routes_and_models(server):
    for prefix in ("v1", "api", "api/v1"):
        client = server.openai(prefix=prefix)
        assert [model.id for model in client.models.list()] == ["m", "seeded"]
        assert client.completions.create(model="m", prompt="3").choices[0].text == "xy"
    with pytest.raises(openai.NotFoundError, match=r"'absent'.*'m', 'seeded'"):
        client.models.retrieve("absent")
    assert server.request("GET", "/v1/completions")[0] == 405


def test_an_unknown_field_is_warned_of_once(server):
    for _ in range(2):
        chat(server, "3", False, temprature=1, user="someone")
    assert server.log().count("'temprature' is not supported") == 1
    assert "'user'" not in server.log()


def test_defaults_come_from_the_generation_config(server):
    def complete(**options):
        body = {"model": "seeded", "messages": user("a"), "logprobs": True} | options
        content = server.call("/v1/chat/completions", body)[1]["choices"][0]["logprobs"]["content"]
        return [entry["bytes"] for entry in content]

    assert complete() == complete(temperature=0, max_tokens=5) != complete(temperature=2, seed=1)


def test_another_process_can_continue_a_seeded_stream(server, start):
    def ids(server, prompt, count):
        body = {"input_ids": prompt, "max_tokens": count, "seed": 9, "temperature": 1.5}
        return server.call("/v2/models/seeded/generate", body | {"ignore_eos": True})[1][
            "output_ids"
        ]

    whole, other = ids(server, [1, 2], 40), start("--threads=1", repository=server.repository)
    assert ids(other, [1, 2, *whole[:15]], 25) == whole[15:]


def test_a_salt_keeps_tenants_apart_and_the_cache_can_be_off(server, start):
    def cached(server, **extra):
        body = {"model": "m", "prompt": "tenant " * 10, "max_tokens": 1, "n": 2} | extra
        return server.call("/v1/completions", body)[1]["usage"]["prompt_tokens_details"]

    counts = [cached(server, cache_salt=salt)["cached_tokens"] for salt in "abab"]
    assert counts == [0, 0, 64, 64]
    assert server.llm_metric("prefix_cache_hit_tokens_total", "m") >= 128
    other = start("--enable-prefix-caching=false", repository=server.repository)
    assert [cached(other)["cached_tokens"] for _ in range(2)] == [0, 0]


@exceeds("KV memory")
def test_short_memory_preempts_and_changes_no_answer(server, start):
    small = start("--kv-cache-memory-bytes=480K", repository=server.repository)
    assert "with a context of 320" in small.log()
    body = {"model": "seeded", "prompt": ["a", "b", "c"], "max_tokens": 250, "n": 2}
    body |= {"temperature": 1, "seed": 1, "ignore_eos": True, "logprobs": 1}
    roomy, tight = (one.call("/v1/completions", body)[1]["choices"] for one in (server, small))
    assert tight == roomy
    assert small.llm_metric("preemptions_total", "seeded") > 0
    assert (prompt_logprobs(small, "seeded") == prompt_logprobs(server, "seeded")).all()


def begin(server, **fields):
    """Sends a request that would run for minutes, and leaves its answer unread."""
    body = {"model": "long", "prompt": "a", "max_tokens": 199_000, "stream": True} | fields
    connection = server.connect()
    connection.request("POST", "/v1/completions", json.dumps(body))
    return contextlib.closing(connection)


@pytest.fixture
def endless(start, tmp_path):
    model = write_reciter(tmp_path / "long", "3xy</s>", context=200_000)
    return lambda *flags: start(model, *flags)


@both_ways
def test_a_disconnect_frees_the_request(endless, stream):
    server = endless()
    with begin(server, stream=stream):
        eventually(lambda: server.llm_metric("kv_cache_usage_ratio", "long") > 0)
        assert chat(server, "3", False, model="long") == (["xy"], "stop")
        assert server.llm_metric("requests_running", "long") == 1
    eventually(lambda: server.llm_metric("kv_cache_usage_ratio", "long") == 0, 5)
    assert server.llm_metric("requests_running", "long") == 0
    assert server.metric("request_failure", "long", 'reason="CANCELED"') == 1


@exceeds("Choices that run at once")
def test_a_full_queue_refuses_before_the_stream_and_a_waiter_that_leaves_never_runs(endless):
    server = endless("--max-num-seqs=1", "--max-queue-size=1")
    with begin(server):
        eventually(lambda: server.llm_metric("requests_running", "long") == 1)
        with begin(server):
            eventually(lambda: server.llm_metric("requests_waiting", "long") == 1)
            with pytest.raises(openai.InternalServerError, match="queue is full") as caught:
                chat(server, "3", True, model="long")
            assert caught.value.status_code == 503
        eventually(lambda: server.llm_metric("requests_waiting", "long") == 0)
    assert server.llm_metric("time_to_first_token_seconds_count", "long") == 1


def test_a_reader_that_stalls_holds_no_memory_and_no_other_request(endless):
    server = endless("--max-num-seqs=1")
    with begin(server, logprobs=20) as connection:
        eventually(lambda: server.llm_metric("generated_tokens_total", "long") > 0)
        eventually(lambda: server.llm_metric("requests_waiting", "long") == 1)
        assert chat(server, "3", False, model="long") == (["xy"], "stop")
        before = server.llm_metric("generated_tokens_total", "long")
        response = connection.getresponse()
        eventually(
            lambda: (
                response.read(1 << 18)
                and server.llm_metric("generated_tokens_total", "long") > before
            )
        )


def test_a_stopping_server_finishes_its_streams(endless):
    server = endless()
    with begin(server, max_tokens=3000) as connection:
        response = connection.getresponse()
        server.process.terminate()
        events = response.read().decode()
    assert (events.count('"text":"a"'), events.endswith("[DONE]\n\n")) == (3000, True)
    assert server.process.wait(60) == 0
