"""Compares the example repository's real MiniLM with ONNX Runtime's own answers."""

import contextlib
import re
import shutil

import numpy as np
import onnxruntime
import pytest
from harness import ROOT, WAIT_SECONDS, Server, despina, floats
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from tokenizers import Tokenizer

REPO, MODEL, OUTPUT = "Xenova/all-MiniLM-L6-v2", "minilm_onnx", "last_hidden_state"
TEXTS = [
    "A cat sleeps on the warm windowsill.",
    "The kitten is napping in the sun.",
    "Interest rates rose again in March.",
    "Żółw idzie powoli.",
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("minilm"), ROOT / "model_repository")
    with contextlib.closing(server):
        yield server.wait_until_listening()


@pytest.fixture(scope="module")
def tokens():
    tokenizer = Tokenizer.from_file(hf_hub_download(REPO, "tokenizer.json"))
    ids = np.int64([(list(tokenizer.encode(text).ids) + [0] * 16)[:16] for text in TEXTS])
    return {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids}


@pytest.fixture(scope="module")
def expected(server, tokens):
    """Computes the expected answers from the file that the server put in the hub cache."""
    session = onnxruntime.InferenceSession(try_to_load_from_cache(REPO, "onnx/model.onnx"))
    return session.run([OUTPUT], tokens)[0]


def test_embeddings_match_and_mean_something(client, tokens, expected):
    hidden = client.infer(MODEL, tokens).as_numpy(OUTPUT)
    np.testing.assert_allclose(hidden, expected, atol=1e-5)
    pooled = (hidden * tokens["attention_mask"][..., None]).sum(1)
    cat, kitten, rates, _ = pooled / np.linalg.norm(pooled, axis=1, keepdims=True)
    assert cat @ kitten > 0.4 > cat @ rates


def test_embeddings_match_through_shared_memory(server, client, tokens, expected):
    source, target = server.region(4096), server.region(expected.nbytes)
    inputs = [source.input(client, *item, 1024 * at) for at, item in enumerate(tokens.items())]
    # The second time, the output's shape is known and it is computed in place.
    for _ in range(2):
        target.write(np.zeros_like(expected))
        client.infer(MODEL, inputs, outputs=[target.output(client, OUTPUT, expected.nbytes)])
        np.testing.assert_allclose(target.read(expected.size), expected.ravel(), atol=1e-5)


def test_concurrent_requests_form_batches_and_keep_their_own_rows(server, tokens, expected):
    before = server.statistics(MODEL)["execution_count"]
    rows = [at % len(TEXTS) for at in range(64)]
    singles = [{name: array[[row]] for name, array in tokens.items()} for row in rows]
    futures = [server.grpc.submit(MODEL, single) for single in singles]
    for row, future in zip(rows, futures, strict=True):
        hidden = future.result(WAIT_SECONDS).as_numpy(OUTPUT)
        np.testing.assert_allclose(hidden, expected[[row]], atol=1e-4)
    assert server.statistics(MODEL)["execution_count"] - before < len(rows)


def test_the_pipeline_takes_raw_text(server, client, tokens, expected):
    pooled = (expected * tokens["attention_mask"][..., None]).sum(1)
    result = client.infer("text_embedding", {"text": np.array(TEXTS, object)[:, None]})
    unit = pooled / np.linalg.norm(pooled, axis=1, keepdims=True)
    np.testing.assert_allclose(result.as_numpy("embedding"), unit, atol=1e-5)
    tokenizer = Tokenizer.from_file(hf_hub_download(REPO, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)
    for text in ["", "Don't\tun-İ\x00t $5 你好 🙂 ﬁx…", "x" * 101, "antidisestablishment " * 99]:
        ids = client.infer("tokenizer", {"text": np.array([[text]], object)}).as_numpy("input_ids")
        assert ids.tolist() == [tokenizer.encode(text).ids]


def test_embeddings_match_through_a_gateway_and_over_nats(cluster, tmp_path, tokens, expected):
    shutil.copytree(ROOT / "model_repository" / MODEL, cluster.repository / MODEL)
    cluster.worker("a")
    gateway = cluster.gateway()
    for client in (gateway.grpc, gateway.http):
        hidden = client.infer(MODEL, tokens).as_numpy(OUTPUT)
        np.testing.assert_allclose(hidden, expected, atol=1e-5)
    inputs = [f"{name}={array.tolist()}" for name, array in tokens.items()]
    despina("infer", f"--url={cluster.nats.url}", MODEL, *inputs, f"--output-dir={tmp_path}")
    np.testing.assert_allclose(np.load(tmp_path / f"{OUTPUT}.npy"), expected, atol=1e-5)


def test_without_onnxruntime_rten_gives_the_same_embeddings(
    start, without_onnxruntime, tokens, expected
):
    server = start(repository=ROOT / "model_repository", env=without_onnxruntime)
    assert "READY on rten" in server.log()
    # There is no Python either, which costs only the pipeline.
    assert "no python3 on the PATH" in server.log()
    assert (server.http.is_server_ready(), server.http.is_model_ready("text_embedding")) == (
        True,
        False,
    )
    hidden = server.grpc.infer(MODEL, tokens).as_numpy(OUTPUT)
    np.testing.assert_allclose(hidden, expected, atol=1e-4)


def test_the_embedding_model_runs_on_our_kernels_and_agrees_with_the_pipeline(server):
    assert re.search(r"^all-MiniLM-L6-v2 +1 +READY on .* kernels", server.log(), re.MULTILINE)
    answer = server.openai().embeddings.create(model="all-MiniLM-L6-v2", input=TEXTS[0])
    piped = server.grpc.infer("text_embedding", {"text": np.array([[TEXTS[0]]], object)})
    vector = piped.as_numpy(piped.get_response().outputs[0].name)[0]
    np.testing.assert_allclose(answer.data[0].embedding, vector / np.linalg.norm(vector), atol=1e-4)


def test_the_tiny_model_needs_no_download(start, repository, tmp_path):
    shutil.copytree(ROOT / "model_repository/add_sub", repository / "add_sub")
    server = start(env={"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "none")})
    result = server.http.infer("add_sub", {"A": floats([1, 2, 3, 4]), "B": floats([1, 1, 1, 1])})
    assert result.as_numpy("SUM").tolist() == [[2, 3, 4, 5]]
    assert result.as_numpy("DIFF").tolist() == [[0, 1, 2, 3]]


def test_the_examples_pass_check(server):
    names = ["SmolLM2-135M-Instruct", "add_sub", "all-MiniLM-L6-v2", MODEL]
    names += ["pooling", "text_embedding", "tokenizer"]
    result = despina("check", ROOT / "model_repository")
    assert (result.returncode, result.stdout) == (0, "".join(f"{name}: ok\n" for name in names))
