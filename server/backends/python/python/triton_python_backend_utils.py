"""The module that a Triton Python model imports, usually as `pb_utils`.

Its names and signatures are Triton's. The classes are defined in `despina_worker`.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from despina_worker import loading, messages
from despina_worker.config import ModelConfig as ModelConfig
from despina_worker.config import find_tensor
from despina_worker.errors import TritonError as TritonError
from despina_worker.errors import TritonModelException as TritonModelException
from despina_worker.errors import to_text
from despina_worker.logger import Logger as Logger
from despina_worker.metrics import MetricFamily as MetricFamily
from despina_worker.requests import (
    RELEASE_ALL,
    RELEASE_RESCHEDULE,
    SEQUENCE_END,
    SEQUENCE_START,
    MemoryType,
)
from despina_worker.requests import InferenceRequest as InferenceRequest
from despina_worker.requests import PreferredMemory as PreferredMemory
from despina_worker.responses import FINAL
from despina_worker.responses import InferenceResponse as InferenceResponse
from despina_worker.responses import InferenceResponseSender as InferenceResponseSender
from despina_worker.tensor import BF16, DATA_TYPE_BY_DTYPE, DATA_TYPES, DTYPES, STRING
from despina_worker.tensor import Tensor as Tensor
from despina_worker.tensor import deserialize_bytes_tensor as deserialize_bytes_tensor
from despina_worker.tensor import serialize_byte_tensor as serialize_byte_tensor
from despina_worker.wire import FrameBuilder

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = SEQUENCE_START
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = SEQUENCE_END
TRITONSERVER_RESPONSE_COMPLETE_FINAL = FINAL
TRITONSERVER_REQUEST_RELEASE_ALL = RELEASE_ALL
TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = RELEASE_RESCHEDULE
TRITONSERVER_MEMORY_GPU = MemoryType.TRITONSERVER_MEMORY_GPU
TRITONSERVER_MEMORY_CPU = MemoryType.TRITONSERVER_MEMORY_CPU

# With up to this many tensors, a search is quicker than building an index.
_MAX_SEARCHED_TENSORS = 8

TRITON_STRING_TO_NUMPY: dict[str, Any] = {
    name: np.dtype(numpy_type).type for name, numpy_type in DATA_TYPES if name != "TYPE_BF16"
}
# Triton has Python's `bool` here, not NumPy's.
TRITON_STRING_TO_NUMPY["TYPE_BOOL"] = bool


def triton_string_to_numpy(triton_type_string: str) -> Any:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> Any:
    return DTYPES[data_type].type if 0 < data_type < BF16 else None


def numpy_to_triton_type(data_type: Any) -> int | None:
    dtype = np.dtype(data_type)
    return STRING if dtype.kind == "S" else DATA_TYPE_BY_DTYPE.get(dtype)


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    return _find_by_name(inference_request, inference_request._inputs, name)


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return _find_by_name(inference_response, inference_response._tensors, name)


def _find_by_name(
    owner: InferenceRequest | InferenceResponse, tensors: list[Tensor], name: str
) -> Tensor | None:
    """Returns the first of the owner's tensors that has this name."""
    if len(tensors) > _MAX_SEARCHED_TENSORS:
        if owner._tensors_by_name is None:
            owner._tensors_by_name = {tensor._name: tensor for tensor in reversed(tensors)}
        return owner._tensors_by_name.get(name)
    for tensor in tensors:
        if tensor._name == name:
            return tensor
    return None


def get_input_config_by_name(model_config: dict[str, Any], name: str) -> Any:
    return find_tensor(model_config, "input", name)


def get_output_config_by_name(model_config: dict[str, Any], name: str) -> Any:
    return find_tensor(model_config, "output", name)


def using_decoupled_model_transaction_policy(model_config: dict[str, Any]) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def get_model_dir() -> str:
    return loading.version_folder


def load_model(model_name: str, config: str = "", files: dict[str, bytes] | None = None) -> None:
    server = messages.get_server()
    builder = FrameBuilder(server.channel.arena)
    # Each file travels as a tensor of bytes.
    tensors = [Tensor(path, np.frombuffer(data, np.uint8)) for path, data in (files or {}).items()]
    message = {"load": (to_text(model_name), to_text(config), builder.add_tensors(tensors))}
    server.ask(message, builder)


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    messages.get_server().ask({"unload": (to_text(model_name), bool(unload_dependents))})


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    version = int(model_version or -1)
    return bool(messages.get_server().ask({"is_ready": (to_text(model_name), version)}))
