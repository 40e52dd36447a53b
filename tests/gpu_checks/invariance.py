"""Checks that an answer is the same alone, batched, chunked, from the cache and with drafts."""

import random
from concurrent.futures import ThreadPoolExecutor

import families

from .results import check
from .server import ON_GPU, ask, serving

# The reference server runs one request at a time, with nothing to reuse. The other does all it can.
REFERENCE_FLAGS = ["--num-speculative-tokens=0", "--enable-prefix-caching=false"]
BATCHING_FLAGS = ["--max-num-batched-tokens=83"]
# These have each kind of layer between them, and quantised weights.
NAMES = [
    "llama3",
    "qwen3-yarn",
    "gpt_oss-mxfp4",
    "deepseek_v3-fp8",
    "gemma4_text",
    "lfm2",
    "qwen3_5_moe_text",
]
REPEATED = ord("a")
# The device draws for the first four of these, and the host for the others.
SAMPLINGS = [
    {"temperature": 0, "logprobs": 2},
    {"temperature": 0},
    {"temperature": 1, "logprobs": 0, "n": 2},
    {"temperature": 0.7, "min_tokens": 3, "ignore_eos": False},
    {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.3, "logprobs": 1},
    {"temperature": 1, "logprobs": 0, "ignore_eos": False, "guided_regex": "[a-z]{2}, then [0-9]+"},
]


def requests(model, count, prompt_tokens, max_tokens):
    """Returns requests whose prompts begin alike. The first repeats itself, so it gets drafts."""
    rng = random.Random(1)
    stem = rng.choices(range(256), k=prompt_tokens)
    common = {"model": model, "max_tokens": max_tokens, "ignore_eos": True}
    repeating = {"prompt": stem + [REPEATED] * 12, "logit_bias": {REPEATED: 100}}
    bodies = [common | SAMPLINGS[0] | repeating]
    for number in range(1, count):
        prompt = stem[: rng.randrange(prompt_tokens)] + rng.choices(
            range(256), k=rng.randint(1, 20)
        )
        bodies.append(
            common | {"prompt": prompt, "seed": number} | SAMPLINGS[number % len(SAMPLINGS)]
        )
    return bodies


def choices(server, body):
    return ask(server, "completions", body)["choices"]


def check_invariance(reference, server, bodies):
    """The two servers have the same model, and `REFERENCE_FLAGS` and `BATCHING_FLAGS`."""
    model = bodies[0]["model"]
    expected = [choices(reference, body) for body in bodies]

    def compare(manner, found):
        for body, ours, alone in zip(bodies, found, expected, strict=False):
            settings = body | {"prompt": f"{len(body['prompt'])} tokens"}
            assert ours == alone, f"{manner}, {settings} gets\n{ours}\nand alone\n{alone}"

    compare("with drafts", [choices(server, bodies[0] | {"cache_salt": "drafts"})])
    assert server.llm_metric("speculated_tokens_accepted_total", model) > 0, "nothing was drafted"
    with ThreadPoolExecutor(len(bodies)) as pool:
        compare("in a batch", pool.map(lambda body: choices(server, body), bodies))
        before = server.llm_metric("prefix_cache_hit_tokens_total", model)
        compare("from the prefix cache", pool.map(lambda body: choices(server, body), bodies))
    assert server.llm_metric("prefix_cache_hit_tokens_total", model) > before, "nothing was cached"

    # Asking for log-probabilities must not change a draw.
    for body, alone in zip(bodies[1:4], expected[1:4], strict=True):
        switched = body | {"logprobs": None if "logprobs" in body else 1}
        texts = [choice["text"] for choice in choices(server, switched)]
        assert texts == [choice["text"] for choice in alone], f"{switched} has another text"


def run(setup):
    repository = setup.folder / "models"
    names = NAMES[:1] if setup.stand_in else NAMES
    sizes = (7, 40, 8) if setup.stand_in else (30, 400, 24)
    for name in names:
        families.write_model(repository / name / "1", name)
    for kv_format in ("f16", "int8"):
        flags = [*ON_GPU, f"--kv-cache-dtype={kv_format}"]
        with (
            serving(setup, repository, *flags, *REFERENCE_FLAGS) as reference,
            serving(setup, repository, *flags, *BATCHING_FLAGS) as server,
        ):
            for name in names:
                bodies = requests(name, *sizes)
                check(f"{name} with {kv_format} keys", check_invariance, reference, server, bodies)
