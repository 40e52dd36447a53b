"""Tests embeddings and reranking against what sentence-transformers computes."""

import base64
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from encoders import CONTEXT, ENCODERS, QUERY, REAL, TEXTS, write_encoder
from harness import eventually
from huggingface_hub import hf_hub_download
from limits import exceeds
from llms import BOS, EOS, user, write_reciter
from safetensors.numpy import load_file, save_file
from tritonclient.utils import InferenceServerException

GOLDENS = json.loads(Path(__file__).with_name("goldens.json").read_text())


def populate(repository):
    for name in ENCODERS:
        write_encoder(repository / name / "1", name)
    write_reciter(repository / "chat/1")
    (write_encoder(repository / "narrow/1", "mpnet") / "model.json").write_text(
        '{"max_num_batched_tokens": 16}'
    )


def ask(server, route, model, **body):
    status, answer = server.call(f"/v1/{route}", {"model": model, **body})
    assert status == 200, answer
    return answer


def embed(server, model, texts, **options):
    answer = ask(server, "embeddings", model, input=texts, **options)
    return np.array([item["embedding"] for item in answer["data"]], np.float32)


def outputs(server, name):
    if "cross" not in name:
        return embed(server, name, TEXTS)
    return ask(server, "beta/relevance", name, query=QUERY, documents=TEXTS, truncate=True)["data"]


@pytest.mark.parametrize("name", ENCODERS)
def test_each_family_and_module_matches(server, name):
    np.testing.assert_allclose(outputs(server, name), GOLDENS[name], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("kernels", ["portable", "avx2"])
def test_other_kernels_and_threads_agree_and_quantising_stays_close(start, tmp_path, kernels):
    if kernels == "avx2" and kernels not in Path("/proc/cpuinfo").read_text().split():
        pytest.skip("this CPU lacks it")
    folders = [write_encoder(tmp_path / name, "mpnet") for name in ("mpnet", "small")]
    (tmp_path / "models/small/1").mkdir(parents=True)
    settings = json.dumps({"model": str(folders[1]), "quantize": "q8_0"})
    (tmp_path / "models/small/1/model.json").write_text(settings)
    (tmp_path / "models/small/config.pbtxt").write_text('backend: "encoder"')
    server = start(folders[0], f"--kernels={kernels}", "--threads=3")
    np.testing.assert_allclose(outputs(server, "mpnet"), GOLDENS["mpnet"], atol=1e-4)
    assert 1e-4 < abs(outputs(server, "small") - GOLDENS["mpnet"]).max() < 0.02


def test_real_models_are_recognised_and_an_onnx_export_agrees(start, tmp_path, without_onnxruntime):
    sources = [f"{name}={source}" for name, source in REAL.items()]
    server = start(*sources, "onnx=Xenova/all-MiniLM-L6-v2", repository=None)
    np.testing.assert_allclose(outputs(server, "minilm-cross"), GOLDENS["minilm-cross"], atol=1e-3)
    for name in ("minilm", "onnx", REAL["minilm"]):
        np.testing.assert_allclose(outputs(server, name)[:, :16], GOLDENS["minilm"], atol=2e-5)
    assert "context length is 256 tokens" in str(
        server.call("/v1/embeddings", {"model": "minilm", "input": "word " * 300})
    )
    (tmp_path / "bare").mkdir()
    for file in ("onnx/model.onnx", "tokenizer.json"):
        target = tmp_path / "bare" / Path(file).name
        target.symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", file))
    built_in = start(tmp_path / "bare", repository=None, env=without_onnxruntime)
    np.testing.assert_allclose(
        embed(built_in, "bare", "a")[0, :16], GOLDENS["minilm"][1], atol=2e-5
    )


def test_a_vector_does_not_depend_on_its_company(server):
    texts = [TEXTS[3][: 7 * at] for at in range(25)]
    alone = np.concatenate([embed(server, "mpnet", text) for text in texts])
    before = server.statistics("mpnet")["execution_count"]
    with ThreadPoolExecutor(8) as pool:
        for together in pool.map(lambda _: embed(server, "mpnet", texts), range(8)):
            np.testing.assert_array_equal(together, alone)
    assert server.statistics("mpnet")["execution_count"] - before < 50


def test_a_text_over_the_steps_budget_is_served_and_holds_up_nothing(server):
    with ThreadPoolExecutor(4) as pool:
        for vectors in pool.map(lambda _: embed(server, "narrow", TEXTS), range(4)):
            np.testing.assert_array_equal(vectors, embed(server, "mpnet", TEXTS))


def test_base64_ids_dimensions_and_usage(server):
    floats = embed(server, "bert", TEXTS)
    packed = ask(server, "embeddings", "bert", input=TEXTS, encoding_format="base64")
    decoded = [np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in packed["data"]]
    np.testing.assert_array_equal(decoded, floats)
    answer = server.openai(prefix="api").embeddings.create(model="bert", input=["ab", "c"])
    assert (answer.usage.prompt_tokens, [item.index for item in answer.data]) == (7, [0, 1])
    for ids in ([BOS, 97, EOS], [[BOS, 97, EOS]]):
        np.testing.assert_array_equal(embed(server, "bert", ids), floats[1:2])
    short = floats[:, :5] / np.linalg.norm(floats[:, :5], axis=1, keepdims=True)
    np.testing.assert_allclose(embed(server, "bert", TEXTS, dimensions=5), short, atol=1e-6)


def test_a_long_text_is_cut_only_if_asked(server):
    status, answer = server.call("/v1/embeddings", {"model": "bert", "input": ["a", "a" * 300]})
    assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")
    assert f"is {CONTEXT} tokens, but 'input[1]' has 302" in answer["error"]["message"]
    kept = embed(server, "bert", "a" * (CONTEXT - 2))
    for text in ("a" * 300, "a" * 1_000_000, [BOS, *[97] * 300, EOS]):
        np.testing.assert_array_equal(embed(server, "bert", text, truncate=True), kept)
    cut = embed(server, "bert", "abc", truncate_prompt_tokens=3)
    np.testing.assert_array_equal(cut, embed(server, "bert", "a"))


@exceeds("Bytes that are read of each")
def test_what_is_beyond_the_part_that_is_read_is_left_out_only_if_asked(start):
    server = start(f"embed={REAL['minilm']}", f"cross={REAL['minilm-cross']}")
    # One long word makes one token.
    long, short = (f"An image follows. {'f' * count}" for count in (300_000, 200))
    status, answer = server.call("/v1/embeddings", {"model": "embed", "input": long})
    assert (status, "over the limit of 262144" in answer["error"]["message"]) == (400, True)
    cut = embed(server, "embed", long, truncate=True)
    np.testing.assert_array_equal(cut, embed(server, "embed", short))
    options = {"truncate_prompt_tokens": 10}
    scores = [
        ask(server, "beta/relevance", "cross", query=text, documents=[text], **options)["data"]
        for text in (long, short)
    ]
    assert scores[0] == scores[1]


def test_a_short_request_does_not_wait_for_the_texts_of_a_large_one_to_be_read(server):
    def executions():
        return server.statistics("bert")["execution_count"]

    before = executions()
    texts = np.array([b"a" * 10_000] * 2048, object)
    large = server.grpc.submit("bert", {"text_input": texts}, parameters={"truncate": True})
    eventually(lambda: server.pending("bert") == 1)
    embed(server, "bert", "a")
    assert (executions(), server.pending("bert")) == (before + 1, 1)
    large.call.cancel()
    eventually(lambda: server.pending("bert") == 0)


def test_ranking(server):
    documents = [TEXTS[1], {"text": TEXTS[2]}, TEXTS[0]]
    body = {"query": QUERY, "documents": documents, "top_n": 2, "return_documents": True}
    answer = ask(server, "rerank", "xlm-cross", **body)
    scores = [GOLDENS["xlm-cross"][at] for at in (1, 2, 0)]
    best = np.argsort(scores)[::-1][:2].tolist()
    assert [result["index"] for result in answer["results"]] == best
    assert answer["results"][0]["document"]["text"] == TEXTS[(best[0] + 1) % 3]

    answer = ask(server, "beta/relevance", "roberta", query=TEXTS[2], documents=TEXTS)
    vectors = np.array(GOLDENS["roberta"]) / np.linalg.norm(GOLDENS["roberta"], axis=1)[:, None]
    np.testing.assert_allclose(answer["data"], vectors @ vectors[2], atol=1e-4)
    assert (answer["object"], answer["model"]) == ("list", "roberta")


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("embeddings", {"model": "chat"}, "the embedding models are 'bert', 'bert-relu', 'mpnet'"),
        ("embeddings", {"model": "bert-cross"}, "does not make embeddings"),
        ("chat/completions", {"messages": user("a")}, "the language models are 'chat'"),
        ("embeddings", {"input": []}, "has 0 texts"),
        ("embeddings", {"input": ["a"] * 2049}, "must have 1 to 2048"),
        ("embeddings", {"input": [[]]}, "has no tokens"),
        ("embeddings", {"input": [270]}, "the model's are 0 to 269"),
        ("embeddings", {"input": ["a", None]}, "'input[1]' must be a string"),
        ("embeddings", {"input": "a", "dimensions": 25}, "from 1 to 24"),
        ("embeddings", {"input": "a", "truncate_prompt_tokens": 1}, "context length is 1"),
        ("rerank", {"query": "a", "documents": [1]}, "'documents[0]' must be"),
        ("rerank", {"model": "bert-cross", "query": QUERY, "documents": TEXTS}, "has 258"),
    ],
)
@exceeds("Texts in a request to an encoder")
def test_a_bad_request_says_why(server, route, body, words):
    status, answer = server.call(f"/api/v1/{route}", {"model": "bert"} | body)
    assert (status, words in answer["error"]["message"]) == (400, True), answer


def test_v2_clients_send_text(server, client):
    texts = np.array([text.encode() for text in TEXTS], object)
    result = client.infer("bert", {"text_input": texts})
    np.testing.assert_array_equal(result.as_numpy("embedding"), embed(server, "bert", TEXTS))
    assert result.as_numpy("num_input_tokens").tolist()[:2] == [2, 3]
    pairs = {"text_input": np.array([QUERY], object), "text_pair": texts}
    result = client.infer("bert-cross", pairs, parameters={"truncate": True})
    np.testing.assert_allclose(result.as_numpy("score")[:, 0], GOLDENS["bert-cross"], atol=1e-4)
    ids = {"input_ids": np.int32([1, 2, 3])}
    for inputs, words in [
        ({"text_input": texts[:2], "text_pair": texts}, "must have 1 or as many"),
        ({"text_input": texts[:0], "text_pair": texts}, "must have 1 or as many"),
        ({"text_input": np.array([b"\xff"], object)}, "must be UTF-8"),
        ({"text_pair": texts}, "must have either"),
        (ids | {"input_lengths": np.int32([2, 2])}, "is for 4 tokens"),
        (ids | {"token_type_ids": np.int32([0, 2, 0])}, "from 0 to 1"),
    ]:
        with pytest.raises(InferenceServerException, match=words):
            client.infer("bert", inputs)


def test_work_whose_caller_has_gone_stops(server):
    texts = np.array([TEXTS[3]] * 2048, object)
    future = server.grpc.submit("narrow", {"text_input": texts})
    before = server.statistics("narrow")["execution_count"]
    eventually(lambda: server.statistics("narrow")["execution_count"] > before)
    future.call.cancel()
    eventually(lambda: server.metric("request_failure", "narrow", 'reason="CANCELED"') == 1)
    assert server.statistics("narrow")["execution_count"] - before < 2048


def test_a_bad_model_fails_alone_and_says_why(start, repository):
    cases = {
        "relative": ({"position_embedding_type": "relative_key"}, "position_embedding_type"),
        "shallow": ({"num_hidden_layers": 1}, "more layers than the config's 1"),
        "wide": ({"intermediate_size": 8}, "the config calls for [8, 40]"),
        "t5": ({"model_type": "t5"}, "encoder 't5' is not supported"),
        "odd": ({}, "module 'LSTM'"),
        "escaping": ({}, "outside the model's folder"),
        "nan": ({}, "not finite"),
        "wordless": ({}, "tokenizer.json does not exist"),
    }
    for name, (changes, _) in cases.items():
        write_encoder(repository / name / "1", "bert", **changes)
    for name, old, new in [("odd", "Dense", "LSTM"), ("escaping", "1_module", "../1")]:
        file = repository / name / "1/modules.json"
        file.write_text(file.read_text().replace(old, new))
    weights = load_file(repository / "nan/1/model.safetensors")
    weights["encoder.layer.0.intermediate.dense.bias"][3] = np.nan
    save_file(weights, repository / "nan/1/model.safetensors")
    (repository / "wordless/1/tokenizer.json").unlink()
    shutil.copytree(write_encoder(repository / "good/1", "bert"), repository / "good/2")
    server = start("--exit-on-error=false")
    reasons = {e["name"]: e.get("reason", "") for e in server.http.get_model_repository_index()}
    for name, (_, words) in cases.items():
        assert words in reasons[name]
    assert [model.id for model in server.openai().models.list()] == ["good"]
