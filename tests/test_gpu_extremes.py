"""The CUDA engine beyond a small prompt: long contexts, many logits and extreme values."""

import families
import numpy as np
import pytest
import stand_in
from gpus import generate
from llms import PROMPT, architecture, prompt_logprobs, write_folder

ON_GPU = ["--engine=cuda", "--kv-cache-memory-bytes=16M"]


def serve(start, folder, *flags, **machine):
    """Returns a server with the model in `folder`, and the environment of its one GPU."""
    own_folder = folder.with_name("-".join(["gpu", *map(str, machine.values())]))
    own_folder.mkdir()
    env = stand_in.build(own_folder, devices=1, log=1, **machine)
    return start(f"m={folder}", *ON_GPU, *flags, env=env, repository=None), env


def scores(choices):
    return np.array([choice["logprobs"]["token_logprobs"] for choice in choices], float)


def test_each_way_to_divide_a_long_attention_gives_the_same_bits(start, tmp_path):
    """A GPU's size decides whether a token's keys are taken whole, by section or by span."""
    changes = {"max_position_embeddings": 4096, "sliding_window": 1100, "num_hidden_layers": 2}
    changes |= {"layer_types": ["sliding_attention", "full_attention"]}
    folder = families.write_model(tmp_path / "m", "qwen2-sliding", changes)
    prompt = (PROMPT * 8)[:2110]
    answers, merges = [], []
    for multiprocessors in (1, 4, 132):
        gpu, env = serve(start, folder, "--num-speculative-tokens=0", sm_count=multiprocessors)
        before = stand_in.counters(env)
        answers.append(generate(gpu, prompt, temperature=0))
        merges.append((stand_in.counters(env) - before)["kernel:merge_partials"])
    assert merges[0] == 0 < min(merges[1:])
    assert answers[0] == answers[1] == answers[2]
    on_cpu = generate(start(f"m={folder}", repository=None), prompt, temperature=0)
    np.testing.assert_allclose(scores(answers[0]), scores(on_cpu), atol=0.02)


def test_more_rows_of_logits_than_the_gpu_holds_at_once(start, tmp_path):
    folder = families.write_model(tmp_path / "m", "llama", {"num_hidden_layers": 1})
    gpu, env = serve(start, folder)
    prompts = [PROMPT[first : first + 25] for first in range(12)]
    options = {"echo": True, "max_tokens": 1, "temperature": 0}
    before = stand_in.counters(env)
    together = generate(gpu, prompts, **options)
    counts = stand_in.counters(env) - before
    assert counts["kernel:draw_tokens"] > counts["kernel:look_up"], "no step had a second band"
    alone = [generate(gpu, prompt, **options)[0] for prompt in prompts]
    assert [choice["logprobs"] for choice in together] == [choice["logprobs"] for choice in alone]


@pytest.mark.parametrize("factor", [2.0**24, 2.0**-24])
def test_activations_far_outside_the_range_of_f16_change_nothing(start, tmp_path, factor):
    """Each factor on a product's input is undone by the weights of the product."""
    config, weights = architecture("llama", {"num_hidden_layers": 2})
    factors = {"input_layernorm": factor, "post_attention_layernorm": factor, "norm": factor}
    factors |= dict.fromkeys(["q_proj", "k_proj", "v_proj", "gate_proj", "lm_head"], 1 / factor)
    factors["down_proj"] = 1 / factor
    scaled = {
        name: weight.astype(np.float32) * np.float32(factors.get(name.split(".")[-2], 1))
        for name, weight in weights.items()
    }
    plain = write_folder(tmp_path / "plain", config, weights)
    gpu, _ = serve(start, write_folder(tmp_path / "m", config, scaled), f"plain={plain}")
    found, expected = (prompt_logprobs(gpu, model, PROMPT[:40]) for model in ("m", "plain"))
    np.testing.assert_allclose(found, expected, atol=0.002)


@pytest.mark.parametrize(
    ("name", "kv_format"), [("llama", "f16"), ("llama", "int8"), ("deepseek_v3", "f16")]
)
def test_a_token_that_is_not_a_number_spoils_no_earlier_token(start, tmp_path, name, kv_format):
    damaged = 200
    config, weights = architecture(name) if name == "llama" else families.text_model(name)
    weights["model.embed_tokens.weight"][damaged] = np.nan
    folder = write_folder(tmp_path / "m", config, weights)
    gpu, _ = serve(start, folder, f"--kv-cache-dtype={kv_format}")
    prefix = list(range(20, 38))
    body = {"model": "m", "prompt": [*prefix, damaged, 1, 2], "max_tokens": 1}
    status, answer = gpu.call("/v1/completions", body)
    assert (status, "not finite" in answer["error"]["message"]) == (500, True)
    # The first page of that prompt is now in the prefix cache.
    options = {"temperature": 0, "max_tokens": 1}
    assert generate(gpu, prefix, **options) == generate(gpu, prefix, cache_salt="new", **options)
    assert gpu.llm_metric("prefix_cache_hit_tokens_total", "m") == 16
