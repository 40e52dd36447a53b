"""`pb_utils.Tensor`, the protocol's data types, and the serialisation of BYTES tensors."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from . import dlpack
from .errors import TritonModelException, to_text

# A data type is its number in a config's DataType enum. These are the names and the NumPy types of
# the numbers from 1 upwards.
DATA_TYPES: list[tuple[str, Any]] = [
    ("TYPE_BOOL", "?"),
    ("TYPE_UINT8", "u1"),
    ("TYPE_UINT16", "u2"),
    ("TYPE_UINT32", "u4"),
    ("TYPE_UINT64", "u8"),
    ("TYPE_INT8", "i1"),
    ("TYPE_INT16", "i2"),
    ("TYPE_INT32", "i4"),
    ("TYPE_INT64", "i8"),
    ("TYPE_FP16", "f2"),
    ("TYPE_FP32", "f4"),
    ("TYPE_FP64", "f8"),
    ("TYPE_STRING", "O"),
    # NumPy has no BF16, so such a tensor is held as 16-bit words.
    ("TYPE_BF16", "u2"),
]
STRING = 13
BF16 = 14
# The index into this list is the data type.
DTYPES: list[Any] = [None, *(np.dtype(numpy_type) for _name, numpy_type in DATA_TYPES)]
DATA_TYPE_BY_DTYPE = {DTYPES[data_type]: data_type for data_type in range(1, BF16)}

# Each element of a serialised BYTES tensor begins with its length.
LENGTH_PREFIX = struct.Struct("<I")


class Tensor:
    """A named NumPy array, which is always in the CPU's memory."""

    def __init__(self, name: str, array: Any) -> None:
        if type(array) is not np.ndarray:
            array = np.asarray(array)
        data_type = DATA_TYPE_BY_DTYPE.get(array.dtype)
        if data_type is None:
            array, data_type = convert_other_dtype(name, array)
        # Triton copies such arrays at once, so a model may reuse them for its next response.
        if data_type == STRING or not array.flags.c_contiguous:
            array = array.copy()
        self._name = to_text(name)
        self._array = array
        self._data_type = data_type

    @staticmethod
    def from_dlpack(name: str, source: Any) -> Tensor:
        # An array is taken as it is, because NumPy will not export one that is read-only.
        if type(source) is np.ndarray:
            return Tensor(name, source)
        array, is_bf16 = dlpack.import_array(source)
        tensor = Tensor(name, array)
        if is_bf16:
            tensor._data_type = BF16
        return tensor

    def name(self) -> str:
        return self._name

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int:
        return self._data_type

    def is_cpu(self) -> bool:
        return True

    def as_numpy(self) -> Any:
        if self._data_type == BF16:
            raise TritonModelException(f"NumPy has no BF16, so use to_dlpack() for '{self._name}'")
        return self._array

    def to_dlpack(self) -> Any:
        if self._data_type == STRING:
            raise TritonModelException(
                f"DLPack has no strings, so use as_numpy() for '{self._name}'"
            )
        return dlpack.export_array(self._array, is_bf16=self._data_type == BF16)

    def __dlpack__(self, stream: Any = None, **_: Any) -> Any:
        return self.to_dlpack()

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.DEVICE_CPU, 0


def convert_other_dtype(name: str, array: Any) -> tuple[Any, int]:
    """Returns the array to send, and its data type, for a dtype that is not in `DATA_TYPES`.

    Those are NumPy's string types, `ml_dtypes.bfloat16`, and numbers in the other byte order.
    """
    if array.dtype.kind in "SUT":
        return array, STRING
    if array.dtype.name == "bfloat16":
        return array.view(np.uint16), BF16
    if array.dtype.kind in "iuf":
        native_dtype = array.dtype.newbyteorder("=")
        if native_dtype in DATA_TYPE_BY_DTYPE:
            return array.astype(native_dtype), DATA_TYPE_BY_DTYPE[native_dtype]
    raise TritonModelException(
        f"tensor '{name}' is {array.dtype}, which the protocol lacks; cast it"
    )


def serialize_byte_tensor(array: Any) -> bytes:
    parts: list[bytes | bytearray] = []
    for element in array.ravel().tolist():
        data = element if isinstance(element, (bytes, bytearray)) else str(element).encode()
        parts += (LENGTH_PREFIX.pack(len(data)), data)
    return b"".join(parts)


def deserialize_bytes_tensor(data: Any) -> Any:
    view = memoryview(data)
    elements = []
    position = 0
    while position < len(view):
        (length,) = LENGTH_PREFIX.unpack_from(view, position)
        start = position + LENGTH_PREFIX.size
        position = start + length
        elements.append(view[start:position].tobytes())
    array = np.empty(len(elements), object)
    array[:] = elements
    return array
