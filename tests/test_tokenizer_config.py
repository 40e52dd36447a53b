"""Tests the files beside a tokenizer.json, against what transformers makes of the same folder."""

import json

import pytest
from harness import despina
from llms import SMALL, seeded, write_folder
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer

TEXTS = ["A café by the sea", " the Sea<s>by 東京", "<x> the<x>sea </s> a <y> Boat", "  a\n b"]
ADDED = {"content": "<x>", "lstrip": True, "rstrip": True, "normalized": False, "special": True}
# Each case is a kind of vocabulary, a class, and further fields of tokenizer_config.json.
CASES = {
    "gpt2": ("bytes", "GPT2Tokenizer", {}),
    "gpt2-space": ("bytes", "GPT2Tokenizer", {"add_prefix_space": True}),
    "gpt2-extra": ("bytes", "GPT2Tokenizer", {"additional_special_tokens": ["sea", "<y>"]}),
    "gpt2-flags": ("bytes", "GPT2Tokenizer", {"pad_token": ADDED | {"__type": "AddedToken"}}),
    "plain": ("bytes", "PreTrainedTokenizerFast", {}),
    "plain-space": ("bytes", "PreTrainedTokenizerFast", {"add_prefix_space": True}),
    "plain-extra": ("bytes", "PreTrainedTokenizerFast", {"additional_special_tokens": ["<x>"]}),
    "plain-named": ("bytes", "PreTrainedTokenizerFast", {"pad_token": "<y>", "own_token": "<x>"}),
    "plain-listed": ("bytes", "PreTrainedTokenizerFast", {"added_tokens_decoder": {"280": ADDED}}),
    "llama": ("pieces", "LlamaTokenizer", {}),
    "llama-legacy": ("pieces", "LlamaTokenizer", {"legacy": True}),
    "llama-tight": ("pieces", "LlamaTokenizer", {"add_prefix_space": False}),
    "llama-extra": ("pieces", "LlamaTokenizer", {"extra_special_tokens": ["<y>", "<x>"]}),
    "bert": ("words", "BertTokenizer", {}),
    "bert-cased": ("words", "BertTokenizer", {"do_lower_case": False}),
    "bert-accents": ("words", "BertTokenizer", {"strip_accents": False}),
    "bert-chinese": ("words", "BertTokenizer", {"tokenize_chinese_chars": False}),
}


def trained(kind):
    corpus, special = [*TEXTS, *map(str.lower, TEXTS), "a cafe"], ["<unk>", "<s>", "</s>"]
    if kind == "words":
        tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.decoder = decoders.WordPiece()
        special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
        trainer = trainers.WordPieceTrainer(special_tokens=special)
    elif kind == "pieces":
        tokenizer = Tokenizer(models.BPE(byte_fallback=True, fuse_unk=True))
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
        trainer = trainers.BpeTrainer(vocab_size=50, special_tokens=special)
    else:
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=280, initial_alphabet=alphabet, special_tokens=special
        )
    tokenizer.train_from_iterator(corpus, trainer)
    return tokenizer


def populate(repository):
    config = SMALL | {"model_type": "llama", "vocab_size": 300, "num_hidden_layers": 1}
    for name, (kind, class_name, settings) in CASES.items():
        folder = write_folder(repository / name / "1", config, seeded(config))
        trained(kind).save(str(folder / "tokenizer.json"))
        named = (
            {} if kind == "words" else {f"{role}_token": "</s>" for role in ("bos", "eos", "unk")}
        )
        settings = {"tokenizer_class": class_name} | named | settings
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize("name", CASES)
def test_tokens_match_transformers(server, name):
    theirs = AutoTokenizer.from_pretrained(server.repository / name / "1")
    for text in TEXTS:
        tokens = server.call("/tokenize", {"model": name, "prompt": text})[1]["tokens"]
        assert tokens == theirs.encode(text), text
        body = {"model": name, "tokens": tokens, "skip_special_tokens": True}
        expected = theirs.decode(tokens, skip_special_tokens=True)
        assert server.call("/detokenize", body)[1]["prompt"] == expected


@pytest.mark.parametrize(
    "settings",
    [
        {"add_prefix_space": True},
        {"do_lower_case": True},
        {"auto_map": {"AutoTokenizer": ["own.OwnTokenizer", None]}},
    ],
)
def test_a_setting_that_an_unknown_class_might_apply_is_refused(repository, settings):
    config = SMALL | {"model_type": "llama", "vocab_size": 300, "num_hidden_layers": 1}
    folder = write_folder(repository / "m/1", config, seeded(config))
    trained("bytes").save(str(folder / "tokenizer.json"))
    text = json.dumps({"tokenizer_class": "GPTNeoXTokenizer"} | settings)
    (folder / "tokenizer_config.json").write_text(text)
    result = despina("check", repository)
    assert (result.returncode, next(iter(settings)) in result.stdout) == (1, True), result.stdout
