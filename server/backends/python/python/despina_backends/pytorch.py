"""The `pytorch` backend: TorchScript, exported programs and AOTInductor packages.

The server concatenates a batch's inputs and splits its outputs, so `execute` gets one request.
"""

from __future__ import annotations

import json
import os
import warnings
import zipfile
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import triton_python_backend_utils as pb_utils
from torch.utils import _pytree as pytree

from . import operators
from .naming import OutputMapper, leaves, tensor_indices

# A `Forward` calls the model with inputs that are keyed by their names in the config.
Inputs = dict[str, Any]
Forward = Callable[[Inputs], Any]

# Each of these parameters is listed with the function in `torch._C` that applies it. PyTorch's own
# default holds unless the config has the parameter.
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
    """Runs one instance of a saved PyTorch model."""

    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        self.apply_parameters(
            {name: value["string_value"] for name, value in config["parameters"].items()}
        )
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
        self.load_model(config, keeps_devices=kind == "MODEL" and on_gpu)

    def load_model(self, config: dict[str, Any], keeps_devices: bool) -> None:
        """Finds out which format the model's file has, and loads it with its operators."""
        file = os.path.join(pb_utils.get_model_dir(), config["default_model_filename"])
        if not zipfile.is_zipfile(file):
            raise pb_utils.TritonModelException(
                f"{file} is not from torch.jit.save or torch.export.save"
            )
        with zipfile.ZipFile(file) as archive:
            is_torchscript = any(name.endswith("/constants.pkl") for name in archive.namelist())
            is_aoti = any("aotinductor/" in name for name in archive.namelist())
        if not is_torchscript and not file.endswith(".pt2") and config["platform"] != "torch_aoti":
            raise pb_utils.TritonModelException(
                f"{file} is not TorchScript; write a model.pt2 with torch.export.save"
            )
        output_names = [output["name"] for output in config["output"]]
        self.output_mapper = OutputMapper(
            output_names, state_output_names(config), is_flattened=not is_torchscript
        )
        input_names = all_input_names(config)
        operators.load_libraries(config.get("model_operations", {}).get("op_library_filename", []))
        advice = operators.import_providers(file)
        try:
            if is_torchscript:
                self.load_torchscript(file, input_names, keeps_devices)
            else:
                self.forward = exported_forward(file, input_names, self.device, is_aoti)
        except pb_utils.TritonModelException:
            raise
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            if not advice and reason.startswith("Unknown builtin op"):
                advice = ["name its library in model_operations { op_library_filename: ... }"]
            if advice:
                raise pb_utils.TritonModelException(f"{'; '.join(advice)} ({reason})") from None
            raise

    def load_torchscript(self, file: str, input_names: list[str], keeps_devices: bool) -> None:
        """With `keeps_devices`, the model stays on the devices that it was saved from.

        As in Triton, such a model gets its inputs on the CPU, and moves them itself.
        """
        # PyTorch's notes on inference mode ask that the mode cover the loading too.
        with self.grad_mode():
            device = None if keeps_devices else self.device
            self.forward = torchscript_forward(file, input_names, device)
        if keeps_devices:
            self.device = torch.device("cpu")

    def apply_parameters(self, parameters: dict[str, str]) -> None:
        def flag(name: str, default: bool = False) -> bool:
            value = parameters.get(name, str(default)).lower()
            if value not in ("true", "on", "1", "false", "off", "0"):
                raise pb_utils.TritonModelException(f"{name} must be true or false, not {value!r}")
            return value in ("true", "on", "1")

        for name in sorted(parameters.keys() - PARAMETERS):
            pb_utils.Logger.log_warn(f"parameter '{name}' is not supported, and has no effect")
        self.is_optimized = not flag("DISABLE_OPTIMIZED_EXECUTION")
        self.cleans_cache = flag("ENABLE_CACHE_CLEANING")
        uses_inference_mode = flag("INFERENCE_MODE", default=True)
        self.grad_mode = torch.inference_mode if uses_inference_mode else torch.no_grad
        torch.backends.cudnn.enabled = not flag("DISABLE_CUDNN")
        for name in JIT_SWITCHES.keys() & parameters.keys():
            setter = getattr(torch._C, JIT_SWITCHES[name])
            setter(flag(name))
        if (count := int(parameters.get("INTRA_OP_THREAD_COUNT", 0))) > 0:
            torch.set_num_threads(count)
        if (count := int(parameters.get("INTER_OP_THREAD_COUNT", 0))) > 0:
            torch.set_num_interop_threads(count)

    def execute(
        self, requests: list[pb_utils.InferenceRequest]
    ) -> list[pb_utils.InferenceResponse]:
        (request,) = requests
        inputs = {tensor.name(): self.to_torch(tensor) for tensor in request.inputs()}
        with self.grad_mode(), torch.jit.optimized_execution(self.is_optimized):
            result = self.forward(inputs)
        try:
            outputs = self.output_mapper.pick(result)
        except LookupError as error:
            raise pb_utils.TritonModelException(str(error)) from None
        wanted = request.requested_output_names()
        tensors = [
            self.from_torch(name, value) for name, value in outputs.items() if name in wanted
        ]
        if self.cleans_cache:
            torch.cuda.empty_cache()
        return [pb_utils.InferenceResponse(tensors)]

    def to_torch(self, tensor: pb_utils.Tensor) -> Any:
        if pb_utils.triton_to_numpy_type(tensor.triton_dtype()) is np.object_:
            # TorchScript accepts bytes for a str. So, as in Triton, the text need not be UTF-8.
            return tensor.as_numpy().ravel().tolist()
        return torch.from_dlpack(tensor.to_dlpack()).to(self.device)

    def from_torch(self, name: str, value: Any) -> pb_utils.Tensor:
        if isinstance(value, torch.Tensor):
            return pb_utils.Tensor.from_dlpack(name, torch.atleast_1d(value.detach()).cpu())
        # Any other value is a string, a list of strings, or a Python number.
        dtype = object if isinstance(value, (str, list)) else None
        array = np.array(value, dtype, ndmin=1)
        return pb_utils.Tensor(name, array[:, None] if self.is_batched else array)


def all_input_names(config: dict[str, Any]) -> list[str]:
    """Returns the names of the config's inputs, and then of the inputs that the server adds."""
    sequence_batching = config.get("sequence_batching", {})
    names = [tensor["name"] for tensor in config["input"]]
    names += [control["name"] for control in sequence_batching.get("control_input", [])]
    names += [state["input_name"] for state in sequence_batching.get("state", [])]
    names += [name for batch_input in config["batch_input"] for name in batch_input["target_name"]]
    return names


def state_output_names(config: dict[str, Any]) -> list[str]:
    """Returns the names of the outputs that carry a sequence's state."""
    states = config.get("sequence_batching", {}).get("state", [])
    return [state["output_name"] for state in states]


def argument_positions(
    input_names: list[str], argument_names: list[str], aliases: Sequence[str] = ()
) -> dict[str, int]:
    """Returns the position of each input among the model's arguments.

    Inputs are matched by name, else by their index suffixes, else in the config's order. `aliases`
    are other names for the same arguments.
    """
    positions_by_name = {
        name: position for names in (argument_names, aliases) for position, name in enumerate(names)
    }
    if all(name in positions_by_name for name in input_names):
        return {name: positions_by_name[name] for name in input_names}
    positions = tensor_indices(input_names)
    has_duplicates = len(set(positions.values())) < len(input_names)
    if has_duplicates or max(positions.values()) >= len(argument_names):
        raise pb_utils.TritonModelException(
            f"the config has the inputs {input_names}, but the model takes {argument_names}"
        )
    return positions


def torchscript_forward(file: str, input_names: list[str], device: Any) -> Forward:
    """Loads a TorchScript module. With `device` None, it stays on the devices it was saved from."""
    # Newer versions of PyTorch no longer have this function as torch.jit.load.
    from torch.jit._serialization import load

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"`torch\.jit\.load` is deprecated")
        model = load(file, map_location=device).eval()
    # The schema's first argument is `self`.
    arguments = model.forward.schema.arguments[1:]
    takes_one_dict = len(arguments) == 1 and arguments[0].type.kind() == "DictType"
    if takes_one_dict:
        return lambda inputs: model(inputs)
    argument_names = [argument.name for argument in arguments]
    positions = argument_positions(input_names, argument_names)
    keywords = {name: argument_names[position] for name, position in positions.items()}
    supplied = set(keywords.values())
    for argument in arguments:
        if argument.name not in supplied and not argument.has_default_value():
            raise pb_utils.TritonModelException(
                f"the model needs '{argument.name}', which the config lacks"
            )
    return lambda inputs: model(**{keywords[name]: value for name, value in inputs.items()})


def exported_forward(file: str, input_names: list[str], device: Any, is_aoti: bool) -> Forward:
    """Loads an exported program or, with `is_aoti`, an AOTInductor package."""
    if is_aoti:
        model = torch._inductor.aoti_load_package(file)
        input_spec = pytree.treespec_loads(model.loader.get_call_spec()[0])
        signature_names = []
    else:
        program = torch.export.load(file)
        if device.type != "cpu":
            from torch.export.passes import move_to_device_pass

            program = move_to_device_pass(program, device)
        model = program.module()
        input_spec = program.call_spec.in_spec
        signature_names = list(program.graph_signature.user_inputs)
    # The arguments may be nested. Building them around placeholders shows the path of each leaf.
    args, kwargs = pytree.tree_unflatten(range(input_spec.num_leaves), input_spec)
    paths = [path for path, _ in (*leaves(args, "ARGS"), *leaves(kwargs, "KWARGS"))]
    positions = argument_positions(input_names, paths, signature_names)
    if len(positions) < len(paths):
        raise pb_utils.TritonModelException(
            f"the config has the inputs {input_names}, but the model takes {paths}"
        )
    ordered_names = sorted(positions, key=lambda name: positions[name])

    def forward(inputs: Inputs) -> Any:
        args, kwargs = pytree.tree_unflatten([inputs[name] for name in ordered_names], input_spec)
        return model(*args, **kwargs)

    return forward
