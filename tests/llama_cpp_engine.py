"""The llama.cpp engine. It needs a build with that feature, so only tests/llama-cpp runs this."""

import json
import random
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import families
import gguf
import numpy as np
import pytest
from ggufs import MODELS, write_model
from harness import eventually
from llms import PROMPT, architecture, prompt_logprobs, seeded, user, write_folder, write_gguf
from test_llm_tokenizers import check, trained
from test_llm_weights import GOLDENS, WIDE

# Sums are in F16, and their order depends on the batch. A wrong context is off by tenths.
TOLERANCE = 0.03


def version_folder(repository, name, **settings):
    folder = repository / name / "1"
    folder.mkdir(parents=True)
    (folder / "model.json").write_text(json.dumps(settings))
    return folder


def populate(repository):
    for name in MODELS:
        # The native engine would take this one, which is a Gemma 2.
        chosen = {"engine": "llama-cpp"} if name == "sliding" else {}
        write_model(version_folder(repository, name, **chosen) / "m.gguf", name)
        small = {"max_model_len": 200, "kv_cache_memory_bytes": "80K", "max_num_batched_tokens": 40}
        small |= chosen
        write_model(version_folder(repository, f"{name}-small", **small) / "m.gguf", name)
    for name, engine in [("asked", "llama-cpp"), ("auto", "auto")]:
        folder = version_folder(repository, name, engine=engine)
        write_gguf(folder / "m.gguf", *architecture("llama"))


def complete(server, model, prompt, salt, **options):
    """Gives each choice's tokens with their log-probabilities, and the count of cached tokens."""
    options = {"max_tokens": 6, "temperature": 8, "ignore_eos": True, "logprobs": 0} | options
    inputs = {
        "input_ids": np.int32(prompt),
        "sampling_parameters": np.array([json.dumps(options | {"cache_salt": salt})], object),
        "return_logprobs": np.array([True]),
        "return_num_cached_tokens": np.array([True]),
    }
    (answer,) = server.stream(model, inputs)
    choices = [
        (tokens, [score[str(t)]["logprob"] for t, score in zip(tokens, scores, strict=True)])
        for tokens, scores in zip(
            answer["output_ids"], map(json.loads, answer["logprobs"]), strict=True
        )
    ]
    return choices, answer["num_cached_tokens"][0]


def check_against_a_fresh_run(server, model, prompt, choices):
    """A prompt that is scored takes nothing from the cache."""
    for tokens, logprobs in choices:
        fresh = prompt_logprobs(server, model, prompt + tokens)[-len(tokens) :]
        np.testing.assert_allclose(logprobs, fresh, atol=TOLERANCE)


def test_logits_match_transformers(server):
    errors = abs(prompt_logprobs(server, "asked") - GOLDENS["llama"])
    assert errors.max() < TOLERANCE
    assert errors.mean() < 0.005


@pytest.mark.parametrize("name", ["granite", "phi3-longrope", "smollm3"])
def test_llama_cpp_reads_the_seeded_files_as_the_native_engine_does(start, repository, name):
    """This checks that write_gguf keeps to llama.cpp's conventions for each family."""
    folder = version_folder(repository, name, engine="llama-cpp")
    write_gguf(folder / "m.gguf", *architecture(name))
    errors = abs(prompt_logprobs(start(), name) - GOLDENS[name])
    # SmolLM3 has more layers than the other models, and so gathers more rounding.
    assert errors.max() < 2 * TOLERANCE
    assert errors.mean() < 0.01


BEYOND_LLAMA_CPP = {
    "deepseek_v3-direct": "it accepts queries without a latent only with 26 or 27 layers",
    "gpt_oss-mxfp4": "it ignores rope.scaling.yarn_truncate",
    "qwen3_5": "this version is older than the converter that joins the projections",
}


@pytest.mark.parametrize("name", sorted(set(families.IN_GGUF) - set(BEYOND_LLAMA_CPP)))
def test_llama_cpp_agrees_with_transformers_on_each_familys_file(start, tmp_path, name):
    """This checks that each family's `to_gguf` keeps to llama.cpp's conventions."""
    file = families.write_model(tmp_path / "m.gguf", name)
    server = start(file, "--engine=llama-cpp", repository=None)
    prompt = families.changed_prompt(GOLDENS[name]["changed"])
    errors = abs(prompt_logprobs(server, "m", prompt) - GOLDENS[name]["logprobs"])
    # llama.cpp's coarser sums may choose another expert for a few tokens.
    assert np.quantile(errors, 0.9) < TOLERANCE


def test_the_log_says_what_was_chosen_and_why(server):
    for line in [
        "'asked' takes llama.cpp on the CPU, because 'engine' is llama-cpp and no GPU was found",
        "'auto' takes the native engine on the CPU, because no GPU was found",
        "'hybrid' takes llama.cpp on the CPU, because the native engine refused it",
        "(architecture 'jamba' is not supported)",
        "READY on llama.cpp, mamba",
    ]:
        assert line in server.log()
    assert "llama_model_loader" not in server.log()


@pytest.mark.parametrize("model", MODELS)
def test_a_prefix_is_reused_where_the_model_allows_it(server, model):
    salt, prompt = uuid.uuid4().hex, PROMPT[:100]

    def cached(prompt, salt=salt):
        choices, count = complete(server, model, prompt, salt)
        check_against_a_fresh_run(server, model, prompt, choices)
        return count

    [(answer, _)], count = complete(server, model, prompt, salt)
    assert count == 0
    turn = prompt + answer + PROMPT[200:220]
    assert cached(turn, "another" + salt) == 0
    assert cached(turn) == 105
    # Cells before a window last only until llama.cpp overwrites them.
    allowed = {"full": {60}, "sliding": {0, 60}}.get(model, {0})
    assert cached(prompt[:60] + PROMPT[250:270]) in allowed


@pytest.mark.parametrize("model", MODELS)
def test_choices_share_their_prompt(server, model):
    before = server.statistics(model)["execution_count"]
    choices, _ = complete(server, model, PROMPT, uuid.uuid4().hex, n=12, max_tokens=5)
    # The prompt takes 2 steps and the answers 4 more. Twelve prompts would take 15.
    assert server.statistics(model)["execution_count"] - before <= 8
    assert len({tuple(tokens) for tokens, _ in choices}) == 12
    check_against_a_fresh_run(server, model, PROMPT, choices)


@pytest.mark.parametrize("model", MODELS)
def test_a_crowd_in_little_memory_gets_right_answers(server, model):
    name, rng = f"{model}-small", random.Random(5)
    own = [[rng.randrange(256) for _ in range(rng.randrange(1, 30))] for _ in range(24)]
    prompts = [PROMPT[: rng.choice([0, 20, 50, 80])] + tokens for tokens in own]

    def run(prompt):
        return complete(server, name, prompt, "crowd", n=4, max_tokens=90)[0]

    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(run, prompts))
    for prompt, choices in zip(prompts, answers, strict=True):
        check_against_a_fresh_run(server, name, prompt, choices)
    # Without attention a sequence does not grow, and only gives way if another request has too few.
    if model != "recurrent":
        assert server.llm_metric("preemptions_total", name) > 0
    assert server.llm_metric("kv_cache_usage_ratio", name) == 0


def test_an_idle_server_uses_no_cpu(server):
    server.openai().chat.completions.create(model="full", messages=user("a"), max_tokens=4)
    before = server.cpu_ticks()
    time.sleep(1)
    assert server.cpu_ticks() <= before + 1


def test_auto_takes_an_unknown_type_and_a_split_file_of_an_unknown_architecture(start, tmp_path):
    weights, kind = seeded(WIDE), gguf.GGMLQuantizationType.TQ2_0
    packed = gguf.quantize(weights["lm_head.weight"].astype(np.float32), kind)
    heads = {"packed": (kind, packed), "floats": gguf.dequantize(packed, kind)}
    files = [
        write_gguf(tmp_path / f"{name}.gguf", WIDE, weights | {"lm_head.weight": head})
        for name, head in heads.items()
    ]
    write_model(tmp_path / "part.gguf", "full", split_max_tensors=12)
    files += [
        f"split={tmp_path}/part-00001-of-00002.gguf",
        write_model(tmp_path / "a.gguf", "full"),
    ]
    server = start(*files, repository=None)
    assert "refused it ('output.weight' is TQ2_0)" in server.log()
    expected = prompt_logprobs(server, "floats")
    assert abs(prompt_logprobs(server, "packed") - expected).mean() < 0.03 * expected.std()
    np.testing.assert_allclose(
        prompt_logprobs(server, "split"), prompt_logprobs(server, "a"), atol=TOLERANCE
    )


def test_word_rules_that_we_lack_come_from_llama_cpp(start, tmp_path):
    original = trained("llama-bpe")
    # ChatGLM splits words as Llama 3 does.
    write_model(tmp_path / "m.gguf", "full", tokenizer=original, pre="chatglm-bpe")
    server = start(tmp_path / "m.gguf", repository=None)
    check(server, lambda text: original.encode(text).ids, original.decode)
    marked = server.call("/tokenize", {"content": "a<|im_end|> b"})[1]["tokens"]
    assert marked == original.encode("a<|im_end|> b").ids
    ask = {"model": "m", "prompt": "a", "max_tokens": 2}
    for piece, text, reason in [("Ġ", "  ", "length"), ("<|im_end|>", "", "stop")]:
        bias = {original.token_to_id(piece): 100}
        (choice,) = server.openai().completions.create(**ask, logit_bias=bias).choices
        assert (choice.text, choice.finish_reason) == (text, reason)


def test_a_very_long_word_does_not_overflow_the_tokenizers_stack(start, tmp_path):
    server = start(write_model(tmp_path / "m.gguf", "full", pre="deepseek-coder"), repository=None)
    assert len(server.call("/tokenize", {"content": "a" * 200_000})[1]["tokens"]) == 200_000


def test_options_without_an_effect_are_named_and_the_library_logs_when_verbose(start, repository):
    write_model(repository / "m/1/m.gguf", "full")
    (repository / "m/config.pbtxt").write_text("instance_group { kind: KIND_CPU }")
    log = start("--quantize=q8_0", "--kernels=portable", "--log-verbose=1").log()
    assert "(--quantize) has no effect on llama.cpp" in log
    assert "--kernels has no effect on llama.cpp" in log
    assert "and its instance group is KIND_CPU" in log
    assert "DEBUG llama.cpp: llama_model_loader" in log


def test_a_bad_model_fails_alone_and_says_why(start, repository):
    def write(name, changes=None, **settings):
        return write_model(version_folder(repository, name, **settings) / "m.gguf", "full", changes)

    write("good")
    write("deeper", {"block_count": 3})
    write("asserts", {"block_count": 100_000})
    write("native", engine="native")
    short, alien = write("short"), write("alien")
    short.write_bytes(short.read_bytes()[:-100])
    alien.write_bytes(alien.read_bytes().replace(b"gemma", b"gemmo"))
    folder = write_folder(repository / "folder/1", *architecture("llama"))
    (folder / "model.json").write_text('{"engine": "llama-cpp"}')
    server = start("--exit-on-error=false")
    reasons = {e["name"]: e.get("reason", "") for e in server.http.get_model_repository_index()}
    for name, reason in {
        "deeper": "tensor 'blk.2.attn_norm.weight' not found",
        "asserts": "llama.cpp crashed on it in a trial",
        "native": "architecture 'gemma' is not supported",
        "short": "not within the file bounds",
        "alien": "unknown model architecture: 'gemmo'",
        "folder": "engine 'llama-cpp' reads only GGUF files",
    }.items():
        assert reason in reasons[name]
    assert [model.id for model in server.openai().models.list()] == ["good"]


def test_a_damaged_header_never_does_more_than_fail_its_model(start, repository):
    path, rng, failures = write_model(repository / "m/1/m.gguf", "hybrid"), random.Random(3), 0
    server, whole = start("--model-control-mode=explicit"), path.read_bytes()
    for _ in range(100):
        damaged = bytearray(whole)
        damaged[rng.randrange(rng.choice([500, 6000]))] = rng.choice([0, 57, 127, 255])
        path.write_bytes(damaged)
        status, answer = server.request("POST", "/v2/repository/models/m/load")
        assert status in (200, 400, 501), answer
        failures += status != 200
    assert failures > 30
    assert "panicked" not in server.log()


def test_unloading_frees_the_model(start, repository):
    write_model(version_folder(repository, "m", kv_cache_memory_bytes="200M") / "m.gguf", "full")
    server = start("--model-control-mode=explicit", "--load-model=m")
    loaded = server.resources()["megabytes"]
    server.http.unload_model("m")
    eventually(lambda: server.resources()["megabytes"] < loaded - 150)
