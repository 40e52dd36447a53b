"""The `pytorch` backend: TorchScript, exported programs and AOTInductor packages.

The server joins a batch and splits its outputs, so each call has one request.
"""

from __future__ import annotations

import json
import os
import warnings
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton_python_backend_utils as pb_utils
from torch.utils import _pytree as pytree

from . import operators
from .naming import Outputs, indices, leaves

Inputs = dict[str, Any]
Forward = Callable[[Inputs], Any]

# These change PyTorch's own setting only if they are given. Each has the function that sets it.
JIT_SWITCHES = {
    "ENABLE_JIT_EXECUTOR": "_jit_set_profiling_executor",
    "ENABLE_JIT_PROFILING": "_jit_set_profiling_mode",
    "ENABLE_TENSOR_FUSER": "_jit_set_texpr_fuser_enabled",
}
PARAMETERS = {
    *JIT_SWITCHES,
    "DESPINA_OPTIONAL",
    "DISABLE_CUDNN",
    "DISABLE_OPTIMIZED_EXECUTION",
    "ENABLE_CACHE_CLEANING",
    "EXECUTION_ENV_PATH",
    "EXECUTION_TIMEOUT_SECONDS",
    "INFERENCE_MODE",
    "INTER_OP_THREAD_COUNT",
    "INTRA_OP_THREAD_COUNT",
}


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        self.read_parameters({key: it["string_value"] for key, it in config["parameters"].items()})
        inputs, outputs, states = tensor_names(config)
        self.is_batched = config["max_batch_size"] > 0
        if not config["input"] or not config["output"]:
            raise pb_utils.TritonModelException(
                "a PyTorch model's config must list its inputs and outputs"
            )
        kind = args["model_instance_kind"]
        if kind == "GPU" and not torch.cuda.is_available():
            raise pb_utils.TritonModelException(
                f"PyTorch {torch.__version__} has no GPU; install a CUDA build, or write KIND_CPU"
            )
        on_gpu = kind != "CPU" and torch.cuda.is_available()
        self.device = torch.device(f"cuda:{args['model_instance_device_id']}" if on_gpu else "cpu")
        if on_gpu:
            torch.cuda.set_device(self.device)
        file = os.path.join(pb_utils.get_model_dir(), config["default_model_filename"])
        if not zipfile.is_zipfile(file):
            raise pb_utils.TritonModelException(
                f"{file} is not from torch.jit.save or torch.export.save"
            )
        with zipfile.ZipFile(file) as archive:
            is_scripted = any(name.endswith("/constants.pkl") for name in archive.namelist())
            is_compiled = any("aotinductor/" in name for name in archive.namelist())
        self.outputs = Outputs(outputs, states, is_flattened=not is_scripted)
        if not is_scripted and not file.endswith(".pt2") and config["platform"] != "torch_aoti":
            raise pb_utils.TritonModelException(
                f"{file} is not TorchScript; write a model.pt2 with torch.export.save"
            )
        operators.load_libraries(config.get("model_operations", {}).get("op_library_filename", []))
        advice = operators.import_providers(file)
        try:
            if is_scripted:
                self.load_scripted(file, inputs, keeps_devices=kind == "MODEL" and on_gpu)
            else:
                self.forward = exported(file, inputs, self.device, is_compiled)
        except pb_utils.TritonModelException:
            raise
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            if not advice and reason.startswith("Unknown builtin op"):
                advice = ["name its library in model_operations { op_library_filename: ... }"]
            if advice:
                raise pb_utils.TritonModelException(f"{'; '.join(advice)} ({reason})") from None
            raise

    def load_scripted(self, file: str, inputs: list[str], keeps_devices: bool) -> None:
        """As in Triton, a model that keeps the devices it was saved from moves its own inputs."""
        # PyTorch's notes on inference mode ask that it cover the loading too.
        with self.mode():
            self.forward = scripted(file, inputs, None if keeps_devices else self.device)
        if keeps_devices:
            self.device = torch.device("cpu")

    def read_parameters(self, parameters: dict[str, str]) -> None:
        def flag(name: str, usual: bool = False) -> bool:
            value = parameters.get(name, str(usual)).lower()
            if value not in ("true", "on", "1", "false", "off", "0"):
                raise pb_utils.TritonModelException(f"{name} must be true or false, not {value!r}")
            return value in ("true", "on", "1")

        for name in sorted(parameters.keys() - PARAMETERS):
            pb_utils.Logger.log_warn(f"parameter '{name}' is not supported, and has no effect")
        self.is_optimized = not flag("DISABLE_OPTIMIZED_EXECUTION")
        self.cleans_cache = flag("ENABLE_CACHE_CLEANING")
        self.mode = torch.inference_mode if flag("INFERENCE_MODE", True) else torch.no_grad
        torch.backends.cudnn.enabled = not flag("DISABLE_CUDNN")
        for name in JIT_SWITCHES.keys() & parameters.keys():
            getattr(torch._C, JIT_SWITCHES[name])(flag(name))
        if (count := int(parameters.get("INTRA_OP_THREAD_COUNT", 0))) > 0:
            torch.set_num_threads(count)
        if (count := int(parameters.get("INTER_OP_THREAD_COUNT", 0))) > 0:
            torch.set_num_interop_threads(count)

    def execute(
        self, requests: list[pb_utils.InferenceRequest]
    ) -> list[pb_utils.InferenceResponse]:
        (request,) = requests
        inputs = {tensor.name(): self.to_torch(tensor) for tensor in request.inputs()}
        with self.mode(), torch.jit.optimized_execution(self.is_optimized):
            result = self.forward(inputs)
        try:
            picked = self.outputs.pick(result)
        except LookupError as error:
            raise pb_utils.TritonModelException(str(error)) from None
        wanted = request.requested_output_names()
        tensors = [self.from_torch(name, it) for name, it in picked.items() if name in wanted]
        if self.cleans_cache:
            torch.cuda.empty_cache()
        return [pb_utils.InferenceResponse(tensors)]

    def to_torch(self, tensor: pb_utils.Tensor) -> Any:
        if pb_utils.triton_to_numpy_type(tensor.triton_dtype()) is np.object_:
            # TorchScript takes bytes for a str, and so gets what is not UTF-8 too, as in Triton.
            return tensor.as_numpy().ravel().tolist()
        return torch.from_dlpack(tensor.to_dlpack()).to(self.device)

    def from_torch(self, name: str, value: Any) -> pb_utils.Tensor:
        if isinstance(value, torch.Tensor):
            return pb_utils.Tensor.from_dlpack(name, torch.atleast_1d(value.detach()).cpu())
        array = np.array(value, object if isinstance(value, (str, list)) else None, ndmin=1)
        return pb_utils.Tensor(name, array[:, None] if self.is_batched else array)


def tensor_names(config: dict[str, Any]) -> tuple[list[str], list[str], list[str]]:
    """The inputs with those that the server adds, the outputs, and the outputs that carry state."""
    sequences = config.get("sequence_batching", {})
    inputs = [it["name"] for it in config["input"] + sequences.get("control_input", [])]
    inputs += [state["input_name"] for state in sequences.get("state", [])]
    inputs += [name for it in config["batch_input"] for name in it["target_name"]]
    outputs = [it["name"] for it in config["output"]]
    return inputs, outputs, [state["output_name"] for state in sequences.get("state", [])]


def places(names: list[str], arguments: list[str], *aliases: list[str]) -> dict[str, int]:
    """Each input's argument: by name, else by the number after `__`, else in the config's order."""
    known = {name: at for spelling in (arguments, *aliases) for at, name in enumerate(spelling)}
    if all(name in known for name in names):
        return {name: known[name] for name in names}
    found = indices(names)
    if len(set(found.values())) < len(names) or max(found.values()) >= len(arguments):
        raise pb_utils.TritonModelException(
            f"the config has the inputs {names}, but the model takes {arguments}"
        )
    return found


def scripted(file: str, names: list[str], device: Any) -> Forward:
    # Newer versions of PyTorch no longer have this function as torch.jit.load.
    from torch.jit._serialization import load

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"`torch\.jit\.load` is deprecated")
        model = load(file, map_location=device).eval()
    arguments = model.forward.schema.arguments[1:]
    if len(arguments) == 1 and arguments[0].type.kind() == "DictType":
        return lambda inputs: model(inputs)
    keywords = {
        name: arguments[at].name
        for name, at in places(names, [it.name for it in arguments]).items()
    }
    given = set(keywords.values())
    for argument in arguments:
        if argument.name not in given and not argument.has_default_value():
            raise pb_utils.TritonModelException(
                f"the model needs '{argument.name}', which the config lacks"
            )
    return lambda inputs: model(**{keywords[name]: value for name, value in inputs.items()})


def exported(file: str, names: list[str], device: Any, is_compiled: bool) -> Forward:
    if is_compiled:
        model = torch._inductor.aoti_load_package(file)
        layout, own = pytree.treespec_loads(model.loader.get_call_spec()[0]), []
    else:
        program = torch.export.load(file)
        if device.type != "cpu":
            from torch.export.passes import move_to_device_pass

            program = move_to_device_pass(program, device)
        model, layout = program.module(), program.call_spec.in_spec
        own = list(program.graph_signature.user_inputs)
    args, kwargs = pytree.tree_unflatten(range(layout.num_leaves), layout)
    paths = [path for path, _ in (*leaves(args, "ARGS"), *leaves(kwargs, "KWARGS"))]
    found = places(names, paths, own)
    if len(found) < len(paths):
        raise pb_utils.TritonModelException(
            f"the config has the inputs {names}, but the model takes {paths}"
        )
    order = sorted(found, key=found.__getitem__)

    def forward(inputs: Inputs) -> Any:
        args, kwargs = pytree.tree_unflatten([inputs[name] for name in order], layout)
        return model(*args, **kwargs)

    return forward
