"""The CUDA engine's answers over HTTP, from its real PTX on the stand-in driver.

Nothing here is evidence about a real GPU. `tests/gpu` makes the same kinds of check on one.
"""

import contextlib

import families
import llms
import pytest
import stand_in
from gpu_checks import invariance
from gpu_checks.accuracy import check_close, golden
from gpu_checks.server import ask
from harness import Server
from llms import EOT, LONGROPE_SWITCH, prompt_logprobs

NAMES = [*llms.ARCHITECTURES, *families.MODELS]
# These files order their heads or their experts otherwise than a checkpoint does.
GGUF_NAMES = ["llama3", "gpt_oss-mxfp4", "deepseek_v3", "qwen3_5"]
ON_GPU = ["--engine=cuda", "--kv-cache-memory-bytes=8M", "--max-num-batched-tokens=160"]
# This reaches into a third span of attention, and past the switch to LongRoPE's long factors.
PROMPT_TOKENS = LONGROPE_SWITCH + 12


def populate(repository):
    for name in NAMES:
        families.write_model(repository / name / "1", name)
    for name in GGUF_NAMES:
        families.write_model(repository / f"{name}-gguf/1/m.gguf", name)


@pytest.fixture(scope="module")
def on_gpu(server, tmp_path_factory):
    """Serves the same repository as `server`, which computes on the CPU."""
    folder = tmp_path_factory.mktemp("gpu")
    with contextlib.closing(
        Server(
            folder,
            server.repository,
            ON_GPU,
            stand_in.build(folder, devices=1, memory_bytes=4 << 30),
        )
    ) as gpu:
        yield gpu.wait_until_listening()
        assert "stand-in CUDA driver:" not in gpu.log()


@pytest.mark.parametrize("model", [*NAMES, *(f"{name}-gguf" for name in GGUF_NAMES)])
def test_a_family_agrees_with_transformers_and_with_the_cpu(server, on_gpu, model):
    prompt, expected = golden(model.removesuffix("-gguf"))
    prompt = prompt[:PROMPT_TOKENS]
    found = prompt_logprobs(on_gpu, model, prompt)
    check_close(found, expected[: len(found)])
    on_cpu = prompt_logprobs(server, model, prompt)
    check_close(found, on_cpu)
    assert (found != on_cpu).any(), "the CPU has computed both"


def test_eight_bit_keys_stay_close(server, start, tmp_path):
    folder = server.repository / "qwen3/1"
    flags = [f"m={folder}", "--kv-cache-dtype=int8"]
    gpu = start(*flags, *ON_GPU, env=stand_in.build(tmp_path), repository=None)
    cpu = start(*flags, repository=None)
    prompt, expected = golden("qwen3")
    ours, on_cpu = (
        abs(
            prompt_logprobs(one, "m", prompt[:PROMPT_TOKENS]) - expected[: PROMPT_TOKENS - 1]
        ).mean()
        for one in (gpu, cpu)
    )
    assert 0.5 * on_cpu < ours < 1.5 * on_cpu


@pytest.mark.parametrize(
    ("name", "kv_format"),
    [("gpt_oss-mxfp4", "int8"), ("qwen3_5_moe_text", "f16")],
)
def test_an_answer_depends_on_no_batch_chunk_cache_draft_or_gpu_size(
    server, start, tmp_path, name, kv_format
):
    """The two GPUs have other sizes of shared memory, and so take other tiles."""
    flags = [f"m={server.repository / name / '1'}", *ON_GPU[:2], f"--kv-cache-dtype={kv_format}"]
    large = stand_in.build(tmp_path, compute_capability="9.0")
    small = large | {"STAND_IN_COMPUTE_CAPABILITY": "8.6"}
    reference = start(*flags, *invariance.REFERENCE_FLAGS, env=large, repository=None)
    batching = start(*flags, *invariance.BATCHING_FLAGS, env=small, repository=None)
    invariance.check_invariance(reference, batching, invariance.requests("m", 7, 80, 8))


def test_generation_replays_a_graph_and_leaves_the_logits_on_the_device(start, tmp_path):
    vocabulary, tokens = 5000, 30
    words = [f"w{token}." for token in range(EOT + 1, vocabulary)]
    folder = families.write_model(tmp_path / "m", "llama", {"vocab_size": vocabulary}, words=words)
    env = stand_in.build(tmp_path, log=1)
    gpu = start(folder, *ON_GPU, "--num-speculative-tokens=0", env=env, repository=None)

    def generate(**options):
        before = stand_in.counters(env)
        body = {"model": "m", "prompt": "a", "max_tokens": tokens, "ignore_eos": True, "seed": 1}
        (choice,) = ask(gpu, "completions", body | options)["choices"]
        return choice["text"], stand_in.counters(env) - before

    for temperature in (0, 1):
        text, counts = generate(temperature=temperature)
        assert counts["graph_launch"] >= tokens - 5
        assert counts["kernel:draw_tokens"] == tokens
        assert counts["to_host"] < 4 * vocabulary
        # A bias of 0 changes nothing, but makes the host draw.
        on_host, counts = generate(temperature=temperature, logit_bias={7: 0})
        assert counts["to_host"] >= tokens * 4 * vocabulary
        assert on_host == text


def test_smollm2_gives_its_first_tokens(start, tmp_path):
    flags = ["chat=HuggingFaceTB/SmolLM2-135M-Instruct", "--max-model-len=256"]
    gpu = start(*flags, *ON_GPU, env=stand_in.build(tmp_path), repository=None)
    cpu = start(*flags, repository=None)
    body = {"model": "chat", "prompt": "The capital of France is", "temperature": 0}
    ours, on_cpu = (
        ask(one, "completions", body | {"max_tokens": 2, "logprobs": 0})["choices"][0]
        for one in (gpu, cpu)
    )
    assert ours["text"] == on_cpu["text"] == " Paris."
    check_close(ours["logprobs"]["token_logprobs"], on_cpu["logprobs"]["token_logprobs"])
