"""Tests language models that are named by hub id, against a hub that the test runs on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from encoders import write_encoder
from llms import architecture, write_folder, write_gguf


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.path)
        files = {path.name: path for path in self.server.folder.iterdir()}
        file = files.get(self.path.rpartition("/")[2])
        content = file.read_bytes() if file else b""
        if self.path == "/api/models/owner/name":
            content = json.dumps({"siblings": [{"rfilename": name} for name in files]}).encode()
        self.send_response(200 if content else 404)
        if not content:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.seen, hub.folder = [], write_folder(tmp_path / "hub", *architecture("llama"), shards=2)
        hub.env = dict.fromkeys(["HF_HUB_CACHE", "HF_HUB_OFFLINE"]) | {
            "HF_HOME": str(tmp_path / "home"),
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        }
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        yield hub
        hub.shutdown()


def failure(start, hub, source):
    server = start(source, env=hub.env, wait=False)
    assert server.process.wait(60) == 1
    return server.log()


@pytest.mark.parametrize("source", ["owner/name", "owner/name:f16"])
def test_a_model_is_downloaded_once_and_answers_to_its_id(start, hub, source):
    write_gguf(hub.folder / "m-F16.gguf", *architecture("llama"))
    (hub.folder / "m-BF16.gguf").write_text("another")
    for _ in range(2):
        hub.seen.clear()
        client = start(source, env=hub.env).openai()
        assert [model.id for model in client.models.list()] == [source.removeprefix("owner/")]
        assert client.completions.create(model="owner/name", prompt="a").usage.prompt_tokens
    assert hub.seen == []


def test_what_cannot_be_served_is_refused_before_its_weights_are_fetched(start, hub):
    (hub.folder / "m-Q8_0.gguf").write_text("unused")
    (hub.folder / "config.json").write_text('{"model_type": "mamba"}')
    assert "'mamba' is not supported" in failure(start, hub, "owner/name")
    assert "they are 'm-Q8_0.gguf'" in failure(start, hub, "owner/name:Q4_K_M")
    assert "does not exist; give a model's folder" in failure(start, hub, "models/absent.gguf")
    assert not [path for path in hub.seen if path.endswith((".gguf", ".safetensors"))]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "bart", "architectures": ["BartForSequenceClassification"]}, "'bart'"),
        ({"hidden_act": "tea"}, "'tea' is not supported"),
    ],
)
def test_an_encoder_is_refused_before_its_weights_too(start, hub, tmp_path, changes, words):
    hub.folder = write_encoder(tmp_path / "encoder", "bert-cross", **changes)
    assert words in failure(start, hub, "owner/name")
    assert not [path for path in hub.seen if path.endswith(".safetensors")]


def test_an_export_with_another_head_is_not_fetched_to_be_recognised(start, hub):
    config = {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}
    (hub.folder / "config.json").write_text(json.dumps(config))
    (hub.folder / "model.onnx").write_text("unused")
    assert "is not supported" in failure(start, hub, "owner/name")
    assert not [path for path in hub.seen if path.endswith(".onnx")]


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("adapter_config.json", {"peft_type": "LORA"}, "merge it into the weights"),
        ("generation_config.json", {"typical_p": 0.5}, "'typical_p'"),
    ],
)
def test_a_file_beside_the_weights_is_refused_before_them(start, hub, file, content, words):
    (hub.folder / file).write_text(json.dumps(content))
    assert words in failure(start, hub, "owner/name")
    assert not [path for path in hub.seen if path.endswith(".safetensors")]


def test_a_load_call_follows_a_branch_that_another_download_has_moved(start, hub, repository):
    (repository / "m/1").mkdir(parents=True)
    (repository / "m/1/model.json").write_text('{"model": "owner/name"}')
    server = start("--model-control-mode=explicit", "--load-model=m", env=hub.env)
    cache = Path(hub.env["HF_HOME"], "hub/models--owner--name")
    config, weights = architecture("llama")
    write_folder(
        cache / "snapshots" / ("d" * 40), config | {"max_position_embeddings": 99}, weights
    )
    (cache / "refs/main").write_text("d" * 40)
    server.http.load_model("m")
    assert json.loads(server.request("GET", "/v1/models/m")[1])["max_model_len"] == 99
