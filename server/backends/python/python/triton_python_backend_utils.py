"""What a Triton Python model imports, usually as `pb_utils`."""

from __future__ import annotations

from typing import Any

import numpy as np
from despina_worker import loading, side
from despina_worker import tensor as types
from despina_worker.config import ModelConfig as ModelConfig
from despina_worker.config import find_tensor
from despina_worker.errors import TritonError as TritonError
from despina_worker.errors import TritonModelException as TritonModelException
from despina_worker.errors import text
from despina_worker.metrics import MetricFamily as MetricFamily
from despina_worker.requests import RELEASE_ALL, RELEASE_RESCHEDULE, MemoryType
from despina_worker.requests import InferenceRequest as InferenceRequest
from despina_worker.requests import PreferredMemory as PreferredMemory
from despina_worker.responses import FINAL
from despina_worker.responses import InferenceResponse as InferenceResponse
from despina_worker.responses import InferenceResponseSender as InferenceResponseSender
from despina_worker.side import Logger as Logger
from despina_worker.tensor import Tensor as Tensor
from despina_worker.tensor import deserialize_bytes_tensor as deserialize_bytes_tensor
from despina_worker.tensor import serialize_byte_tensor as serialize_byte_tensor
from despina_worker.wire import Parcel

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START, TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 1, 2
TRITONSERVER_RESPONSE_COMPLETE_FINAL = FINAL
TRITONSERVER_REQUEST_RELEASE_ALL = RELEASE_ALL
TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = RELEASE_RESCHEDULE
TRITONSERVER_MEMORY_GPU, TRITONSERVER_MEMORY_CPU = MemoryType

# Up to this many, a search is quicker than an index.
_FEW_TENSORS = 8

TRITON_STRING_TO_NUMPY: dict[str, Any] = {
    f"TYPE_{types.NAMES.split()[code - 1]}": dtype.type for dtype, code in types.CODES.items()
} | {"TYPE_BOOL": bool}


def triton_string_to_numpy(triton_type_string: str) -> Any:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> Any:
    return types.DTYPES[data_type].type if 0 < data_type < types.BF16 else None


def numpy_to_triton_type(data_type: Any) -> int | None:
    dtype = np.dtype(data_type)
    return types.STRING if dtype.kind == "S" else types.CODES.get(dtype)


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    return _named(inference_request, inference_request._inputs, name)


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return _named(inference_response, inference_response._tensors, name)


def _named(
    owner: InferenceRequest | InferenceResponse, tensors: list[Tensor], name: str
) -> Tensor | None:
    """Of two with one name, it gives the first."""
    if len(tensors) > _FEW_TENSORS:
        if owner._index is None:
            owner._index = {tensor._name: tensor for tensor in reversed(tensors)}
        return owner._index.get(name)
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
    return loading.model_dir


def load_model(model_name: str, config: str = "", files: dict[str, bytes] | None = None) -> None:
    server = side.get()
    parcel = Parcel(server.link.arena)
    contents = [Tensor(path, np.frombuffer(data, np.uint8)) for path, data in (files or {}).items()]
    server.ask({"load": (text(model_name), text(config), parcel.pack(contents))}, parcel)


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    side.get().ask({"unload": (text(model_name), bool(unload_dependents))})


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    return bool(side.get().ask({"is_ready": (text(model_name), int(model_version or -1))}))
