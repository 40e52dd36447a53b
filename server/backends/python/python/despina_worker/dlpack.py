"""Converts between NumPy arrays and DLPack capsules.

NumPy's own support is not enough: it lacks BF16, bare capsules, GPUs and, in old versions, BOOL.
"""

from __future__ import annotations

import ctypes
import types
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_size_t, c_uint8, c_uint64, c_void_p
from typing import Any

import numpy as np

from .errors import TritonModelException

# These are values of DLPack's DLDeviceType.
DEVICE_CPU = 1
DEVICE_CUDA = 2
DEVICE_CUDA_HOST = 3

# These are values of DLPack's DLDataTypeCode.
CODE_INT = 0
CODE_UINT = 1
CODE_FLOAT = 2
CODE_BFLOAT = 4
CODE_BOOL = 6
NUMPY_KINDS = {CODE_INT: "i", CODE_UINT: "u", CODE_FLOAT: "f", CODE_BFLOAT: "u", CODE_BOOL: "b"}


class DLTensor(ctypes.Structure):
    """The struct of that name in `dlpack.h`, with its device and its data type written out."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def export_array(array: Any, is_bf16: bool) -> Any:
    """Returns a capsule for an array. With `is_bf16`, the array's 16-bit words are BF16."""
    if not hasattr(array, "__dlpack__"):
        raise TritonModelException(f"DLPack needs NumPy 1.22 or later, not {np.__version__}")
    # The consumer may write to the array, and may ignore strides.
    array = np.require(array, requirements=["C", "W"])
    # BF16 and BOOL are exported as unsigned integers, and the capsule's type is then corrected.
    if is_bf16:
        code = CODE_BFLOAT
    elif array.dtype == bool:
        code = CODE_BOOL
        array = array.view(np.uint8)
    else:
        return array.__dlpack__()
    capsule = array.__dlpack__()
    DLTensor.from_address(capsule_pointer(capsule, b"dltensor")).code = code
    return capsule


def import_array(source: Any) -> tuple[Any, bool]:
    """Returns an array for a capsule or a DLPack producer, and whether its 16-bit words are BF16.

    The array shares the source's memory, unless that is on a GPU and has to be copied.
    """
    capsule = source.__dlpack__() if hasattr(source, "__dlpack__") else source
    try:
        tensor = DLTensor.from_address(capsule_pointer(capsule, b"dltensor"))
    except ValueError:
        raise TritonModelException(
            f"from_dlpack takes an unused capsule or an object with __dlpack__, not {type(source)}"
        ) from None
    if tensor.code not in NUMPY_KINDS or tensor.lanes != 1 or tensor.bits % 8:
        raise TritonModelException(
            f"DLPack type {tensor.code} of {tensor.bits} bits is not supported"
        )
    is_bf16 = tensor.code == CODE_BFLOAT
    dtype = np.dtype(f"{NUMPY_KINDS[tensor.code]}{tensor.bits // 8}")
    shape = tuple(tensor.shape[: tensor.ndim])
    if 0 in shape:
        return np.empty(shape, dtype), is_bf16

    # DLPack counts strides in elements, and NumPy counts them in bytes.
    strides = tensor.strides[: tensor.ndim] if tensor.strides else None
    byte_strides = tuple(stride * dtype.itemsize for stride in strides) if strides else None
    address = tensor.data + tensor.byte_offset
    # The capsule is never marked as used, so it frees the memory once the last view has gone.
    owner = capsule
    if tensor.device_type == DEVICE_CUDA:
        owner = np.empty(spanned_elements(shape, strides), dtype)
        copy_from_gpu(owner, address, tensor.device_id)
        address = owner.ctypes.data
    elif tensor.device_type not in (DEVICE_CPU, DEVICE_CUDA_HOST):
        raise TritonModelException(f"DLPack device type {tensor.device_type} is not supported")
    is_read_only = False
    interface = {
        "version": 3,
        "typestr": dtype.str,
        "shape": shape,
        "strides": byte_strides,
        "data": (address, is_read_only),
    }
    return np.asarray(types.SimpleNamespace(owner=owner, __array_interface__=interface)), is_bf16


def spanned_elements(shape: tuple[int, ...], strides: list[int] | None) -> int:
    """Returns how many elements lie between a tensor's first and its last, including both."""
    if not strides:
        return int(np.prod(shape))
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))


def copy_from_gpu(target: Any, address: int, ordinal: int) -> None:
    """Fills the array `target` from an address on the GPU with the number `ordinal`."""
    driver = ctypes.CDLL("libcuda.so.1")
    device = c_int32()
    context = c_void_p()

    def call(name: str, *arguments: Any) -> None:
        if status := getattr(driver, name)(*arguments):
            raise TritonModelException(
                f"cannot copy from GPU {ordinal}: {name} gave error {status}"
            )

    call("cuDeviceGet", byref(device), ordinal)
    call("cuDevicePrimaryCtxRetain", byref(context), device)
    call("cuCtxPushCurrent_v2", context)
    try:
        # Any of the context's streams may still be writing the tensor.
        call("cuCtxSynchronize")
        call(
            "cuMemcpyDtoH_v2",
            c_void_p(target.ctypes.data),
            c_uint64(address),
            c_size_t(target.nbytes),
        )
    finally:
        driver.cuCtxPopCurrent_v2(byref(context))
        driver.cuDevicePrimaryCtxRelease_v2(device)
