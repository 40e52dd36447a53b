"""Runs each check of CUDA IPC with each protocol, for a model on the CPU and for one on the GPU."""

import itertools

from ..results import SKIPPED, check, has
from ..server import serving
from . import regions
from .clients import Grpc, Http
from .onnx_graphs import GRAPHS, write_model
from .references import references
from .times import print_times
from .torch_models import pytorch_models

REGION_CHECKS = [
    regions.mixed_tensors,
    regions.outputs_over_inputs,
    regions.concurrent_requests,
    regions.bad_registrations,
    regions.a_thousand_rounds,
    regions.a_killed_client,
]
ALLOW_REFERENCES = "--allow-reference-from=127.0.0.1"


def write_repository(repository):
    for name, nodes in GRAPHS.items():
        for kind, gpus in [("cpu", ""), ("gpu", "gpus: [0]")]:
            config = f"instance_group {{ kind: KIND_{kind.upper()} count: 2 {gpus} }}"
            config += " max_batch_size: 16 dynamic_batching { max_queue_delay_microseconds: 50 }"
            write_model(repository / f"{name}_{kind}", nodes, config)


def loaded_kinds(web):
    index = web.call("repository/index", {})[0]
    if reason := next((entry["reason"] for entry in index if entry.get("reason")), None):
        assert "install onnxruntime-gpu" in reason, f"the models did not load: {reason}"
        print(f"{SKIPPED}ONNX models on the GPU: {reason}")
        return ["cpu"]
    return ["cpu", "gpu"]


def run_all(setup):
    repository = setup.folder / "models"
    write_repository(repository)
    functions = REGION_CHECKS + [regions.pytorch_memory] * has("PyTorch's memory", "torch")
    with serving(setup, repository, ALLOW_REFERENCES) as server:
        web = Http(server.address["HTTP"])
        clients = [Http(server.address["HTTP"])]
        if has("gRPC and references", "tritonclient"):
            clients.append(Grpc(server.address["gRPC"]))
        kinds = loaded_kinds(web)
        for kind, client, function in itertools.product(kinds, clients, functions):
            title = f"{kind} model, {type(client).__name__}: {function.__name__.replace('_', ' ')}"
            check(title, function, client, kind, web)
        if len(clients) == len(kinds) == 2:
            with serving(setup, repository, ALLOW_REFERENCES) as other:
                check("references", references, clients[1], Grpc(other.address["gRPC"]))
        check("times", print_times, clients, kinds)
    if has("Python and PyTorch models", "torch"):
        check("Python and PyTorch models", pytorch_models, setup)
