"""Checks Python and PyTorch models that compute on the GPU."""

import os
import sys

from ..server import serving
from .clients import Http
from .memory import MEGABYTE, region, same, values

TORCH_MODEL = """
import torch, triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def initialize(self, args):
        assert args["model_instance_kind"] == "GPU"

    def execute(self, requests):
        x = torch.from_dlpack(requests[0].inputs()[0]).cuda()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.synchronize()
            # Still being computed when it is handed over, and with gaps.
            torch.cuda._sleep(10**8)
            y = (x + x).repeat_interleave(2, 1)[:, ::2]
        return [pb_utils.InferenceResponse([pb_utils.Tensor.from_dlpack("Y", torch.to_dlpack(y))])]
"""


def pytorch_models(setup):
    import torch

    repository = setup.folder / "torch"
    os.environ["DESPINA_PYTHON"] = sys.executable
    tensor = '{} {{ name: "{}" data_type: TYPE_FP32 dims: [-1, -1] }}'.format
    for name in ("python", "scripted", "exported"):
        (repository / name / "1").mkdir(parents=True)
        config = tensor("input", "X") + tensor("output", "Y") + "instance_group { kind: KIND_GPU }"
        (repository / name / "config.pbtxt").write_text(config)
    (repository / "python/1/model.py").write_text(TORCH_MODEL)
    # Its weight must be on the GPU too, or the product fails.
    double, sample = torch.nn.Linear(1024, 1024, bias=False), torch.ones(64, 1024)
    double.weight.data = 2 * torch.eye(1024)
    torch.jit.trace(double, sample).save(str(repository / "scripted/1/model.pt"))
    torch.export.save(torch.export.export(double, (sample,)), repository / "exported/1/model.pt2")
    with (
        serving(setup, repository) as server,
        region(client := Http(server.address["HTTP"]), MEGABYTE) as memory,
    ):
        for name in ("python", "scripted", "exported"):
            x = values(64 * 1024).reshape(64, 1024)
            same(client.infer(name, {"X": x}, {"Y": None}), 2 * x)
            client.infer(name, {"X": memory.put(x)}, {"Y": (memory.name, x.nbytes, x.nbytes)})
            same(memory.get(x, x.nbytes), 2 * x)
