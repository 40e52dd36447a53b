"""Vocabularies that are not a tokenizer.json: Gemma's in GGUF, tekken.json and tiktoken.model."""

import base64
import json

import gguf
import pytest
from harness import despina
from llms import SMALL, byte_level_vocabulary, seeded, write_folder
from test_gguf_pretokenizers import PRE_TOKENIZERS, TEKKEN, serve_with_tokenizer, tokenize
from test_llm_tokenizers import check, serve, texts
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import GemmaTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.integrations.mistral.tokenizer import MistralConverter

GEMMA_SPECIAL = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
KIMI_CONFIG = {
    "tokenizer_class": "TikTokenTokenizer",
    "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
}


def gemma():
    """Returns the tokenizer that `transformers` builds from a small vocabulary of Gemma's form."""
    learner = Tokenizer(models.BPE())
    learner.normalizer = normalizers.Replace(" ", "▁")
    # No token of Gemma's has both a line's end and other text.
    learner.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    trainer = trainers.BpeTrainer(
        vocab_size=800, limit_alphabet=100, special_tokens=GEMMA_SPECIAL + BYTES
    )
    learner.train_from_iterator(texts(), trainer)
    model = json.loads(learner.to_str())["model"]
    merges = [tuple(pair) for pair in model["merges"]]
    return GemmaTokenizer(vocab=model["vocab"], merges=merges).backend_tokenizer


def trained(pre):
    tokenizer = Tokenizer(models.BPE(ignore_merges=True))
    tokenizer.pre_tokenizer = PRE_TOKENIZERS[pre]
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet)
    tokenizer.train_from_iterator(texts(), trainer)
    return tokenizer


def ranked_tokens(tokenizer):
    """Returns each token's bytes in Base64, in the order of their ids."""
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    names = map(tokenizer.id_to_token, range(tokenizer.get_vocab_size()))
    return [base64.b64encode(bytes(map(byte_of.get, name))).decode() for name in names]


def tekken_json(tokens, **config):
    special = ["<unk>", "<s>", "</s>", "[INST]"]
    sizes = {"default_vocab_size": 600, "default_num_special_tokens": 10}
    return {
        "config": {"pattern": TEKKEN, "version": "v11"} | sizes | config,
        "vocab": [{"rank": rank, "token_bytes": token} for rank, token in enumerate(tokens)],
        "special_tokens": [
            {"rank": rank, "token_str": name, "is_control": True}
            for rank, name in enumerate(special)
        ],
    }


def test_gemma_4_in_gguf(start, tmp_path):
    original = gemma()
    ids = range(original.get_vocab_size())

    def vocabulary(writer):
        types = [gguf.TokenType.CONTROL] * len(GEMMA_SPECIAL) + [gguf.TokenType.BYTE] * len(BYTES)
        merges = json.loads(original.to_str())["model"]["merges"]
        writer.add_tokenizer_model("gemma4")
        writer.add_token_list([original.id_to_token(id) for id in ids])
        writer.add_token_scores([-1000.0] * len(ids))
        writer.add_token_types(types + [gguf.TokenType.NORMAL] * (len(ids) - len(types)))
        writer.add_token_merges([" ".join(pair) for pair in merges])
        writer.add_bos_token_id(2)
        writer.add_unk_token_id(3)
        # llama.cpp overrules this, which the first published files said.
        writer.add_add_bos_token(False)

    server = serve(start, tmp_path, len(ids), vocabulary)
    check(server, lambda text: [2, *original.encode(text).ids], original.decode)
    assert "not known" not in server.log()


def test_gemma_4_in_gguf_skips_merges_across_lines_and_of_missing_tokens(start, tmp_path):
    tokens = [*GEMMA_SPECIAL, "a", "\n", "▁", "aa", "\n\n", "a\n"]

    def vocabulary(writer):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gemma4")
        writer.add_token_list(tokens)
        writer.add_token_merges(["a \n", "▁ ▁", "a a", "\n \n"])
        writer.add_bos_token_id(2)

    ids = tokenize(serve(start, tmp_path, len(tokens), vocabulary), prompt="aa\n\n  a\n")
    assert [tokens[id] for id in ids] == ["<bos>", "aa", "\n\n", "▁", "▁", "a", "\n"]


def test_gemma_3_in_gguf_has_tokens_for_runs_of_spaces(start, tmp_path):
    normal = ["a", "▁", "▁a"]
    # The converter writes the `▁` of an added token as a space.
    user_defined = ["  ", "   ", "\n", "\n\n"]
    tokens = [*GEMMA_SPECIAL, *normal, *user_defined]

    def vocabulary(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list(tokens)
        writer.add_token_scores([-float(id) for id in range(len(tokens))])
        writer.add_token_types([3] * 5 + [1] * len(normal) + [4] * len(user_defined))
        writer.add_bos_token_id(2)
        writer.add_add_space_prefix(False)

    server = serve(start, tmp_path, len(tokens), vocabulary)
    pieces = ["<bos>", "a", "▁a", "  ", "a", "\n\n", "   ", "▁a", "<eos>", "a"]
    text = "".join(pieces).replace("▁", " ")
    ids = tokenize(server, prompt=text)
    assert [tokens[id] for id in ids] == pieces
    assert server.call("/detokenize", {"tokens": ids})[1]["prompt"] == text


def test_kimi_in_gguf_needs_no_merges(start, tmp_path):
    original = trained("kimi-k2")

    def vocabulary(writer):
        byte_level_vocabulary(writer, original, "kimi-k2")
        del writer.kv_data[0]["tokenizer.ggml.merges"]

    server = serve(start, tmp_path, original.get_vocab_size(), vocabulary)
    check(server, lambda text: original.encode(text).ids, original.decode)


def test_kimis_tiktoken_model(start, tmp_path, repository):
    original = trained("kimi-k2")
    size = original.get_vocab_size()
    lines = [f"{token} {rank}\n" for rank, token in enumerate(ranked_tokens(original))]
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    added = {
        size: {"content": "[BOS]", "special": True},
        size + 5: {"content": "<|tool_call_begin|>", "special": False},
    }
    config = KIMI_CONFIG | {"added_tokens_decoder": added, "bos_token": "[BOS]"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    server = serve_with_tokenizer(start, repository, tmp_path, size + 256)
    check(server, lambda text: original.encode(text).ids, original.decode)
    ids = tokenize(server, prompt=f"[BOS]<|reserved_token_{size + 1}|><|tool_call_begin|>")
    assert ids == [size, size + 1, size + 5]
    body = {"tokens": ids, "skip_special_tokens": True}
    assert server.call("/detokenize", body)[1]["prompt"] == "<|tool_call_begin|>"
    assert "not known" not in server.log()


def test_mistrals_tekken_json(start, tmp_path, repository):
    file = tmp_path / "tekken.json"
    file.write_text(json.dumps(tekken_json(ranked_tokens(trained("tekken")))))
    theirs = MistralConverter(str(file)).converted()
    server = serve_with_tokenizer(start, repository, tmp_path, 600)
    check(server, lambda text: [1, *theirs.encode(text).ids], theirs.decode)
    assert tokenize(server, prompt="[INST]<SPECIAL_9>") == [1, 3, 9]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"tiktoken.model": "YQ== 0"}, "only Kimi's are known"),
        ({"tiktoken.model": "YQ== 1", "tokenizer_config.json": KIMI_CONFIG}, "token of rank 0"),
        ({"tiktoken.model": "? 0", "tokenizer_config.json": KIMI_CONFIG}, "is not Base64"),
        ({"tekken.json": tekken_json([], pattern="other")}, "'pattern' is not supported"),
        ({"tekken.json": tekken_json([]) | {"special_tokens": None}}, "set 'tokenizer'"),
        ({"tekken.json": tekken_json([], default_num_special_tokens=2)}, "is not among its 2"),
        ({"tekken.json": tekken_json([], default_num_special_tokens=1 << 40)}, "is damaged"),
    ],
)
def test_a_vocabulary_whose_rules_are_not_known_is_refused(repository, files, words):
    config = SMALL | {"model_type": "llama", "vocab_size": 300, "num_hidden_layers": 1}
    folder = write_folder(repository / "m/1", config, seeded(config))
    (folder / "tokenizer.json").unlink()
    for name, content in files.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    result = despina("check", repository)
    assert (result.returncode, words in result.stdout) == (1, True), result.stdout
