"""The real SmolLM2, from the hub, through the real clients."""

import contextlib
import json
import random
import string
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import Server
from llms import user

REPO, MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "SmolLM2-135M-Instruct"
QUESTION = user("What is the capital of France?")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with contextlib.closing(Server(tmp_path_factory.mktemp("smollm"), None, [REPO])) as server:
        yield server.wait_until_listening()


def test_it_answers_and_streams_the_same_text_over_grpc(server):
    client = server.openai()
    assert [model.id for model in client.models.list()] == [MODEL]
    options = {"temperature": 0, "max_tokens": 40}
    answer = client.chat.completions.create(model=REPO, messages=QUESTION, **options)
    text = answer.choices[0].message.content
    assert text.startswith("The capital of France is Paris.")
    chunks = client.chat.completions.create(model=MODEL, messages=QUESTION, stream=True, **options)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text

    prompt = server.call("/apply-template", {"messages": QUESTION})[1]["prompt"]
    inputs = {"text_input": prompt, "sampling_parameters": json.dumps(options)}
    inputs = {name: np.array([value], object) for name, value in inputs.items()}
    responses = server.stream(MODEL, inputs | {"stream": np.array([True])})
    assert len(responses) == answer.usage.completion_tokens
    assert b"".join(response["text_output"][0] for response in responses).decode() == text


def test_split_across_workers_it_gives_the_same_tokens(server, cluster):
    workers = [cluster.worker(role, REPO, role=role) for role in ("prefill", "decode")]
    chat = {"model": MODEL, "messages": user("Go on: " + "one two three " * 60), "seed": 1}
    chat |= {"max_tokens": 20, "logprobs": True}
    ours, theirs = (it.call("/v1/chat/completions", chat)[1] for it in (cluster.gateway(), server))
    assert ours["choices"] == theirs["choices"]
    imported = workers[1].llm_metric("kv_imported_tokens_total", MODEL)
    assert 0 <= ours["usage"]["prompt_tokens"] - imported < 16


def test_cold_warm_and_uncached_answers_are_identical(server, start):
    rng = random.Random(5)
    prompts = ["".join(rng.choices(string.ascii_letters + " ", k=512)) for _ in range(16)]

    def answers(server, threads):
        def complete(prompt):
            body = {"model": MODEL, "prompt": prompt, "temperature": 0, "logprobs": 2}
            return server.call("/v1/completions", body | {"max_tokens": 4})[1]["choices"]

        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(complete, prompts))

    flags = [REPO, "--quantize=q8_0"]
    offline = {"HF_HUB_OFFLINE": "1"}
    cached = start(*flags, env=offline)
    uncached = start(*flags, "--enable-prefix-caching=false", "--max-num-batched-tokens=100")
    assert answers(cached, 16) == answers(cached, 3) == answers(uncached, 1)
    assert cached.llm_metric("prefix_cache_hit_tokens_total", MODEL) > 16 * 256


def test_speculation_changes_no_event_of_a_stream(server, start):
    plain = start(REPO, "--num-speculative-tokens=0")
    text = "The ferry leaves at dawn when the weather allows, and bicycles board first. " * 2
    copy = {"messages": user(f"Repeat this word for word: {text}"), "temperature": 0}
    fields = {
        "name_of_the_ferry": {"type": "string", "maxLength": 9},
        "built": {"enum": ["long ago"]},
    }
    schema = {"type": "object", "properties": fields, "required": [*fields]}
    cases = [
        copy | {"logprobs": True, "top_logprobs": 2},
        copy | {"stop": "bicycles b", "temperature": 0.4},
        copy | {"max_tokens": 11, "frequency_penalty": 0.1},
        copy | {"guided_regex": "[A-Za-z ]{60}"},
        {"messages": user("Describe a ferry."), "guided_json": schema, "logprobs": True},
    ]
    for case in cases:
        body = {"model": MODEL, "stream": True, "seed": 3, "max_tokens": 40} | case
        before = server.llm_metric("speculated_tokens_accepted_total", MODEL)
        ours, theirs = (it.events("/v1/chat/completions", body)[:-1] for it in (server, plain))
        assert [it["choices"] for it in ours] == [it["choices"] for it in theirs]
        assert server.llm_metric("speculated_tokens_accepted_total", MODEL) > before, case
    # The grammar's own end token is none of the model's.
    grammar = {"grammar": 'start: "hello there big world" <end>'}
    answer = server.call(
        "/v1/completions", {"model": MODEL, "prompt": "Say:", "structured_outputs": grammar}
    )
    assert answer[1]["choices"][0]["text"] == "hello there big world"
    assert plain.llm_metric("speculated_tokens_total", MODEL) == 0


def test_an_idle_server_uses_no_cpu(server):
    server.openai().completions.create(model=MODEL, prompt="One, two,", max_tokens=2)
    time.sleep(0.2)
    before = server.cpu_ticks()
    time.sleep(1)
    assert server.cpu_ticks() - before <= 1
