"""Tests language models that are named by hub id, against a hub that the test runs on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import gguf
import numpy as np
import pytest
from encoders import write_encoder
from harness import despina
from llms import architecture, write_folder, write_gguf


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.path)
        folder = self.server.folder
        files = {str(path.relative_to(folder)): path for path in folder.rglob("*.*")}
        file = files.get(self.path.split("/", 5)[-1])
        content = file.read_bytes() if file else b""
        if self.path == "/api/models/owner/name":
            content = json.dumps({"siblings": [{"rfilename": name} for name in files]}).encode()
        size = self.server.sizes.get(file and file.name, len(content))
        etag = hashlib.sha256(content).hexdigest()
        if content and self.headers["Range"] and self.server.serves_ranges:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            content = content.ljust(min(size, last + 1), b"\0")[first : last + 1]
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {first}-{first + len(content) - 1}/{size}")
            size = len(content)
        elif content:
            self.send_response(200)
        else:
            self.send_response(404)
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("ETag", etag)
        self.send_header("Content-Length", str(size))
        self.end_headers()
        if self.command == "GET":
            self.server.sent_bytes += len(content)
            self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.seen, hub.folder = [], write_folder(tmp_path / "hub", *architecture("llama"), shards=2)
        # `sizes` holds the size that the hub claims for a file, which then goes on with zeros.
        hub.sizes = {}
        hub.sent_bytes = 0
        hub.serves_ranges = True
        hub.env = dict.fromkeys(["HF_HUB_CACHE", "HF_HUB_OFFLINE"]) | {
            "HF_HOME": str(tmp_path / "home"),
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        }
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        yield hub
        hub.shutdown()


def failure(start, hub, source, *flags):
    server = start(source, *flags, env=hub.env, wait=False)
    assert server.process.wait(60) == 1
    return server.log()


def native_failure(start, hub):
    """With llama.cpp in the build, a GGUF file is checked first only if that may not run it."""
    return failure(start, hub, "owner/name:F32", "--engine=native")


def downloaded(hub):
    """Returns the names of the files in the cache."""
    snapshots = Path(hub.env["HF_HOME"], "hub/models--owner--name/snapshots")
    return sorted(path.name for path in snapshots.rglob("*.*"))


def rewrite_gguf(source, target, changes=None, extra_tensor=None, max_tensors=0):
    """Copies a GGUF file, with other values for some keys, or split into parts of `max_tensors`."""
    reader = gguf.GGUFReader(source)
    changes = dict(changes or {})
    target.parent.mkdir(parents=True, exist_ok=True)
    family = changes.pop("general.architecture", "llama")
    writer = gguf.GGUFWriter(target, family, split_max_tensors=max_tensors)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture" and key not in changes:
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for key, value in changes.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    if extra_tensor:
        name, data, raw_type = extra_tensor
        writer.add_tensor(name, data, raw_dtype=raw_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture
def whole_gguf(tmp_path):
    return write_gguf(tmp_path / "whole.gguf", *architecture("llama"))


def answer(server):
    client = server.openai()
    (model,) = client.models.list().data
    completion = client.completions.create(model=model.id, prompt="a", temperature=0, logprobs=1)
    return completion.choices[0]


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


@pytest.mark.parametrize("path", ["m-F32.gguf", "F32/m-F32.gguf", "F32/m.gguf"])
def test_all_parts_of_a_split_model_are_downloaded(start, hub, whole_gguf, path):
    rewrite_gguf(whole_gguf, hub.folder / path, max_tensors=8)
    parts = sorted(part.name for part in hub.folder.rglob("*.gguf"))
    assert len(parts) > 1
    for companion in ["mmproj-F32.gguf", "mtp-F32.gguf"]:
        (hub.folder / companion).write_text("unused")
    expected = answer(start(whole_gguf))
    for _ in range(2):
        hub.seen.clear()
        assert answer(start("owner/name:F32", env=hub.env)) == expected
    assert hub.seen == []
    assert downloaded(hub) == parts


def test_a_folder_with_one_split_model_and_its_projector_is_one_model(
    start, repository, whole_gguf
):
    version = repository / "m/1"
    rewrite_gguf(whole_gguf, version / "m.gguf", max_tensors=8)
    (version / "mmproj-F16.gguf").write_text("unused")
    expected = answer(start(whole_gguf, repository=None))
    assert answer(start()) == expected
    assert answer(start(version, repository=None)) == expected
    rewrite_gguf(whole_gguf, version / "other.gguf")
    assert "there are several GGUF files" in despina("check", repository).stdout


TERNARY = ("extra.weight", np.zeros((1, 54), np.uint8), gguf.GGMLQuantizationType.TQ1_0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"changes": {"general.architecture": "mamba"}}, "'mamba' is not supported"),
        ({"changes": {"llama.rope.scaling.type": "tea"}}, "'tea'"),
        ({"changes": {"tokenizer.ggml.pre": "tea"}}, "pre-tokenizer 'tea'"),
        ({"changes": {"general.description": "a" * 300_000, "general.type": "adapter"}}, "adapter"),
        ({"extra_tensor": ("blk.0.tea.weight", np.zeros(8, np.float32), None)}, "blk.0.tea.weight"),
        ({"extra_tensor": TERNARY}, "TQ1_0"),
        ({"extra_tensor": TERNARY, "max_tensors": 8}, "TQ1_0"),
    ],
)
def test_a_gguf_file_is_refused_by_its_header(start, hub, whole_gguf, options, words):
    rewrite_gguf(whole_gguf, hub.folder / "m-F32.gguf", **options)
    hub.sizes = {part.name: 1 << 30 for part in hub.folder.glob("*.gguf")}
    assert words in native_failure(start, hub)
    assert hub.sent_bytes < 1 << 20
    assert downloaded(hub) == []


def test_a_header_is_read_from_a_mirror_that_ignores_ranges(start, hub, whole_gguf):
    changes = {"general.description": "a" * 100_000, "general.architecture": "mamba"}
    rewrite_gguf(whole_gguf, hub.folder / "m-F32.gguf", changes)
    hub.serves_ranges = False
    assert "'mamba' is not supported" in native_failure(start, hub)
    assert downloaded(hub) == []


def write_with_rope_tensors(hub, tmp_path, name):
    """Puts a file on the hub whose header ends with the first request, before any tensor."""
    config, weights = architecture(name)
    file = write_gguf(tmp_path / "m.gguf", config, weights)
    reader = gguf.GGUFReader(file)
    assert reader.tensors[0].name.startswith("rope_")
    # The key, its type and its length take 39 bytes.
    padding = "a" * ((64 << 10) - reader.data_offset - 39)
    changes = {"general.architecture": config["model_type"], "general.description": padding}
    rewrite_gguf(file, hub.folder / "m-F32.gguf", changes)
    assert gguf.GGUFReader(hub.folder / "m-F32.gguf").data_offset == 64 << 10
    return file


@pytest.mark.parametrize("name", ["llama3", "phi3-longrope"])
def test_settings_that_are_kept_in_tensors_cause_no_refusal(start, hub, tmp_path, name):
    file = write_with_rope_tensors(hub, tmp_path, name)
    assert answer(start("owner/name:F32", env=hub.env)) == answer(start(file))


def test_settings_that_are_kept_in_tensors_do_not_hide_a_files_size(start, hub, tmp_path):
    write_with_rope_tensors(hub, tmp_path, "phi3-longrope")
    hub.sizes = {"m-F32.gguf": 5 << 40}
    assert f"needs {5 << 20} MiB of memory" in native_failure(start, hub)
    assert downloaded(hub) == []


def test_a_gguf_file_that_cannot_fit_is_not_downloaded(start, hub, whole_gguf):
    file = hub.folder / "m-F32.gguf"
    rewrite_gguf(whole_gguf, file, extra_tensor=("huge", np.zeros((7, 11), np.float32), None))
    small, huge = np.uint64([11, 7]).tobytes(), np.uint64([1 << 20, 1 << 20]).tobytes()
    file.write_bytes(file.read_bytes().replace(small, huge))
    hub.sizes = {file.name: 5 << 40}
    assert "MiB of memory, and the limit of the machine" in native_failure(start, hub)
    assert downloaded(hub) == []


@pytest.mark.parametrize("told_by", ["index", "shards", "single file"])
def test_a_folder_that_cannot_fit_is_not_downloaded(start, hub, told_by):
    index = hub.folder / "model.safetensors.index.json"
    if told_by == "index":
        stated = {"metadata": {"total_size": 1 << 50}}
        index.write_text(json.dumps(json.loads(index.read_text()) | stated))
        (hub.folder / "part-0.safetensors").unlink()
    elif told_by == "shards":
        hub.sizes = {"part-0.safetensors": 1 << 49, "part-1.safetensors": 1 << 49}
    else:
        index.rename(hub.folder / "model.safetensors")
        hub.sizes = {"model.safetensors": 1 << 50}
    assert f"needs {1 << 30} MiB of memory, and the limit" in failure(start, hub, "owner/name")
    assert f"needs {1 << 28} MiB" in failure(start, hub, "owner/name", "--quantize=q8_0")
    assert not [name for name in downloaded(hub) if name.endswith(".safetensors")]


def test_a_wrong_total_in_the_index_causes_no_refusal(start, hub):
    index = hub.folder / "model.safetensors.index.json"
    stated = {"metadata": {"total_size": 1 << 50}}
    index.write_text(json.dumps(json.loads(index.read_text()) | stated))
    assert answer(start("owner/name", env=hub.env)) == answer(start(hub.folder))


def test_only_the_files_that_are_read_are_downloaded(start, hub):
    expected = sorted(path.name for path in hub.folder.iterdir())
    (hub.folder / "original").mkdir()
    for unused in ["original/model.safetensors", "consolidated.safetensors", "tekken.json"]:
        (hub.folder / unused).write_text("unused")
    start("owner/name", env=hub.env)
    assert downloaded(hub) == expected
