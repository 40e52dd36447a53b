"""Each family's rules for splitting words, from a GGUF file and from a folder.

The weights are always a small Llama's, since a tokenizer does not depend on them.
"""

import json
import re
import shutil
import string

import gguf
import pytest
from huggingface_hub import hf_hub_download
from llms import SMALL, byte_level_vocabulary, seeded, write_folder
from test_llm_tokenizers import check, serve, texts
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    trainers,
)
from transformers import AutoTokenizer, Qwen3_5Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

# The patterns of tiktoken's cl100k_base and o200k_base, and of Mistral's Tekken.
CL100K = TikTokenConverter().pattern
CASED_WORDS = [
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
]
NOT_WORDS = [r" ?[^\s\p{L}\p{N}]+[\r\n/]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"]
WITH_CONTRACTIONS = [word + "(?i:'s|'t|'re|'ve|'m|'ll|'d)?" for word in CASED_WORDS]
O200K = "|".join([*WITH_CONTRACTIONS, r"\p{N}{1,3}", *NOT_WORDS])
TEKKEN = "|".join([*CASED_WORDS, r"\p{N}", *NOT_WORDS])
KIMI_WORDS = [word.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]") for word in WITH_CONTRACTIONS]
KIMI = "|".join(
    [r"[\p{Han}]+", *KIMI_WORDS, r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", *NOT_WORDS[1:]]
)
DEEPSEEK_WORDS = [
    f"[{re.escape(string.punctuation)}][A-Za-z]+",
    r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
    r" ?[\p{P}\p{S}]+[\r\n]*",
]
DEEPSEEK = [r"\p{N}{1,3}", "[一-龥\u3040-\u30ff]+", "|".join([*DEEPSEEK_WORDS, *NOT_WORDS[1:]])]

# Each pre-tokenizer splits this text in its own way.
TELLING = "He'LL say camelCase isn't   1234567;\n//path 東京のTower नमस्ते"
PHI_3_TEXTS = [
    "<|user|>\nthe sea<|end|>\n<|assistant|>\n",
    "<|user|>  \t\n the harbour <|end|> ",
    "<s> the<|endoftext|>\n sea",
    " the sea",
]


def split_by(*patterns):
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([*splits, as_bytes])


def split_digits():
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), words])


PRE_TOKENIZERS = {
    "refact": split_digits(),
    "smaug-bpe": split_by(CL100K),
    "dbrx": split_by(CL100K),
    "gpt-4o": split_by(O200K),
    "tekken": split_by(TEKKEN),
    "pixtral": split_by(TEKKEN),
    "lfm2": split_by(CL100K),
    "glm4": split_by(CL100K),
    "qwen35": Qwen3_5Tokenizer().backend_tokenizer.pre_tokenizer,
    "deepseek-v3": split_by(*DEEPSEEK),
    "kimi-k2": split_by(KIMI),
}
IGNORING_MERGES = {"tekken", "pixtral", "lfm2", "glm4", "kimi-k2"}
# If a file does not say whether a text gets BOS, llama.cpp adds it only for these.
ADDING_BOS = {"tekken", "pixtral", "lfm2"}


def byte_level(pre):
    """Its merges are learnt across words, so that a missing or extra split changes the ids."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=pre in IGNORING_MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=900, initial_alphabet=alphabet, special_tokens=["<|endoftext|>"]
    )
    tokenizer.train_from_iterator([*texts(), *[TELLING] * 20], trainer)
    tokenizer.pre_tokenizer = PRE_TOKENIZERS[pre]
    if pre == "qwen35":
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def phi_3(rstrip=True):
    """A SentencePiece-style tokenizer whose role tokens swallow the white space after them."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    trainer = trainers.BpeTrainer(vocab_size=30, special_tokens=["<unk>", "<s>", "</s>"])
    tokenizer.train_from_iterator(["the sea", "the harbour\n\t"], trainer)
    tokenizer.add_special_tokens(["<|endoftext|>"])
    roles = ["<|user|>", "<|assistant|>", "<|end|>"]
    tokenizer.add_special_tokens([AddedToken(role, rstrip=rstrip) for role in roles])
    return tokenizer


def tokenize(server, **body):
    status, answer = server.call("/tokenize", body)
    assert status == 200, answer
    return answer["tokens"]


def serve_with_tokenizer(start, repository, folder, size):
    config = SMALL | {"model_type": "llama", "vocab_size": size, "tie_word_embeddings": True}
    model = write_folder(repository / "m/1", config, seeded(config))
    (model / "model.json").write_text(json.dumps({"tokenizer": str(folder)}))
    return start()


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_a_gguf_file_splits_words_by_the_rules_that_it_names(start, tmp_path, pre):
    original = byte_level(pre)

    def vocabulary(writer):
        byte_level_vocabulary(writer, original, pre)
        writer.add_bos_token_id(0)
        if original.normalizer:
            writer.add_bool("tokenizer.ggml.normalizer.nfc", True)

    server = serve(start, tmp_path, original.get_vocab_size(), vocabulary)
    bos = [0] if pre in ADDING_BOS else []
    check(server, lambda text: bos + original.encode(text).ids, original.decode)
    assert tokenize(server, prompt=TELLING) == bos + original.encode(TELLING).ids


@pytest.mark.parametrize(("name", "rstrip"), [("Phi3", True), ("Phi-3-mini", True), ("X", False)])
def test_a_gguf_file_named_phi_3_drops_white_space_after_its_roles(start, tmp_path, name, rstrip):
    original = phi_3(rstrip)
    ids = range(original.get_vocab_size())
    added = original.get_added_tokens_decoder()

    def vocabulary(writer):
        types = [gguf.TokenType.CONTROL if id in added else gguf.TokenType.NORMAL for id in ids]
        writer.add_name(name)
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_token_list([original.id_to_token(id) for id in ids])
        writer.add_token_scores([-float(id) for id in ids])
        writer.add_token_types(types)
        writer.add_add_bos_token(False)

    server = serve(start, tmp_path, len(ids), vocabulary)
    for text in PHI_3_TEXTS:
        assert tokenize(server, prompt=text) == original.encode(text).ids, text


# Each is a `model_type`, a function that makes a tokenizer.json, and a tokenizer_config.json.
FOLDERS = {
    "phi-3": ("phi3", phi_3, {"tokenizer_class": "LlamaTokenizer", "legacy": False}),
    "phi-4": ("phi3", lambda: byte_level("dbrx"), {"tokenizer_class": "GPT2Tokenizer"}),
    "phi-4-mini": ("phi3", lambda: byte_level("gpt-4o"), {"tokenizer_class": "GPT2Tokenizer"}),
    "granite": (
        "granite",
        lambda: byte_level("refact"),
        {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True},
    ),
    "smollm3": (
        "smollm3",
        lambda: byte_level("smaug-bpe"),
        {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": None, "fast": False},
    ),
    "smollm3-no-class": ("smollm3", lambda: byte_level("smaug-bpe"), {"add_prefix_space": True}),
    # Qwen's classes put their own rules in place of the file's.
    "qwen3.5": (
        "qwen3_5",
        lambda: byte_level("dbrx"),
        {"tokenizer_class": "Qwen2Tokenizer", "pretokenize_regex": "unused"},
    ),
    "qwen3.5-text": ("qwen3_5_text", lambda: byte_level("dbrx"), {}),
    "qwen3-next": ("qwen3_next", lambda: byte_level("qwen35"), {}),
    # Gemma's class drops the space that this file puts before a text.
    "gemma-2": ("gemma2", phi_3, {}),
    "gemma-3": ("gemma3", phi_3, {"extra_special_tokens": {"image_token": "<|user|>"}}),
    "gemma-4": ("gemma4", phi_3, {"tokenizer_class": "GemmaTokenizer"}),
    "gemma-4-no-class": ("gemma4", phi_3, {}),
    "mixtral": ("mixtral", phi_3, {"tokenizer_class": "LlamaTokenizer", "legacy": False}),
    "mistral-3": ("mistral3", lambda: byte_level("tekken"), {"tokenizer_class": "LlamaTokenizer"}),
    "deepseek-v3": (
        "deepseek_v3",
        lambda: byte_level("deepseek-v3"),
        {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": True, "legacy": True},
    ),
    "glm-4.5": (
        "glm4_moe",
        lambda: byte_level("glm4"),
        {"tokenizer_class": "PreTrainedTokenizer", "do_lower_case": False, "remove_space": False},
    ),
    "gpt-oss": ("gpt_oss", lambda: byte_level("gpt-4o"), {"add_prefix_space": True}),
}


@pytest.mark.parametrize("family", FOLDERS)
def test_a_folder_gives_the_ids_of_transformers(start, tmp_path, repository, family):
    model_type, make_tokenizer, settings = FOLDERS[family]
    original = make_tokenizer()
    folder = tmp_path / "tokenizer"
    folder.mkdir()
    original.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    server = serve_with_tokenizer(start, repository, folder, original.get_vocab_size())
    theirs = AutoTokenizer.from_pretrained(folder)
    for text in [*PHI_3_TEXTS, TELLING]:
        assert tokenize(server, prompt=text) == theirs.encode(text), text
    assert "not known" not in server.log()


def test_granites_own_files_give_the_ids_of_transformers(start, tmp_path, repository):
    folder = tmp_path / "granite"
    folder.mkdir()
    for name in ["config.json", "tokenizer.json", "tokenizer_config.json"]:
        shutil.copy(hf_hub_download(GRANITE, name), folder / name)
    theirs = AutoTokenizer.from_pretrained(folder)
    server = serve_with_tokenizer(start, repository, folder, len(theirs))
    check(server, theirs.encode, theirs.backend_tokenizer.decode)
    # Without a system message, the template writes today's date.
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": TELLING}]
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert tokenize(server, messages=messages) == expected
    assert "not known" not in server.log()
