"""Tests the PyTorch and vLLM backends, which need large packages.

PyTorch is in target/venv-torch, unless TORCH_PYTHON names another interpreter with torchvision and
safetensors. vLLM's usual build needs a GPU, so its test runs only if VLLM_PYTHON is set.
"""

import json
import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from harness import ROOT, WAIT_SECONDS, eventually, floats
from huggingface_hub import hf_hub_download
from llms import user
from pythons import parameter, streaming, texts, workers, write_config, write_ensemble, write_python
from tritonclient.utils import InferenceServerException

TORCH = os.environ.get("TORCH_PYTHON") or ROOT / "target/venv-torch/bin/python"
VLLM = os.environ.get("VLLM_PYTHON")
CPU = "instance_group { kind: KIND_CPU }\n"

MODELS = """
import torch
from torch.jit._script import script
from typing import Dict, List

class Pair(torch.nn.Module):
    def forward(self, a, b):
        return a - b, a * 2
class Keyed(torch.nn.Module):
    def forward(self, given: Dict[str, torch.Tensor]):
        return given["a"] - given["b"], given["a"] * 2
class Words(torch.nn.Module):
    def forward(self, words: List[str]):
        return [word.upper() if len(word) < 3 else "long" for word in words]
class Total(torch.nn.Module):
    def forward(self, x, past):
        return x + past, x + past

for name in ("named", "numbered", "ordered"):
    script(Pair()).save(f"{name}/1/model.pt")
for model in (Keyed(), Words(), Total()):
    script(model).save(f"{type(model).__name__.lower()}/1/model.pt")
rows = {0: torch.export.Dim("rows")}
sample = torch.ones(2, 1), torch.ones(2, 1)
program = torch.export.export(Pair(), sample, dynamic_shapes=(rows, rows))
for name in ("exported", "paths"):
    torch.export.save(program, f"{name}/1/model.pt2")
import torch._inductor.config
# These only make the compiling quicker.
torch._inductor.config.cpp.vec_isa_ok = False
torch._inductor.config.aot_inductor.precompile_headers = False
torch._inductor.config.aot_inductor.compile_wrapper_opt_level = "O0"
torch._inductor.aoti_compile_and_package(program, package_path="compiled/1/model.pt2")
"""
# The config's tensors, and which input is a and which output is a - b.
NAMINGS = {
    "named": ("b a", "D E", "a", "D"),
    "numbered": ("IN__1 IN__0", "OUT__1 OUT__0", "IN__0", "OUT__0"),
    "ordered": ("P Q", "D E", "P", "D"),
    "keyed": ("b a", "D E", "a", "D"),
    "exported": ("b a", "OUTPUT__0 OUTPUT__1", "a", "OUTPUT__0"),
    "paths": ("ARGS[1] ARGS[0]", "RESULT[1] RESULT[0]", "ARGS[0]", "RESULT[0]"),
    "compiled": ("INPUT__0 INPUT__1", "OUTPUT__0 OUTPUT__1", "INPUT__0", "OUTPUT__0"),
}


def run_torch(code, folder, *arguments):
    # TorchScript reads a class's source, so it must be in a file.
    (folder.parent / "make.py").write_text(code)
    env = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(folder.parent / "inductor")}
    command = [TORCH, folder.parent / "make.py", *arguments]
    return subprocess.check_output(command, cwd=folder, env=env)


@pytest.mark.timeout(600)
def test_pytorch_takes_each_format_and_naming_and_batches(start, repository, tmp_path):
    batching = "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 600000000 }"
    for name, (inputs, outputs, *_) in NAMINGS.items():
        platform = 'platform: "torch_aoti"' if name == "compiled" else 'backend: "pytorch"'
        write_config(repository, name, f"{CPU} {platform} {batching}", inputs, outputs)
    switches = ["ENABLE_JIT_EXECUTOR", "ENABLE_JIT_PROFILING", "ENABLE_TENSOR_FUSER"]
    plain = CPU + "".join(parameter(name, "false") for name in switches)
    write_config(repository, "words", plain + "max_batch_size: 2", "X:STRING:1", "Y:STRING:1")
    state = 'state { input_name: "past" output_name: "S__1" data_type: TYPE_FP32 dims: 1 }'
    write_config(repository, "total", f"{CPU} sequence_batching {{ {state} }}", "x", "Y")
    run_torch(MODELS, repository)
    (tmp_path / "tmp").mkdir()
    server = start(f"--python={TORCH}", env={"TMPDIR": str(tmp_path / "tmp")})
    for name, (inputs, _, a, difference) in NAMINGS.items():
        requests = [
            {name: floats([x if name == a else 1]) for name in inputs.split()} for x in (5, 9)
        ]
        futures = [server.grpc.submit(name, request) for request in requests]
        assert [future.result(WAIT_SECONDS).as_numpy(difference).item() for future in futures] == [
            4,
            8,
        ], name
        assert server.metric("exec_count", name) == 1
    assert server.grpc.y("words", texts("a", "bc")[:, None]).tolist() == [[b"A"], [b"BC"]]
    no_text = np.array([[b"\xff\xfe\xfd"]], object)
    assert server.grpc.y("words", no_text, parameters={"for_another_step": 1}) == b"long"
    assert "no effect" not in server.log()
    # PyTorch unpacks into the server's own folder, which goes even if a worker is killed.
    assert [entry.startswith("despina-") for entry in os.listdir(tmp_path / "tmp")] == [True]
    for turn in (1, 2, 3):
        result = server.grpc.infer(
            "total", {"x": floats(2)}, sequence_id=1, sequence_start=turn == 1
        )
        assert result.as_numpy("Y") == 2 * turn


OPERATORS = """
import shutil, torch, torchvision
from torch.jit._script import script

torch.library.define("torch_scatter::absent", "(Tensor x) -> Tensor")

class Suppress(torch.nn.Module):
    def forward(self, boxes, scores):
        return torchvision.ops.nms(boxes, scores, 0.5)
class Absent(torch.nn.Module):
    def forward(self, x):
        return torch.ops.torch_scatter.absent(x)

script(Suppress()).save("scripted/1/model.pt")
script(Suppress()).save("own/1/model.pt")
shutil.copy(next(it for it in torch.ops.loaded_libraries if "/_C" in it), "own/libops.so")
script(Absent()).save("absent/1/model.pt")
sample = torch.ones(3, 4), torch.ones(3)
torch.export.save(torch.export.export(Suppress(), sample), "exported/1/model.pt2")
"""


@pytest.mark.timeout(600)
def test_operators_come_from_their_package_and_a_missing_one_is_named(start, repository):
    library = 'backend: "pytorch" model_operations { op_library_filename: "libops.so" }'
    for name, config in [("scripted", CPU), ("exported", CPU), ("own", CPU + library)]:
        write_config(repository, name, config, "boxes:FP32:3,4 scores:FP32:3", "KEPT:INT64")
    write_config(repository, "absent", CPU)
    run_torch(OPERATORS, repository)
    server = start(f"--python={TORCH}", "--exit-on-error=false")
    boxes = floats([0, 0, 9, 9], [1, 1, 9, 9], [20, 20, 29, 29])
    inputs = {"boxes": boxes, "scores": floats(0.5, 0.9, 0.7)}
    for name in ("scripted", "exported", "own"):
        assert server.grpc.infer(name, inputs).as_numpy("KEPT").tolist() == [1, 2]
    assert sum("libops.so" in Path(f"/proc/{pid}/maps").read_text() for pid in workers(server)) == 1
    assert "-m pip install torch-scatter" in server.log()
    assert "deprecated" not in server.log()


RESNET = """
import sys, torch, torchvision
from torch.jit._script import script
from safetensors.torch import load_file
from PIL import Image

model = torchvision.models.resnet18().eval()
model.load_state_dict(load_file(sys.argv[1]))
script(model).save("resnet/1/model.pt")
Image.effect_mandelbrot((400, 300), (-2, -1, 1, 1), 99).convert("RGB").save("../image.jpg")
prepare = torchvision.models.ResNet18_Weights.DEFAULT.transforms()
print(model(prepare(Image.open("../image.jpg"))[None]).topk(5).indices[0].tolist())
"""
DECODE = """
def answer(self, request):
    import io, PIL.Image, torchvision
    prepare = torchvision.models.ResNet18_Weights.DEFAULT.transforms()
    image = prepare(PIL.Image.open(io.BytesIO(read(request).item())))
    return pb.InferenceResponse([pb.Tensor.from_dlpack("Y", image[None])])
"""


@pytest.mark.timeout(600)
def test_resnet_behind_a_jpeg_decoder_gives_pytorchs_top_five(start, repository, tmp_path):
    rows, image = "max_batch_size: 1\n", "FP32:3,224,224"
    write_python(repository, "decode", DECODE, rows + CPU, "X:STRING:1", f"Y:{image}")
    config = f'platform: "pytorch_libtorch" {rows} {CPU}'
    write_config(repository, "resnet", config, f"INPUT__0:{image}", "OUTPUT__0:FP32:1000")
    steps = ["decode X > Y=pixels", "resnet INPUT__0=pixels > OUTPUT__0=Y"]
    write_ensemble(repository, "m", steps, rows, "X:STRING:1", "Y:FP32:1000")
    weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    expected = json.loads(run_torch(RESNET, repository, weights))
    server = start(f"--python={TORCH}")
    top = [server.grpc.module.InferRequestedOutput("Y", class_count=5)]
    classes = server.grpc.y(
        "m", np.array([[(tmp_path / "image.jpg").read_bytes()]], object), outputs=top
    )
    assert [int(entry.split(b":")[1]) for entry in classes[0]] == expected


@pytest.mark.skipif(not VLLM, reason="VLLM_PYTHON is not set")
@pytest.mark.timeout(1200)
def test_vllm_serves_its_own_tensors_and_openais_api(start, repository):
    config = 'backend: "vllm" instance_group { kind: KIND_MODEL }'
    options = {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "dtype": "float32",
        "max_model_len": 512,
    }
    options |= {"enforce_eager": True, "disable_log_requests": True}
    (write_config(repository, "m", config, "", "") / "1/model.json").write_text(json.dumps(options))
    server = start(f"--python={VLLM}", env={"PATH": f"{Path(VLLM).parent}:{os.environ['PATH']}"})
    client = server.openai()
    chat = {"model": "m", "messages": user("What is the capital of France?"), "temperature": 0}
    chat |= {"max_tokens": 7}
    *chunks, last = client.chat.completions.create(
        **chat, stream=True, stream_options={"include_usage": True}
    )
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        == "The capital of France is Paris."
    )
    assert (len(chunks) > 3, chunks[-1].choices[0].finish_reason) == (True, "length")
    assert last.usage.completion_tokens == 7
    answer = client.chat.completions.create(**chat, n=2, seed=1, stop=" is", logit_bias={"5": -1})
    assert [choice.message.content for choice in answer.choices] == ["The capital of France"] * 2

    def ask(sampling, **flags):
        inputs = {
            "text_input": texts("One, two,"),
            "sampling_parameters": texts(json.dumps(sampling)),
        }
        return server.stream("m", inputs | {name: np.array([flag]) for name, flag in flags.items()})

    (whole,) = ask({"max_tokens": "2", "temperature": "0"}, return_num_input_tokens=True)
    assert whole == {"text_output": [b"One, two, three,"], "num_input_tokens": [4]}
    (both,) = ask({"n": 2, "max_tokens": 3, "ignore_eos": True}, return_num_output_tokens=True)
    assert both["num_output_tokens"] == [3, 3]
    for sampling, words in [({"top_p": 7}, "top_p"), ({"tempreature": 1}, "tempreature")]:
        with pytest.raises(InferenceServerException, match=words):
            ask(sampling)

    with streaming(server) as (stream, arrival):
        inputs = {"text_input": texts("a"), "stream": np.array([True])}
        long = {"max_tokens": 500, "ignore_eos": True}
        stream.async_stream_infer("m", stream.tensors(inputs), parameters=long)
        assert arrival().as_numpy("text_output").shape == (1,)
        os.kill(*workers(server), signal.SIGKILL)
        eventually(lambda: isinstance(arrival(), InferenceServerException))
    eventually(lambda: server.grpc.is_model_ready("m"), 600)
    assert client.chat.completions.create(**chat).choices[0].message.content.endswith("Paris.")
    server.process.terminate()
    assert server.process.wait(WAIT_SECONDS) == 0
