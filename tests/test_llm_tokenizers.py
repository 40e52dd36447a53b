"""Compares a GGUF file's tokenizer with the tokenizer that it was converted from."""

import io
import random

import pytest
import sentencepiece
from huggingface_hub import hf_hub_download
from llms import SMALL, byte_level_vocabulary, seeded, write_gguf
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import Qwen2Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter

LINES = [
    "The harbour's ferries don't run before 06:45; they'LL cost $12,345.678 (or £9).",
    "Größere Übungen führen zu müden Füßen. ¿Dónde está el niño? Żółć gęślą jaźń.",
    "Съешь ещё этих мягких булок. Γειά σου κόσμε. مرحبا بالعالم ١٢٣ שלום עולם",
    "東京の天気は晴れです。今天北京很冷。안녕하세요 세계 नमस्ते दुनिया สวัสดีชาวโลก",
    "🦀🦀 👩‍👩‍👧 🇵🇱 cafe\u0301 ﬁne\u00a0print ２０２６",
    "fn main() {\n\tlet  x = a[i]+=1;   \r\n\r\n    return camelCaseName/path//to;\n}\n\n\n",
]


def texts():
    rng, whole = random.Random(4), " ".join(LINES)
    cuts = ((rng.randrange(len(whole)), rng.randrange(1, 40)) for _ in range(300))
    pieces = [whole[at : at + length] for at, length in cuts]
    return [*LINES, " ", "  a", "\n", *map("".join, zip(pieces[::2], pieces[1::2], strict=True))]


def serve(start, tmp_path, size, vocabulary):
    config = SMALL | {"model_type": "llama", "vocab_size": size, "tie_word_embeddings": True}
    return start(write_gguf(tmp_path / "m.gguf", config, seeded(config), vocabulary))


def check(server, encode, decode):
    for text in texts():
        tokens = server.call("/tokenize", {"prompt": text})[1]["tokens"]
        assert tokens == encode(text), text
        body = {"tokens": tokens, "skip_special_tokens": True}
        assert server.call("/detokenize", body)[1]["prompt"] == decode(tokens)


def trained(pre):
    """Returns a tokenizer that splits words by the rules that transformers has for the family."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=pre == "llama-bpe"))
    if pre == "qwen2":
        original = Qwen2Tokenizer().backend_tokenizer
        tokenizer.normalizer, tokenizer.pre_tokenizer = original.normalizer, original.pre_tokenizer
    else:
        words = pre_tokenizers.Split(Regex(TikTokenConverter().pattern), "isolated")
        letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, letters])
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=900, initial_alphabet=alphabet, special_tokens=["<|im_end|>"]
    )
    tokenizer.train_from_iterator(texts(), trainer)
    return tokenizer


@pytest.mark.parametrize("pre", ["smollm", "llama-bpe", "qwen2"])
def test_byte_level(start, tmp_path, pre):
    if pre == "smollm":
        file = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    original = Tokenizer.from_file(file) if pre == "smollm" else trained(pre)
    size = original.get_vocab_size()
    server = serve(start, tmp_path, size, lambda out: byte_level_vocabulary(out, original, pre))
    check(server, lambda text: original.encode(text).ids, original.decode)
    marked = server.call("/tokenize", {"content": "a<|im_end|> b"})[1]["tokens"]
    assert marked == original.encode("a<|im_end|> b").ids


@pytest.mark.parametrize("scored", [True, False])
def test_sentencepiece(start, tmp_path, scored):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts()),
        model_writer=model,
        model_type="bpe",
        vocab_size=800,
        character_coverage=0.98,
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    original, ids = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()), range(800)

    def vocabulary(writer):
        kinds = {2: original.is_unknown, 3: original.is_control, 6: original.is_byte}
        writer.add_tokenizer_model("llama")
        writer.add_token_list([original.id_to_piece(at) for at in ids])
        writer.add_token_scores([original.get_score(at) if scored else -1e3 for at in ids])
        writer.add_token_types([next((k for k in kinds if kinds[k](at)), 1) for at in ids])
        writer.add_bos_token_id(original.bos_id())

    server = serve(start, tmp_path, 800, vocabulary)
    check(server, lambda text: original.encode(text, add_bos=True), original.decode)
    # Generated text keeps a word's space, and joins bytes.
    for piece, text in [("▁", "  "), ("<0x41>", "AA")]:
        bias = {original.piece_to_id(piece): 100}
        answer = server.openai().completions.create(
            model="m", prompt="a", max_tokens=2, logit_bias=bias
        )
        assert answer.choices[0].text == text
