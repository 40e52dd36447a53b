"""Serves tiny models from the stand-in driver's GPUs, and reads where they run."""

import contextlib
import json
import re

from clusters import post, read_stream
from encoders import write_encoder
from harness import eventually
from llms import architecture, write_folder

MIB = 1 << 20
# A step of this many rows needs little memory, and little time on the stand-in.
SMALL_STEPS = ["--max-num-batched-tokens=64", "--max-num-seqs=8", "--threads=1"]
EXPLICIT = "--model-control-mode=explicit"
SCORED = {"max_tokens": 6, "seed": 3, "ignore_eos": True, "logprobs": 1}


def write_llama(repository, name="m", config=None, context=512, changes=None, **settings):
    """Writes a Llama of one layer, with `config` as its config.pbtxt."""
    changes = {"num_hidden_layers": 1, "max_position_embeddings": context} | (changes or {})
    folder = write_folder(repository / name / "1", *architecture("llama", changes))
    return configure(folder, config, settings)


def write_bert(repository, name="e", config=None, **settings):
    folder = write_encoder(repository / name / "1", "bert")
    return configure(folder, config, {"max_num_batched_tokens": 256} | settings)


def configure(version_folder, config, settings):
    (version_folder / "model.json").write_text(json.dumps(settings))
    if config:
        (version_folder.parent / "config.pbtxt").write_text(config)
    return version_folder


def placement(server, model="m"):
    """Returns the kind, the GPUs and the count of each group in the config that is reported."""
    groups = server.http.get_model_config(model)["instance_group"]
    return [(group["kind"], group["gpus"], group["count"]) for group in groups]


def on_gpus(*gpus, count=1):
    return [("KIND_GPU", list(gpus), count)]


ON_CPU = [("KIND_CPU", [], 1)]


def reasons(server):
    """Returns why each model that is not ready is not, from the repository index."""
    index = server.http.get_model_repository_index()
    return {entry["name"]: entry["reason"] for entry in index if entry.get("reason")}


def kv_mebibytes(server, model="m"):
    """Returns the size of a model's KV memory, as the log has last given it."""
    sizes = re.findall(rf"model '{model}' (?:version .* and|now has) (\d+) MiB of KV", server.log())
    return int(sizes[-1])


def generate(server, prompt="Hello", model="m", **options):
    """Returns the choices of a completion."""
    status, answer = server.call(
        "/v1/completions", {"model": model, "prompt": prompt} | SCORED | options
    )
    assert status == 200, answer
    return answer["choices"]


def embed(server, texts, model="e"):
    status, answer = server.call("/v1/embeddings", {"model": model, "input": texts})
    assert status == 200, answer
    return [item["embedding"] for item in answer["data"]]


def begin_stream(server, prompt="Hello", model="m", **options):
    """Starts a streamed completion, and returns its response once the first event has come."""
    body = {"model": model, "prompt": prompt, "stream": True} | SCORED | options
    status, _, response = post(server, "/v1/completions", body)
    assert status == 200, response.read()
    response.first_line = response.readline()
    return response


def finish_stream(response):
    return read_stream([response.first_line, *response])[0]


@contextlib.contextmanager
def busy(server, count, model="m"):
    """Keeps so many long generations running, and cancels them at the end."""
    streams = [begin_stream(server, f"busy {at}", model, max_tokens=8000) for at in range(count)]
    yield streams
    for stream in streams:
        stream.hang_up()
    eventually(lambda: server.llm_metric("requests_running", model) == 0)
