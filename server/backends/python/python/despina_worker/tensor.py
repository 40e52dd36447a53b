from __future__ import annotations

import struct
from typing import Any

import numpy as np

from . import dlpack
from .errors import TritonModelException, text

# At their numbers in a config's DataType, from 1.
NAMES = "BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 STRING BF16"
TYPES = "? u1 u2 u4 u8 i1 i2 i4 i8 f2 f4 f8 O u2"
DTYPES: list[Any] = [None, *map(np.dtype, TYPES.split())]
STRING, BF16 = 13, 14
CODES = {dtype: code for code, dtype in enumerate(DTYPES[1:BF16], 1)}
LENGTH = struct.Struct("<I")


class Tensor:
    def __init__(self, name: str, array: Any) -> None:
        if type(array) is not np.ndarray:
            array = np.asarray(array)
        code = CODES.get(array.dtype)
        if code is None:
            array, code = unusual(name, array)
        # Triton copies these at once, so a model may reuse them for its next response.
        if code == STRING or not array.flags.c_contiguous:
            array = array.copy()
        self._name, self._array, self._code = text(name), array, code

    @staticmethod
    def from_dlpack(name: str, source: Any) -> Tensor:
        # NumPy will not export an array that is read-only.
        array, is_bf16 = (source, False) if type(source) is np.ndarray else dlpack.adopt(source)
        tensor = Tensor(name, array)
        if is_bf16:
            tensor._code = BF16
        return tensor

    def name(self) -> str:
        return self._name

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int:
        return self._code

    def is_cpu(self) -> bool:
        return True

    def as_numpy(self) -> Any:
        if self._code == BF16:
            raise TritonModelException(f"NumPy has no BF16, so use to_dlpack() for '{self._name}'")
        return self._array

    def to_dlpack(self) -> Any:
        if self._code == STRING:
            raise TritonModelException(
                f"DLPack has no strings, so use as_numpy() for '{self._name}'"
            )
        return dlpack.export(self._array, self._code == BF16)

    def __dlpack__(self, stream: Any = None, **_: Any) -> Any:
        return self.to_dlpack()

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU, 0


def unusual(name: str, array: Any) -> tuple[Any, int]:
    native = array.dtype.newbyteorder("=") if array.dtype.kind in "iuf" else None
    if array.dtype.kind in "SUT":
        return array, STRING
    if array.dtype.name == "bfloat16":
        return array.view(np.uint16), BF16
    if native in CODES:
        return array.astype(native), CODES[native]
    raise TritonModelException(
        f"tensor '{name}' is {array.dtype}, which the protocol lacks; cast it"
    )


def serialize_byte_tensor(array: Any) -> bytes:
    parts: list[bytes | bytearray] = []
    for item in array.ravel().tolist():
        data = item if isinstance(item, (bytes, bytearray)) else str(item).encode()
        parts += (LENGTH.pack(len(data)), data)
    return b"".join(parts)


def deserialize_bytes_tensor(data: Any) -> Any:
    view, items, at = memoryview(data), [], 0
    while at < len(view):
        start = at + LENGTH.size
        at = start + LENGTH.unpack_from(view, at)[0]
        items.append(view[start:at].tobytes())
    array = np.empty(len(items), object)
    array[:] = items
    return array
