"""Small language models for the tests: with seeded weights, or with a script to recite."""

import contextlib
import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

# tests/gpu writes no GGUF file, and runs on machines that lack this package.
with contextlib.suppress(ModuleNotFoundError):
    import gguf

SPECIAL = ["<s>", "</s>", "<eot>"]
BOS, EOS, EOT = 256, 257, 258
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content.strip() }}{% endfor %}"
SMALL = {
    "vocab_size": 270,
    "hidden_size": 72,
    "intermediate_size": 104,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5000.0,
    "tie_word_embeddings": False,
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
STRETCHED = {"original_max_position_embeddings": 128}
SLIDING = {"use_sliding_window": True, "sliding_window": 50, "max_window_layers": 1}
BIASED = {"attention_bias": True, "mlp_bias": True}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.15,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.7,
}
# The default padding tokens of Phi-3 and SmolLM3 lie outside the small vocabulary.
UNPADDED = {"pad_token_id": None}
PHI3 = UNPADDED | {
    "partial_rotary_factor": 0.5,
    "auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"},
    "resid_pdrop": 0.0,
}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.3, 1.9], "long_factor": [1.5, 3.0, 5.0]}
SMOLLM3_LAYERS = {
    "no_rope_layers": [0, 1, 0],
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
}

# Each is a model_type, the type of its weights, and how its config differs from SMALL.
ARCHITECTURES = {
    "llama": ("llama", "float32", {"num_key_value_heads": 6}),
    "llama-biased": ("llama", "float16", BIASED),
    "llama-linear": ("llama", "float32", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "llama3": ("llama", "bfloat16", {"rope_scaling": LLAMA3 | STRETCHED, "head_dim": 64}),
    "mistral": ("mistral", "bfloat16", {"sliding_window": 40, "head_dim": 16}),
    "qwen2": ("qwen2", "bfloat16", {"tie_word_embeddings": True}),
    "qwen2-sliding": ("qwen2", "float32", SLIDING),
    "qwen3": ("qwen3", "bfloat16", {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3-yarn": (
        "qwen3",
        "float16",
        {"head_dim": 128, "rope_scaling": {"type": "yarn", "factor": 4.0} | STRETCHED},
    ),
    "granite": ("granite", "bfloat16", MULTIPLIERS | BIASED | {"tie_word_embeddings": True}),
    "granite-defaults": ("granite", "float32", {"num_hidden_layers": 1}),
    "phi3": ("phi3", "bfloat16", PHI3 | {"sliding_window": 40}),
    "phi3-longrope": ("phi3", "float32", PHI3 | STRETCHED | {"rope_scaling": LONGROPE}),
    "phi3-defaults": (
        "phi3",
        "float16",
        PHI3 | {"rope_scaling": LONGROPE | {"type": "su", "attention_factor": 1.3}},
    ),
    "smollm3": ("smollm3", "bfloat16", UNPADDED | {"num_hidden_layers": 5}),
    "smollm3-pattern": ("smollm3", "float32", UNPADDED | {"no_rope_layers": [1, 0, 1]}),
    "smollm3-interval": ("smollm3", "float32", UNPADDED | SLIDING | {"no_rope_layer_interval": 2}),
    "smollm3-listed": ("smollm3", "float32", UNPADDED | BIASED | SLIDING | SMOLLM3_LAYERS),
    "smollm3-defaults": (
        "smollm3",
        "float16",
        UNPADDED
        | {"num_attention_heads": 12, "num_key_value_heads": 4, "tie_word_embeddings": True},
    ),
}
# A model whose name ends in -defaults has none of these keys, so its family's defaults hold.
OPTIONAL_KEYS = ["max_position_embeddings", "rms_norm_eps", "rope_theta", "tie_word_embeddings"]
# GGUF has no place for the windows of these models.
NOT_IN_GGUF = ["mistral", "qwen2-sliding", "smollm3-interval", "smollm3-listed"]
IN_GGUF = [name for name in ARCHITECTURES if name not in NOT_IN_GGUF and "-defaults" not in name]
# llama.cpp's converter permutes the query and key weights of these architectures.
PERMUTED_IN_GGUF = ["llama", "granite", "smollm3"]
# Long enough for three spans of attention.
PROMPT = [int(token) for token in np.random.RandomState(0).randint(0, 270, 300)]
# The original context of phi3-longrope. Beyond it, transformers takes the long factors.
LONGROPE_SWITCH = STRETCHED["original_max_position_embeddings"]
# The first is the longest prompt that has the short factors, and the second has one token more.
AROUND_SWITCH = {"short": PROMPT[:LONGROPE_SWITCH], "long": PROMPT[: LONGROPE_SWITCH + 1]}


def seeded(config, dtype="float32"):
    """RandomState's numbers never change, so neither do the goldens."""
    rng, kind = np.random.RandomState(1), config["model_type"]
    hidden, wide = config["hidden_size"], config["intermediate_size"]
    size = config.get("head_dim", hidden // config["num_attention_heads"])
    queries, keys = size * config["num_attention_heads"], size * config["num_key_value_heads"]
    matrices = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (wide, hidden),
        "mlp.up_proj": (wide, hidden),
        "mlp.down_proj": (hidden, wide),
    }
    if kind == "phi3":
        matrices = {
            "self_attn.qkv_proj": (queries + 2 * keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            "mlp.gate_up_proj": (2 * wide, hidden),
            "mlp.down_proj": (hidden, wide),
        }
    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    if kind == "qwen3":
        norms |= {"self_attn.q_norm": size, "self_attn.k_norm": size}
    weights = {"model.embed_tokens.weight": rng.normal(0, 0.2, (config["vocab_size"], hidden))}
    for layer in range(config["num_hidden_layers"]):
        at = f"model.layers.{layer}"
        for name, shape in matrices.items():
            weights[f"{at}.{name}.weight"] = rng.normal(0, 1.3 / shape[1] ** 0.5, shape)
            if config.get("mlp_bias") or (kind == "qwen2" and name[10] in "qkv"):
                weights[f"{at}.{name}.bias"] = rng.normal(0, 0.3, shape[0])
        weights |= {f"{at}.{name}.weight": rng.normal(1, 0.2, n) for name, n in norms.items()}
    weights["model.norm.weight"] = rng.normal(1, 0.2, hidden)
    if not config["tie_word_embeddings"]:
        weights["lm_head.weight"] = rng.normal(0, 0.2, (config["vocab_size"], hidden))
    dtype = ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype
    return {name: weight.astype(dtype) for name, weight in weights.items()}


def architecture(name, changes=None):
    kind, dtype, own = ARCHITECTURES[name]
    config = SMALL | {"model_type": kind, "architectures": [f"{kind.title()}ForCausalLM"]} | own
    config |= changes or {}
    weights = seeded(config, dtype)
    if name.endswith("-defaults"):
        omitted = [*OPTIONAL_KEYS, *["num_key_value_heads"] * (kind == "smollm3")]
        config = {key: value for key, value in config.items() if key not in omitted}
    return config, weights


def byte_tokenizer(words=()):
    """A byte's id is its value. It adds <s>, and `words` are single tokens from 259 on."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in visible]
    vocabulary = {chr(b): b for b in visible} | {chr(256 + n): b for n, b in enumerate(others)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(word, normalized=False) for word in words])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", BOS)])
    return tokenizer


def write_folder(folder, config, weights, shards=1, words=(), template=TEMPLATE, generation=None):
    folder.mkdir(parents=True)
    files = {
        "config.json": config,
        "tokenizer_config.json": {
            "bos_token": {"content": "<s>"},
            "eos_token": "</s>",
            "chat_template": template,
        },
        "generation_config.json": generation or {},
    }
    homes = {name: f"part-{at % shards}.safetensors" for at, name in enumerate(weights)}
    if shards == 1:
        homes = dict.fromkeys(weights, "model.safetensors")
    else:
        files["model.safetensors.index.json"] = {"weight_map": homes}
    for home in set(homes.values()):
        save_file({name: weights[name] for name in weights if homes[name] == home}, folder / home)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    byte_tokenizer(words).save(str(folder / "tokenizer.json"))
    return folder


def write_reciter(folder, *scripts, words=(), poison=None, context=512, **options):
    """A model that follows each token of a script with the next, and any other token with itself.

    After the token `poison`, its logits are NaN.
    """
    size = 288
    config = SMALL | {"model_type": "llama", "vocab_size": size, "hidden_size": size}
    config |= {"num_hidden_layers": 1, "head_dim": 8, "max_position_embeddings": context}
    weights = {name: 0 * weight + (weight.ndim == 1) for name, weight in seeded(config).items()}
    following, tokenizer = np.arange(size), byte_tokenizer(words)
    for script in scripts:
        is_text = isinstance(script, str)
        ids = tokenizer.encode(script, add_special_tokens=False).ids if is_text else script
        following[ids[:-1]] = ids[1:]
    weights["model.embed_tokens.weight"] = np.eye(size, dtype=np.float32)
    weights["lm_head.weight"] = np.ascontiguousarray(
        2 * np.eye(size, dtype=np.float32)[following].T
    )
    if poison:
        weights["model.embed_tokens.weight"][ord(poison)] = np.nan
    return write_folder(folder, config, weights, words=words, **options)


def byte_level_vocabulary(writer, tokenizer, pre, size=0):
    spec = json.loads(tokenizer.to_str())
    size = max(size, tokenizer.get_vocab_size())
    kinds = {token["id"]: 3 if token["special"] else 4 for token in spec["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([tokenizer.id_to_token(at) or f"[PAD{at}]" for at in range(size)])
    writer.add_token_types([kinds.get(at, 1) for at in range(size)])
    writer.add_token_merges([" ".join(pair) for pair in spec["model"]["merges"]] or ["[PAD]"])


def add_test_vocabulary(writer, size):
    byte_level_vocabulary(writer, byte_tokenizer(), "gpt-2", size)
    writer.add_bos_token_id(BOS)
    writer.add_eos_token_id(EOS)
    writer.add_chat_template(TEMPLATE)


def finish_gguf(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf(path, config, weights, vocabulary=None):
    """A weight is an array of floats, or a type and its bytes."""
    kind = {"mistral": "llama"}.get(config["model_type"], config["model_type"])
    writer, heads = gguf.GGUFWriter(path, kind), config["num_attention_heads"]
    size = config.get("head_dim", config["hidden_size"] // heads)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(size)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if kind == "phi3":
        add_phi3_settings(writer, config, size)
    else:
        add_scaling(writer, config.get("rope_scaling", {}), config["rope_theta"], size)
    if kind == "granite":
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])
    if pattern := config.get("no_rope_layers"):
        writer.add_array(f"{kind}.attention.rope_pattern", [bool(flag) for flag in pattern])
    if vocabulary:
        vocabulary(writer)
    else:
        add_test_vocabulary(writer, config["vocab_size"])
    (own_arch,) = (arch for arch, name in gguf.MODEL_ARCH_NAMES.items() if name == kind)
    names = gguf.get_tensor_name_map(own_arch, config["num_hidden_layers"])
    for name, weight in weights.items():
        raw, weight = weight if isinstance(weight, tuple) else (None, weight.astype(np.float32))
        if kind in PERMUTED_IN_GGUF and (".q_proj" in name or ".k_proj" in name):
            rows = np.arange(len(weight)).reshape(-1, 2, size // 2).swapaxes(1, 2)
            weight = weight[rows.ravel()]
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), weight, raw_dtype=raw)
    finish_gguf(writer)
    return path


def add_phi3_settings(writer, config, head_size):
    context = config["max_position_embeddings"]
    original = config.get("original_max_position_embeddings", context)
    writer.add_rope_scaling_orig_ctx_len(original)
    writer.add_rope_dimension_count(int(head_size * config["partial_rotary_factor"]))
    writer.add_sliding_window(config.get("sliding_window", 0))
    if scaling := config.get("rope_scaling"):
        attention_factor = np.sqrt(1 + np.log(context / original) / np.log(original))
        writer.add_rope_scaling_attn_factors(attention_factor)
        for side in ("short", "long"):
            writer.add_tensor(f"rope_factors_{side}.weight", np.float32(scaling[f"{side}_factor"]))


def add_scaling(writer, scaling, theta, size):
    if scaling.get("rope_type") == "llama3":
        original = scaling["original_max_position_embeddings"]
        turns = original / theta ** (np.arange(0, size, 2) / size) / (2 * np.pi)
        kept = np.interp(turns, [scaling["low_freq_factor"], scaling["high_freq_factor"]], [0, 1])
        factors = 1 / ((1 - kept) / scaling["factor"] + kept)
        writer.add_tensor("rope_freqs.weight", factors.astype(np.float32))
    elif scaling:
        writer.add_rope_scaling_type(gguf.RopeScalingType(scaling["type"]))
        writer.add_rope_scaling_factor(scaling["factor"])
        if scaling["type"] == "yarn":
            writer.add_rope_scaling_orig_ctx_len(scaling["original_max_position_embeddings"])


def prompt_logprobs(server, model, prompt=PROMPT):
    body = {"model": model, "prompt": prompt, "echo": True, "logprobs": 0, "max_tokens": 0}
    status, answer = server.call("/v1/completions", body)
    assert status == 200, answer
    return np.array(answer["choices"][0]["logprobs"]["token_logprobs"][1:])


def user(content):
    return [{"role": "user", "content": content}]
