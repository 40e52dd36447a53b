"""Tests the tokens that a GPU draws itself, against those that the host draws from its logits."""

import contextlib
import json

import pytest
import stand_in
from gpus import SMALL_STEPS, generate, write_llama
from harness import Server
from llms import write_reciter

VOCABULARY = 4000
# A bias of zero changes no logit, and makes the host draw.
ON_HOST = {"logit_bias": {"0": 0}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("draws")
    write_llama(folder / "models", changes={"vocab_size": VOCABULARY})
    write_reciter(folder / "models/recite/1", "1ab</s>", "xyzx", "2!", poison="!")
    env = stand_in.build(folder, devices=1, log=1)
    flags = ["--engine=cuda", *SMALL_STEPS]
    with contextlib.closing(Server(folder, folder / "models", flags, env)) as server:
        server.env = env
        yield server.wait_until_listening()


def tokens(server, prompt="Hello", model="m", **options):
    """Returns each choice's token ids, and the bytes that came back from the GPU for each token."""
    options = {"max_tokens": 8, "seed": 5, "ignore_eos": True, "n": 2} | options
    before = stand_in.counters(server.env)["to_host"]
    body = {
        "text_input": prompt,
        "return_output_ids": True,
        "sampling_parameters": json.dumps(options),
    }
    status, answer = server.call(f"/v2/models/{model}/generate", body)
    assert status == 200, answer
    copied = stand_in.counters(server.env)["to_host"] - before
    return answer["output_ids"], copied / options["max_tokens"] / options["n"]


@pytest.mark.parametrize(
    "options", [{"temperature": 0, "top_k": 3}, {"temperature": 1}, {"temperature": 0.6}]
)
def test_the_device_draws_what_the_host_would_without_sending_logits(server, options):
    drawn, copied = tokens(server, **options)
    assert copied < VOCABULARY
    on_host, copied = tokens(server, **options, **ON_HOST)
    assert copied >= 4 * VOCABULARY
    assert drawn == on_host == tokens(server, **options, logprobs=2)[0]


def test_log_probabilities_are_the_models_own_wherever_the_token_is_drawn(server):
    assert generate(server, temperature=0.6) == generate(server, temperature=0.6, **ON_HOST)


def test_min_tokens_keeps_the_device_from_ending_a_choice(server):
    def finish(**options):
        options = {"temperature": 0, "ignore_eos": False, "max_tokens": 5} | options
        choice = generate(server, "1", "recite", **options)[0]
        assert choice == generate(server, "1", "recite", **options, **ON_HOST)[0]
        return choice["finish_reason"], len(choice["logprobs"]["tokens"])

    assert finish() == finish(min_tokens=2)
    assert finish()[0] == "stop"
    assert finish(min_tokens=3) == ("length", 5)


def test_draft_tokens_are_accepted_and_rejected_as_on_the_host(server):
    def accepted():
        return server.llm_metric("speculated_tokens_accepted_total", "recite")

    before = accepted()
    options = {"model": "recite", "max_tokens": 24, "n": 1}
    assert tokens(server, "xyzxyzxyzx", temperature=0, **options)[0] == list(b"yzx" * 8)
    assert accepted() > before
    # At this temperature the loop breaks now and then.
    hot = tokens(server, "xyzxyzxyzx", temperature=5, **options)[0]
    assert hot != list(b"yzx" * 8)
    assert hot == tokens(server, "xyzxyzxyzx", temperature=5, **options, **ON_HOST)[0]


def test_logits_that_are_not_finite_fail_only_their_request(server):
    status, answer = server.call("/v1/completions", {"model": "recite", "prompt": "2"})
    assert status == 500
    assert "not finite" in answer["error"]["message"]
    assert server.http.is_model_ready("recite")
    assert generate(server, "1", "recite", temperature=0, max_tokens=2)[0]["text"] == "ab"
