"""Architectures against transformers, GGUF types against the gguf package, and bad files."""

import json
import random
import re
from pathlib import Path

import families
import gguf
import numpy as np
import pytest
from clusters import await_workers, metric
from families.model import WINDOW
from harness import despina
from llms import (
    ARCHITECTURES,
    AROUND_SWITCH,
    IN_GGUF,
    LONGROPE,
    LONGROPE_SWITCH,
    PROMPT,
    SMALL,
    architecture,
    byte_level_vocabulary,
    byte_tokenizer,
    prompt_logprobs,
    seeded,
    user,
    write_folder,
    write_gguf,
)

GOLDENS = json.loads(Path(__file__).with_name("goldens.json").read_text())
TYPES = ["F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K"]
TABLES = ["model.embed_tokens.weight", "lm_head.weight"]
WIDE = SMALL | {"model_type": "llama", "hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
WIDE |= {"num_attention_heads": 4, "num_hidden_layers": 2}


def version_folder(repository, name):
    (repository / name / "1").mkdir(parents=True)
    return repository / name / "1"


REPEATED = ord("a")


def populate(repository):
    for at, name in enumerate(ARCHITECTURES):
        write_folder(repository / name / "1", *architecture(name), shards=1 + at % 3)
    for name in IN_GGUF:
        write_gguf(version_folder(repository, f"{name}-gguf") / "any.gguf", *architecture(name))


@pytest.mark.parametrize("name", [*ARCHITECTURES, *(f"{name}-gguf" for name in IN_GGUF)])
def test_logits_match_transformers(server, name):
    errors = abs(prompt_logprobs(server, name) - GOLDENS[name.removesuffix("-gguf")])
    # Keys and values are kept in F16.
    assert errors.max() < 0.02
    assert errors.mean() < 0.002


@pytest.mark.parametrize(
    ("name", "source"),
    [(name, "folder") for name in families.MODELS] + [(name, "gguf") for name in families.IN_GGUF],
)
def test_a_family_matches_transformers(start, tmp_path, name, source):
    path = families.write_model(tmp_path / ("m.gguf" if source == "gguf" else "m"), name)
    server = start(f"m={path}", repository=None)
    prompt = families.changed_prompt(GOLDENS[name]["changed"])
    errors = abs(prompt_logprobs(server, "m", prompt) - GOLDENS[name]["logprobs"])
    assert errors.max() < 0.02
    assert errors.mean() < 0.003
    assert "not known" not in server.log()
    # Tokens that are generated one at a time pass a window's length, and read the kept state.
    head, count = prompt[:50], WINDOW + 3
    generated = greedy_scores(server, "m", head, count)
    scored = prompt_logprobs(server, "m", head + [REPEATED] * count)[-count:]
    np.testing.assert_allclose(generated, scored, atol=1e-5)


def failures_by_model(start):
    index = start("--exit-on-error=false").http.get_model_repository_index()
    return {entry["name"]: entry.get("reason", "") for entry in index}


# Each is a model, a change to its text model's config, and what the refusal must name.
UNKNOWN_SETTINGS = [
    ("mixtral", {"hidden_act": "mish"}, "mish"),
    ("mixtral", {"num_experts_per_tok": 6}, "num_experts_per_tok"),
    ("qwen3_moe", {"rope_scaling": {"rope_type": "spiral", "factor": 2.0}}, "spiral"),
    ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step"),
    ("granitemoe", {"num_experts_per_tok": 0}, "num_experts_per_tok"),
    ("glm4_moe", {"n_group": 5}, "n_group"),
    ("gpt_oss", {"layer_types": ["chunked_attention"] * 3}, "chunked_attention"),
    ("gpt_oss-mxfp4", {"quantization_config": {"quant_method": "nvfp4"}}, "nvfp4"),
    ("deepseek_v3", {"scoring_func": "tanh"}, "scoring_func"),
    ("deepseek_v3", {"topk_method": "sinkhorn"}, "topk_method"),
    ("gemma3", {"hidden_activation": "mish"}, "mish"),
    ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
    ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
    ("gemma4", {"num_kv_shared_layers": 6}, "num_kv_shared_layers"),
    ("ministral", {"layer_types": ["full_attention"]}, "layer_types"),
    ("mistral3", {"model_type": "mistral9"}, "mistral9"),
    ("lfm2-custom", {"layer_types": ["mamba"] * 4}, "mamba"),
    ("qwen3_next", {"linear_num_key_heads": 4}, "linear_num_key_heads"),
    ("qwen3_5", {"layer_types": ["sparse_attention"] * 4}, "sparse_attention"),
]


def test_a_setting_that_a_family_lacks_is_refused_by_name(start, repository):
    for number, (name, changes, _) in enumerate(UNKNOWN_SETTINGS):
        config, weights = families.text_model(name)
        wrapped = families.MODELS[name].wrap(config | changes, weights)
        write_folder(repository / f"m{number}/1", *wrapped)
    reasons = failures_by_model(start)
    unnamed = [
        (name, word, reasons[f"m{number}"])
        for number, (name, _, word) in enumerate(UNKNOWN_SETTINGS)
        if word not in reasons[f"m{number}"]
    ]
    assert not unnamed


def test_a_gguf_file_with_an_unknown_router_or_block_is_refused_by_name(start, repository):
    stray = {"blk.0.attn_sinks.weight": np.ones(6)}
    cases = {
        "expert_gating_func": ("glm4_moe", {"expert_gating_func": 9}, {}),
        "spiral": ("gpt_oss", {"rope.scaling.type": "spiral"}, {}),
        "blk.0.attn_sinks.weight": ("gemma3", {}, stray),
    }
    for number, (name, keys, tensors) in enumerate(cases.values()):
        kind, metadata, own = families.FAMILIES[name].to_gguf(*families.text_model(name))
        file = version_folder(repository, f"m{number}") / "m.gguf"
        families.write_gguf(file, kind, metadata | keys, own | tensors)
    reasons = failures_by_model(start)
    for number, word in enumerate(cases):
        assert word in reasons[f"m{number}"]


def test_every_key_of_the_seeded_models_is_known(server):
    assert "not known" not in server.log()


@pytest.mark.parametrize("name", ["phi3-longrope", "phi3-longrope-gguf"])
def test_the_length_of_a_prompt_chooses_longropes_factors(server, name):
    for side, prompt in AROUND_SWITCH.items():
        errors = abs(prompt_logprobs(server, name, prompt) - GOLDENS[f"phi3-longrope-{side}"])
        assert errors.max() < 0.02, side
    short = np.array(GOLDENS["phi3-longrope-short"])
    assert abs(short - GOLDENS["phi3-longrope-long"][:-1]).max() > 0.5


def greedy_scores(server, model, prompt, max_tokens, **options):
    """Returns the log-probabilities of a generation that is made to repeat one token."""
    body = {"model": model, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
    body |= {"logprobs": 0, "logit_bias": {REPEATED: 100}} | options
    status, answer = server.call("/v1/completions", body)
    assert status == 200, answer
    return answer["choices"][0]["logprobs"]["token_logprobs"]


def check_generation_across_the_switch(server, model):
    """Each token must score as it does after a prompt of its own, which shares no page."""
    # The repeats make the proposer draft tokens up to the switch.
    prompt = PROMPT[: LONGROPE_SWITCH - 30] + [REPEATED] * 18
    alone = [
        greedy_scores(server, model, prompt + [REPEATED] * count, 1, cache_salt=f"s{count}")[0]
        for count in range(24)
    ]
    # The second run finds the pages of both kinds that the first has left in the cache.
    for _ in range(2):
        assert greedy_scores(server, model, prompt, len(alone)) == alone


def test_a_sequence_that_outgrows_longropes_short_factors_is_computed_again(server):
    check_generation_across_the_switch(server, "phi3-longrope")
    assert metric(server, "llm_speculated_tokens_accepted_total", "phi3-longrope") > 0


def test_longropes_pages_are_found_and_moved_on_both_sides_of_the_switch(cluster, repository):
    write_folder(repository / "m/1", *architecture("phi3-longrope"))
    cluster.worker("prefill", role="prefill")
    decoder = cluster.worker("decode", role="decode")
    gateway = cluster.gateway("--prefill-threshold=32")
    await_workers(gateway, 2, "m")
    imported = 0
    for length in (LONGROPE_SWITCH - 20, LONGROPE_SWITCH + 20):
        prompt = PROMPT[:length]
        scores = greedy_scores(gateway, "m", prompt, 4)
        assert scores == greedy_scores(decoder, "m", prompt, 4, cache_salt="alone")
        imported += length // 16 * 16
        assert metric(decoder, "llm_kv_imported_tokens_total") == imported
    check_generation_across_the_switch(gateway, "m")


def test_a_granite_file_can_switch_rope_off(start, tmp_path):
    def vocabulary_and_switch(writer):
        byte_level_vocabulary(writer, byte_tokenizer(), "gpt-2", SMALL["vocab_size"])
        writer.add_rope_scaling_finetuned(False)

    config, weights = architecture("granite")
    thetas = {"a": 10.0, "b": 5000.0}
    files = [
        write_gguf(
            tmp_path / f"{name}.gguf",
            config | {"rope_theta": theta},
            weights,
            vocabulary_and_switch,
        )
        for name, theta in thetas.items()
    ]
    server = start(*files, repository=None)
    np.testing.assert_array_equal(prompt_logprobs(server, "a"), prompt_logprobs(server, "b"))


def test_a_familys_own_settings_are_checked(start, repository):
    custom_code = {"AutoModelForCausalLM": "modeling_own.Phi3ForCausalLM"}
    cases = {
        "'auto_map'": ("phi3", {"auto_map": custom_code}),
        "'linear' is not supported; longrope is": ("phi3", {"rope_scaling": {"type": "linear"}}),
        "'long_factor' has 1 entries": ("phi3", {"rope_scaling": LONGROPE | {"long_factor": [1]}}),
        "not finite": ("phi3", {"rope_scaling": LONGROPE | {"short_factor": [1, 0, 1]}}),
        "rotates 3 dimensions": ("phi3", {"partial_rotary_factor": 0.25}),
        "rotates 24 dimensions": ("phi3", {"partial_rotary_factor": 2}),
        "sliding_window is 0": ("phi3", {"sliding_window": 0}),
        "'no_rope_layers' has 2 entries": ("smollm3", {"no_rope_layers": [1, 0]}),
        "no_rope_layer_interval is 0": ("smollm3", {"no_rope_layer_interval": 0}),
        "'partial_rotary_factor'": ("granite", {"partial_rotary_factor": 0.5}),
        "'logits_scaling' is not valid": ("granite", {"logits_scaling": "8"}),
    }
    for number, (name, changes) in enumerate(cases.values()):
        config, weights = architecture(name)
        write_folder(repository / f"m{number}/1", config | changes, weights)
    reasons = failures_by_model(start)
    for number, words in enumerate(cases):
        assert words in reasons[f"m{number}"]


def test_every_kernel_set_agrees_and_quantising_stays_close(server, start):
    flags = Path("/proc/cpuinfo").read_text().split()
    for kernels in ["portable", *({"avx2"} & set(flags))]:
        other = start(f"--kernels={kernels}", "--quantize=q8_0", repository=server.repository)
        assert f"qwen3 Q8_0 {kernels} kernels" in other.log()
        errors = abs(prompt_logprobs(other, "qwen3") - GOLDENS["qwen3"])
        assert 0.002 < errors.mean() < 0.06


def test_four_bit_weights_and_eight_bit_keys_stay_close(server, start):
    def error(other):
        return abs(prompt_logprobs(other, "qwen3") - GOLDENS["qwen3"]).mean()

    def kv_tokens(other):
        return int(re.search(r"^qwen3 .* for (\d+) tokens", other.log(), re.MULTILINE)[1])

    memory = "--kv-cache-memory-bytes=8M"
    small = start("--quantize=q4_0", memory, repository=server.repository)
    short = start("--kv-cache-dtype=int8", memory, repository=server.repository)
    assert "qwen3 Q4_0" in small.log()
    assert error(server) < error(short) < 0.03 < error(small) < 0.3 * np.std(GOLDENS["qwen3"])
    assert kv_tokens(short) > 1.5 * kv_tokens(small)


def stored(name, weight, rng):
    """The gguf package cannot make K-quants, so those are random bytes with small scales."""
    kind = gguf.GGMLQuantizationType[name]
    if not name.endswith("_K"):
        return kind, gguf.quantize(weight, kind)
    size, byte_size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.randint(0, 256, (weight.size // size, byte_size), np.uint8)
    scales = {"Q4_K": [2e-4, 1.5e-3], "Q5_K": [1e-4, 1.5e-3], "Q6_K": [5e-5]}[name]
    halves = (rng.uniform(0.9, 1.1, (len(blocks), 1)) * scales).astype(np.float16).view(np.uint8)
    blocks[:, slice(208, 210) if name == "Q6_K" else slice(0, 4)] = halves
    return kind, blocks.reshape(len(weight), -1)


@pytest.mark.parametrize("name", [*TYPES, "mixed"])
def test_a_gguf_type_is_read_as_the_gguf_package_reads_it(start, tmp_path, name):
    rng, weights = np.random.RandomState(2), seeded(WIDE)
    packed = {
        key: stored(TYPES[at % len(TYPES)] if name == "mixed" else name, weight, rng)
        for at, (key, weight) in enumerate(weights.items())
        if weight.ndim == 2
    }
    floats = weights | {key: gguf.dequantize(data, kind) for key, (kind, data) in packed.items()}
    table = "model.embed_tokens.weight"
    models = {"floats": floats, "table": floats | {table: packed[table]}, "all": floats | packed}
    files = [write_gguf(tmp_path / f"{key}.gguf", WIDE, value) for key, value in models.items()]
    server = start(*files, repository=None)
    expected = prompt_logprobs(server, "floats")
    # An embedding is only dequantised, so it must be exact. A product quantises its input too.
    np.testing.assert_array_equal(prompt_logprobs(server, "table"), expected)
    assert abs(prompt_logprobs(server, "all") - expected).mean() < 0.03 * expected.std()


def test_quantising_at_load_gives_the_weights_of_a_q8_0_file(start, tmp_path):
    weights = seeded(WIDE)
    packed = {key: stored("Q8_0", value, None) for key, value in weights.items() if value.ndim == 2}
    folder = write_folder(tmp_path / "folder", WIDE, weights)
    file = write_gguf(tmp_path / "file.gguf", WIDE, weights | packed)
    server = start(folder, file, "--quantize", "q8_0", repository=None)
    assert (prompt_logprobs(server, "folder") == prompt_logprobs(server, "file.gguf")).all()


def test_tied_tables_stand_for_each_other_unless_they_differ(start, tmp_path):
    config, weights = architecture("llama")
    tied, (table, head) = config | {"tie_word_embeddings": True}, TABLES
    alike = weights | {head: weights[table]}
    cases = {"differ": weights, "alike": alike}
    cases |= {f"no{at}": {k: alike[k] for k in alike if k != TABLES[at]} for at in (0, 1)}
    folders = [write_folder(tmp_path / name, tied, own) for name, own in cases.items()]
    server = start(*folders, repository=None)
    differ, *others = (prompt_logprobs(server, name) for name in cases)
    assert abs(differ - GOLDENS["llama"]).max() < 0.02 < abs(differ - others[0]).max()
    assert all((other == others[0]).all() for other in others)


def test_a_bad_model_fails_alone_and_says_why(start, repository):
    config, weights = architecture("llama")
    norm, extra = "model.norm.weight", "model.layers.0.self_attn.sinks"
    gpt2 = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}
    cases = {
        "good": (config, weights, ""),
        "gpt2": (gpt2, weights, "'gpt2' ('GPT2LMHeadModel') is not supported; those that work"),
        "awq": (config | {"quantization_config": {"quant_method": "awq"}}, weights, "'awq'"),
        "rope": (config | {"rope_scaling": {"type": "longrope"}}, weights, "'longrope'"),
        "wider": (config | {"intermediate_size": 8}, weights, "the config calls for [8, 72]"),
        "deeper": (config | {"num_hidden_layers": 4}, weights, "lack 'model.layers.3"),
        "headless": (config | {"num_attention_heads": 0}, weights, "num_attention_heads is 0"),
        "extra": (config, weights | {extra: weights[norm]}, f"hold '{extra}'"),
        "nan": (config, weights | {norm: weights[norm] * np.nan}, "logits are not finite"),
        "short": (config, weights, "model.safetensors: it is cut off"),
    }
    for name, (own_config, own_weights, _) in cases.items():
        write_folder(repository / name / "1", own_config, own_weights)
    short = repository / "short/1/model.safetensors"
    short.write_bytes(short.read_bytes()[:-1])
    q2 = gguf.GGMLQuantizationType.TQ1_0, np.zeros((270, 54), np.uint8)
    write_gguf(version_folder(repository, "q2") / "m.gguf", WIDE, {"lm_head.weight": q2})
    cases["q2"] = (None, None, "is TQ1_0; the types that work are F32")

    server = start("--exit-on-error=false")
    reasons = {e["name"]: e.get("reason", "") for e in server.http.get_model_repository_index()}
    for name, (_, _, reason) in cases.items():
        assert reason in reasons[name]
    assert [model.id for model in server.openai().models.list()] == ["good"]
    status, answer = server.call("/v1/chat/completions", {"model": "short", "messages": user("a")})
    assert (status, "cut off" in answer["error"]["message"]) == (404, True)
    assert "short: failed" in despina("check", repository).stdout


def test_a_damaged_header_never_does_more_than_fail_its_model(start, repository, tmp_path):
    config, weights = architecture("qwen3")
    folder = write_folder(repository / "folder/1", config, weights)
    file = write_gguf(version_folder(repository, "file") / "m.gguf", config, weights)
    server, rng, failures = start("--model-control-mode=explicit"), random.Random(3), 0
    for name, path in [("folder", folder / "model.safetensors"), ("file", file)]:
        whole = path.read_bytes()
        for turn in range(150):
            damaged = bytearray(whole[: rng.randrange(9000)] if turn % 5 == 0 else whole)
            if damaged:
                at = rng.randrange(min(len(damaged), rng.choice([40, 600, 9000])))
                damaged[at] = rng.choice([0, 57, 127, 255])
            path.write_bytes(damaged)
            status, answer = server.request("POST", f"/v2/repository/models/{name}/load")
            assert status in (200, 400, 501), answer
            failures += status != 200
    assert failures > 150
    assert "panicked" not in server.log()
