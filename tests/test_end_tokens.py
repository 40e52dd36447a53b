"""The tokens that end each family's turn, and the markers that its answers show or hide."""

import json

import pytest
from gguf import TokenType
from llms import EOT, SMALL, architecture, byte_tokenizer, seeded, write_folder, write_gguf

# What a token does when a model generates it.
ENDS, SHOWN, HIDDEN = "ends", "shown", "hidden"
NORMAL, CONTROL, USER_DEFINED = TokenType.NORMAL, TokenType.CONTROL, TokenType.USER_DEFINED

# Each is a tokenizer's model, its pre-tokenizer, and tokens with the types in a converted file.
GGUF_FAMILIES = {
    "gemma-3": (
        "llama",
        "default",
        [
            ("<end_of_turn>", CONTROL, ENDS),
            ("<start_of_turn>", CONTROL, HIDDEN),
            ("</s>", USER_DEFINED, SHOWN),
        ],
    ),
    "gemma-4": (
        "gemma4",
        "default",
        [
            ("<turn|>", CONTROL, ENDS),
            ("<|tool_response>", USER_DEFINED, ENDS),
            ("<|tool_call>", USER_DEFINED, HIDDEN),
            ("</s>", NORMAL, SHOWN),
        ],
    ),
    "gpt-oss": (
        "gpt2",
        "gpt-4o",
        [("<|return|>", CONTROL, ENDS), ("<|call|>", CONTROL, ENDS), ("<|end|>", CONTROL, HIDDEN)],
    ),
    "glm": (
        "gpt2",
        "glm4",
        [
            ("<|user|>", CONTROL, ENDS),
            ("<|observation|>", CONTROL, ENDS),
            ("<tool_call>", USER_DEFINED, SHOWN),
        ],
    ),
    "qwen": (
        "gpt2",
        "qwen35",
        [("<|im_end|>", CONTROL, ENDS), ("<|user|>", CONTROL, HIDDEN), ("</s>", NORMAL, SHOWN)],
    ),
    "deepseek": (
        "gpt2",
        "deepseek-v3",
        [("<｜end▁of▁sentence｜>", CONTROL, ENDS), ("<｜tool▁sep｜>", CONTROL, SHOWN)],  # noqa: RUF001
    ),
    "kimi": (
        "gpt2",
        "kimi-k2",
        [
            ("<|im_end|>", CONTROL, ENDS),
            ("<|tool_call_begin|>", CONTROL, SHOWN),
            ("<think>", CONTROL, SHOWN),
        ],
    ),
}
FIRST_TOKENS = ["<unk>", "<bos>", "<eos>", "a", "aa"]
# Each is the special tokens of a folder whose configs list none of them.
FOLDER_FAMILIES = {
    "gemma-3-folder": {"<start_of_turn>": HIDDEN, "<end_of_turn>": ENDS},
    "gemma-4-folder": {"<turn|>": ENDS, "<|tool_response>": ENDS, "<tool_call|>": HIDDEN},
    "gpt-oss-folder": {"<|return|>": ENDS, "<|call|>": ENDS, "<|end|>": HIDDEN},
    "glm-folder": {"<|user|>": ENDS, "<|observation|>": ENDS, "<|assistant|>": HIDDEN},
    "phi-3-folder": {"<|user|>": HIDDEN},
}
TEMPLATE_FILES = ["chat_template.json", "processor_config.json"]


def write_family(path, model, pre, tokens):
    names = FIRST_TOKENS + [name for name, _, _ in tokens]
    types = [CONTROL] * 3 + [NORMAL] * 2 + [token_type for _, token_type, _ in tokens]

    def vocabulary(writer):
        writer.add_tokenizer_model(model)
        writer.add_tokenizer_pre(pre)
        writer.add_token_list(names)
        writer.add_token_types(types)
        writer.add_token_scores([0.0] * len(names))
        writer.add_token_merges(["a a"])

    config = SMALL | {"model_type": "llama", "vocab_size": len(names), "tie_word_embeddings": True}
    path.parent.mkdir(parents=True)
    write_gguf(path, config, seeded(config), vocabulary)


def populate(repository):
    for family, (model, pre, tokens) in GGUF_FAMILIES.items():
        write_family(repository / family / "1/m.gguf", model, pre, tokens)
    for family, effects in FOLDER_FAMILIES.items():
        folder = write_folder(repository / family / "1", *architecture("llama"))
        tokenizer = byte_tokenizer()
        tokenizer.add_special_tokens(list(effects))
        tokenizer.save(str(folder / "tokenizer.json"))
    for file in TEMPLATE_FILES:
        folder = write_folder(repository / file / "1", *architecture("llama"), template=None)
        template = file + ": {{ messages[0].content }}"
        (folder / file).write_text(json.dumps({"chat_template": template}))


def effect_of(server, model, token):
    answer = server.openai().completions.create(
        model=model, prompt=[3], max_tokens=2, logit_bias={token: 100}
    )
    if answer.choices[0].finish_reason == "stop":
        return ENDS
    return SHOWN if answer.choices[0].text else HIDDEN


@pytest.mark.parametrize("family", GGUF_FAMILIES)
def test_a_gguf_files_tokens_act_as_the_original_models_do(server, family):
    _, _, tokens = GGUF_FAMILIES[family]
    for id, (name, _, effect) in enumerate(tokens, len(FIRST_TOKENS)):
        assert effect_of(server, family, id) == effect, name


@pytest.mark.parametrize("family", FOLDER_FAMILIES)
def test_a_folder_ends_its_turn_though_its_configs_do_not_say_how(server, family):
    for id, (name, effect) in enumerate(FOLDER_FAMILIES[family].items(), EOT + 1):
        assert effect_of(server, family, id) == effect, name


def test_a_wrapped_checkpoint_has_its_end_token_in_text_config(start, tmp_path):
    folder = write_folder(tmp_path / "wrapped", *architecture("llama"))
    config = {"model_type": "qwen3_5", "text_config": {"eos_token_id": [ord("x")]}}
    (folder / "config.json").write_text(json.dumps(config))
    version = tmp_path / "models/m/1"
    version.mkdir(parents=True)
    write_gguf(version / "m.gguf", *architecture("llama"))
    (version / "model.json").write_text(json.dumps({"tokenizer": str(folder)}))
    server = start(repository=tmp_path / "models")
    assert effect_of(server, "m", ord("x")) == ENDS
    assert effect_of(server, "m", ord("y")) == SHOWN


@pytest.mark.parametrize("file", TEMPLATE_FILES)
def test_a_template_is_found_in_a_processors_file(server, file):
    body = {"model": file, "messages": [{"role": "user", "content": "a"}]}
    tokens = server.call("/tokenize", body)[1]["tokens"]
    assert bytes(tokens).decode() == f"{file}: a"
