"""A large or costly request to a language model harms only itself."""

import contextlib
import json
from pathlib import Path

import pytest
from harness import eventually
from limits import exceeds
from llms import write_reciter

# Each token of an answer makes the next one costlier to find.
AMBIGUOUS = 'start: e "!"\ne: e e | e e e | "a"'


@pytest.fixture
def serve(start, repository):
    for name in ["m", "other"]:
        write_reciter(repository / name / "1", "3xy</s>", context=200_000)
    return start


def begin(server, **fields):
    """Sends a request that would run for minutes, and leaves its answer unread."""
    body = {"model": "m", "prompt": "a", "max_tokens": 190_000} | fields
    connection = server.connect()
    connection.request("POST", "/v1/completions", json.dumps(body))
    return contextlib.closing(connection)


def complete(server, **fields):
    status, answer = server.call("/v1/completions", {"model": "m", "prompt": "3"} | fields)
    assert status == 200, answer
    return [choice["text"] for choice in answer["choices"]]


def generated(server):
    return server.llm_metric("generated_tokens_total", "m")


@pytest.mark.parametrize("large", [{"n": 128}, {"prompt": ["a"] * 2048}], ids=["n", "prompts"])
@pytest.mark.parametrize("flags", [[], ["--max-num-seqs=2"]], ids=["128", "2"])
def test_a_request_with_many_choices_leaves_a_place_for_a_later_one(serve, large, flags):
    server = serve("--max-queue-size=300", *flags)
    with begin(server, **large):
        eventually(lambda: generated(server) > 300)
        assert complete(server, n=3) == ["xy"] * 3


def test_no_choice_is_preempted_for_a_prompt_that_would_still_not_fit(start, repository):
    write_reciter(repository / "m/1", "3xy</s>", context=32_768)
    server = start("--num-speculative-tokens=0")
    with begin(server, prompt="a" * 100, n=8, max_tokens=3500):
        eventually(lambda: generated(server) > 50)
        with begin(server, prompt=[98] * 32_700, max_tokens=1):
            eventually(lambda: generated(server) >= 8 * 3500)
            assert server.llm_metric("preemptions_total", "m") == 0


def test_the_prompts_of_one_request_are_one_share_through_a_gateway_too(cluster, repository):
    write_reciter(repository / "m/1", "3xy</s>", context=200_000)
    worker, gateway = cluster.worker("w", "--max-num-seqs=2"), cluster.gateway()
    eventually(lambda: gateway.http.is_model_ready("m"))
    with begin(gateway, prompt=["a"] * 20):
        eventually(lambda: generated(worker) > 10)
        assert complete(gateway) == ["xy"]


@exceeds("Prompts of one request")
@pytest.mark.parametrize(("stream", "most"), [(True, 64), (False, 256)])
def test_many_prompts_go_to_the_model_a_part_at_a_time(serve, stream, most):
    server = serve(f"--max-queue-size={most}")
    body = {"model": "m", "prompt": ["3", "x"] * 300, "stream": stream}
    path = "/v1/completions"
    chunks = server.events(path, body)[:-1] if stream else [server.call(path, body)[1]]
    texts = [""] * 600
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        texts[choice["index"]] += choice["text"]
    assert texts == ["xy", "y"] * 300


def test_a_long_prompt_holds_up_neither_its_own_model_nor_another(serve):
    server = serve("--threads=2")
    with begin(server, prompt=[97] * 190_000, max_tokens=1):
        eventually(lambda: server.llm_metric("requests_running", "m") == 1)
        assert complete(server, model="other") == complete(server) == ["xy"]
        assert server.llm_metric("requests_running", "m") == 1


def test_a_constraint_with_costly_tokens_sits_steps_out_and_stops_with_its_caller(serve):
    server = serve("--num-speculative-tokens=0")
    with begin(server, guided_grammar=AMBIGUOUS, n=32):
        eventually(lambda: generated(server) > 32 * 20)
        before = generated(server)
        assert complete(server, prompt="b", max_tokens=300) == ["b" * 300]
        # In shared steps, its 32 choices would each have had as many tokens as that one.
        assert generated(server) - before < 300 + 32 * 100
    threads = f"/proc/{server.process.pid}/task"
    eventually(lambda: "constraint" not in thread_names(threads))


def thread_names(folder):
    names = []
    for file in Path(folder).glob("*/comm"):
        with contextlib.suppress(OSError):
            names.append(file.read_text().strip())
    return names


def test_a_constraint_that_runs_out_of_fuel_fails_and_does_not_seem_to_end(serve):
    alternatives = " | ".join(f'w "{at:04}"' for at in range(9000))
    grammar = f'start: "aa" x\nx: "a" y\ny: {alternatives}\nw: "b" | "c" w'
    body = {"model": "m", "prompt": "a", "guided_grammar": grammar.replace('"aa"', "/[ab]{3}/")}
    status, answer = serve().call("/v1/completions", body)
    assert (status, "cannot be held to its constraint" in json.dumps(answer)) == (400, True), answer
