"""A setting that changes a model's meaning is either honoured or refused by name.

The settings are those of transformers, sentence-transformers and llama.cpp.
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from clusters import await_workers, complete, post, write_llm
from encoders import HIDDEN, TEXTS, write_encoder
from llms import (
    BOS,
    EOS,
    PROMPT,
    SMALL,
    architecture,
    byte_level_vocabulary,
    byte_tokenizer,
    prompt_logprobs,
    seeded,
    write_folder,
    write_gguf,
)
from safetensors.numpy import load_file, save_file

GOLDENS = json.loads(Path(__file__).with_name("goldens.json").read_text())
GENERAL, OWN = "config_sentence_transformers.json", "sentence_bert_config.json"
SLIDING, FULL = "sliding_attention", "full_attention"
MODULES = [
    {"path": "", "type": "sentence_transformers.models.Transformer"},
    {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
]
POOLED = {"modules.json": MODULES, "1_Pooling/config.json": {"pooling_mode": "lasttoken"}}


def amend(folder, files):
    """Changes a model's JSON files.

    An object is merged into its file, and anything else replaces the file's content.
    """
    for name, content in files.items():
        file = folder / name
        file.parent.mkdir(exist_ok=True)
        if isinstance(content, dict) and file.exists():
            content = json.loads(file.read_text()) | content
        file.write_text(json.dumps(content))
    return folder


def write_keyed_gguf(folder, keys, words=(), name="llama"):
    def vocabulary(writer):
        byte_level_vocabulary(writer, byte_tokenizer(words), "gpt-2", 270)
        for key, value in keys.items():
            adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
            adders |= {str: writer.add_string, list: writer.add_array}
            adders[type(value)](key, value)

    folder.mkdir(parents=True)
    return write_gguf(folder / "m.gguf", *architecture(name), vocabulary)


def check_refusals(start, expected):
    server = start("--exit-on-error=false")
    reasons = {e["name"]: e.get("reason", "") for e in server.http.get_model_repository_index()}
    assert {name: reasons[name] for name in expected if expected[name] not in reasons[name]} == {}


def embed(server, model, given, **options):
    status, answer = server.call("/v1/embeddings", {"model": model, "input": given, **options})
    assert status == 200, answer
    return np.array([item["embedding"] for item in answer["data"]], np.float32)


def test_a_generator_is_refused_for_what_would_change_it(start, repository):
    nested = {FULL: {"rope_type": "default", "rope_theta": 5000.0}}
    folders = {
        "adapter_config.json": {"adapter_config.json": {"peft_type": "LORA"}},
        "'rope_parameters' by layer type": {"config.json": {"rope_parameters": nested}},
        "'layer_types'": {"config.json": {"layer_types": [SLIDING] * 3}},
        "'sliding_window'": {"config.json": {"sliding_window": 8}},
        "'is_causal'": {"config.json": {"is_causal": False}},
        "'auto_map'": {"config.json": {"auto_map": {"AutoModelForCausalLM": "own.Model"}}},
        "'partial_rotary_factor'": {"config.json": {"partial_rotary_factor": 0.5}},
        "'split_special_tokens'": {"tokenizer_config.json": {"split_special_tokens": True}},
        "'suppress_tokens'": {"generation_config.json": {"suppress_tokens": [1]}},
        "'num_beams'": {"generation_config.json": {"num_beams": 4}},
        "an embedding model: config.json: encoder 'llama'": POOLED,
    }
    files = {
        "'general.type' is 'adapter'": {"general.type": "adapter"},
        "'llama.pooling_type'": {"llama.pooling_type": 3},
        "'llama.attention.causal'": {"llama.attention.causal": False},
        "normalizer.lowercase'": {"tokenizer.ggml.normalizer.lowercase": True},
        "'mirostat'": {"general.sampling.mirostat": 2},
    }
    expected = {}
    for at, (words, changes) in enumerate(folders.items()):
        amend(write_folder(repository / f"f{at}/1", *architecture("llama")), changes)
        expected[f"f{at}"] = words
    for at, (words, keys) in enumerate(files.items()):
        write_keyed_gguf(repository / f"g{at}/1", keys)
        expected[f"g{at}"] = words
    amend(write_folder(repository / "forced/1", *architecture("qwen3")), POOLED)
    (repository / "forced/config.pbtxt").write_text('backend: "llm"')
    expected["forced"] = "modules.json makes this an embedding model"
    config, weights = architecture("llama-biased")
    write_folder(repository / "biased/1", config | {"mlp_bias": False}, weights)
    config, weights = architecture("qwen3")
    bare = {name.removeprefix("model."): weight for name, weight in weights.items()}
    write_folder(repository / "bare/1", config, bare)
    check_refusals(start, expected | {"biased": "_proj.bias'", "bare": "an embedding model"})


def test_an_encoder_is_refused_for_what_would_change_it(start, repository):
    custom = [MODULES[0] | {"type": "own_code.Transformer"}]
    cases = {
        "adapter_config.json": {"adapter_config.json": {}},
        "'is_decoder'": {"config.json": {"is_decoder": True}},
        "'pruned_heads'": {"config.json": {"pruned_heads": {"0": [1]}}},
        "'own_code.Transformer'": {"modules.json": custom},
        "'use_residual'": {"2_module/config.json": {"use_residual": True}},
        "'linear.bias'": {"2_module/config.json": {"bias": False}},
        "'module_input_name'": {"2_module/config.json": {"module_input_name": "token_embeddings"}},
        "'model_type'": {GENERAL: {"model_type": "SparseEncoder"}},
        "'default_prompt_name'": {GENERAL: {"default_prompt_name": "absent"}},
        "'similarity_fn_name'": {GENERAL: {"similarity_fn_name": "maxsim"}},
        "'transformer_task'": {OWN: {"transformer_task": "fill-mask"}},
        "'do_lower_case' in 'tokenizer_args'": {OWN: {"tokenizer_args": {"do_lower_case": True}}},
    }
    expected = {}
    for at, (words, changes) in enumerate(cases.items()):
        amend(write_encoder(repository / f"e{at}/1", "bert"), changes)
        expected[f"e{at}"] = words
    for task in ("TokenClassification", "QuestionAnswering", "MultipleChoice"):
        write_encoder(repository / task / "1", "bert-cross", architectures=[f"BertFor{task}"])
        expected[task] = f"the head of 'BertFor{task}'"
    file = write_encoder(repository / "extra/1", "bert") / "model.safetensors"
    save_file(load_file(file) | {"encoder.layer.0.lora_A": np.ones(2, np.float32)}, file)
    check_refusals(start, expected | {"extra": "hold 'encoder.layer.0.lora_A'"})


def test_only_unknown_keys_get_a_warning(start, repository):
    usual = {"attention_dropout": 0.0, "use_cache": True, "rope_interleaved": False}
    amend(write_folder(repository / "usual/1", *architecture("llama")), {"config.json": usual})
    write_keyed_gguf(repository / "usual-gguf/1", {"general.name": "a", "llama.vocab_size": 270})
    write_encoder(repository / "usual-encoder/1", "bert", hidden_dropout_prob=0.1)
    files = ["config.json", "tokenizer_config.json", "generation_config.json"]
    odd = {file: {f"odd_{at}": 1} for at, file in enumerate(files)}
    amend(write_folder(repository / "llm/1", *architecture("llama")), odd)
    write_keyed_gguf(repository / "gguf/1", {"llama.odd_3": 1})
    files = ["config.json", GENERAL, OWN, "1_module/config.json", "2_module/config.json"]
    odd = {file: {f"odd_{at}": 1} for at, file in enumerate(files, 4)}
    amend(write_encoder(repository / "encoder/1", "bert"), odd)
    warnings = [line for line in start().log().splitlines() if "not known" in line]
    assert sorted(line[-6:-1] for line in warnings) == [f"odd_{at}" for at in range(9)]


def test_mistrals_layer_types_choose_the_layers_that_slide(start, repository):
    config, weights = architecture("mistral")
    variants = {
        "all": {"layer_types": [SLIDING] * 3},
        "none": {"layer_types": [FULL] * 3},
        "unbounded": {"sliding_window": None},
        "some": {"layer_types": [FULL, SLIDING, SLIDING]},
    }
    for name, changes in variants.items():
        write_folder(repository / name / "1", config | changes, weights)
    # Qwen2 with biases of 0 computes the same, and says in another way which layers slide.
    twin = config | {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
    biases = {
        name: 0 * weight for name, weight in seeded(twin, "bfloat16").items() if "bias" in name
    }
    twin |= {"use_sliding_window": True, "max_window_layers": 1}
    write_folder(repository / "twin/1", twin, weights | biases)
    server = start()
    scores = {name: prompt_logprobs(server, name) for name in [*variants, "twin"]}
    assert abs(scores["all"] - GOLDENS["mistral"]).max() < 0.02
    np.testing.assert_array_equal(scores["none"], scores["unbounded"])
    np.testing.assert_array_equal(scores["some"], scores["twin"])
    assert abs(scores["some"] - scores["all"]).max() > 0.5


def test_ggufs_attention_factors_act_as_in_llama_cpp(start, repository):
    key = "qwen3.rope.scaling"
    write_keyed_gguf(repository / "unused/1", {f"{key}.yarn_attn_factor": 2.0}, name="qwen3-yarn")
    write_keyed_gguf(repository / "used/1", {f"{key}.attn_factor": 1.5}, name="qwen3-yarn")
    config, weights = architecture("qwen3-yarn")
    scaling = config["rope_scaling"] | {"attention_factor": 1.5 * (1 + 0.1 * np.log(4))}
    write_folder(repository / "twin/1", config | {"rope_scaling": scaling}, weights)
    server = start()
    assert abs(prompt_logprobs(server, "unused") - GOLDENS["qwen3-yarn"]).max() < 0.02
    used = prompt_logprobs(server, "used")
    assert abs(used - prompt_logprobs(server, "twin")).max() < 0.05
    assert abs(used - GOLDENS["qwen3-yarn"]).max() > 0.5


def test_a_gguf_end_token_of_any_type_ends_the_answer(start, repository):
    words = ["<|im_end|>", "<end_of_turn>", "<|file_sep|>", "<plain>"]
    write_keyed_gguf(repository / "m/1", {}, words)
    client = start().openai()
    for token, word in enumerate(words, 259):
        options = {"max_tokens": 2, "logit_bias": {token: 100}}
        choice = client.completions.create(model="m", prompt="a", **options).choices[0]
        expected = (word * 2, "length") if word == "<plain>" else ("", "stop")
        assert (choice.text, choice.finish_reason) == expected


def test_settings_replace_the_keys_of_a_generation_config(start, repository):
    write_folder(repository / "m/1", *architecture("llama"), generation={"num_beams": 4})
    overrides = {"num_beams": None, "max_new_tokens": 3}
    amend(repository / "m/1", {"model.json": {"override_generation_config": overrides}})
    body = {"model": "m", "messages": [{"role": "user", "content": "a"}], "ignore_eos": True}
    assert start().call("/v1/chat/completions", body)[1]["usage"]["completion_tokens"] == 3


def test_sentence_transformers_settings_are_used(start, repository):
    variants = {
        "plain": {},
        "lower": {OWN: {"do_lower_case": True}},
        "left": {"tokenizer_config.json": {"truncation_side": "left"}},
        "short": {GENERAL: {"truncate_dim": 8}},
        "dot": {GENERAL: {"similarity_fn_name": "dot"}},
        "euclidean": {GENERAL: {"similarity_fn_name": "euclidean"}},
    }
    for name, changes in variants.items():
        amend(write_encoder(repository / name / "1", "bert-relu"), changes)
    special = {"tokenizer_config.json": {"additional_special_tokens": ["[SEP]"]}}
    amend(repository / "lower/1", special)
    server, same = start(), np.testing.assert_array_equal
    same(embed(server, "lower", "A[SEP]"), embed(server, "plain", [BOS, 97, 259, EOS]))
    for given in ("a" * 50_000 + "bc", [BOS, 97, 98, 99, EOS]):
        same(embed(server, "left", given, truncate_prompt_tokens=4), embed(server, "plain", "bc"))
    vectors = embed(server, "plain", TEXTS)
    same(embed(server, "short", TEXTS), vectors[:, :8])
    distances = np.linalg.norm(vectors - vectors[1], axis=1)
    for name, expected in [("dot", vectors @ vectors[1]), ("euclidean", -distances)]:
        body = {"model": name, "query": TEXTS[1], "documents": TEXTS}
        np.testing.assert_allclose(
            server.call("/v1/beta/relevance", body)[1]["data"], expected, 1e-4
        )


def test_pooling_leaves_out_a_head_that_is_not_supported(start, repository):
    folder = write_encoder(
        repository / "m/1", "bert-cross", architectures=["BertForMultipleChoice"]
    )
    amend(folder, {"model.json": {"pooling": "cls"}})
    assert embed(start(), "m", "a").shape == (1, HIDDEN)


def test_the_longer_text_of_a_pair_keeps_the_odd_token(start, repository):
    write_encoder(repository / "m/1", "bert-cross")
    server = start()

    def score(query, document):
        body = {"query": "q" * query, "documents": ["d" * document], "truncate_prompt_tokens": 32}
        return server.call("/v1/beta/relevance", {"model": "m"} | body)[1]["data"]

    assert score(15, 14) == score(200, 150) == score(9000, 8999) != score(14, 15)
    assert score(14, 15) == score(8999, 9000) == score(9000, 9000)


def test_ids_without_the_models_special_tokens_are_refused(start, repository):
    write_encoder(repository / "m/1", "bert")
    server = start()
    for ids in ([97, 98], [BOS, 97], [97, EOS], [EOS, 97, BOS], [BOS]):
        status, answer = server.call("/v1/embeddings", {"model": "m", "input": ids})
        assert (status, "cannot be this model's token ids" in str(answer)) == (400, True)
    with pytest.raises(Exception, match="cannot be this model's token ids"):
        server.grpc.infer("m", {"input_ids": np.int32([97, 98])})


def test_a_loaded_model_needs_its_files_no_more(start, repository):
    write_folder(repository / "folder/1", *architecture("llama"))
    write_keyed_gguf(repository / "gguf/1", {})
    write_encoder(repository / "encoder/1", "bert")
    server = start()
    process = Path(f"/proc/{server.process.pid}")
    assert str(repository) not in (process / "maps").read_text()
    assert not [link for link in (process / "fd").iterdir() if repository in link.resolve().parents]
    for file in filter(Path.is_file, repository.rglob("*")):
        os.truncate(file, 0)
    for name in ("folder", "gguf"):
        assert abs(prompt_logprobs(server, name, PROMPT) - GOLDENS["llama"]).max() < 0.02
    np.testing.assert_allclose(embed(server, "encoder", TEXTS), GOLDENS["bert"], atol=2e-4)


def test_a_load_call_sees_files_outside_the_models_folder_change(start, repository, tmp_path):
    outside = {"llm": write_llm(tmp_path), "encoder": write_encoder(tmp_path / "e", "mpnet")}
    for name, folder in outside.items():
        (repository / name / "1").mkdir(parents=True)
        (repository / name / "config.pbtxt").write_text(f'backend: "{name}"')
        amend(repository / name / "1", {"model.json": {"model": str(folder)}})
    server = start("--model-control-mode=explicit", "--load-model=*")
    scores, vector = prompt_logprobs(server, "llm"), embed(server, "encoder", "abc")
    amend(outside["llm"], {"config.json": {"rope_theta": 2 * SMALL["rope_theta"]}})
    amend(outside["encoder"], {"1_module/config.json": {"pooling_mode": "max"}})
    for name in outside:
        server.http.load_model(name)
    assert abs(prompt_logprobs(server, "llm") - scores).max() > 0.1
    assert abs(embed(server, "encoder", "abc") - vector).max() > 0.01


def test_only_workers_that_compute_the_same_stand_in_for_each_other(cluster, tmp_path):
    changes = {
        "pooling": {"1_module/config.json": {"pooling_mode": "max"}},
        "activation": {"2_module/config.json": {"activation_function": "torch.nn.ReLU"}},
        "epsilon": {"config.json": {"layer_norm_eps": 0.1}},
        "quantized": {"model.json": {"quantize": "q8_0"}},
        "weights": {},
    }
    for worker in "abc":
        root = tmp_path / worker
        write_llm(root, scale=2 if worker == "c" else 1)
        for name, files in changes.items():
            amend(write_encoder(root / name / "1", "bert"), files if worker == "c" else {})
    file = tmp_path / "c/weights/1/model.safetensors"
    save_file({name: 2 * weight for name, weight in load_file(file).items()}, file)
    cluster.worker("a", repository=tmp_path / "a")
    cluster.worker("b", "--enable-prefix-caching=false", repository=tmp_path / "b")
    cluster.worker("c", repository=tmp_path / "c")
    gateway = cluster.gateway("--router=round-robin")
    await_workers(gateway, 2)
    assert {complete(gateway, "a")[0] for _ in range(6)} == {"a", "b"}
    for name in changes:
        await_workers(gateway, 2, name)
        body = {"model": name, "input": "a"}
        assert {post(gateway, "/v1/embeddings", body)[1] for _ in range(6)} == {"a", "b"}, name
